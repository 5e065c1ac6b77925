"""Poisson sampling, laid out in chunks of one shape so that a step compiles once."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpshift import checks


class Draw(NamedTuple):
    """One Poisson batch. Which rows it holds, and how many, must stay secret.

    Attributes:
      indices: the drawn rows, then padding. There is room for every row, so no draw is cut.
      size: how many rows were drawn.
    """

    indices: jax.Array
    size: jax.Array

    def num_chunks(self, chunk_size: int) -> jax.Array:
        return (self.size + chunk_size - 1) // chunk_size

    def chunk(self, number: int | jax.Array, chunk_size: int) -> tuple[jax.Array, jax.Array]:
        """The row numbers of one chunk, and a mask that is False on padding."""
        places = number * chunk_size + jnp.arange(chunk_size)
        mask = places < self.size
        return self.indices[jnp.where(mask, places, 0)], mask


def draw_rows(key: jax.Array, num_examples: int, thresholds: Any, groups: Any = None) -> Draw:
    """Takes each row whose 32 random bits are at most its group's threshold.

    A group number out of range gets the first or last one's, so no row exceeds the largest rate.
    """
    threshold = jnp.take(jnp.atleast_1d(thresholds), 0 if groups is None else groups, mode="clip")
    drawn = jax.random.bits(key, (num_examples,), jnp.uint32) <= threshold
    places = jnp.where(drawn, jnp.cumsum(drawn) - 1, num_examples)
    rows = jnp.arange(num_examples)
    return Draw(jnp.zeros_like(rows).at[places].set(rows, mode="drop"), drawn.sum())


def rate_threshold(sampling_rate: float) -> int:
    """Rounds the rate down. Comparing a float32 uniform would round it up, past the accountant."""
    rate = checks.number("sampling_rate", sampling_rate, at_least=2.0**-32, at_most=1)
    return math.floor(rate * 2**32) - 1

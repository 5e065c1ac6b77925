"""Gaussian noise."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special

from dpshift import checks


def normal_from_bits(high: jax.Array, low: jax.Array) -> jax.Array:
    """A standard normal from two uint32 words: one bit of sign and 63 of tail probability.

    It reaches 9.1 standard deviations. `jax.random.normal` stops at 5.4 in float32, and an output
    beyond a neighbour's reach reveals the example with a probability that rivals delta.
    """
    tail = ((high >> 1).astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.where(high & 1, 1.0, -1.0).astype(jnp.float32) * special.ndtri(tail)


def standard_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    high, low = jax.random.bits(key, (2, *shape), jnp.uint32)
    return normal_from_bits(high, low)


def add_noise(key: jax.Array, tree: Any, stddev: float | jax.Array) -> Any:
    """Adds independent Gaussian noise to every entry. The result is in float32 or better.

    Call it once for each logical batch, on the whole clipped sum, with a key used nowhere else.
    """
    if not isinstance(stddev, jax.core.Tracer):
        checks.number("stddev", stddev, at_least=0)
    leaves, structure = jax.tree.flatten(tree)
    ends = list(itertools.accumulate((jnp.size(leaf) for leaf in leaves), initial=0))
    noise = stddev * standard_normal(key, (ends[-1],))
    noisy = [
        leaf + noise[start:end].reshape(jnp.shape(leaf))
        for leaf, (start, end) in zip(leaves, itertools.pairwise(ends), strict=True)
    ]
    return jax.tree.unflatten(structure, noisy)

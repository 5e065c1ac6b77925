"""Poisson sampling, laid out in chunks of one shape so that a step compiles once."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks
from dpshift.privacy import bits

_WORD = 32
_PLACE_VALUES = np.kron(np.eye(2), 2.0 ** np.arange(16)).T.astype(np.float32)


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


class Marks(NamedTuple):
    """A `Draw` as one bit a row, which is far cheaper to make than its list of rows.

    Attributes:
      words: 32 rows each, the first in the lowest bit.
      ends: how many rows are marked up to the end of each word.
    """

    words: jax.Array
    ends: jax.Array

    @property
    def size(self) -> jax.Array:
        return self.ends[..., -1]

    def rows(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The marked rows at these places in their order, and a mask that is False past the last.

        Padding repeats the first marked row, so that a stream reads no row that was not drawn.
        """
        mask = places < self.size
        places = jnp.where(mask, places, 0)
        number = jnp.searchsorted(self.ends, places, "right", method="scan_unrolled")
        number %= len(self.ends)
        word = self.words[number]
        skipped = places - self.ends[number] + _count(word)
        up_to_each_bit = _count(word[:, None] << jnp.arange(_WORD, dtype=jnp.uint32))
        bit = jnp.sum(up_to_each_bit <= skipped[:, None], axis=1, dtype=number.dtype)
        return jnp.where(self.size > 0, number * _WORD + bit, 0), mask

    def as_draw(self, num_examples: int) -> Draw:
        rows, mask = self.rows(jnp.arange(num_examples))
        return Draw(jnp.where(mask, rows, 0), self.size)


def _count(words: jax.Array) -> jax.Array:
    return jax.lax.population_count(words).astype(jnp.int32)


def mark_rows(
    key: jax.Array, num_examples: int, thresholds: Any, groups: Any = None, owners: Any = None
) -> Marks:
    """Takes each row whose 32 random bits are at most its group's threshold.

    A group number out of range gets the first or last one's, so no row exceeds the largest rate.
    With `owners`, each row's number among `num_examples` persons, a person's rows share their bits.
    So a person joins at most at the largest rate too, even with rows in several groups.
    """
    threshold = jnp.take(jnp.atleast_1d(thresholds), 0 if groups is None else groups, mode="clip")
    rows = num_examples if owners is None else len(owners)
    size = rows + -rows % _WORD
    if groups is not None:
        threshold = jnp.pad(threshold, (0, size - rows))
    if owners is None:
        (lots,) = bits.words(key, 1, size)
    else:
        lots = bits.words(key, 1, num_examples)[0][jnp.pad(owners, (0, size - rows))]
    drawn = (lots <= threshold) & (jnp.arange(size) < rows)
    # A sum would be fused with the generator, which is then not vectorised and five times slower.
    # Each half of a word is exact in float32.
    halves = jnp.matmul(
        drawn.astype(jnp.float32).reshape(-1, _WORD), _PLACE_VALUES, precision="highest"
    ).astype(jnp.uint32)
    words = halves[:, 0] | halves[:, 1] << 16
    return Marks(words, jnp.cumsum(_count(words), dtype=jnp.int32))


def rate_threshold(sampling_rate: float) -> int:
    """Rounds the rate down. Comparing a float32 uniform would round it up, past the accountant."""
    rate = checks.number("sampling_rate", sampling_rate, at_least=2.0**-32, at_most=1)
    return math.floor(rate * 2**32) - 1

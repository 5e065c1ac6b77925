"""Half-samples of a test set, which show how a score depends on the draw of its rows.

Persons, or rows, are dealt into 64 blocks by a hash. A Hadamard matrix joins the blocks into 63
halves, so that the mean square of (a half's score - the whole score) estimates the score's
variance. This is balanced repeated replication. Every model meets the same halves, so differences
between models are paired by row, for any metric, and no row's own result is stored.
"""

import base64
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from scipy import linalg

from dpshift.data.dataset import Split

_BLOCKS = 64
COUNT = _BLOCKS - 1
# Which blocks each subset holds. The first subset is the whole set, and the others are halves.
_SUBSETS = (linalg.hadamard(_BLOCKS) > 0).astype(float)
TEXT_PATTERN = f"([A-Za-z0-9+/]{{{COUNT * 2 * 4 // 3}}})?"


def blocks_of(ids: np.ndarray) -> np.ndarray:
    """Each id's block. Stored scores rest on this hash, SplitMix64, so it must never change."""
    z = (np.asarray(ids).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return (z >> np.uint64(58)).astype(np.intp)


def blocks_in(split: Split) -> np.ndarray:
    """Each row's block: by its person, or by its place, which a corrupted copy of it shares."""
    return blocks_of(np.arange(len(split)) if split.units is None else split.units)


class Subsets:
    """A set of rows and its halves. Each result has 64 values: the whole's, then the halves'."""

    def __init__(self, blocks: np.ndarray) -> None:
        self.blocks = blocks
        self.sizes = _SUBSETS @ np.bincount(blocks, minlength=_BLOCKS)

    def mean(self, values: np.ndarray) -> np.ndarray:
        """The mean of a value for each row; NaN in a subset with no rows."""
        return _SUBSETS @ np.bincount(self.blocks, values, _BLOCKS) / self.sizes

    def sums(self, values: np.ndarray | None, cells: np.ndarray, count: int) -> np.ndarray:
        """Sums within each of `count` cells, as (subset, cell). With no `values`, counts."""
        by_block = np.bincount(self.blocks * count + cells, values, _BLOCKS * count)
        return _SUBSETS @ by_block.reshape(_BLOCKS, count)

    def __iter__(self) -> Iterator[np.ndarray]:
        """Marks the rows of each subset in turn."""
        return (holds[self.blocks] > 0 for holds in _SUBSETS)


def as_text(scores: np.ndarray) -> str:
    """The halves' departures from the whole score, as bfloat16 in Base64; 0 where undefined."""
    if not np.isfinite(scores[0]):
        return ""
    departures = scores[1:] - scores[0]
    departures[~np.isfinite(departures)] = 0
    return base64.b64encode(departures.astype(jnp.bfloat16).tobytes()).decode()


def from_text(cells: Sequence[str]) -> np.ndarray:
    """The departures of each stored cell, as (cell, half). An empty cell gives NaN."""
    found = np.full((len(cells), COUNT), np.nan, np.float32)
    stored = np.frombuffer(base64.b64decode("".join(cells)), jnp.bfloat16)
    found[[bool(cell) for cell in cells]] = stored.reshape(-1, COUNT)
    return found

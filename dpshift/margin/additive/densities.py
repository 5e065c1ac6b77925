"""Where a column's numbers lie, from noisy histograms that need no bounds.

The first histogram has a bin for each power of two. Each later one has bins of equal mass by the
estimate so far, so it zooms in on a narrow range. Nothing here sees a row.
"""

import dataclasses
from typing import Self

import numpy as np
from scipy import ndimage, special

_OCTAVES = 2.0 ** np.arange(-40, 65)
EDGES = np.concatenate([-_OCTAVES[::-1], [0], _OCTAVES])
_ZERO = len(_OCTAVES)  # the bin that starts at 0
# In deviations of the noise. Most columns' numbers have a usual size, so a peak there needs less.
_CLEAR = np.where((np.abs(EDGES[:-1]) > 0.1) & (EDGES[:-1] > 0) & (EDGES[:-1] < 1e5), 3.6, 4.7)
_CLEAR[_ZERO] = 3.0
_STANDS_OUT = 3.0
FAINT = 6.0  # a count under this many deviations may be noise
_FAINT_EDGES = np.concatenate([[0], np.geomspace(1e-3, 0.5, 10), np.arange(1, 10, 0.5)])


def bins_of(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Returns each value's bin. The first and the last have no outer end."""
    return np.searchsorted(edges[1:-1], values, side="right")


def visible(heights: np.ndarray, clear: np.ndarray | float) -> np.ndarray:
    """Returns a histogram's peaks and their flanks, and zeros where there is only noise.

    `heights` are in deviations of the noise, and a peak must pass `clear` of them.
    """
    is_peak = heights > clear
    for width in (0.8, 1.8):
        window = np.exp(-0.5 * (np.arange(-4, 5) / width) ** 2)
        smooth = ndimage.correlate1d(heights, window / np.linalg.norm(window), mode="constant")
        is_peak |= (smooth > clear) & (heights > 1)
    is_peak = ndimage.binary_propagation(is_peak, mask=is_peak | (heights > 2))
    is_flank = ndimage.binary_dilation(is_peak)
    return np.where(is_peak, heights, is_flank * np.maximum(heights - 0.5, 0.1))


def updated(expected: np.ndarray, noisy: np.ndarray) -> np.ndarray:
    """Combines the shape that was `expected` with counts whose noise has a deviation of 1.

    Counts that stand out are believed. The others shrink towards the shape (James-Stein).
    """
    usual = np.ones(len(noisy), bool)
    while True:
        fitted = expected * max(noisy[usual].sum(), 0) / max(expected[usual].sum(), 1e-300)
        excess = np.where(usual, noisy - fitted, -np.inf)
        if excess.max() < _STANDS_OUT or usual.sum() == 1:
            break
        usual[excess.argmax()] = False
    errors = np.sum((noisy - fitted)[usual] ** 2)
    kept = max(1 - max(usual.sum() - 2, 1) / max(errors, 1e-300), 0.2)
    counts = np.where(usual, fitted + kept * (noisy - fitted), noisy)
    return np.maximum(counts, 0.05 * expected / expected.sum())


def faint_counts(heights: np.ndarray, total: float) -> tuple[np.ndarray, np.ndarray]:
    """Estimates hashed counts that noise of deviation 1 hides, and that add up to about `total`.

    They may be a few large counts among zeros or many small ones; the `heights` tell how likely
    each is. Returns each count's mean, and its mean if bins are drawn by their counts.
    """
    if not len(heights):
        return heights, heights
    filled = np.geomspace(1, len(heights), 12)[:, None]
    priors = -np.diff(np.exp(-_FAINT_EDGES * filled / total)) * filled / len(heights)
    priors = np.column_stack([1 - filled / len(heights), priors]) + 1e-12
    counts = np.append(0, (_FAINT_EDGES[1:] + _FAINT_EDGES[:-1]) / 2)
    likelihood = np.exp(-0.5 * (np.maximum(heights, -FAINT)[:, None] - counts) ** 2)
    prior = special.softmax(np.log(likelihood @ priors.T).sum(axis=0)) @ priors
    chance, mean, square = (likelihood @ (prior * counts**power) for power in range(3))
    return mean / chance, square / mean


@dataclasses.dataclass(frozen=True, eq=False)
class Density:
    """An estimate of a column's numbers: even within each bin.

    Attributes:
      edges: increasing. If the numbers are whole, so are these, and 7 stands for all of [7, 8).
      masses: between the edges. They add up to 1.
      is_whole: whether most of the numbers are whole.
    """

    edges: np.ndarray
    masses: np.ndarray
    is_whole: bool = False

    @classmethod
    def of_octaves(cls, heights: np.ndarray, *, is_whole: bool, clear: float = 0) -> Self | None:
        """Reads noisy counts in the bins of `EDGES`, in deviations. None if nothing shows."""
        edges = np.ceil(EDGES) if is_whole else EDGES
        possible = np.diff(edges) > 0
        is_zero = np.arange(len(heights)) == _ZERO
        masses = visible(heights * (possible & ~is_zero), np.maximum(_CLEAR, clear)) * possible
        masses[_ZERO] = heights[_ZERO] * (heights[_ZERO] > max(_CLEAR[_ZERO], clear - 1))
        if not masses.any():
            return None
        return cls(np.unique(edges), masses[possible] / masses.sum(), is_whole)

    def quantiles(self, ranks: np.ndarray) -> np.ndarray:
        """Returns the numbers at these ranks, each of which is between 0 and 1."""
        below = np.append(0, np.cumsum(self.masses))
        bins = np.clip(np.searchsorted(below, ranks) - 1, 0, len(self.masses) - 1)
        within = (ranks - below[bins]) / np.maximum(self.masses[bins], 1e-300)
        values = self.edges[bins] + np.diff(self.edges)[bins] * np.clip(within, 0, 1)
        return np.where(np.abs(values) < _OCTAVES[0], 0, values)

    def sample(self, count: int = 500) -> np.ndarray:
        """Returns evenly spaced quantiles, which stand in for the numbers themselves."""
        values = self.quantiles((np.arange(count) + 0.5) / count)
        return np.floor(values) if self.is_whole else values

    def cuts(self, count: int) -> np.ndarray:
        """Returns the edges of up to `count` bins of about equal mass, and those around a 0."""
        inner = self.quantiles(np.arange(1, count) / count)
        if self.is_whole:
            inner = np.append(np.floor(inner), np.ceil(inner[np.diff(inner, prepend=-np.inf) < 1]))
        elif (inner == 0).any():
            inner = np.append(inner, _OCTAVES[0])
        return np.unique([self.edges[0], *inner, self.edges[-1]])

    def refined(self, cuts: np.ndarray, heights: np.ndarray) -> Self:
        """Takes in noisy counts between the `cuts`, in deviations of their noise."""
        edges = np.union1d(self.edges, cuts)
        old = bins_of(edges[:-1], self.edges)
        masses = self.masses[old] * np.diff(edges) / np.diff(self.edges)[old]
        bins = bins_of(edges[:-1], cuts)
        expected = np.bincount(bins, masses, len(heights))
        masses *= (updated(expected, heights) / np.maximum(expected, 1e-300))[bins]
        return dataclasses.replace(self, edges=edges, masses=masses / masses.sum())

    @property
    def is_coarse(self) -> bool:
        """Whether much of the mass is in one bin, which is more than one value."""
        widths = np.diff(self.edges)
        is_wide = widths > (1 if self.is_whole else 1e-6 * np.abs(self.edges[1:]) + _OCTAVES[0])
        return bool((self.masses * is_wide).max() > 0.35)

    def knots(self, count: int) -> np.ndarray:
        """Returns round numbers for a curve: about `count` quantiles, and some beyond the ends."""
        even = (np.arange(count) + 0.5) / count
        knots = self.quantiles((even + (1 - np.cos(np.pi * even)) / 2) / 2)
        low, middle, high = knots[0], np.median(knots), knots[-1]
        reach = np.array([0.6, 3])
        above, below = high + (high - middle) * reach, low - (middle - low) * reach
        knots = np.concatenate([knots, above, below if low < 0 else np.maximum(below, 0)])
        if self.is_whole:
            every = np.arange(low, high) if high - low < 1.5 * count else np.zeros(0)
            return np.unique(np.floor([*knots, *every, high + 1, low - (low >= 1 or low < 0)]))
        if high == low:
            return np.array([-_OCTAVES[0], 0, _OCTAVES[0]]) + low
        gaps = np.diff(distinct := np.unique(knots))
        steps = 10 ** np.floor(
            np.log10(np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps)))
        )
        return (
            np.unique([float(f"{knot:.13g}") for knot in np.round(distinct / steps) * steps]) + 0.0
        )

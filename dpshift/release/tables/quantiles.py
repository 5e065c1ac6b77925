"""Private quantiles of a table's columns, which need no bounds.

The first noisy histogram has a bin for each power of two. Each later round cuts the fullest bins,
by the counts that were already released, into smaller ones and counts those.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

from dpshift.privacy import noise
from dpshift.privacy.units import Units

KNOTS = 33
_ROUNDS = 4
_OCTAVES = 2.0 ** np.arange(-24, 49)
_FIRST_EDGES = np.concatenate([-_OCTAVES[::-1], [0], _OCTAVES])
_ZOOMED_BINS, _PARTS = 8, 16
# In standard deviations of the noise. The first round has many more empty bins to rule out.
_FIRST_THRESHOLD, _LATER_THRESHOLD = 3.5, 2.5
# As shares of a column's count: the noise that is paid for, and the noise that hides everything.
_WANTED_NOISE, _USELESS_NOISE = 0.02, 0.1
_LARGEST_SHARE = 0.1


def budget_share(mu: float, unit_count: int, column_count: int) -> float:
    """Returns the share of mu squared to spend on quantiles, from public numbers alone.

    It is zero where the noise would hide everything.
    """
    noise_at_full_price = math.sqrt(_ROUNDS * column_count) / (mu * unit_count)
    if noise_at_full_price / math.sqrt(_LARGEST_SHARE) > _USELESS_NOISE:
        return 0.0
    return min((noise_at_full_price / _WANTED_NOISE) ** 2, _LARGEST_SHARE)


def private_knots(
    key: jax.Array, columns: Sequence[np.ndarray], units: Units, mu: float
) -> np.ndarray:
    """Estimates the quantiles of each column, with mu-GDP for each unit.

    Args:
      key: for the noise.
      columns: each holds a number or NaN for every row.
      units: whose each row is.
      mu: the budget of all rounds and columns together.

    Returns:
      Quantiles at evenly spaced ranks, of shape (columns, KNOTS). They are zeros for a column in
      which no numbers stand out from the noise.
    """
    # A row with k numbers adds 1 / sqrt(k) to at most k bins, so its norm is at most 1.
    counts = np.sum([~np.isnan(column) for column in columns], axis=0)
    weights = units.weights((counts > 0).astype(float)) / np.sqrt(np.maximum(counts, 1))
    round_mu = mu / math.sqrt(_ROUNDS)
    histograms = [_Histogram(1 / round_mu) for _ in columns]
    for round_key in jax.random.split(key, _ROUNDS):
        totals = [h.count(column, weights) for h, column in zip(histograms, columns, strict=True)]
        released = noise.release(round_key, np.stack(totals), round_mu)
        for histogram, noisy in zip(histograms, released, strict=True):
            histogram.update(noisy)
    return np.stack([histogram.knots() for histogram in histograms])


class _Histogram:
    """One column's histogram. Only `count` sees the data: its state follows from noisy counts."""

    def __init__(self, stddev: float) -> None:
        self._stddev = stddev
        self._edges = _FIRST_EDGES
        self._masses = np.zeros(0)
        self._zoomed: np.ndarray | None = None  # the first part of each bin that was just cut up

    def count(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the exact counts of this round's bins, in a shape that no row can change."""
        known = ~np.isnan(values)
        bins = np.searchsorted(self._edges[1:-1], values[known], side="right")
        totals = np.bincount(bins, weights[known], len(self._edges) - 1)
        if self._zoomed is None:
            return totals
        parts = np.zeros((_ZOOMED_BINS, _PARTS))
        parts[: len(self._zoomed)] = totals[self._zoomed[:, None] + np.arange(_PARTS)]
        return parts.ravel()

    def update(self, noisy: np.ndarray) -> None:
        """Takes in the noisy counts of this round, and chooses the bins of the next."""
        if self._zoomed is None:
            self._masses = np.where(noisy > _FIRST_THRESHOLD * self._stddev, noisy, 0)
        else:
            for start, parts in zip(self._zoomed, noisy.reshape(-1, _PARTS), strict=False):
                masses = self._masses[start : start + _PARTS]
                masses[:] = self._shared_out(masses.sum(), parts)
        self._zoom()

    def _shared_out(self, mass: float, noisy: np.ndarray) -> np.ndarray:
        """Parts that stand out keep their counts, and the others share what is left."""
        clear = noisy > _LATER_THRESHOLD * self._stddev
        rest = max(mass - noisy[clear].sum(), 0) / max((~clear).sum(), 1)
        parts = np.where(clear, noisy, rest)
        return parts * mass / parts.sum()

    def _zoom(self) -> None:
        """Cuts each of the fullest bins into equal parts."""
        fullest = np.argsort(-self._masses, kind="stable")[:_ZOOMED_BINS]
        chosen = np.sort(fullest[self._masses[fullest] > _FIRST_THRESHOLD * self._stddev])
        pieces = np.ones(len(self._masses), int)
        pieces[chosen] = _PARTS
        widths = np.diff(self._edges) / pieces
        starts = np.cumsum(pieces) - pieces
        parent = np.repeat(np.arange(len(pieces)), pieces)
        lefts = self._edges[parent] + widths[parent] * (np.arange(len(parent)) - starts[parent])
        self._edges = np.append(lefts, self._edges[-1])
        self._masses = (self._masses / pieces)[parent]
        self._zoomed = starts[chosen]

    def knots(self) -> np.ndarray:
        """Returns the quantiles of the histogram as it stands."""
        if not self._masses.any():
            return np.zeros(KNOTS)
        below = np.append(0, np.cumsum(self._masses)) / self._masses.sum()
        # Not the very ends, which one bin of pure noise would drag far out.
        return np.interp((np.arange(KNOTS) + 0.5) / KNOTS, below, self._edges)

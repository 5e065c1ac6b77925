"""The private mean and the private whitening of rows whose usual length is 1."""

import math
from typing import NamedTuple

import jax
import numpy as np
from scipy import linalg

from dpshift.margin.budget import BudgetPart
from dpshift.margin.rows import row_blocks, squared_lengths, sum_rows
from dpshift.privacy.units import Units

_MEAN_CLIP = 1.25
_COUNTER = 0.1  # a constant column, whose sum is the total weight after clipping
_WIDEST_MOMENT = 4096  # with more columns than this, the second moment is sketched
_SKETCH, _SKETCH_PASSES = 32, 3


class Whitening(NamedTuple):
    """A linear map that removes the share `shrinkage` of each of the orthonormal `directions`."""

    directions: np.ndarray
    shrinkage: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ self.directions * self.shrinkage) @ self.directions.T


def private_mean(part: BudgetPart, head: np.ndarray, units: Units) -> np.ndarray:
    """Returns the noisy mean of the rows `head`, with each unit's contribution clipped."""
    weights = units.weights(np.sqrt(squared_lengths(head) / _MEAN_CLIP**2 + _COUNTER**2))
    sums = sum_rows(head, weights[:, None]) / _MEAN_CLIP
    noisy = part.release(np.append(sums, _COUNTER * weights.sum()))
    # The total weight is noisy too. Believe it as far as it beats the guess that none is clipped.
    trust = 1 / (1 + (0.2 * units.count * _COUNTER * part.mu) ** -2)
    total = max(trust * noisy[-1] / _COUNTER + (1 - trust) * units.count, units.count / 10)
    return denoised(noisy[:-1], part.mu) * _MEAN_CLIP / total


def denoised(noisy: np.ndarray, mu: float) -> np.ndarray:
    """Reduces noise of deviation 1/mu in a vector, by James-Stein shrinkage.

    Entries that stand out of the noise are kept. The others shrink towards their common mean.
    """
    usual = np.abs(noisy - np.median(noisy)) * mu < math.sqrt(2 * math.log(len(noisy))) + 0.5
    if usual.sum() < 4:
        return noisy
    centre = noisy[usual].mean()
    kept = max(1 - (usual.sum() - 3) / np.sum(((noisy[usual] - centre) * mu) ** 2), 0)
    return np.where(usual, centre + kept * (noisy - centre), noisy)


def private_whitening(
    part: BudgetPart, head: np.ndarray, units: Units, aim: float
) -> tuple[Whitening, float]:
    """Finds the rows' leading directions, and a map that shrinks their variances to `aim`.

    Returns the map and the variance that it shrinks to. That is above `aim` where noise hides
    the smaller directions.
    """
    weights = units.weights(squared_lengths(head))[:, None]
    spectrum = _whole_spectrum if head.shape[1] <= _WIDEST_MOMENT else _sketched_spectrum
    values, directions, floor = spectrum(part, head, weights, aim * units.count)
    shrinkage = 1 - np.sqrt(floor / values)
    whitening = Whitening(directions.astype(np.float32), shrinkage.astype(np.float32))
    return whitening, floor / units.count


def _eigenpairs_above(noisy: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues above `floor`, and their vectors, of a nearly symmetric matrix."""
    symmetric = ((noisy + noisy.T) / 2).astype(np.float32)
    return linalg.eigh(symmetric, subset_by_value=(floor, np.inf), driver="evr")


def _whole_spectrum(
    part: BudgetPart, head: np.ndarray, weights: np.ndarray, aim: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the noisy second moment's eigenpairs above a floor, and that floor."""
    width = head.shape[1]
    moment = np.zeros((width, width))
    for start in range(0, len(head), 2048):
        block = head[start : start + 2048] * np.sqrt(weights[start : start + 2048])
        moment += block.T @ block
    floor = max(aim, math.sqrt(2 * width) / part.mu)  # pure noise has eigenvalues up to there
    return *_eigenpairs_above(part.release(moment), floor), floor


def _sketched_spectrum(
    part: BudgetPart, head: np.ndarray, weights: np.ndarray, aim: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """`_whole_spectrum` by noisy subspace iteration, for a second moment too large to hold."""
    start_key, passes_key = jax.random.split(part.key)
    passes = BudgetPart(passes_key, part.mu).split(_SKETCH_PASSES)
    image = np.asarray(jax.random.normal(start_key, (head.shape[1], _SKETCH)), np.float64)
    for one_pass in passes:
        basis = np.linalg.qr(image)[0]
        sketch = np.vstack([head[rows] @ basis for rows in row_blocks(head)])
        image = one_pass.release(sum_rows(head, sketch * weights))
    inner = basis.T @ image
    floor = max(aim, math.sqrt(head.shape[1]) / one_pass.mu, np.abs(np.diag(inner)).min())
    values, vectors = _eigenpairs_above(inner, floor)
    return values, basis @ vectors, floor

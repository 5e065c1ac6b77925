"""A private mean and the private leading directions of rows whose usual length is 1."""

import math
from typing import NamedTuple

import jax
import numpy as np
from scipy import linalg

from dpshift.margin.budget import Part
from dpshift.margin.rows import row_blocks, squared_lengths, sum_rows
from dpshift.privacy.units import Units

_MEAN_CLIP = 1.25
_COUNTER = 0.1  # a constant column, whose sum is the total weight after clipping
_WIDEST_MOMENT = 4096
_SKETCH, _SKETCH_PASSES = 32, 3


class Whitening(NamedTuple):
    """Takes a share, `shrinkage`, off each of the orthonormal `directions`."""

    directions: np.ndarray
    shrinkage: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows - (rows @ self.directions * self.shrinkage) @ self.directions.T


def private_mean(part: Part, head: np.ndarray, units: Units) -> np.ndarray:
    weights = units.weights(np.sqrt(squared_lengths(head) / _MEAN_CLIP**2 + _COUNTER**2))
    sums = sum_rows(head, weights[:, None]) / _MEAN_CLIP
    noisy = part.release(np.append(sums, _COUNTER * weights.sum()))
    # The total weight is noisy too. Believe it as far as it beats the guess that none is clipped.
    trust = 1 / (1 + (0.2 * units.count * _COUNTER * part.mu) ** -2)
    total = max(trust * noisy[-1] / _COUNTER + (1 - trust) * units.count, units.count / 10)
    return denoised(noisy[:-1], part.mu) * _MEAN_CLIP / total


def denoised(noisy: np.ndarray, mu: float) -> np.ndarray:
    """Keeps what stands out of noise 1/mu, and shrinks the rest together, as James and Stein do."""
    usual = np.abs(noisy - np.median(noisy)) * mu < math.sqrt(2 * math.log(len(noisy))) + 0.5
    if usual.sum() < 4:
        return noisy
    centre = noisy[usual].mean()
    kept = max(1 - (usual.sum() - 3) / np.sum(((noisy[usual] - centre) * mu) ** 2), 0)
    return np.where(usual, centre + kept * (noisy - centre), noisy)


def private_whitening(
    part: Part, head: np.ndarray, units: Units, aim: float
) -> tuple[Whitening, float]:
    """Shrinks variances to `aim`, or as far as noise lets them be seen. Also returns that level."""
    weights = units.weights(squared_lengths(head))[:, None]
    spectrum = _whole_spectrum if head.shape[1] <= _WIDEST_MOMENT else _sketched_spectrum
    values, directions, floor = spectrum(part, head, weights, aim * units.count)
    shrinkage = 1 - np.sqrt(floor / values)
    whitening = Whitening(directions.astype(np.float32), shrinkage.astype(np.float32))
    return whitening, floor / units.count


def _above(noisy: np.ndarray, floor: float) -> tuple[np.ndarray, np.ndarray]:
    symmetric = ((noisy + noisy.T) / 2).astype(np.float32)
    return linalg.eigh(symmetric, subset_by_value=(floor, np.inf), driver="evr")


def _whole_spectrum(
    part: Part, head: np.ndarray, weights: np.ndarray, aim: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The eigenpairs of the noisy second moment that lie above a floor, and that floor."""
    width = head.shape[1]
    moment = np.zeros((width, width))
    for start in range(0, len(head), 2048):
        block = head[start : start + 2048] * np.sqrt(weights[start : start + 2048])
        moment += block.T @ block
    floor = max(aim, math.sqrt(2 * width) / part.mu)  # pure noise has eigenvalues up to there
    return *_above(part.release(moment), floor), floor


def _sketched_spectrum(
    part: Part, head: np.ndarray, weights: np.ndarray, aim: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The same by noisy subspace iteration, where the second moment is too large to hold."""
    start_key, passes_key = jax.random.split(part.key)
    passes = Part(passes_key, part.mu).split(_SKETCH_PASSES)
    image = np.asarray(jax.random.normal(start_key, (head.shape[1], _SKETCH)), np.float64)
    for one_pass in passes:
        basis = np.linalg.qr(image)[0]
        sketch = np.vstack([head[rows] @ basis for rows in row_blocks(head)])
        image = one_pass.release(sum_rows(head, sketch * weights))
    inner = basis.T @ image
    floor = max(aim, math.sqrt(head.shape[1]) / one_pass.mu, np.abs(np.diag(inner)).min())
    values, vectors = _above(inner, floor)
    return values, basis @ vectors, floor

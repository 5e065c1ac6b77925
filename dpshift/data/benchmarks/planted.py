"""Synthetic sparse rows with a known margin, in any dimension."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

_SIGNAL, _CLUTTER = 16, 32
LEAST_DIMENSION = _SIGNAL + _CLUTTER


class Planted(NamedTuple):
    """Rows and labels, with a unit `separator` that gives all but the outliers the margin."""

    x: sparse.csr_array
    y: np.ndarray
    separator: np.ndarray


def planted(rng: np.random.Generator, rows: int, dim: int, margin: float, outliers: int) -> Planted:
    """Draws rows of unit length, of which the first `outliers` have the wrong label.

    The separator lies in the first 16 features. The rest of a row's length is random signs of one
    size: on those 16, at right angles to the separator, so that rescaling features cannot widen the
    margin; and on one feature from each of 32 equal bands, which fills the whole dimension.
    """
    separator = np.zeros(dim)
    separator[:_SIGNAL] = 1 / np.sqrt(_SIGNAL)
    sides = rng.choice([-1, 1], rows)
    bands = np.linspace(_SIGNAL, dim, _CLUTTER + 1).astype(int)
    places = rng.integers(bands[:-1], bands[1:], (rows, _CLUTTER))
    balanced = rng.permuted(np.tile([1, -1], (rows, _SIGNAL // 2)), axis=1)
    signs = np.hstack([balanced, rng.choice([-1, 1], places.shape)])
    values = signs * np.sqrt((1 - margin**2) / LEAST_DIMENSION)
    values[:, :_SIGNAL] += margin * np.outer(sides, separator[:_SIGNAL])
    places = np.hstack([np.tile(np.arange(_SIGNAL), (rows, 1)), places])
    starts = np.arange(rows + 1) * LEAST_DIMENSION
    x = sparse.csr_array((values.astype(np.float32).ravel(), places.ravel(), starts), (rows, dim))
    return Planted(x, ((sides > 0) ^ (np.arange(rows) < outliers)).astype(np.int32), separator)

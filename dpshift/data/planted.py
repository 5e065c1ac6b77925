"""Sparse rows with a known margin, in any dimension."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

_SIGNAL, _CLUTTER = 16, 32
LEAST_DIMENSION = _SIGNAL + _CLUTTER


class Planted(NamedTuple):
    """`separator` has norm 1, and gives every row but the outliers exactly the margin."""

    x: sparse.csr_array
    y: np.ndarray
    separator: np.ndarray


def planted(rng: np.random.Generator, rows: int, dim: int, margin: float, outliers: int) -> Planted:
    """Unit rows, of which the first `outliers` have the wrong label.

    The first 16 features carry the class. The rest of a row's length is random signs on 32 of the
    other features, one from each of 32 equal bands, so the rows spread over the whole dimension.
    """
    separator = np.zeros(dim)
    separator[:_SIGNAL] = np.resize([1, -1], _SIGNAL) / np.sqrt(_SIGNAL)
    sides = rng.choice([-1, 1], rows)
    bands = np.linspace(_SIGNAL, dim, _CLUTTER + 1).astype(int)
    places = rng.integers(bands[:-1], bands[1:], (rows, _CLUTTER))
    clutter = rng.choice([-1, 1], places.shape) * np.sqrt((1 - margin**2) / _CLUTTER)
    values = np.hstack([margin * np.outer(sides, separator[:_SIGNAL]), clutter]).astype(np.float32)
    places = np.hstack([np.tile(np.arange(_SIGNAL), (rows, 1)), places])
    starts = np.arange(rows + 1) * LEAST_DIMENSION
    x = sparse.csr_array((values.ravel(), places.ravel(), starts), (rows, dim))
    return Planted(x, ((sides > 0) ^ (np.arange(rows) < outliers)).astype(np.int32), separator)

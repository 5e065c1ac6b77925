"""Histograms that change smoothly with their values."""

import numpy as np


def interpolated_counts(places: np.ndarray, amounts: np.ndarray, size: int) -> np.ndarray:
    """A histogram that splits each amount between the two bins beside its place."""
    places = np.clip(places, 0, size - 1)
    lower = np.minimum(places.astype(np.intp), size - 2)
    above = amounts * (places - lower)
    return np.bincount(lower, amounts - above, size) + np.bincount(lower + 1, above, size)

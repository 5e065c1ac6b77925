"""Subpopulation shift for any two-class images: stripes that predict the label only in training.

The stripes play the part of Waterbirds' backgrounds. A row's group is 2 * label + attribute.
"""

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.dataset import Split
from dpshift.shifts.images import check_images

# The share of each training class that carries the other class's stripes. Severity 0 is no shift.
MINORITY_SHARES = {0: 0.5, 1: 0.4, 2: 0.3, 3: 0.2, 4: 0.1, 5: 0.05}
ATTRIBUTES = ("horizontal stripes", "vertical stripes")


def paint(images: np.ndarray, attributes: np.ndarray, strength: float) -> np.ndarray:
    """Blends horizontal (0) or vertical (1) stripes into each image, with opacity `strength`."""
    height, width = images.shape[1:3]
    stripes = np.indices((height, width)) // max(min(height, width) // 8, 1) % 2
    overlay = np.round(strength * 255 * stripes).astype(np.uint8)[..., None]
    dimmed = np.floor(np.arange(256) * (1 - strength)).astype(np.uint8)
    return dimmed[images] + overlay[attributes]


def correlated(rng: np.random.Generator, split: Split, share: float, strength: float) -> Split:
    """Keeps every row, so that severity does not change the amount of data."""
    attributes = split.y.copy()
    for label in (0, 1):
        rows = rng.permutation(np.flatnonzero(split.y == label))
        attributes[rows[: round(share * len(rows))]] = 1 - label
    return _painted(split, attributes, strength)


def balanced(rng: np.random.Generator, split: Split, strength: float) -> Split:
    """Four equal groups: as many rows of each class, each shown with both attributes."""
    by_class = [np.flatnonzero(split.y == label) for label in (0, 1)]
    size = min(map(len, by_class))
    if size == 0:
        raise DpshiftError("the test rows hold only one of the two classes; use more of them")
    rows = np.concatenate([rng.choice(members, size, replace=False) for members in by_class])
    kept, attributes = split.take(np.tile(rows, 2)), np.repeat([0, 1], len(rows))
    return _painted(kept, attributes, strength)


def _painted(split: Split, attributes: np.ndarray, strength: float) -> Split:
    check_images(split.x)
    x = lazy.transformed(split.x, lambda images, rows: paint(images, attributes[rows], strength))
    return Split(x, split.y, 2 * split.y + attributes, split.units)

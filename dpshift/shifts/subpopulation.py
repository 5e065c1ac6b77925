"""Subpopulation shift: an attribute that predicts a two-class label in training, but not in test.

A row's group is 2 * label + attribute, and a row whose attribute differs from its label is in the
minority. Data that has an attribute is resampled. Other images get stripes as their attribute,
which play the part of Waterbirds' backgrounds.
"""

from collections.abc import Iterable

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.dataset import Split
from dpshift.shifts import check_images

# The minority's share of each training class, by severity. Severity 0 is no shift.
MINORITY_SHARES = {0: 0.5, 1: 0.4, 2: 0.3, 3: 0.2, 4: 0.1, 5: 0.05}
ATTRIBUTES = ("horizontal stripes", "vertical stripes")
STEP = 20  # every minority share of a multiple of this many rows is a whole number


def class_sizes(groups: np.ndarray, shares: Iterable[float]) -> list[int]:
    """Returns the largest size of each class at which the rows allow all of the minority `shares`.

    Holding these sizes fixed keeps severity from being confounded with the amount of data.
    """
    counts, shares, sizes = np.bincount(groups, minlength=4), list(shares), []
    for majority, minority in ((counts[0], counts[1]), (counts[3], counts[2])):
        size = int(min(minority / max(shares), majority / (1 - min(shares))) + 1e-9)
        sizes.append(size - size % STEP if size >= STEP else size)
    return sizes


def rows_at_minority_share(
    rng: np.random.Generator, groups: np.ndarray, share: float, sizes: list[int]
) -> np.ndarray:
    """Returns the numbers of random rows that give the classes these `sizes` and minority `share`.

    Under one seed, two shares keep as many of the same rows as they can.
    """
    few = [round(share * size) for size in sizes]
    return _some_of_each(rng, groups, [sizes[0] - few[0], few[0], few[1], sizes[1] - few[1]])


def rows_of_equal_groups(rng: np.random.Generator, groups: np.ndarray) -> np.ndarray:
    """Returns the numbers of random rows, as many of each group as the smallest has."""
    return _some_of_each(rng, groups, [int(np.bincount(groups, minlength=4).min())] * 4)


def _some_of_each(rng: np.random.Generator, groups: np.ndarray, counts: list[int]) -> np.ndarray:
    kept = [rng.permutation(np.flatnonzero(groups == group))[:n] for group, n in enumerate(counts)]
    return np.sort(np.concatenate(kept))


def striped_training_set(
    rng: np.random.Generator, split: Split, share: float, strength: float
) -> Split:
    """Paints every row, and gives a random `share` of each class the other class's stripes."""
    attributes = split.y.copy()
    for label in (0, 1):
        rows = rng.permutation(np.flatnonzero(split.y == label))
        attributes[rows[: round(share * len(rows))]] = 1 - label
    return _painted(split, attributes, strength)


def striped_test_set(rng: np.random.Generator, split: Split, strength: float) -> Split:
    """Makes four equal groups: as many rows of each class, each shown with both stripes."""
    by_class = [np.flatnonzero(split.y == label) for label in (0, 1)]
    size = min(map(len, by_class))
    if size == 0:
        raise DpshiftError("the test rows hold only one of the two classes; use more of them")
    rows = np.concatenate([rng.choice(members, size, replace=False) for members in by_class])
    kept, attributes = split.take(np.tile(rows, 2)), np.repeat([0, 1], len(rows))
    return _painted(kept, attributes, strength)


def paint_stripes(images: np.ndarray, attributes: np.ndarray, strength: float) -> np.ndarray:
    """Blends horizontal (0) or vertical (1) stripes into each image, with opacity `strength`."""
    height, width = images.shape[1:3]
    stripes = np.indices((height, width)) // max(min(height, width) // 8, 1) % 2
    overlay = np.round(strength * 255 * stripes).astype(np.uint8)[..., None]
    dimmed = np.floor(np.arange(256) * (1 - strength)).astype(np.uint8)
    return dimmed[images] + overlay[attributes]


def _painted(split: Split, attributes: np.ndarray, strength: float) -> Split:
    check_images(split.x)
    x = lazy.transformed(
        split.x, lambda images, rows: paint_stripes(images, attributes[rows], strength)
    )
    return Split(x, split.y, 2 * split.y + attributes, split.units)

"""Subpopulation shift by choosing rows, where two classes each come with two attributes.

A row's cell is 2 * label + attribute. An attribute that differs from the label is the minority.
"""

from collections.abc import Iterable

import numpy as np

STEP = 20  # every minority share is a whole number of twentieths


def class_sizes(cells: np.ndarray, shares: Iterable[float]) -> list[int]:
    """The most rows of each class with which every one of the shares can be had."""
    counts, shares, sizes = np.bincount(cells, minlength=4), list(shares), []
    for majority, minority in ((counts[0], counts[1]), (counts[3], counts[2])):
        size = int(min(minority / max(shares), majority / (1 - min(shares))) + 1e-9)
        sizes.append(size - size % STEP if size >= STEP else size)
    return sizes


def skewed(
    rng: np.random.Generator, cells: np.ndarray, share: float, sizes: list[int]
) -> np.ndarray:
    """The numbers of the kept rows. Under one seed, two shares keep as many alike as can be."""
    few = [round(share * size) for size in sizes]
    return _some_of_each(rng, cells, [sizes[0] - few[0], few[0], few[1], sizes[1] - few[1]])


def equalised(rng: np.random.Generator, cells: np.ndarray) -> np.ndarray:
    return _some_of_each(rng, cells, [int(np.bincount(cells, minlength=4).min())] * 4)


def _some_of_each(rng: np.random.Generator, cells: np.ndarray, counts: list[int]) -> np.ndarray:
    kept = [rng.permutation(np.flatnonzero(cells == cell))[:n] for cell, n in enumerate(counts)]
    return np.sort(np.concatenate(kept))

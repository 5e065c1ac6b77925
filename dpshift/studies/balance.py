"""What the balanced methods balance: the groups, or the classes where there are no groups."""

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.dataset import NO_GROUP, Dataset, Split
from dpshift.privacy.units import Units


def cells(dataset: Dataset, split: Split) -> np.ndarray:
    """Numbered from 0 with no gap. Of several ways of grouping, the first counts."""
    if split.groups is None and dataset.is_regression:
        raise DpshiftError(f"{dataset} has no groups or classes to balance; set data.groups")
    numbers = split.y if split.groups is None else split.groups.reshape(len(split), -1)[:, 0]
    # A few rows of no group would otherwise set the sampling rate of all.
    largest = np.bincount(numbers[numbers != NO_GROUP], minlength=1).argmax()
    return np.unique(np.where(numbers == NO_GROUP, largest, numbers), return_inverse=True)[1]


def sizes(dataset: Dataset, persons: Units | None = None) -> tuple[float, ...]:
    """In rows, or in `persons`, each of whom counts in a group by the share of their rows."""
    numbers = cells(dataset, dataset.train)
    if persons is None:
        return tuple(np.bincount(numbers).tolist())
    return tuple(np.bincount(numbers, persons.counted(1)).round(6).clip(1).tolist())


def evened(rng: np.random.Generator, dataset: Dataset, split: Split) -> Split:
    """About as many rows, with small groups repeated and large ones thinned."""
    numbers = cells(dataset, split)
    members = [rng.permutation(np.flatnonzero(numbers == cell)) for cell in np.unique(numbers)]
    kept = [np.resize(rows, len(split) // len(members)) for rows in members]
    return split.take(np.sort(np.concatenate(kept)))

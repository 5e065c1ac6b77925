"""Label shift: test sets that keep a random 10-100% of each class."""

from typing import NamedTuple

import numpy as np

from dpshift.shifts import SEVERITIES


class Imbalance(NamedTuple):
    """One imbalanced test set.

    Attributes:
      rows: the numbers of the kept rows.
      distance: the total variation between its class shares and the original ones.
    """

    rows: np.ndarray
    distance: float


def draw_imbalance(rng: np.random.Generator, labels: np.ndarray) -> Imbalance:
    """Keeps a uniformly random 10-100% of each class's rows."""
    classes, counts = np.unique(labels, return_counts=True)
    kept = np.ceil(rng.uniform(0.1, 1, len(classes)) * counts).astype(int)
    rows = [
        rng.choice(np.flatnonzero(labels == c), size, replace=False)
        for c, size in zip(classes, kept, strict=True)
    ]
    distance = np.abs(kept / kept.sum() - counts / counts.sum()).sum() / 2
    return Imbalance(np.sort(np.concatenate(rows)), float(distance))


def imbalances_by_severity(
    rng: np.random.Generator, labels: np.ndarray, draws: int
) -> dict[int, list[Imbalance]]:
    """Returns `draws` imbalanced sets for each severity.

    All are drawn alike and ranked by distance. Severity 1 gets the nearest fifth, 5 the farthest.
    """
    ranked = [draw_imbalance(rng, labels) for _ in range(len(SEVERITIES) * draws)]
    ranked.sort(key=lambda draw: draw.distance)
    return {s: ranked[(s - 1) * draws : s * draws] for s in SEVERITIES}

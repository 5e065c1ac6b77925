"""Margin against the number of outliers removed, on pairs of a dataset's classes."""

import functools
import re
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.margin.outliers import attained_margins, trimmed_separators
from dpshift.studies.margin import tasks
from dpshift.studies.metrics import Row
from dpshift.studies.runs import PlannedStudy, Run
from dpshift.studies.seeding import rng_for

DEFAULTS = {
    "pairs": ("0-1", "3-5", "6-8"),
    "shares": (0.0, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3),
}
ABOUT = (
    "How wide a margin is left once some training rows are set aside as outliers. The outliers are "
    "the rows that a separator, found by local search, scores worst. Rows have unit length, and "
    "each image first loses its own mean. Nothing here is private."
)


def plan(dataset: Dataset, config: ConfigDict) -> PlannedStudy:
    settings, pairs = config.margin.outliers, {}
    for share in settings.shares:
        checks.number("margin.outliers.shares", share, at_least=0, below=0.5)
    for pair in settings.pairs:
        if not (match := re.fullmatch(r"(\d+)-(?!\1$)(\d+)", pair)):
            raise DpshiftError(
                f"margin.outliers.pairs takes two different classes each, as in 0-1,3-5, not {pair}"
            )
        task = tasks.two_classes(dataset, tuple(map(int, match.groups())), "margin.outliers.pairs")
        pairs[" against ".join(task.class_names)] = task
    runs = [
        Run(name, len(task.train), functools.partial(_run, name, task, seed, settings.shares))
        for name, task in pairs.items()
        for seed in (None, *config.seeds)
    ]
    largest = max(len(task.train) for task in pairs.values())
    return PlannedStudy(runs, "linear", "; ".join(pairs), largest, ABOUT)


def _run(
    name: str,
    task: Dataset,
    seed: int | None,
    shares: tuple[float, ...],
    on_share: Callable[[float], None],
) -> list[Row]:
    """With a seed the labels are shuffled, which shows the margin that dimension alone gives."""
    y = task.train.y if seed is None else rng_for(seed, name, "shuffle").permutation(task.train.y)
    z = tasks.features(task.train.x) * (2 * y - 1).astype(np.float32)[:, None]
    removed = sorted({round(share * len(z)) for share in shares})
    separators = trimmed_separators(z, removed).astype(float)
    margins = attained_margins(z, separators, removed).diagonal()
    accuracies = np.mean((separators @ tasks.features(task.test.x).T > 0) == task.test.y, axis=1)
    method = "true_labels" if seed is None else "shuffled_labels"
    run = {"scenario": name, "method": method, "seed": seed, "epsilon": np.inf}
    rows = [run | {"split": "train", "metric": "features", "value": z.shape[1], "count": len(z)}]
    for count, margin, accuracy in zip(removed, margins, accuracies, strict=True):
        point = run | {"group": str(count)}
        rows += [
            point
            | {"split": "train", "metric": "margin", "value": margin, "count": len(z) - count},
            point
            | {"split": "test", "metric": "accuracy", "value": accuracy, "count": len(task.test)},
        ]
    return rows

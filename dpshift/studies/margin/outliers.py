"""The margin that is left on pairs of classes once outliers are removed. It is not private."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.margin.model import LinearModel
from dpshift.studies.base import PlannedRun, PlannedStudy, Row, rng_for
from dpshift.studies.margin import learners, tasks

DEFAULTS = {
    "pairs": ("0-1", "3-5", "6-8"),
    "shares": (0.0, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3),
}
ABOUT = (
    "How wide a margin is left once some training rows are set aside as outliers. The outliers are "
    "the rows that a separator, found by local search, scores worst. Rows have unit length, and "
    "each image first loses its own mean. Nothing here is private."
)
_STEPS = 400
_MOMENTUM = 0.9
# The penalty on the weights' squared length, for each row, at the first step and the last.
_PENALTIES = (1e-1, 1e-9)


def plan(dataset: Dataset, config: ConfigDict) -> PlannedStudy:
    """Plans a run for each pair of classes, and one more with shuffled labels for each seed."""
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
        PlannedRun(
            name, len(task.train), functools.partial(_run, name, task, seed, settings.shares)
        )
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
    """Measures one pair. A seed shuffles the labels, to show what dimension alone gives."""
    y = task.train.y if seed is None else rng_for(seed, name, "shuffle").permutation(task.train.y)
    z = tasks.unit_rows(task.train.x) * (2 * y - 1).astype(np.float32)[:, None]
    removed = sorted({round(share * len(z)) for share in shares})
    separators = trimmed_separators(z, removed).astype(float)
    margins = attained_margins(z, separators, removed).diagonal()
    scores = LinearModel.of_hyperplanes(separators).scores(tasks.unit_rows(task.test.x))
    accuracies = [learners.measure("accuracy", column, task.test.y) for column in scores.T]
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


def trimmed_separators(z: np.ndarray, removed: Sequence[int]) -> np.ndarray:
    """Returns, for each count in `removed`, a separator with a wide margin on all other rows.

    Finding the best rows to remove is NP-hard, so this is a local search. It descends the squared
    hinge loss of the kept rows, chosen anew at every step, while the penalty on the weights fades
    and the problem tends to the hard-margin one. The widest margin met on the way is returned.
    """
    # In the rows' eigenbasis the loss's curvature has a diagonal bound, which sets each step.
    curvatures, basis = np.linalg.eigh(z.T @ z)
    curvatures = curvatures.clip(0) + 1e-7 * curvatures.max()  # rounding may have lowered them
    rotated, columns = z @ basis, np.arange(len(removed))
    w = previous = best = np.zeros((len(removed), z.shape[1]), z.dtype)
    widest = np.full(len(removed), -np.inf)
    for penalty in (len(z) * np.geomspace(*_PENALTIES, _STEPS)).tolist():
        ahead = w + _MOMENTUM * (w - previous)
        scores = ahead @ rotated.T
        lowest_kept = np.sort(scores, axis=1)[columns, removed]
        if ahead.any():
            margins = lowest_kept / np.linalg.norm(ahead, axis=1)
            best = np.where((margins > widest)[:, None], ahead, best)
            widest = np.maximum(margins, widest)
        slack = (1 - scores).clip(0) * (scores >= lowest_kept[:, None])
        w, previous = ahead + (slack @ rotated - penalty * ahead) / (curvatures + penalty), w
    found = best @ basis.T
    # One count's separator may serve another better, and then margins never fall as rows go.
    return found[attained_margins(z, found, removed).argmax(axis=0)]


def attained_margins(z: np.ndarray, separators: np.ndarray, removed: Sequence[int]) -> np.ndarray:
    """Returns (separators, counts) margins: each separator's, without that many worst rows.

    `z` is rows times their labels. A margin is 0 where a kept row is still on the wrong side.
    """
    lengths = np.linalg.norm(separators, axis=1, keepdims=True)
    margins = separators @ z.T / np.maximum(lengths, np.finfo(separators.dtype).tiny)
    return np.partition(margins, removed, axis=1)[:, removed].clip(0)

"""Accuracy, overall and by group."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dpshift.data.dataset import Split

Row = dict[str, Any]


def correctness(outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
    """1 or 0 for each row; NaN where the model diverged, which must not pass for a score."""
    return np.where(np.isfinite(outputs).all(axis=1), outputs.argmax(axis=1) == y, np.nan)


def group_summaries(accuracies: np.ndarray, train_counts: np.ndarray) -> dict[str, float]:
    """Three "mean" accuracies under their own names. An empty group (NaN) is never skipped."""
    return {
        "train_weighted_accuracy": float(accuracies @ train_counts / train_counts.sum()),
        "group_mean_accuracy": float(accuracies.mean()),
        "worst_group_accuracy": float(accuracies.min()),
    }


def accuracy_rows(
    correct: np.ndarray, groups: np.ndarray | None, names: Sequence[str], train: Split
) -> list[Row]:
    """One row a measurement. Group measurements need named groups in `train` as well."""
    rows = [{"metric": "accuracy", "value": float(correct.mean()), "count": len(correct)}]
    if groups is None or train.groups is None or not names:
        return rows
    counts = np.bincount(groups, minlength=len(names))
    with np.errstate(invalid="ignore"):
        accuracies = np.bincount(groups, correct, len(names)) / counts
    summaries = group_summaries(accuracies, np.bincount(train.groups, minlength=len(names)))
    rows += [{"metric": m, "value": v, "count": len(correct)} for m, v in summaries.items()]
    return rows + [
        {"metric": "group_accuracy", "group": name, "value": float(value), "count": int(count)}
        for name, value, count in zip(names, accuracies, counts, strict=True)
    ]

"""A model's scores, overall and by group. An undefined score is NaN, and is never skipped.

Each metric takes a model's `outputs`, with one row for each example, and the labels `y`.

Accuracy, balanced accuracy and AUC are computed here for speed, and tested against scikit-learn. A
study computes each thousands of times, and on 450 rows scikit-learn takes over twenty times as
long.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special, stats
from sklearn.metrics import mean_squared_error

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset, Split
from dpshift.studies.base import Row

OVER_GROUPS = {
    "train_weighted": "train-weighted",
    "group_mean": "group mean",
    "worst_group": "worst-group",
}
RAREST = ("rarest_class_rows", "rarest_class_rows_in_a_group")
_CONFIDENCE_BINS = 15
NOISY_SCORE = "noisy_score"  # the stored score by which a private search chooses


def accuracy(outputs: np.ndarray, y: np.ndarray) -> float:
    """The share of rows whose highest output is their label's."""
    return float(np.mean(outputs.argmax(axis=1) == y))


def balanced_accuracy(outputs: np.ndarray, y: np.ndarray) -> float:
    """The mean of the accuracies within each class that occurs."""
    classes = np.unique(y, return_inverse=True)[1]
    return float(np.mean(np.bincount(classes, outputs.argmax(axis=1) == y) / np.bincount(classes)))


def auc(outputs: np.ndarray, y: np.ndarray) -> float:
    """The chance that a positive outranks a negative; a tie counts as a half.

    It is NaN unless both classes occur.
    """
    positives, ranks = int(y.sum()), stats.rankdata(outputs[:, 1] - outputs[:, 0])
    above = ranks @ y - positives * (positives + 1) / 2
    return float(above / (positives * (len(y) - positives) or np.nan))


def calibration_error(outputs: np.ndarray, y: np.ndarray) -> float:
    """The expected distance of the likeliest class's probability from its rate of being right."""
    confidence = special.softmax(outputs, axis=1).max(axis=1)
    bins = np.ceil(confidence * _CONFIDENCE_BINS).astype(int)
    excess = np.bincount(bins, confidence - (outputs.argmax(axis=1) == y))
    return float(np.abs(excess).sum() / len(y))


def pearson_r(outputs: np.ndarray, y: np.ndarray) -> float:
    """The correlation of a regression's predictions with its targets; NaN if either is constant."""
    pair = np.stack([outputs[:, 0], y]).astype(float)
    # A constant that went through a network may differ in its last digits.
    if (np.ptp(pair, axis=1) <= 2.0**-21 * np.abs(pair).max(axis=1)).any():
        return math.nan
    return float(stats.pearsonr(*pair).statistic)


def squared_error(outputs: np.ndarray, y: np.ndarray) -> float:
    """The mean squared error of a regression."""
    return float(mean_squared_error(y, outputs[:, 0]))


class Metric(NamedTuple):
    """One way to score a model.

    Attributes:
      label: its name in a report.
      compute: a function of the outputs and the labels.
      classes: the numbers of classes that it suits; regression has 0.
      is_loss: whether lower is better.
    """

    label: str
    compute: Callable[[np.ndarray, np.ndarray], float]
    classes: range
    is_loss: bool = False


METRICS = {
    "accuracy": Metric("accuracy", accuracy, range(2, 2**31)),
    "balanced_accuracy": Metric("balanced accuracy", balanced_accuracy, range(2, 2**31)),
    "auc": Metric("AUC", auc, range(2, 3)),
    "calibration_error": Metric(
        "calibration error", calibration_error, range(2, 2**31), is_loss=True
    ),
    "pearson_r": Metric("Pearson r", pearson_r, range(1)),
    "mse": Metric("mean squared error", squared_error, range(1), is_loss=True),
}
# Each score that a verdict can use, with its metric and its name in words.
SCORES = {name: (name, metric.label) for name, metric in METRICS.items()} | {
    f"{kind}_{name}": (name, f"{words} {metric.label}")
    for kind, words in OVER_GROUPS.items()
    for name, metric in METRICS.items()
    if kind != "train_weighted"  # it undoes the shift
}


def base_of(score: str) -> str:
    """The metric behind a score: "auc" for both "auc" and "worst_group_auc"."""
    return SCORES[score][0]


def label_of(score: str) -> str:
    """A score's name in words."""
    return SCORES[score][1]


def is_loss(score: str) -> bool:
    """Whether lower is better for a score."""
    return METRICS[base_of(score)].is_loss


def chosen_metrics(wanted: Sequence[str], dataset: Dataset, verdict: str = "") -> tuple[str, ...]:
    """The metrics to store: those `wanted` or all that suit the task, and the verdict's."""
    needed = [base_of(checks.one_of("verdict_metric", verdict, SCORES))] if verdict else []
    suited = [
        name for name, metric in METRICS.items() if len(dataset.class_names) in metric.classes
    ]
    for name in (*wanted, *needed):
        if checks.one_of("metric", name, METRICS) not in suited:
            raise DpshiftError(
                f"{name} does not suit this task; choose metrics from {', '.join(suited)}"
            )
    if wanted and METRICS[wanted[0]].is_loss:
        raise DpshiftError(
            f"the first of metrics must rise with quality; put {suited[0]} before {wanted[0]}"
        )
    return tuple(dict.fromkeys((*(wanted or suited), *needed)))


def measure(name: str, outputs: np.ndarray, y: np.ndarray) -> float:
    """Computes one metric. It is NaN if there are no rows, or if the model diverged."""
    is_defined = len(y) and np.isfinite(outputs).all()
    return METRICS[name].compute(outputs.astype(float), y) if is_defined else math.nan


def measurements(
    metrics: Sequence[str], outputs: np.ndarray, split: Split, groups: Sequence[str], train: Split
) -> list[Row]:
    """Scores `outputs` on a split, overall and by group, and returns one row for each score.

    `groups` names the numbers in `split.groups`, and `train` gives the groups' training sizes.
    """
    members = [] if split.groups is None else [split.in_group(g) for g in range(len(groups))]
    train_counts = np.array([train.in_group(g).sum() for g in range(len(members))])
    rows: list[Row] = []
    for name in metrics:
        values = np.array([measure(name, outputs[kept], split.y[kept]) for kept in members])
        overall = {name: measure(name, outputs, split.y)}
        overall |= group_summaries(values, train_counts, name) if members else {}
        rows += [{"metric": m, "value": value, "count": len(split)} for m, value in overall.items()]
        rows += [
            {"metric": f"group_{name}", "group": group, "value": value, "count": int(kept.sum())}
            for group, value, kept in zip(groups, values, members, strict=False)
        ]
    return rows


def group_summaries(
    values: np.ndarray, train_counts: np.ndarray, name: str = "accuracy"
) -> dict[str, float]:
    """Summarises each group's score as a mean, a worst case and, for accuracy, a weighted mean."""
    summaries = {
        f"group_mean_{name}": float(values.mean()),
        f"worst_group_{name}": float(values.max() if METRICS[name].is_loss else values.min()),
    }
    if name == "accuracy" and train_counts.any():
        return {
            "train_weighted_accuracy": float(values @ train_counts / train_counts.sum())
        } | summaries
    return summaries


def rarest_classes(split: Split, groups: Sequence[str]) -> list[Row]:
    """Rows that give the size of the smallest class, overall and within any group.

    A score that averages over classes cannot be more precise than one row of that class.
    """
    members = [split.in_group(group) for group in range(len(groups))]
    labels = ([split.y], [split.y[kept] for kept in members if kept.any()])
    return [
        {
            "metric": name,
            "value": min(np.unique_counts(y).counts.min() for y in parts),
            "count": len(split),
        }
        for name, parts in zip(RAREST, labels, strict=True)
        if parts
    ]

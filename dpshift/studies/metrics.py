"""A model's scores, overall and by group. An undefined score is NaN, and is never skipped."""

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


def accuracy(outputs: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean(outputs.argmax(axis=1) == y))


def balanced_accuracy(outputs: np.ndarray, y: np.ndarray) -> float:
    """Over the classes that occur."""
    classes = np.unique(y, return_inverse=True)[1]
    return float(np.mean(np.bincount(classes, outputs.argmax(axis=1) == y) / np.bincount(classes)))


def aucs(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The chance that a positive outranks a negative, for each row of scores.

    Ties count as a half, and without both classes it is NaN.
    """
    positives = int(y.sum())
    above = stats.rankdata(scores, axis=-1) @ y - positives * (positives + 1) / 2
    return above / (positives * (len(y) - positives) or np.nan)


def auc(outputs: np.ndarray, y: np.ndarray) -> float:
    return float(aucs(outputs[:, 1] - outputs[:, 0], y))


def calibration_error(outputs: np.ndarray, y: np.ndarray) -> float:
    """The expected distance of the likeliest class's probability from its rate of being right."""
    confidence = special.softmax(outputs, axis=1).max(axis=1)
    bins = np.ceil(confidence * _CONFIDENCE_BINS).astype(int)
    excess = np.bincount(bins, confidence - (outputs.argmax(axis=1) == y))
    return float(np.abs(excess).sum() / len(y))


def pearson_r(outputs: np.ndarray, y: np.ndarray) -> float:
    pair = np.stack([outputs[:, 0], y]).astype(float)
    # A constant that went through a network may differ in its last digits.
    if (np.ptp(pair, axis=1) <= 2.0**-21 * np.abs(pair).max(axis=1)).any():
        return math.nan
    return float(stats.pearsonr(*pair).statistic)


def squared_error(outputs: np.ndarray, y: np.ndarray) -> float:
    return float(mean_squared_error(y, outputs[:, 0]))


class Metric(NamedTuple):
    """`classes` holds the numbers of classes that it suits, where regression has none."""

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
    return SCORES[score][0]


def label_of(score: str) -> str:
    return SCORES[score][1]


def is_loss(score: str) -> bool:
    return METRICS[base_of(score)].is_loss


def chosen_metrics(wanted: Sequence[str], dataset: Dataset, verdict: str = "") -> tuple[str, ...]:
    """By default all that suit the task. The verdict's own is always among them."""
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
    """NaN without rows, and where the model diverged, which must not pass for a score."""
    is_defined = len(y) and np.isfinite(outputs).all()
    return METRICS[name].compute(outputs.astype(float), y) if is_defined else math.nan


def group_summaries(
    values: np.ndarray, train_counts: np.ndarray, name: str = "accuracy"
) -> dict[str, float]:
    """The "means" over groups, each under its own name."""
    summaries = {
        f"group_mean_{name}": float(values.mean()),
        f"worst_group_{name}": float(values.max() if METRICS[name].is_loss else values.min()),
    }
    if name == "accuracy" and train_counts.any():
        return {
            "train_weighted_accuracy": float(values @ train_counts / train_counts.sum())
        } | summaries
    return summaries


def measurements(
    metrics: Sequence[str], outputs: np.ndarray, split: Split, groups: Sequence[str], train: Split
) -> list[Row]:
    """One row a measurement. `groups` names the numbers in `split.groups`."""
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


def rarest_classes(split: Split, groups: Sequence[str]) -> list[Row]:
    """How few rows a score over classes can rest on, which bounds how sharp a finding can be."""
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


NOISY_SCORE = "noisy_score"

"""A model's scores, overall and by group. An undefined score is NaN, and is never skipped.

Each metric takes a model's `outputs`, with one row for each example, the labels `y`, and the
`Subsets` of those rows. It gives the score of the whole set and of each half, in one pass.
"""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset, Split
from dpshift.studies import halves
from dpshift.studies.base import OwnMetric, Row
from dpshift.studies.halves import Subsets

OVER_GROUPS = {
    "train_weighted": "train-weighted",
    "group_mean": "group mean",
    "worst_group": "worst-group",
}
RAREST = ("rarest_class_rows", "rarest_class_rows_in_a_group")
_CONFIDENCE_BINS = 15
NOISY_SCORE = "noisy_score"  # the stored score by which a private search chooses
# What the `metric` column holds beside scores.
FACTS = (*RAREST, NOISY_SCORE, "steps", "diverged", "margin", "projection_dim")
_OVER_GROUPS = re.compile(f"(?:({'|'.join(OVER_GROUPS)}|group)_)?(.*)")
Compute = Callable[[np.ndarray, np.ndarray, Subsets], np.ndarray]


def _is_right(outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
    # NumPy is slow along a short last axis.
    return (outputs[:, 1] > outputs[:, 0] if outputs.shape[1] == 2 else outputs.argmax(axis=1)) == y


def accuracy(outputs: np.ndarray, y: np.ndarray, subsets: Subsets) -> np.ndarray:
    """The share of rows whose highest output is their label's."""
    return subsets.mean(_is_right(outputs, y))


def balanced_accuracy(outputs: np.ndarray, y: np.ndarray, subsets: Subsets) -> np.ndarray:
    """The mean of the accuracies within each class that occurs."""
    by_class = (y, outputs.shape[1])
    hits, sizes = (
        subsets.sums(_is_right(outputs, y), *by_class),
        subsets.sums(None, *by_class),
    )
    return (hits / np.maximum(sizes, 1)).sum(axis=1) / (sizes > 0).sum(axis=1)


def auc(outputs: np.ndarray, y: np.ndarray, subsets: Subsets) -> np.ndarray:
    """The chance that a positive outranks a negative; a tie counts as a half.

    It is NaN unless both classes occur. A half's score is to first order, as in DeLong's test.
    """
    if y.min() == y.max():
        return subsets.sizes * math.nan
    margins = outputs[:, 1] - outputs[:, 0]
    order, ranks = np.argsort(margins), np.empty(len(y), int)
    ranks[order] = np.cumsum(np.diff(margins[order], prepend=margins[order[0]]) > 0)
    tied = np.bincount(2 * ranks + y, minlength=2 * len(y)).reshape(-1, 2)
    below = (tied.cumsum(axis=0) - tied / 2).ravel()[2 * ranks + 1 - y]  # rows of the other class
    sizes = subsets.sums(None, y, 2)
    lost, won = (subsets.sums(below, y, 2) / sizes / sizes[0, ::-1]).T
    return won - (lost - lost[0])


def calibration_error(outputs: np.ndarray, y: np.ndarray, subsets: Subsets) -> np.ndarray:
    """The expected distance of the likeliest class's probability from its rate of being right."""
    by_class = np.ascontiguousarray(outputs.T)
    confidence = 1 / np.exp(by_class - by_class.max(axis=0)).sum(axis=0)
    bins = np.ceil(confidence * _CONFIDENCE_BINS).astype(int)
    excess = subsets.sums(confidence - (_is_right(outputs, y)), bins, _CONFIDENCE_BINS + 1)
    return np.abs(excess).sum(axis=1) / subsets.sizes


def pearson_r(outputs: np.ndarray, y: np.ndarray, subsets: Subsets) -> np.ndarray:
    """The correlation of a regression's predictions with its targets; NaN if either is constant."""
    pair = np.stack([outputs[:, 0], y]).astype(float)
    # A constant that went through a network may differ in its last digits.
    if (np.ptp(pair, axis=1) <= 2.0**-21 * np.abs(pair).max(axis=1)).any():
        return subsets.sizes * math.nan
    a, b = pair - pair.mean(axis=1, keepdims=True)

    def covariance(u: np.ndarray, v: np.ndarray) -> np.ndarray:
        return subsets.mean(u * v) - subsets.mean(u) * subsets.mean(v)

    return np.clip(covariance(a, b) / np.sqrt(covariance(a, a) * covariance(b, b)), -1, 1)


def squared_error(outputs: np.ndarray, y: np.ndarray, subsets: Subsets) -> np.ndarray:
    """The mean squared error of a regression."""
    return subsets.mean(np.square(outputs[:, 0] - y))


class Metric(NamedTuple):
    """One way to score a model.

    Attributes:
      label: its name in a report.
      compute: a function of the outputs, the labels and their subsets; None for a user's metric.
      classes: the numbers of classes that it suits; regression has 0.
      is_loss: whether lower is better.
      limits: the least and the most that it can be.
    """

    label: str
    compute: Compute | None
    classes: range
    is_loss: bool = False
    limits: tuple[float, float] = (0, 1)


METRICS = {
    "accuracy": Metric("accuracy", accuracy, range(2, 2**31)),
    "balanced_accuracy": Metric("balanced accuracy", balanced_accuracy, range(2, 2**31)),
    "auc": Metric("AUC", auc, range(2, 3)),
    "calibration_error": Metric(
        "calibration error", calibration_error, range(2, 2**31), is_loss=True
    ),
    "pearson_r": Metric("Pearson r", pearson_r, range(1), limits=(-1, 1)),
    "mse": Metric("mean squared error", squared_error, range(1), True, (0, math.inf)),
}


def _parts(score: str) -> tuple[str | None, str]:
    found = _OVER_GROUPS.fullmatch(score)
    assert found
    return found[1], found[2]


def base_of(score: str) -> str:
    """The metric behind a score: "auc" for both "auc" and "worst_group_auc"."""
    return _parts(score)[1]


def metric_of(score: str) -> Metric:
    """The metric behind a score. A user's is known by its name alone, as in scikit-learn."""
    name = base_of(score)
    is_loss = name.endswith(("loss", "error"))
    own = Metric(name.replace("_", " "), None, range(2**31), is_loss, (-math.inf, math.inf))
    return METRICS.get(name, own)


def label_of(score: str) -> str:
    """A score's name in words."""
    return f"{OVER_GROUPS.get(_parts(score)[0] or '', '')} {metric_of(score).label}".strip()


def is_loss(score: str) -> bool:
    """Whether lower is better for a score."""
    return metric_of(score).is_loss


def limits_of_a_difference(score: str) -> tuple[float, float]:
    """The least and the most by which two models can differ in a score."""
    least, most = metric_of(score).limits
    return least - most, most - least


def scores_of(names: Sequence[str]) -> list[str]:
    """The scores of these metrics that can judge. One weighted as in training undoes the shift."""
    return [prefix + name for prefix in ("", "group_mean_", "worst_group_") for name in names]


def own_name(metric: OwnMetric) -> str:
    """The name under which a user's metric is stored, which is that of its function."""
    name = getattr(metric, "__name__", "").lower()
    is_taken = name in (*METRICS, *FACTS) or name != base_of(name)
    if is_taken or not re.fullmatch("[a-z][a-z0-9_]*", name):
        raise DpshiftError(
            f"a metric is stored under its function's name, and {name or metric!r} cannot serve; "
            "define it with def, under a name of its own such as top_2_accuracy"
        )
    return name


def chosen_metrics(
    wanted: Sequence[str], dataset: Dataset, verdict: str = "", own: Collection[str] = ()
) -> tuple[str, ...]:
    """The metrics to store: those `wanted` or all that suit the task, and the verdict's."""
    known = [*METRICS, *own]
    needed = (
        [base_of(checks.one_of("verdict_metric", verdict, scores_of(known)))] if verdict else []
    )
    suited = [name for name in known if len(dataset.class_names) in metric_of(name).classes]
    for name in (*wanted, *needed):
        if checks.one_of("metric", name, known) not in suited:
            raise DpshiftError(
                f"{name} does not suit this task; choose metrics from {', '.join(suited)}"
            )
    if wanted and is_loss(wanted[0]):
        raise DpshiftError(
            f"the first of metrics must rise with quality; put {suited[0]} before {wanted[0]}"
        )
    return tuple(dict.fromkeys((*(wanted or suited), *needed)))


def measure(name: str, outputs: np.ndarray, y: np.ndarray) -> float:
    """Computes one metric. It is NaN if there are no rows, or if the model diverged."""
    whole = Subsets(np.zeros(len(y), int))
    return float(_scores(computed_by(name, {}), outputs.astype(float), y, whole)[0])


def computed_by(name: str, own: Mapping[str, OwnMetric]) -> Compute:
    """The function of a shipped metric, or one that calls the user's on every subset."""

    def on_each(outputs: np.ndarray, y: np.ndarray, subsets: Subsets) -> np.ndarray:
        found = np.full(len(subsets.sizes), math.nan)
        for number, kept in enumerate(subsets):
            try:
                found[number] = own[name](outputs[kept], y[kept]) if kept.any() else math.nan
            except Exception as error:  # the user's own code can raise anything
                if not number:  # a half may lack what the metric needs, such as a class
                    raise DpshiftError(
                        f"the metric {name} failed on {len(y)} rows ({error!r}); it must take "
                        "(outputs, labels) and return one number, or NaN where it is undefined"
                    ) from error
        return found

    return metric_of(name).compute or on_each


def _scores(compute: Compute, outputs: np.ndarray, y: np.ndarray, subsets: Subsets) -> np.ndarray:
    if not (len(y) and np.isfinite(outputs).all()):
        return subsets.sizes * math.nan
    with np.errstate(invalid="ignore", divide="ignore"):
        return compute(outputs, y, subsets)


class Scorer:
    """Scores any number of models on one split, overall and by group.

    Args:
      metrics: the function of each metric, by its name.
      split: the rows to score.
      groups: names the numbers in `split.groups`.
      train: gives the groups' training sizes.
      blocks: each row's block, or None to store no halves.
    """

    def __init__(
        self,
        metrics: Mapping[str, Compute],
        split: Split,
        groups: Sequence[str],
        train: Split,
        blocks: np.ndarray | None = None,
    ) -> None:
        self._metrics, self._y, self._has_halves = metrics, split.y, blocks is not None
        blocks = np.zeros(len(split), int) if blocks is None else blocks
        numbers = range(0 if split.groups is None else len(groups))
        self._whole = Subsets(blocks)
        members = {groups[g]: np.flatnonzero(split.in_group(g)) for g in numbers}
        self._groups = [(name, kept, Subsets(blocks[kept])) for name, kept in members.items()]
        self._train_counts = np.array([train.in_group(g).sum() for g in numbers])

    def __call__(self, outputs: np.ndarray, *, by_group: bool = True) -> list[Row]:
        """One row of results for each score; without `by_group`, none for a single group."""
        rows, outputs = [], outputs.astype(float)
        parts = [
            (outputs.take(kept, 0), self._y[kept], subsets) for _, kept, subsets in self._groups
        ]
        for name, compute in self._metrics.items():
            scores = np.array([_scores(compute, *part) for part in parts])
            overall = {name: _scores(compute, outputs, self._y, self._whole)}
            overall |= group_summaries(scores, self._train_counts, name) if parts else {}
            rows += [self._row(score, found, len(self._y)) for score, found in overall.items()]
            if by_group:
                rows += [
                    self._row(f"group_{name}", found, len(kept)) | {"group": group}
                    for (group, kept, _), found in zip(self._groups, scores, strict=True)
                ]
        return rows

    def _row(self, score: str, found: np.ndarray, count: int) -> Row:
        text = halves.as_text(found) if self._has_halves else ""
        return {"metric": score, "value": float(found[0]), "count": count, "halves": text}


def group_summaries(
    values: np.ndarray, train_counts: np.ndarray, name: str = "accuracy"
) -> dict[str, np.ndarray]:
    """Summarises groups, the first axis, as a mean, a worst case and a weighted accuracy."""
    summaries = {
        f"group_mean_{name}": values.mean(axis=0),
        f"worst_group_{name}": values.max(axis=0) if is_loss(name) else values.min(axis=0),
    }
    if name == "accuracy" and train_counts.any():
        return {"train_weighted_accuracy": train_counts @ values / train_counts.sum()} | summaries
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

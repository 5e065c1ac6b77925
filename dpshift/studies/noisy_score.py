"""The private form of a verdict metric, by which a private search chooses its winner."""

import math

import jax
import numpy as np
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.data.dataset import NO_GROUP
from dpshift.privacy import scores
from dpshift.privacy.units import Units
from dpshift.studies import metrics, persons
from dpshift.studies.scenario import Scenario

METRIC = "noisy_score"


def check(config: ConfigDict, scenario: Scenario, score: str) -> None:
    dataset = scenario.dataset
    assert dataset.validation
    if metrics.base_of(score) == "calibration_error":
        raise DpshiftError(
            f"{score} has no private form; choose another verdict_metric, or set tuning=free"
        )
    if persons.protected(config, dataset.train).person and dataset.validation.units is None:
        raise DpshiftError(
            f"{dataset}: private tuning by person needs the validation rows' units too; add them"
        )


def measure(
    key: jax.Array,
    config: ConfigDict,
    scenario: Scenario,
    score: str,
    outputs: np.ndarray,
    mu: float,
) -> float:
    """Of a model's `outputs` on the validation rows. It is mu-GDP, and higher is better.

    A group or class that noise hides is left out; with none left the score is NaN.
    """
    held, name = scenario.dataset.validation, metrics.base_of(score)
    assert held
    units, rows = persons.protected(config, held).units, np.arange(len(held))
    cells, count = np.zeros(len(held), int), 1
    if score != name and held.groups is not None:
        # A row counts once in each way of grouping, and shares its weight among them.
        groups = held.groups.reshape(len(held), -1)
        rows, ways = np.nonzero(groups != NO_GROUP)
        cells, count = groups[rows, ways], len(scenario.group_names)
        units = Units(units.count, units.per_row(np.arange(units.count))[rows])
    outputs, y = outputs[rows].astype(float), held.y[rows]

    with np.errstate(all="ignore"):  # a warning would tell of one row
        if name == "auc":
            values = scores.noisy_aucs(
                key, outputs[:, 1] - outputs[:, 0], y, units, mu, cells, count
            )
        elif name == "balanced_accuracy":
            classes = outputs.shape[1]
            by_class = (cells * classes + y, count * classes)
            means = scores.noisy_mean(key, outputs.argmax(axis=1) == y, units, mu, *by_class)
            values = np.array([_summary(row) for row in means.reshape(count, classes)])
        else:
            where = (cells, count) if count > 1 else ()
            values = scores.noisy_mean(key, _merits(name, outputs, y), units, mu, *where)
    return _summary(np.atleast_1d(values), is_worst=score.startswith("worst_group"))


def _merits(name: str, outputs: np.ndarray, y: np.ndarray) -> np.ndarray:
    """An error has no bound, so regression is scored by one that falls with it."""
    if name == "accuracy":
        return outputs.argmax(axis=1) == y
    return 1 / (1 + np.square(outputs[:, 0] - y))


def _summary(values: np.ndarray, *, is_worst: bool = False) -> float:
    if not len(seen := values[~np.isnan(values)]):
        return math.nan
    return float(seen.min() if is_worst else seen.mean())

"""Private tuning: a private method's grid as one search, whose epsilon covers the choice too.

The trials, the budget of their scores and the rule for the winner are those of `privacy.search`.
Its loop is not used, since a study's trials are stacked, shared among workers and stored as rows.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.data.dataset import NO_GROUP
from dpshift.privacy import scores
from dpshift.privacy.plan import Plan
from dpshift.privacy.search import Search
from dpshift.privacy.units import Units
from dpshift.studies import inputs, metrics
from dpshift.studies.base import Scenario, rng_for
from dpshift.studies.shift.grid import GridPoint, Trial
from dpshift.studies.shift.methods import known

TUNINGS = ("free", "private")


def trials(config: ConfigDict, points: Sequence[GridPoint], seed: int) -> list[GridPoint]:
    """Replaces each private method's grid, at each noise level, by the trials of a search."""
    contests = collections.defaultdict(list)
    for point in points:
        contests[point.method, point.level].append(point)
    searches = {
        (method, level): _search(level[0], tuple(point.nominal_plan for point in rivals))
        for (method, level), rivals in contests.items()
        if known(config)[method].role == "private"
    }
    found = []
    for (method, level), rivals in contests.items():
        if search := searches.get((method, level)):
            drawn = search.trials(rng_for(seed, method, *level, "trials"))
            found += [
                rivals[place]._replace(
                    nominal_plan=search.plans[place], trial=Trial(number, search)
                )
                for number, place in enumerate(drawn)
            ]
        elif method == "noise_only" and (search := searches.get(("sl", level))):
            found += [_as_noisy_as(search, point) for point in rivals]
        else:
            found += rivals
    return found


@functools.lru_cache(maxsize=256)
def _search(target_epsilon: float | None, plans: tuple[Plan, ...]) -> Search:
    return Search.for_epsilon(target_epsilon, plans) if target_epsilon else Search(plans)


def _as_noisy_as(search: Search, control: GridPoint) -> GridPoint:
    """Gives the noise-only control the search's noise, which is more than one run's would be."""
    for plan in search.plans:
        if plan.batch_size == control.nominal_plan.batch_size:
            nominal_plan = dataclasses.replace(
                control.nominal_plan, noise_multiplier=plan.noise_multiplier
            )
            return control._replace(nominal_plan=nominal_plan)
    return control


def check_noisy_score(config: ConfigDict, scenario: Scenario, score: str) -> None:
    """Refuses a score or a dataset for which `measure_noisy_score` would have no guarantee."""
    dataset = scenario.dataset
    assert dataset.validation
    if (name := metrics.base_of(score)) == "calibration_error" or name not in metrics.METRICS:
        raise DpshiftError(
            f"{score} has no private form; choose another verdict_metric, or set tuning=free"
        )
    if inputs.protected(config, dataset.train).person and dataset.validation.units is None:
        raise DpshiftError(
            f"{dataset}: private tuning by person needs the validation rows' units too; add them"
        )


def measure_noisy_score(
    key: jax.Array,
    config: ConfigDict,
    scenario: Scenario,
    score: str,
    outputs: np.ndarray,
    mu: float,
) -> float:
    """The private form of `score`, from a model's `outputs` on the validation rows.

    It is `mu`-GDP for each protected unit, and higher is better. A group or class that the noise
    hides is left out; with none left the score is NaN.
    """
    held, name = scenario.dataset.validation, metrics.base_of(score)
    assert held
    units, rows = inputs.protected(config, held).units, np.arange(len(held))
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
    """A value from 0 to 1 for each row. An error has no bound, so regression uses 1 / (1 + e²)."""
    if name == "accuracy":
        return outputs.argmax(axis=1) == y
    return 1 / (1 + np.square(outputs[:, 0] - y))


def _summary(values: np.ndarray, *, is_worst: bool = False) -> float:
    if not len(seen := values[~np.isnan(values)]):
        return math.nan
    return float(seen.min() if is_worst else seen.mean())

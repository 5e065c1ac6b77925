"""Choosing among a grid's settings. A run's variants and checkpoints follow the run."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.studies import metrics
from dpshift.studies.shift.methods import SETTINGS

SELECTIONS = ("validation", "oracle")
CONTEST = ["scenario", "trained_by", "target_epsilon", "sigma"]
_TEST_SET = ["shift", "severity"]
_STRENGTH = ["clip_norm", "batch_size"]


def check_selection(way: str, tuning: str) -> None:
    if (way, tuning) == ("oracle", "private"):
        raise DpshiftError(
            "oracle selection reads test rows, which private tuning's epsilon does not cover; "
            "use selection=validation"
        )


def with_keys(table: pd.DataFrame) -> pd.DataFrame:
    """With the columns of `CONTEST` and `SETTINGS`, where -1 stands for none."""
    names = {name: name.partition("+")[0] for name in table.method.unique()}
    keys = {
        "trained_by": table.method.map(names),
        # Each batch size needs another sigma to meet one target.
        "sigma": table.noise_multiplier.where(table.target_epsilon.isna()).fillna(-1),
    }
    filled = {name: table[name].fillna(-1) for name in (*SETTINGS, "target_epsilon")}
    return table.assign(**keys, **filled)


def selected(table: pd.DataFrame, metric: str, way: str = "validation") -> pd.DataFrame:
    """The rows of each method's best settings, at each noise level and for each training set.

    "validation" reads no test score. "oracle" chooses anew on each test set, by that set's own
    score, and keeps the training and validation rows of every winner.
    """
    table = _without_lost_trials(table)
    keyed, point = with_keys(table), CONTEST + SETTINGS
    own = keyed[keyed.method == keyed.trained_by]
    scores = own[own.split == "validation"]
    unlike = _unlike_sl(scores, metric)
    own = own[~_keys(own, point).isin(unlike)] if unlike else own
    if way == "validation":
        beaten = _points(scores) - _winners(own[own.split == "validation"], metric, CONTEST)
        return table[~_keys(keyed, point).isin(beaten) | table.trial.notna()] if beaten else table
    winners = _winners(own[own.split == "test"], metric, _TEST_SET + CONTEST)
    won_here = _keys(keyed.fillna({"severity": -1}), _TEST_SET + point).isin(winners)
    won_somewhere = _keys(keyed, point).isin({winner[len(_TEST_SET) :] for winner in winners})
    return table[np.where(table.split == "test", won_here, won_somewhere)]


def _without_lost_trials(table: pd.DataFrame) -> pd.DataFrame:
    """Each seed's private search keeps its best noisy score, and reads nothing else."""
    if not (is_score := table.metric == metrics.NOISY_SCORE).any():
        return table
    keyed, search = with_keys(table).fillna({"trial": -1}), [*CONTEST, "seed"]
    ranked = keyed[is_score].sort_values(["value", "trial"], ascending=[False, True])
    lost = ranked[ranked.duplicated(search)]
    return table[~_keys(keyed, [*search, "trial"]).isin(_keys(lost, [*search, "trial"]))]


def _keys(rows: pd.DataFrame, columns: list[str]) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(rows[columns])


def _points(rows: pd.DataFrame) -> set[tuple]:
    return set(_keys(rows.drop_duplicates(CONTEST + SETTINGS), CONTEST + SETTINGS))


def _unlike_sl(scores: pd.DataFrame, metric: str) -> set[tuple]:
    """The points of a control that do not have the clip norm and batch size that SL chose.

    Left to choose those, a control would tune its own noise or clipping away. With no such SL run
    at its level, it keeps its most noise or its tightest clipping.
    """
    columns, unlike = CONTEST + SETTINGS, set()
    chosen = pd.DataFrame(_winners(scores[scores.method == "sl"], metric, CONTEST), columns=columns)
    controls = scores[scores.method.isin(["clip_only", "noise_only"])].drop_duplicates(columns)
    for (scenario, name, target, sigma), points in controls.groupby(CONTEST):
        twins = chosen[chosen.scenario == scenario]
        if name == "noise_only":
            twins = twins[(twins.target_epsilon == target) & (twins.sigma == sigma)]
            strength = points.noise_multiplier * points.clip_norm / points.batch_size
        else:
            twins = twins.sort_values(["sigma", "target_epsilon"], ascending=[True, False])[:1]
            strength = -points.clip_norm
        alike = _keys(points, _STRENGTH).isin(_keys(twins, _STRENGTH))
        unlike |= _points(points[~alike if alike.any() else strength < strength.max()])
    return unlike


def _winners(scores: pd.DataFrame, metric: str, contest: list[str]) -> set[tuple]:
    """Settings are ranked by their mean over the seeds that all rivals have finished.

    One whose score is undefined on any seed comes last. Where that is so for all, as when a group
    has no rows here, the score over all rows decides.
    """
    names = list(dict.fromkeys((metric, metrics.base_of(metric))))
    sign, winners = -1 if metrics.is_loss(metric) else 1, set()
    scores = scores[scores.metric.isin(names)]
    for key, runs in scores.groupby(contest, sort=False):
        points: dict[tuple, dict[str, dict[int, float]]] = {}
        for *point, name, seed, value in runs[[*SETTINGS, "metric", "seed", "value"]].to_numpy():
            points.setdefault(tuple(point), {}).setdefault(name, {})[seed] = sign * value
        common = set.intersection(*(set(values[names[-1]]) for values in points.values()))
        ranks = {
            point: [_mean(values.get(name, {}), common) for name in names]
            for point, values in points.items()
        }
        winners.add((*key, *max(ranks, key=ranks.__getitem__)))
    return winners


def _mean(by_seed: dict[int, float], seeds: set[int]) -> float:
    """Merged folders may share no seed, and then each setting has its own."""
    if not by_seed or np.isnan(list(by_seed.values())).any():
        return -np.inf
    return float(np.mean([by_seed[seed] for seed in sorted(seeds or by_seed)]))


@dataclasses.dataclass(frozen=True)
class Results:
    """A study's measurements, one a row, and the record that `config.json` holds."""

    table: pd.DataFrame
    record: dict[str, Any]

    @property
    def study(self) -> str:
        return self.record["config"]["study"]

    @property
    def verdict_metric(self) -> str:
        """The score that chooses among settings, and judges robustness."""
        return self.record.get("verdict_metric", self.record.get("metric", "accuracy"))

    @property
    def metric(self) -> str:
        """The one in a report's tables, which is over all rows and rises with quality."""
        if metrics.is_loss(self.verdict_metric):
            return self.record.get("metric", "accuracy")
        return metrics.base_of(self.verdict_metric)

    @property
    def selection(self) -> str:
        return self.record["config"].get("selection", "validation")

    @property
    def tuning(self) -> str:
        return self.record["config"].get("tuning", "free")

    @functools.cached_property
    def validated(self) -> pd.DataFrame:
        """The rows of each method's best settings on the validation rows."""
        return selected(self.table, self.verdict_metric)

    @functools.cached_property
    def selected(self) -> pd.DataFrame:
        """The same, or under oracle selection those that are best on each test set."""
        if self.selection == "validation":
            return self.validated
        return selected(self.table, self.verdict_metric, self.selection)

    def judged(self, verdict_metric: str | None = None, way: str | None = None) -> "Results":
        """The same measurements under another `verdict_metric` or `selection`."""
        if self.study == "margin":
            return self
        record = self.record
        if verdict_metric is not None:
            stored = [name for name in metrics.SCORES if name in set(self.table.metric.unique())]
            record = record | {
                "verdict_metric": checks.one_of("stored metric", verdict_metric, stored)
            }
        if way is not None:
            chosen = {"selection": checks.one_of("selection", way, SELECTIONS)}
            check_selection(way, self.tuning)
            record = record | {"config": record["config"] | chosen}
        return Results(self.table, record)

    @property
    def is_complete(self) -> bool:
        return is_complete(self.record)


def is_complete(record: dict[str, Any]) -> bool:
    return record["runs_done"] == record["runs_planned"]

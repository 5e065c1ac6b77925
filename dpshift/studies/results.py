"""A study's results, and the choice of each method's best settings from its grid."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.search import best_trial
from dpshift.studies import metrics
from dpshift.studies.shift.methods import SETTINGS

EQUAL_WITHIN = 0.02
FIRST_SEEDS = 8  # of a study that adds seeds; these choose every method's settings
SELECTIONS = ("validation", "oracle")
# Settings compete with those of the same training set, method and noise level.
CONTEST = ["scenario", "trained_by", "target_epsilon", "sigma"]
_TEST_SET = ["shift", "severity"]
_STRENGTH = ["clip_norm", "batch_size"]


@dataclasses.dataclass(frozen=True)
class Results:
    """The measurements of a study, as `run_study` and `load_results` return them.

    Attributes:
      table: a DataFrame with one measurement a row, for every run and setting. It is what
        `results.csv` holds.
      record: the config, the data's fingerprint and the environment, as `config.json` holds them.

    Example:
      >>> import dpshift
      >>> config = {"study": "label", "methods": "sl", "seeds": 0, "data.train_examples": 200}
      >>> config |= {"train.epochs": 8, "sl.batch_size": 180, "sl.epsilons": 4}
      >>> results = dpshift.run_study(config | {"sl.learning_rate": (1e-6, 0.5), "shift.draws": 1})
      >>> results.table.learning_rate.unique().tolist()
      [1e-06, 0.5]
      >>> results.selected.learning_rate.unique().tolist()
      [0.5]
      >>> results.judged("balanced_accuracy").verdict_metric
      'balanced_accuracy'
    """

    table: pd.DataFrame
    record: dict[str, Any]

    @property
    def study(self) -> str:
        """The kind of study, such as "label"."""
        return self.record["config"]["study"]

    @property
    def verdict_metric(self) -> str:
        """The score that chooses among settings and judges robustness."""
        return self.record.get("verdict_metric", self.record.get("metric", "accuracy"))

    @property
    def metric(self) -> str:
        """The metric in a report's tables. It is over all rows, and higher is better."""
        if metrics.is_loss(self.verdict_metric):
            return self.record.get("metric", "accuracy")
        return metrics.base_of(self.verdict_metric)

    @functools.cached_property
    def metric_names(self) -> list[str]:
        """The names of the stored metrics."""
        names = self.table.metric[self.table.split == "test"].unique()
        return list(dict.fromkeys(metrics.base_of(n) for n in names if n not in metrics.FACTS))

    @property
    def seeds(self) -> list[int]:
        """The seeds that have run."""
        return sorted(self.table.seed.dropna().unique().tolist())

    @property
    def equal_within(self) -> float:
        """The margin within which a method is called equal to ERM. It is fixed before any run."""
        return self.record["config"].get("equal_within", EQUAL_WITHIN)

    @property
    def selection(self) -> str:
        """How `selected` chooses among settings: "validation" or "oracle"."""
        return self.record["config"].get("selection", "validation")

    @property
    def tuning(self) -> str:
        """Whether epsilon covers the choice among settings, "private", or does not, "free"."""
        return self.record["config"].get("tuning", "free")

    @functools.cached_property
    def validated(self) -> pd.DataFrame:
        """The rows of `table` for each method's best settings on the validation rows."""
        return selected(self.table, self.verdict_metric, "validation", self._choosing_seeds)

    @functools.cached_property
    def selected(self) -> pd.DataFrame:
        """The same as `validated`, or under oracle selection the best on each test set."""
        if self.selection == "validation":
            return self.validated
        return selected(self.table, self.verdict_metric, self.selection)

    @property
    def _choosing_seeds(self) -> list[int]:
        return self.seeds if self.record["config"]["seeds"] else self.seeds[:FIRST_SEEDS]

    def judged(self, verdict_metric: str | None = None, way: str | None = None) -> "Results":
        """Returns the same measurements, with settings selected in another way.

        Args:
          verdict_metric: a stored score, such as "worst_group_auc"; by default the present one.
          way: "validation" or "oracle"; by default the present one.

        Returns:
          New `Results` with the same table. Those of a margin study come back unchanged.

        Raises:
          DpshiftError: if the score was not stored, or "oracle" is asked of privately tuned runs.
        """
        if self.study == "margin":
            return self
        record = self.record
        if verdict_metric is not None:
            names = set(self.table.metric.unique())
            stored = [name for name in metrics.scores_of(self.metric_names) if name in names]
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
        """Whether every planned run has finished."""
        return is_complete(self.record)


def is_complete(record: dict[str, Any]) -> bool:
    """Whether a study's record says that every planned run has finished."""
    return record["runs_done"] == record["runs_planned"]


def check_selection(way: str, tuning: str) -> None:
    """Refuses a way of selection that would void the guarantee of private tuning."""
    if (way, tuning) == ("oracle", "private"):
        raise DpshiftError(
            "oracle selection reads test rows, which private tuning's epsilon does not cover; "
            "use selection=validation"
        )


def selected(
    table: pd.DataFrame, metric: str, way: str = "validation", seeds: Collection[int] = ()
) -> pd.DataFrame:
    """The rows of each method's best settings, at each noise level and for each training set.

    "validation" reads no test score, and only the scores of `seeds` if any are given. "oracle"
    chooses anew on each test set, by that set's own score, and keeps the training and validation
    rows of every winner. The rows of a run's corrections and checkpoints stay or go with the run.
    Runs on bootstrap draws are left out.
    """
    table = _without_lost_trials(table[table.draw.isna()])
    keyed, point = with_keys(table), CONTEST + SETTINGS
    own = keyed[keyed.method == keyed.trained_by]
    scores = own[own.split == "validation"]
    unlike = _unmatched_controls(scores, metric)
    own = own[~_keys(own, point).isin(unlike)] if unlike else own
    if way == "validation":
        own = own[own.split == "validation"]
        # A method that was added from another folder may have none of those seeds.
        is_choosing = own.seed.isin(seeds)
        is_choosing |= ~is_choosing.groupby([own[name] for name in CONTEST]).transform("any")
        beaten = _points(scores) - _winners(own[is_choosing], metric, CONTEST)
        return table[~_keys(keyed, point).isin(beaten) | table.trial.notna()] if beaten else table
    winners = _winners(own[own.split == "test"], metric, _TEST_SET + CONTEST)
    won_here = _keys(keyed.fillna({"severity": -1}), _TEST_SET + point).isin(winners)
    won_somewhere = _keys(keyed, point).isin({winner[len(_TEST_SET) :] for winner in winners})
    return table[np.where(table.split == "test", won_here, won_somewhere)]


def with_keys(table: pd.DataFrame) -> pd.DataFrame:
    """Adds the columns of `CONTEST`. In them and in `SETTINGS`, -1 stands for a missing value."""
    names = {name: name.partition("+")[0] for name in table.method.unique()}
    keys = {
        "trained_by": table.method.map(names),
        # Each batch size needs another sigma to meet one target.
        "sigma": table.noise_multiplier.where(table.target_epsilon.isna()).fillna(-1),
    }
    filled = {name: table[name].fillna(-1) for name in (*SETTINGS, "target_epsilon")}
    return table.assign(**keys, **filled)


def _without_lost_trials(table: pd.DataFrame) -> pd.DataFrame:
    """Keeps the winner of each private search, which is chosen by the noisy scores alone."""
    if not (is_score := table.metric == metrics.NOISY_SCORE).any():
        return table
    keyed, search = with_keys(table).fillna({"trial": -1}), [*CONTEST, "seed"]
    scored = keyed[is_score].sort_values("trial")
    searches = scored.groupby(search, dropna=False).value
    lost = scored[searches.cumcount() != searches.transform(best_trial)]
    return table[~_keys(keyed, [*search, "trial"]).isin(_keys(lost, [*search, "trial"]))]


def _unmatched_controls(scores: pd.DataFrame, metric: str) -> set[tuple]:
    """The settings of a control that lack the clip norm and batch size that DP-SGD chose.

    Left to choose those, a control would tune its own noise or clipping away. With no such DP-SGD
    run at its level, it keeps its most noise or its tightest clipping.
    """
    columns, unlike = CONTEST + SETTINGS, set()
    chosen = pd.DataFrame(_winners(scores[scores.method == "sl"], metric, CONTEST), columns=columns)
    controls = scores[scores.method.isin(["clip_only", "noise_only"])].drop_duplicates(columns)
    for (scenario, name, target, sigma), points in controls.groupby(CONTEST):
        matches = chosen[chosen.scenario == scenario]
        if name == "noise_only":
            matches = matches[(matches.target_epsilon == target) & (matches.sigma == sigma)]
            strength = points.noise_multiplier * points.clip_norm / points.batch_size
        else:
            matches = matches.sort_values(["sigma", "target_epsilon"], ascending=[True, False])[:1]
            strength = -points.clip_norm
        alike = _keys(points, _STRENGTH).isin(_keys(matches, _STRENGTH))
        unlike |= _points(points[~alike if alike.any() else strength < strength.max()])
    return unlike


def _winners(scores: pd.DataFrame, metric: str, contest: list[str]) -> set[tuple]:
    """The best settings of each contest, by their mean over the seeds that all have finished.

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
    """The mean over `seeds`, or over its own if merged folders have none in common."""
    if not by_seed or np.isnan(list(by_seed.values())).any():
        return -np.inf
    return float(np.mean([by_seed[seed] for seed in sorted(seeds or by_seed)]))


def _keys(rows: pd.DataFrame, columns: list[str]) -> pd.MultiIndex:
    return pd.MultiIndex.from_frame(rows[columns])


def _points(rows: pd.DataFrame) -> set[tuple]:
    return set(_keys(rows.drop_duplicates(CONTEST + SETTINGS), CONTEST + SETTINGS))

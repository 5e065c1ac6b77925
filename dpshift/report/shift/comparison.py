"""A shift study's results, arranged to compare each method with ERM under each shift.

Differences are taken within a seed, and then averaged over seeds.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpshift.report.estimates import Cell, Estimate, Interval
from dpshift.report.parts import privacy_cells, quoted_epsilon
from dpshift.studies import metrics
from dpshift.studies.results import Results, with_keys
from dpshift.studies.shift import corrections
from dpshift.studies.shift.methods import MARGIN, METHODS, SETTINGS, TITLES, name_at

SCORES = ("erm_train", "erm_test", "sl_train", "sl_test")
DIFFERENCES = ("gain", "fit_lost", "delta_g", "net_delta_g")
_CORRECTIONS_READ = {
    "last_layer": "Last-layer retraining fits validation rows without noise, and gives them no "
    "privacy.",
    "label_shift": "Label-shift correction learns a calibration and the source class shares from "
    "validation rows, and new shares from unlabelled test rows. Epsilon covers neither.",
}


class MethodLevel(NamedTuple):
    """A training method at one noise level: what a report gives one row or one curve.

    Attributes:
      name: the stored `method`, such as "sl", or with a variant "sl+label_shift".
      target_epsilon: its level in a sweep by epsilon, and otherwise -1.
      sigma: its level in a sweep by noise multiplier, and otherwise -1.
    """

    name: str
    target_epsilon: float = -1
    sigma: float = -1

    @property
    def parts(self) -> list[str]:
        """The name of its training method, and that of its variant if it has one."""
        return self.name.split("+")

    @property
    def trained_by(self) -> str:
        """The name of its training method."""
        return self.name.partition("+")[0]

    @property
    def variant(self) -> str:
        """The name of its correction; for ERM also "checkpoint" or "slow"; or ""."""
        return self.name.partition("+")[2]

    @property
    def kind(self) -> str:
        """The group that it is plotted with: "main", "controls" or "remedies"."""
        if self.name in ("erm", "sl", MARGIN):
            return "main"
        is_control = self.trained_by != MARGIN and METHODS[self.trained_by].role == "control"
        return "controls" if is_control else "remedies"

    @property
    def title(self) -> str:
        """Its name for a reader, with its noise level and correction."""
        name = name_at(self.trained_by, max(self.target_epsilon, 0), self.sigma)
        return f"{name}, with {corrections.TITLES[self.variant]}" if self.variant else name


ERM, CHECKPOINTS, SLOW = MethodLevel("erm"), MethodLevel("erm+checkpoint"), MethodLevel("erm+slow")


def unfinished_folds(results: Results) -> list[str]:
    """In a partial study, the training sets that lag behind those they are averaged with."""
    table = results.table
    tests = table[table.split == "test"]
    if results.is_complete or not (tests.groupby("severity").scenario.nunique() > 1).any():
        return []
    runs = table[table.metric.isin(["steps", "margin"])].scenario.value_counts()
    return list(runs.index[runs < runs.max()])


@dataclasses.dataclass(frozen=True, eq=False)
class ShiftResults:
    """The results of a shift study, by method and by shift.

    Attributes:
      results: all of them, for every setting that was tried.
      table: the rows of the chosen settings.
    """

    results: Results
    table: pd.DataFrame

    @classmethod
    def of(cls, results: Results, chosen: pd.DataFrame) -> "ShiftResults":
        """Takes the `chosen` rows of `results`, without those of unfinished folds."""
        return cls(results, chosen[~chosen.scenario.isin(unfinished_folds(results))])

    @property
    def metric(self) -> str:
        """The metric that the tables show."""
        return self.results.metric

    @property
    def score(self) -> str:
        """That metric's name in words."""
        return metrics.label_of(self.metric)

    @property
    def worst(self) -> str:
        """The stored name of that metric on the worst group."""
        return f"worst_group_{self.metric}"

    @functools.cached_property
    def has_groups(self) -> bool:
        """Whether the test rows were scored by group."""
        return bool((self.tests.metric == self.worst).any())

    @functools.cached_property
    def _runs(self) -> dict[MethodLevel, pd.DataFrame]:
        return by_method(self.table)

    def runs(self, method: MethodLevel) -> pd.DataFrame:
        """The rows of one method; none if it did not run."""
        return self._runs.get(method, self.table.iloc[:0])

    @functools.cached_property
    def methods(self) -> list[MethodLevel]:
        """The methods in the order in which they are shown, without ERM's checkpoints."""
        order = ["erm", "sl", MARGIN, *TITLES]
        found = [method for method in self._runs if method not in (CHECKPOINTS, SLOW)]
        return sorted(found, key=lambda m: (m.variant, order.index(m.trained_by), *m[1:]))

    @property
    def other_methods(self) -> list[MethodLevel]:
        """The methods that are compared with ERM."""
        return [method for method in self.methods if method != ERM]

    @functools.cached_property
    def tests(self) -> pd.DataFrame:
        """The rows that hold final models' test scores."""
        return self.table[(self.table.split == "test") & self.table.step.isna()]

    @functools.cached_property
    def is_natural(self) -> bool:
        """Whether the shifts are natural ones, which have names and no order of severity."""
        return bool(self.tests.origin.isin(["natural", "held out"]).all())

    @functools.cached_property
    def corruptions(self) -> list[str]:
        """The names of a covariate study's corruptions."""
        is_corrupted = self.tests.origin.isin(["generated", "released"])
        return (
            list(self.tests["shift"][is_corrupted].unique())
            if self.results.study == "covariate"
            else []
        )

    @functools.cached_property
    def levels(self) -> dict[int, str]:
        """The name to show for each severity; "none" for the unshifted test set."""
        names = self.tests.groupby("severity")["shift"].first()
        return {
            int(s): (name if self.is_natural else str(s)) if s else "none"
            for s, name in names.items()
        }

    @property
    def severities(self) -> list[int]:
        """The severities of the shifted test sets."""
        return [severity for severity in self.levels if severity]

    @property
    def level_header(self) -> str:
        """The heading of a column of `levels`."""
        return "Shift" if self.is_natural else "Severity"

    def privacy(self, method: MethodLevel) -> tuple[str, str]:
        """The text of a method's epsilon and of its total variation."""
        epsilon, tv = privacy_cells(self.runs(method))
        return epsilon + self.scope(method), tv

    def scope(self, method: MethodLevel) -> str:
        """The words after the epsilon of a corrected model, whose correction it does not cover."""
        return " for training rows only" if method.variant and self.is_private(method) else ""

    def is_private(self, method: MethodLevel) -> bool:
        """Whether all of a method's runs have a finite epsilon."""
        return math.isfinite(self.runs(method).epsilon.max())

    @functools.cached_property
    def labels(self) -> dict[MethodLevel, str]:
        """Each method's title with its privacy, for a legend or a table."""
        return {method: self._label(method) for method in self.methods}

    def _label(self, method: MethodLevel) -> str:
        if self.is_private(method):
            is_search = self.runs(method).trial.notna().any()
            form = "{}: epsilon {} (whole search)" if is_search else "{}: epsilon {}, TV {}"
            text = form.format(method.title, *self.privacy(method))
        else:
            text = method.title + ("" if method == ERM else " (not private)")
        runs = self.runs(method)
        return Cell(text, text, sigma=runs.noise_multiplier.max(), epsilon=quoted_epsilon(runs))

    @functools.cached_property
    def gaps(self) -> dict[MethodLevel, pd.DataFrame]:
        """Each method's `against_erm`, in the tables' metric."""
        return {m: against_erm(self.runs(ERM), self.runs(m), self.metric) for m in self.methods}

    @functools.cached_property
    def _fewest_rows(self) -> dict[tuple[bool, bool], dict[int, float]]:
        """At each severity, the rows of the smallest test set, group or class in a score.

        The key says whether the score is over groups, and whether it is over classes.
        """
        found: dict[tuple[bool, bool], dict[int, float]] = {}
        tests = self.tests
        for by_group, name in enumerate(metrics.RAREST):
            sets = tests[(tests.group != "") == by_group].groupby("severity")["count"].min()
            classes = tests[tests.metric == name].groupby("severity").value.min()
            found |= {
                (bool(by_group), False): sets.dropna().to_dict(),
                (bool(by_group), True): classes.combine_first(sets).dropna().to_dict(),
            }
        return found

    def interval(
        self,
        difference: Estimate,
        method: MethodLevel,
        shifts: int,
        severities: Sequence[int],
        score: str = "",
    ) -> Interval:
        """The 95% interval of a difference between `method` and ERM.

        Args:
          difference: its estimate over seeds.
          method: its intervals hold together at all its noise levels.
          shifts: under how many shifts they must hold together as well.
          severities: those that the difference is averaged over.
          score: the metric of the difference; by default the tables' own.
        """
        levels = collections.Counter(other.name for other in self.methods)[method.name]
        name = metrics.base_of(score := score or self.metric)
        rows = self._fewest_rows[score != name, name in ("balanced_accuracy", "auc")]
        counts = [rows[severity] for severity in severities if severity in rows]
        # A squared error has units, and no step of one row.
        fewest = math.inf if name == "mse" else min(counts, default=math.nan)
        return difference.interval(levels * shifts, fewest)


def by_method(table: pd.DataFrame) -> dict[MethodLevel, pd.DataFrame]:
    """Splits rows of results by method and noise level."""
    keyed = with_keys(table)
    sigmas = keyed.sigma.where(keyed.trained_by != "erm", -1)
    groups = table.groupby([keyed.method, keyed.target_epsilon, sigmas], sort=False)
    return {MethodLevel(*key): runs for key, runs in groups}


def not_covered(parts: Collection[str]) -> list[str]:
    """What these methods and corrections read outside their epsilon, beyond what every run does."""
    known = {name: method.not_covered for name, method in METHODS.items()} | _CORRECTIONS_READ
    return [sentence for name, sentence in known.items() if sentence and name in parts]


def means(frame: pd.DataFrame, keys: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """The mean of `columns` in each group of `keys`. One NaN in a group makes its mean NaN."""
    grouped = frame.groupby(list(keys))[list(columns)]
    if not any(frame[column].hasnans for column in columns):
        return grouped.mean()
    return grouped.mean().where(grouped.count().eq(grouped.size(), axis=0))


def values_by(
    runs: pd.DataFrame, where: pd.Series, keys: Sequence[str]
) -> dict[tuple, list[float]]:
    """The `value` of each row that `where` marks, grouped by `keys`. A missing key reads -1.

    A report makes hundreds of such small groupings, on which pandas' own overhead would dominate.
    """
    rows = np.flatnonzero(where.to_numpy(bool, na_value=False))
    columns = [runs[key].array.take(rows).to_numpy(object, na_value=-1) for key in keys]
    found: dict[tuple, list[float]] = {}
    for value, *key in zip(runs.value.to_numpy()[rows].tolist(), *columns, strict=True):
        found.setdefault(tuple(key), []).append(value)
    return found


def mean(values: Sequence[float]) -> float:
    """The mean of some scores; NaN if any of them is."""
    return sum(values) / len(values)


def by_severity(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Columns `train` and `test` by (severity, seed), averaged over a severity's test sets."""
    is_scored, run = runs.metric == metric, ["seed", "scenario", *SETTINGS]
    trains = values_by(runs, is_scored & (runs.split == "train"), run)
    tests = values_by(runs, is_scored & (runs.split == "test"), ["severity", *run])
    # Each test set is paired with the training score of the run that was tested on it.
    pairs: dict[tuple, list[tuple[float, float]]] = {}
    for key, scores in tests.items():
        train = mean(trains.get(key[1:], [math.nan]))
        pairs.setdefault(key[:2], []).extend((train, test) for test in scores)
    keys = sorted(pairs)
    rows = [tuple(map(mean, zip(*pairs[key], strict=True))) for key in keys]
    levels = np.array(keys, int).reshape(-1, 2).T
    index = pd.MultiIndex.from_arrays(levels, names=["severity", "seed"])
    return pd.DataFrame(rows, index, ["train", "test"], dtype=float)


def against_erm(erm_runs: pd.DataFrame, runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """A method's scores beside ERM's, by (severity, seed), on the runs that both finished.

    The columns are `SCORES`, in which `sl_` marks the method of `runs`, and `DIFFERENCES`:
      gain: its test score minus ERM's.
      fit_lost: ERM's training score minus its own.
      delta_g: ERM's train-test gap minus its own, which is the sum of those two.
      net_delta_g: that, minus its value with no shift.
    Without ERM, ERM's columns and the differences are NaN.
    """
    erm = by_severity(erm_runs, metric).add_prefix("erm_")
    both = erm.join(
        by_severity(runs, metric).add_prefix("sl_"), how="inner" if len(erm) else "right"
    )
    both["gain"] = both.sl_test - both.erm_test
    both["fit_lost"] = both.erm_train - both.sl_train
    both["delta_g"] = (both.erm_train - both.erm_test) - (both.sl_train - both.sl_test)
    unshifted = both.delta_g[both.index.isin([0], level="severity")].droplevel("severity")
    both["net_delta_g"] = (
        both.delta_g - unshifted.reindex(both.index.get_level_values("seed")).to_numpy()
    )
    return both


def over_seeds(frame: pd.DataFrame) -> dict[int, dict[str, Estimate]]:
    """From a frame by (severity, seed), each severity's estimate of each column."""
    values = frame.to_numpy(float)
    return {
        int(severity): dict(zip(frame, map(Estimate.of, values[rows].T), strict=True))
        for severity, rows in sorted(frame.groupby(level="severity").indices.items())
    }


def curve(frame: pd.DataFrame, column: str) -> dict[float, Estimate]:
    """From a frame by (severity, seed), one column's estimate at each severity."""
    return {severity: row[column] for severity, row in over_seeds(frame[[column]]).items()}


def pooled(frame: pd.DataFrame, severities: Sequence[int]) -> dict[str, Estimate]:
    """Each column's mean over `severities`, on the seeds that have them all."""
    by_seed = frame[frame.index.isin(severities, level="severity")].groupby(level="seed")
    whole = [rows.mean(skipna=False) for _, rows in by_seed if len(rows) == len(severities)]
    per_seed = pd.DataFrame(whole, columns=frame.columns, dtype=float)
    return {column: Estimate.of(per_seed[column]) for column in frame}


def seed_estimate(rows: pd.DataFrame) -> Estimate:
    """The estimate over seeds of each seed's mean `value`."""
    return Estimate.of(means(rows, ["seed"], ["value"]).value)

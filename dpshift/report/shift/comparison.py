"""A shift study's results as a report reads them: by method and by shift."""

import collections
import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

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


def means(frame: pd.DataFrame, keys: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """By group. A NaN is not skipped."""
    grouped = frame.groupby(list(keys))[list(columns)]
    if not any(frame[column].hasnans for column in columns):
        return grouped.mean()
    return grouped.mean().where(grouped.count().eq(grouped.size(), axis=0))


def by_severity(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Columns `train` and `test` by (severity, seed), averaged over a severity's test sets."""
    is_scored, run = runs.metric == metric, ["scenario", "seed", *SETTINGS]
    tests = runs.loc[is_scored & (runs.split == "test"), [*run, "severity", "value"]]
    train = runs.loc[is_scored & (runs.split == "train"), [*run, "value"]]
    pairs = tests.merge(train, on=run, how="left")
    pairs = pairs.rename(columns={"value_x": "test", "value_y": "train"})
    return means(pairs, ["severity", "seed"], ["train", "test"])


def against_erm(erm_runs: pd.DataFrame, runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """By (severity, seed), on the runs that both methods finished.

    The `sl_` columns are those of `runs`. Without ERM, its columns and the differences are NaN.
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
    """Each severity's estimate of each column."""
    values = frame.to_numpy(float)
    return {
        int(severity): dict(zip(frame, map(Estimate.of, values[rows].T), strict=True))
        for severity, rows in sorted(frame.groupby(level="severity").indices.items())
    }


def curve(frame: pd.DataFrame, column: str) -> dict[float, Estimate]:
    return {severity: row[column] for severity, row in over_seeds(frame[[column]]).items()}


def pooled(frame: pd.DataFrame, severities: Sequence[int]) -> dict[str, Estimate]:
    """Each column's mean over `severities`, on the seeds that have them all."""
    by_seed = frame[frame.index.isin(severities, level="severity")].groupby(level="seed")
    whole = [rows.mean(skipna=False) for _, rows in by_seed if len(rows) == len(severities)]
    per_seed = pd.DataFrame(whole, columns=frame.columns, dtype=float)
    return {column: Estimate.of(per_seed[column]) for column in frame}


def seed_estimate(rows: pd.DataFrame) -> Estimate:
    """Over seeds, of each seed's mean over its rows."""
    return Estimate.of(means(rows, ["seed"], ["value"]).value)


class MethodLevel(NamedTuple):
    """A method at one level, perhaps with a correction. A level that it does not have is -1."""

    name: str
    target_epsilon: float = -1
    sigma: float = -1

    @property
    def parts(self) -> list[str]:
        """The name of its training method, and that of its variant if it has one."""
        return self.name.split("+")

    @property
    def trained_by(self) -> str:
        return self.name.partition("+")[0]

    @property
    def variant(self) -> str:
        return self.name.partition("+")[2]

    @property
    def kind(self) -> str:
        """What it is shown with."""
        if self.name in ("erm", "sl", MARGIN):
            return "main"
        is_control = self.trained_by != MARGIN and METHODS[self.trained_by].role == "control"
        return "controls" if is_control else "remedies"

    @property
    def title(self) -> str:
        name = name_at(self.trained_by, max(self.target_epsilon, 0), self.sigma)
        return f"{name}, with {corrections.TITLES[self.variant]}" if self.variant else name


ERM, CHECKPOINTS, SLOW = MethodLevel("erm"), MethodLevel("erm+checkpoint"), MethodLevel("erm+slow")


def unfinished_folds(results: Results) -> list[str]:
    """Training sets that would be averaged with others, but have finished fewer runs than they."""
    table = results.table
    tests = table[table.split == "test"]
    if results.is_complete or not (tests.groupby("severity").scenario.nunique() > 1).any():
        return []
    runs = table[table.metric.isin(["steps", "margin"])].scenario.value_counts()
    return list(runs.index[runs < runs.max()])


@dataclasses.dataclass(frozen=True, eq=False)
class ShiftResults:
    """`table` holds the rows of the chosen settings."""

    results: Results
    table: pd.DataFrame

    @classmethod
    def of(cls, results: Results, chosen: pd.DataFrame) -> "ShiftResults":
        return cls(results, chosen[~chosen.scenario.isin(unfinished_folds(results))])

    @property
    def metric(self) -> str:
        return self.results.metric

    @property
    def score(self) -> str:
        return metrics.label_of(self.metric)

    @property
    def worst(self) -> str:
        return f"worst_group_{self.metric}"

    @functools.cached_property
    def has_groups(self) -> bool:
        return bool((self.tests.metric == self.worst).any())

    @functools.cached_property
    def _runs(self) -> dict[MethodLevel, pd.DataFrame]:
        return by_method(self.table)

    def runs(self, method: MethodLevel) -> pd.DataFrame:
        return self._runs.get(method, self.table.iloc[:0])

    @functools.cached_property
    def methods(self) -> list[MethodLevel]:
        order = ["erm", "sl", MARGIN, *TITLES]
        found = [method for method in self._runs if method not in (CHECKPOINTS, SLOW)]
        return sorted(found, key=lambda m: (m.variant, order.index(m.trained_by), *m[1:]))

    @property
    def rivals(self) -> list[MethodLevel]:
        """All that are set against ERM."""
        return [method for method in self.methods if method != ERM]

    @functools.cached_property
    def tests(self) -> pd.DataFrame:
        return self.table[(self.table.split == "test") & self.table.step.isna()]

    @functools.cached_property
    def is_natural(self) -> bool:
        """Natural shifts have names, and no order of severity."""
        return bool(self.tests.origin.isin(["natural", "held out"]).all())

    @functools.cached_property
    def corruptions(self) -> list[str]:
        is_corrupted = self.tests.origin.isin(["generated", "released"])
        return (
            list(self.tests["shift"][is_corrupted].unique())
            if self.results.study == "covariate"
            else []
        )

    @functools.cached_property
    def levels(self) -> dict[int, str]:
        names = self.tests.groupby("severity")["shift"].first()
        return {
            int(s): (name if self.is_natural else str(s)) if s else "none"
            for s, name in names.items()
        }

    @property
    def severities(self) -> list[int]:
        return [severity for severity in self.levels if severity]

    @property
    def level_header(self) -> str:
        return "Shift" if self.is_natural else "Severity"

    def privacy(self, method: MethodLevel) -> tuple[str, str]:
        epsilon, tv = privacy_cells(self.runs(method))
        return epsilon + self.scope(method), tv

    def scope(self, method: MethodLevel) -> str:
        return " for training rows only" if method.variant and self.is_private(method) else ""

    def is_private(self, method: MethodLevel) -> bool:
        return math.isfinite(self.runs(method).epsilon.max())

    @functools.cached_property
    def labels(self) -> dict[MethodLevel, str]:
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
        return {m: against_erm(self.runs(ERM), self.runs(m), self.metric) for m in self.methods}

    @functools.cached_property
    def _fewest_rows(self) -> dict[tuple[bool, bool], pd.Series]:
        """A score's smallest part at each severity, by whether it is over groups and classes."""
        found: dict[tuple[bool, bool], pd.Series] = {}
        tests = self.tests
        for by_group, name in enumerate(metrics.RAREST):
            sets = tests[(tests.group != "") == by_group].groupby("severity")["count"].min()
            classes = tests[tests.metric == name].groupby("severity").value.min()
            found |= {
                (bool(by_group), False): sets,
                (bool(by_group), True): classes.combine_first(sets),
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
        """Of a difference in `score` over `severities`, by default in the tables' own metric.

        It holds along with those of the method's other noise levels, under that many `shifts`.
        """
        levels = collections.Counter(rival.name for rival in self.methods)[method.name]
        name = metrics.base_of(score := score or self.metric)
        rows = self._fewest_rows[score != name, name in ("balanced_accuracy", "auc")]
        # A squared error has units, and no step of one row.
        fewest = math.inf if name == "mse" else rows.reindex(severities).min()
        return difference.interval(levels * shifts, fewest)


def by_method(table: pd.DataFrame) -> dict[MethodLevel, pd.DataFrame]:
    keyed = with_keys(table)
    sigmas = keyed.sigma.where(keyed.trained_by != "erm", -1)
    groups = table.groupby([keyed.method, keyed.target_epsilon, sigmas], sort=False)
    return {MethodLevel(*key): runs for key, runs in groups}


def not_covered(parts: Collection[str]) -> list[str]:
    """What these methods and corrections read outside their epsilon, beyond what every run does."""
    known = {name: method.not_covered for name, method in METHODS.items()} | _CORRECTIONS_READ
    return [sentence for name, sentence in known.items() if sentence and name in parts]

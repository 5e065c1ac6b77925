"""A shift study's results, arranged by the methods and the shifts that are compared."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple, Self

import pandas as pd

from dpshift.studies import metrics
from dpshift.studies.results import Results, with_keys
from dpshift.studies.shift import corrections
from dpshift.studies.shift.methods import MARGIN, METHODS, TITLES, name_at
from dpshift.studies.verdict import samples
from dpshift.studies.verdict.samples import Interval, Level, Sample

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
        method = METHODS.get(self.trained_by)
        if method and method.role == "control":
            return "controls"
        is_remedy = self.variant or (method and self.name not in ("erm", "sl"))
        return "remedies" if is_remedy else "main"

    @property
    def title(self) -> str:
        """Its name for a reader, with its noise level and correction."""
        name = name_at(self.trained_by, max(self.target_epsilon, 0), self.sigma)
        return f"{name}, with {corrections.TITLES[self.variant]}" if self.variant else name


ERM, CHECKPOINTS, SLOW = MethodLevel("erm"), MethodLevel("erm+checkpoint"), MethodLevel("erm+slow")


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


def unfinished_folds(results: Results) -> list[str]:
    """In a partial study, the training sets that lag behind those they are averaged with."""
    table = results.table
    tests = table[table.split == "test"]
    if results.is_complete or not (tests.groupby("severity").scenario.nunique() > 1).any():
        return []
    runs = table[table.metric.isin(["steps", "margin"])].scenario.value_counts()
    return list(runs.index[runs < runs.max()])


@dataclasses.dataclass(frozen=True, eq=False)
class Compared:
    """The results of a shift study, by method and by shift.

    Attributes:
      results: all of them, for every setting that was tried.
      grid: the rows of all those settings, with the columns of `samples.with_rows`.
      table: the part of `grid` that has the chosen settings.
    """

    results: Results
    grid: pd.DataFrame
    table: pd.DataFrame

    @classmethod
    def of(cls, results: Results, chosen: pd.DataFrame) -> Self:
        """Takes the `chosen` rows of `results`, without those of unfinished folds."""
        table, data = results.table, results.record["data"]
        kept = table[table.draw.isna() & ~table.scenario.isin(unfinished_folds(results))]
        grid = samples.with_rows(kept, data.get("rows_per_person", 1), data.get("classes", 1))
        return cls(results, grid, grid[grid.index.isin(chosen.index)])

    @property
    def level(self) -> Level:
        """That of one 95% interval."""
        return Level(looks=self.results.record.get("looks", 1))

    @functools.cached_property
    def _runs(self) -> dict[MethodLevel, pd.DataFrame]:
        return by_method(self.table)

    def runs(self, method: MethodLevel) -> pd.DataFrame:
        """The rows of one method; none if it did not run."""
        return self._runs.get(method, self.table.iloc[:0])

    @functools.cached_property
    def methods(self) -> list[MethodLevel]:
        """The methods in the order in which they are shown, without ERM's checkpoints."""
        found = [method for method in self._runs if method not in (CHECKPOINTS, SLOW)]
        own = sorted({method.trained_by for method in found} - TITLES.keys())
        order = ["erm", "sl", MARGIN, *own, *TITLES]
        return sorted(found, key=lambda m: (m.variant, order.index(m.trained_by), *m[1:]))

    @property
    def other_methods(self) -> list[MethodLevel]:
        """The methods that are compared with ERM."""
        return [method for method in self.methods if method != ERM]

    def levels_of(self, name: str) -> list[MethodLevel]:
        """The method of this stored name, at each of its noise levels."""
        return [method for method in self.methods if method.name == name]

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
        names = list(self.tests["shift"][is_corrupted].unique())
        return names if self.results.study == "covariate" else []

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
    def judged_severities(self) -> list[int]:
        """Those that get a verdict. By group, a natural unshifted test set is a shift too."""
        score = self.results.verdict_metric
        is_over_groups = score != metrics.base_of(score)
        return list(self.levels) if self.is_natural and is_over_groups else self.severities

    def sample(
        self, method: MethodLevel, score: str, severities: Sequence[int], shift: str = ""
    ) -> Sample:
        """A method's test score, averaged over `severities`; of one `shift` if it is named."""
        runs = self.runs(method)
        runs = runs[(runs.metric == score) & (runs.split == "test")]
        runs = runs[runs.severity.isin(severities)]
        return Sample.of(runs[runs["shift"] == shift] if shift else runs)

    def gain(
        self,
        levels: Sequence[MethodLevel],
        score: str,
        severities: Sequence[int],
        comparisons: int = 1,
    ) -> Interval:
        """The test score minus ERM's, averaged over `severities` and a method's noise `levels`.

        Its interval holds together with those of so many `comparisons`.
        """
        erm, level = self.sample(ERM, score, severities), self.level.among(comparisons)
        each = [self.sample(one, score, severities).minus(erm).interval(level) for one in levels]
        return Interval.mean_of(each).within(*metrics.limits_of_a_difference(score))

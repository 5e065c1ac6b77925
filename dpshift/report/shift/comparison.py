"""What a report shows of a shift study's methods: their labels, and their scores with intervals."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import pandas as pd

from dpshift.report.estimates import Cell, interval_cell
from dpshift.report.parts import privacy_cells, quoted_epsilon
from dpshift.studies import metrics
from dpshift.studies.shift.methods import SETTINGS
from dpshift.studies.verdict.compared import ERM, Compared, MethodLevel
from dpshift.studies.verdict.samples import Interval, Sample

SCORES = ("erm_train", "erm_test", "train", "test")
_RUN = ["scenario", "seed", *SETTINGS]


@dataclasses.dataclass(frozen=True, eq=False)
class ShiftResults(Compared):
    """A study's results for its tables and figures, which take every interval from here."""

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

    def interval(self, sample: Sample, score: str) -> Interval:
        """The 95% interval of one score."""
        return sample.interval(self.level).within(*metrics.metric_of(score).limits)

    def cell(self, sample: Sample, score: str) -> Cell:
        """The same as text. An export also gets the standard deviation over seeds."""
        return interval_cell(self.interval(sample, score), sd=sample.deviation)

    def difference(self, sample: Sample, method: MethodLevel) -> Interval:
        """That of a difference under one shift. Those of one method hold together."""
        family = len(self.levels_of(method.name)) * max(len(self.judged_severities), 1)
        return sample.interval(self.level.among(family))

    def training_score(
        self, method: MethodLevel, severities: Sequence[int], shift: str = ""
    ) -> Sample:
        """The training score of the runs that were tested on these sets."""
        runs = self.runs(method)
        runs = runs[runs.metric == self.metric]
        tests = runs[(runs.split == "test") & runs.severity.isin(severities)]
        tests = tests[tests["shift"] == shift] if shift else tests
        trained = runs.loc[runs.split == "train", [*_RUN, "value"]]
        paired = tests.drop(columns="value").merge(trained, on=_RUN, how="left")
        return Sample.of(paired).taking_rows_as_given()

    def gap(self, method: MethodLevel, severities: Sequence[int], shift: str = "") -> Sample:
        """The training score minus the test score."""
        test = self.sample(method, self.metric, severities, shift)
        return self.training_score(method, severities, shift).minus(test)

    def beside_erm(self, method: MethodLevel, severity: int) -> dict[str, Sample]:
        """The `SCORES` of ERM and a method, and these differences:

        gain: its test score minus ERM's.
        fit_lost: ERM's training score minus its own.
        delta_g: ERM's train-test gap minus its own, which is the sum of those two.
        """
        erm_train, erm_test = self._train_and_test(ERM, severity)
        train, test = self._train_and_test(method, severity)
        return dict(zip(SCORES, (erm_train, erm_test, train, test), strict=True)) | {
            "gain": test.minus(erm_test),
            "fit_lost": erm_train.minus(train),
            "delta_g": erm_train.minus(erm_test).minus(train.minus(test)),
        }

    @functools.cached_property
    def _known(self) -> dict[tuple[MethodLevel, int], tuple[Sample, Sample]]:
        return {}

    def _train_and_test(self, method: MethodLevel, severity: int) -> tuple[Sample, Sample]:
        if (method, severity) not in self._known:
            test = self.sample(method, self.metric, [severity])
            self._known[method, severity] = self.training_score(method, [severity]), test
        return self._known[method, severity]


def on_tests(runs: pd.DataFrame, *scores: str) -> pd.DataFrame:
    """The rows that hold these test scores."""
    return runs[(runs.split == "test") & runs.metric.isin(scores)]

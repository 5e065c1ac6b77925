"""The verdicts: is a method more robust than ERM, less, equal, or is that still open?"""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from dpshift.studies import metrics
from dpshift.studies.results import Results
from dpshift.studies.verdict import samples
from dpshift.studies.verdict.baseline import Baseline, Placed
from dpshift.studies.verdict.compared import CHECKPOINTS, ERM, Compared, MethodLevel
from dpshift.studies.verdict.curve import Growth, Lead, Reading
from dpshift.studies.verdict.samples import Interval, Level

MORE, LESS, EQUAL, INCONCLUSIVE = "more robust", "less robust", "equal", "inconclusive"
NONE = "no verdict"
_DOUBLINGS = range(13)  # a study more than 4,096 times as large is no advice
_INTERIM_ERROR_RATE = 0.001
_WORTH_MORE_SEEDS = 0.9  # of an interval's width
# Normal deviates of p-values from 1 to 4e-9, with exactly 0.05 among them.
_DEVIATES = -special.ndtri(samples.ERROR_RATE / 2) * np.linspace(0, 3, 3001)


class Verdict(NamedTuple):
    """The answer to one question. Scores are in the study's verdict metric.

    Attributes:
      levels: the method at one noise level, or for its primary question at all of them.
      shifts: the severities, or corruptions, that it is averaged over.
      verdict: `MORE`, `LESS`, `EQUAL`, `INCONCLUSIVE`, or `NONE` where there is no interval.
      reason: what would settle an inconclusive one, or why there is none; otherwise empty.
      effective: the effective robustness. For a loss, below 0 is better.
      p_value: the least error rate at which the interval would exclude 0.
      seeds: how many both the method and ERM finished.
      seeds_needed: with `test_rows_needed`, a study that would settle it if the estimate held.
      test_rows_needed: in the smallest test set. Both are NaN unless it is inconclusive.
    """

    levels: tuple[MethodLevel, ...]
    shifts: tuple[int | str, ...]
    verdict: str
    reason: str
    effective: Interval
    p_value: float
    seeds: int
    seeds_needed: float = math.nan
    test_rows_needed: float = math.nan

    @property
    def method(self) -> MethodLevel:
        """The method, at its first level."""
        return self.levels[0]


def why_no_verdict(study: Compared) -> str:
    """The reason why the whole study can have no verdict, or "" if it can."""
    if ERM not in study.methods or not study.other_methods:
        return "it takes ERM and another method"
    if study.runs(CHECKPOINTS).empty:
        return "no ERM checkpoints were scored; run the study with train.checkpoints above 0"
    if not study.judged_severities:
        return "no test set is shifted"
    return ""


class _Question(NamedTuple):
    """The mean of some readings of ERM's curves.

    Attributes:
      readings: one for each noise level and training set.
      weights: of each in the mean.
      level: of its interval.
      by_draw: its estimate on each bootstrap draw of the training rows, if any were made.
      fault: why it can have no verdict, or "".
    """

    readings: list[Reading]
    weights: list[int]
    level: Level
    by_draw: list[float]
    seeds: int
    fault: str

    def interval(self, scale: float = 1, growth: Growth = Growth()) -> Interval:  # noqa: B008
        """With `scale` times the usual error rate. Averaging the ends holds at any correlation."""
        level = self.level._replace(error_rate=min(self.level.error_rate * scale, 1))
        each = [reading.interval(level, growth) for reading in self.readings]
        mean, low, high = np.average(each, axis=0, weights=self.weights).tolist()
        if len(self.by_draw) < 2:
            return Interval(mean, low, high)
        t = special.stdtrit(len(self.by_draw) - 1, level.error_rate / 2)
        reach = t * float(np.std(self.by_draw, ddof=1))
        return Interval(
            mean, mean - math.hypot(mean - low, reach), mean + math.hypot(high - mean, reach)
        )


# A question, with its noise levels and its shifts.
_Asked = tuple[_Question, Sequence[MethodLevel], Sequence[int | str]]


class Judge:
    """Answers the questions of one study, by its verdict metric.

    Args:
      study: with the settings that validation rows chose.
      by: the column that tells the shifts apart: "severity", or "shift" for single corruptions.
    """

    def __init__(self, study: Compared, by: str = "severity") -> None:
        self.study, self._by, self._margin = study, by, study.results.equal_within
        names = [] if why_no_verdict(study) else study.runs(ERM).scenario.unique()
        baselines = (Baseline(study, name, by) for name in names)
        self.baselines = [baseline for baseline in baselines if baseline.shifts]
        self.shifts = list(dict.fromkeys(s for one in self.baselines for s in one.shifts))
        self.shifts = sorted(self.shifts) if by == "severity" else self.shifts
        self._placed: Callable[[Baseline, MethodLevel], Placed] = functools.cache(Baseline.place)
        self._lead: Callable[[Baseline, MethodLevel, tuple[int | str, ...]], Lead] = (
            functools.cache(lambda on, method, shifts: on.lead(self._placed(on, method), shifts))
        )

    @classmethod
    def of(cls, results: Results, by: str = "severity") -> "Judge":
        """No verdict may rest on a choice that read the test rows, whatever the `selection`."""
        return cls(Compared.of(results, results.validated), by)

    @property
    def pooled_shifts(self) -> list[int | str]:
        """Those of the primary question. Only a subpopulation study asks it of held-out groups."""
        is_asked = self.study.results.study == "subpopulation"
        return [shift for shift in self.shifts if shift or is_asked] or self.shifts

    def primary(self) -> list[Verdict]:
        """One verdict for each method, on the mean over its noise levels and all the shifts."""
        return [self._verdict(*asked) for asked in self._primary_questions()]

    def secondary(self) -> list[Verdict]:
        """One for each method, noise level and shift. Those of one method hold together."""
        return [self._verdict(*asked) for asked in self._secondary_questions()]

    def effects(self) -> dict[tuple[MethodLevel, int | str], Interval]:
        """The effective robustness of those alone, by method and shift."""
        asked = self._secondary_questions()
        return {(levels[0], shifts[0]): self._shown(one) for one, levels, shifts in asked}

    def point(
        self, baseline: Baseline, method: MethodLevel, shifts: Sequence[int | str]
    ) -> np.ndarray:
        """A method's in-distribution and shifted score on one training set."""
        return baseline.point(self._placed(baseline, method), shifts)

    def home_score(self, levels: Sequence[MethodLevel]) -> float:
        """A method's in-distribution score, averaged over noise levels and training sets."""
        points = [self.point(on, method, on.shifts) for on in self.baselines for method in levels]
        return float(np.nanmean(points, axis=0)[0])

    def gain(self, verdict: Verdict, is_primary: bool) -> Interval:
        """The plain difference from ERM under a verdict's severities, at its interval's level."""
        study, severities = self.study, list(map(int, verdict.shifts))
        family = 1 if is_primary else len(study.levels_of(verdict.method.name)) * len(self.shifts)
        return study.gain(verdict.levels, study.results.verdict_metric, severities, family)

    def wants_more_seeds(self) -> bool:
        """Whether some primary question is still open at 99.9%, and seeds could help with it."""
        for question, *_ in self._primary_questions():
            strict = question.interval(_INTERIM_ERROR_RATE / question.level.error_rate)
            if question.fault or self._answer(strict) != INCONCLUSIVE:
                continue
            now, endless = question.interval(), question.interval(growth=Growth(seeds=1e9))
            if endless.high - endless.low < _WORTH_MORE_SEEDS * (now.high - now.low):
                return True
        return False

    def _secondary_questions(self) -> list[_Asked]:
        found: list[_Asked] = []
        for method in self.study.other_methods:
            family = [(m, s) for m in self.study.levels_of(method.name) for s in self.shifts]
            for shift in self.shifts:
                if question := self._question([method], [shift], family):
                    found.append((question, [method], [shift]))
        return found

    def _primary_questions(self) -> list[_Asked]:
        names = dict.fromkeys(method.name for method in self.study.other_methods)
        asked = [(self.study.levels_of(name), self.pooled_shifts) for name in names]
        return [(question, *one) for one in asked if (question := self._question(*one))]

    @functools.cached_property
    def _draws(self) -> list["Judge"]:
        results = self.study.results
        tables = (rows.assign(draw=None) for _, rows in results.table.groupby("draw"))
        return [Judge.of(Results(table, results.record), self._by) for table in tables]

    def _question(
        self,
        levels: Sequence[MethodLevel],
        shifts: Sequence[int | str],
        family: Sequence[tuple[MethodLevel, int | str]] = (),
    ) -> _Question | None:
        """None if the method shares no seed with ERM under these shifts."""
        readings, weights, seeds, faults = [], [], [], []
        for baseline in self.baselines:
            if not (here := [shift for shift in shifts if shift in baseline.shifts]):
                continue
            erm = self._placed(baseline, ERM)
            for method in levels:
                placed = self._placed(baseline, method)
                if not (is_shared := (placed.is_run & erm.is_run)[0]).any():
                    continue
                others = [
                    self._lead(baseline, other, (shift,))
                    for other, shift in family
                    if shift in baseline.shifts and (other, shift) != (method, shifts[0])
                ]
                readings.append(
                    Reading(self._lead(baseline, method, tuple(here)).borrowing(others))
                )
                weights.append(len(here))
                seeds.append(int(is_shared.sum()))
                places = [baseline.shifts.index(shift) for shift in here]
                own, rival = (samples.values(one.at(places))[0, is_shared] for one in (placed, erm))
                faults.append(_fault(own, rival, readings[-1]))
        if not readings:
            return None
        again = (judge._question(levels, shifts) for judge in self._draws)
        by_draw = [one.interval().mean for one in again if one]
        level = self.study.level.among(len(family))
        fault = next(filter(None, faults), "")
        return _Question(readings, weights, level, by_draw, min(seeds), fault)

    def _answer(self, found: Interval) -> str:
        if found.low > 0 or found.high < 0:
            return MORE if found.low > 0 else LESS
        return EQUAL if max(-found.low, found.high) < self._margin else INCONCLUSIVE

    def _shown(self, question: _Question) -> Interval:
        """Its interval in the metric's own direction, and within the metric's limits."""
        score = self.study.results.verdict_metric
        found = Interval(*[math.nan] * 3) if question.fault else question.interval()
        found = Interval(-found.mean, -found.high, -found.low) if metrics.is_loss(score) else found
        return found.within(*metrics.limits_of_a_difference(score))

    def _verdict(
        self, question: _Question, levels: Sequence[MethodLevel], shifts: Sequence[int | str]
    ) -> Verdict:
        found = self._shown(question)
        verdict = functools.partial(
            Verdict, tuple(levels), tuple(shifts), effective=found, seeds=question.seeds
        )
        if math.isnan(found.low):
            return verdict(NONE, question.fault or _why_no_interval(question), p_value=math.nan)
        answer = self._answer(question.interval())
        decided = verdict(answer, "", p_value=_p_value(question))
        return self._with_advice(decided, question) if answer == INCONCLUSIVE else decided

    def _with_advice(self, verdict: Verdict, question: _Question) -> Verdict:
        """Finds the fewest test rows, and then seeds, of a study that is just large enough."""

        def is_settled(seeds: int, rows: int) -> bool:
            # More seeds are a further look at this folder, and more rows are a new study.
            level = question.level._replace(looks=1 if rows else question.level.looks + 1)
            grown = question._replace(level=level).interval(growth=Growth(2**seeds, 2**rows))
            return self._answer(grown) != INCONCLUSIVE

        both = bisect.bisect_left(_DOUBLINGS, True, key=lambda n: is_settled(n, n))
        if both == len(_DOUBLINGS):
            return verdict._replace(reason=self._why_never(question))
        # Seeds are easier to come by than rows.
        rows = bisect.bisect_left(_DOUBLINGS, True, key=lambda n: is_settled(both + 2, n))
        seeds = bisect.bisect_left(range(both + 3), True, key=lambda n: is_settled(n, rows))
        tests = self.study.tests
        size = int(tests["count"][tests.metric == self.study.results.verdict_metric].min())
        needs = [f"{verdict.seeds * 2**seeds:,} seeds"] * bool(seeds)
        needs += [f"{2**rows:,} times the test rows"] * bool(rows)
        reason = f"about {' and '.join(needs)} would settle it"
        if not all(reading.is_paired for reading in question.readings):
            reason += "; so might running it again, as these scores are not paired by row"
        return verdict._replace(
            reason=reason, seeds_needed=verdict.seeds * 2**seeds, test_rows_needed=size * 2**rows
        )

    def _why_never(self, question: _Question) -> str:
        endless = question._replace(by_draw=[]).interval(growth=Growth(1e9, 1e9))
        if self._answer(endless) != INCONCLUSIVE:
            if question.by_draw:
                return "it depends on the training rows, and more of those would settle it"
            return "the estimate lies so near 0 or the margin that no practical study settles it"
        if any(reading.is_beyond for reading in question.readings):
            return (
                "no ERM run reaches its in-distribution score; a longer or better tuned ERM would "
                "settle it"
            )
        return (
            "ERM's own models of that in-distribution score lie on both sides of it; settling it "
            "takes more seeds, which smooth their curves, or a narrower grid for ERM"
        )


def _fault(method: np.ndarray, erm: np.ndarray, reading: Reading) -> str:
    """`method` and `erm` are the final models' scores, as (seed, in distribution or shifted)."""
    if not (np.isfinite(method[:, 1]).all() and np.isfinite(erm[:, 1]).all()):
        return "a score is undefined, or a run diverged"
    if not np.isfinite(method).all() or math.isnan(reading.estimate):
        return "it has no in-distribution score in this metric"
    return ""


def _why_no_interval(question: _Question) -> str:
    if question.seeds < 2:
        return "it takes two seeds or more"
    if not np.isfinite(question.by_draw).all():
        return "a run on a bootstrap draw has no score"
    return "the stored scores do not show how this metric varies with the test rows"


def _p_value(question: _Question) -> float:
    """It is at most 0.05 exactly when the interval excludes 0, and so is corrected as that is."""

    def rate(deviate: float) -> float:
        return float(2 * special.ndtr(-deviate))

    def holds_zero(deviate: float) -> bool:
        found = question.interval(rate(deviate) / samples.ERROR_RATE)
        return found.low <= 0 <= found.high

    first = bisect.bisect_left(_DEVIATES, True, key=holds_zero)
    return rate(_DEVIATES[max(first - 1, 0)])

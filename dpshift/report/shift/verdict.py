"""Judges whether each method is more robust than ERM under each shift.

The measure is effective robustness: a method's shifted score, minus that of ERM at the same
in-distribution score, which is read from ERM's checkpoints. docs/robustness.md has the whole rule.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpshift.checks import DpshiftError
from dpshift.report.estimates import Estimate, Interval
from dpshift.report.shift import comparison
from dpshift.report.shift.comparison import CHECKPOINTS, ERM, MethodLevel, ShiftResults
from dpshift.studies import metrics
from dpshift.studies.results import Results
from dpshift.studies.shift.methods import SETTINGS

# How far ERM's curve is continued beyond its best and worst checkpoints.
REACH = 0.02
_RUN = ["scenario", "seed", *SETTINGS]
_MODEL = [*_RUN, "step"]
_COLUMNS = ["in_dist", "shifted", "effective", "least", "most", "above", "below"]
MORE, LESS, SAME, OPEN = "more robust", "less robust", "no detectable difference", "no verdict"
_ENDS = ("", "_low", "_high")


class Verdict(NamedTuple):
    """The verdict on one method at one severity. Scores are in the study's verdict metric.

    Attributes:
      method: what is compared with ERM.
      severity: of the shift.
      verdict: `MORE`, `LESS`, `SAME`, or `OPEN` where there is none.
      reason: why there is none; otherwise empty.
      in_dist: the method's in-distribution score.
      shifted: its score under the shift.
      effective: its effective robustness.
      gain: its shifted score minus ERM's.
      seeds: how many both it and ERM finished.
    """

    method: MethodLevel
    severity: int
    verdict: str
    reason: str
    in_dist: Estimate
    shifted: Estimate
    effective: Interval
    gain: Interval
    seeds: int


def verdicts(results: Results, *, verdict_metric: str | None = None) -> pd.DataFrame:
    """Says whether each method of a shift study is more robust than ordinary training (ERM).

    A method is judged by its effective robustness: its shifted score, minus that of ERM at the same
    in-distribution score. Verdicts always rest on the settings that validation rows chose, whatever
    the study's `selection`. They read exact scores, so no epsilon covers them.

    Args:
      results: what `run_study` or `load_results` returned for a shift study.
      verdict_metric: a stored score to judge by, such as "auc"; by default the study's own.

    Returns:
      A DataFrame with a row for each method, noise level and shift, and these columns:

      - `method`, `noise_multiplier` and `target_epsilon`: what is compared with ERM.
      - `epsilon` of one run, `search_epsilon` of its private search, and `not_covered`, which
        says what else the method reads.
      - `severity`, `shift` and `metric`: where and how it is scored.
      - `verdict`: "more robust", "less robust", "no detectable difference", or "no verdict" with a
        `reason`.
      - `effective` robustness and the plain `gain` over ERM. Each has its 95% interval in columns
        that end in `_low` and `_high`; one method's intervals hold together.
      - `seeds`: how many both it and ERM finished.

    Raises:
      DpshiftError: if it is a margin study, or lacks ERM, its checkpoints, another method or a
        shifted test set.

    Example:
      >>> import dpshift
      >>> config = {"study": "label", "methods": "erm,weight_decay", "shift.severities": 5}
      >>> config |= {"seeds": 0, "train.epochs": 1, "weight_decay.weight_decay": 0.01}
      >>> found = dpshift.verdicts(dpshift.run_study(config))
      >>> found[["method", "severity", "verdict", "reason"]].values.tolist()
      [['weight_decay', 5, 'no verdict', 'it takes two seeds or more']]
    """
    if not isinstance(results, Results):
        raise DpshiftError("verdicts takes what run_study or load_results returns; pass that whole")
    results = results.judged(verdict_metric)
    if results.study == "margin":
        raise DpshiftError("the margin study has no shift to judge; give a shift study's results")
    study = ShiftResults.of(results, results.validated)
    if reason := why_no_verdict(study):
        raise DpshiftError(f"this study has no verdict: {reason}")
    return pd.DataFrame(
        {
            "method": row.method.name,
            "noise_multiplier": study.runs(row.method).noise_multiplier.max(),
            "epsilon": study.runs(row.method).epsilon.max(),
            "search_epsilon": study.runs(row.method).search_epsilon.max(),
            "target_epsilon": study.runs(row.method).target_epsilon.max(),
            "not_covered": " ".join(comparison.not_covered(row.method.parts)),
            "severity": row.severity,
            "shift": study.levels[row.severity],
            "metric": results.verdict_metric,
            "verdict": row.verdict,
            "reason": row.reason,
            **{f"effective{end}": v for end, v in zip(_ENDS, row.effective, strict=True)},
            **{f"gain{end}": v for end, v in zip(_ENDS, row.gain, strict=True)},
            "seeds": row.seeds,
        }
        for row in judge(study)
    )


def why_no_verdict(study: ShiftResults) -> str:
    """The reason why the whole study can have no verdict, or "" if it can."""
    if ERM not in study.methods or not study.other_methods:
        return "it takes ERM and another method"
    if study.runs(CHECKPOINTS).empty:
        return "no ERM checkpoints were scored; run the study with train.checkpoints above 0"
    if not judged_severities(study):
        return "no test set is shifted"
    return ""


def judged_severities(study: ShiftResults) -> list[int]:
    """The severities that get a verdict.

    Where natural test sets are judged by group, the groups of the unshifted one are a shift too.
    """
    is_over_groups = study.results.verdict_metric not in metrics.METRICS
    return list(study.levels) if study.is_natural and is_over_groups else study.severities


def judge(study: ShiftResults) -> list[Verdict]:
    """The verdict on each method at each of the `judged_severities`."""
    if why_no_verdict(study):
        return []
    score, severities = study.results.verdict_metric, judged_severities(study)
    baseline, found = Baseline(study), []
    for method in study.other_methods:
        gains = comparison.curve(
            comparison.against_erm(study.runs(ERM), study.runs(method), score), "gain"
        )
        for severity, row in comparison.over_seeds(baseline.against(method)).items():
            if severity in severities:
                effective = interval(study, row, method, len(severities), [severity])
                gain = study.interval(gains[severity], method, len(severities), [severity], score)
                verdict, reason = _outcome(effective, metrics.is_loss(score), row, gain)
                if row["above"].mean + row["below"].mean > 0 and verdict == OPEN:
                    effective = Interval(math.nan, math.nan, math.nan)
                scores = (row["in_dist"], row["shifted"], effective, gain, row["effective"].seeds)
                found.append(Verdict(method, severity, verdict, reason, *scores))
    return found


def _outcome(
    effective: Interval, is_loss: bool, row: dict[str, Estimate], gain: Interval
) -> tuple[str, str]:
    """The verdict, and the reason if there is none."""
    if math.isnan(row["in_dist"].mean) and not math.isnan(gain.mean):
        return OPEN, "it has no in-distribution score in this metric"
    if math.isnan(effective.mean) or math.isnan(gain.mean):
        return OPEN, "a score is undefined, or a run diverged"
    if math.isnan(effective.low):
        return OPEN, "it takes two seeds or more"
    verdict = MORE if effective.low > 0 else LESS if effective.high < 0 else SAME
    verdict = {MORE: LESS, LESS: MORE}.get(verdict, verdict) if is_loss else verdict
    # Far above ERM's best score its curve is an underestimate, so only "less robust" is safe there.
    # Far below its worst the curve is an overestimate, so only "more robust" is.
    if row["above"].mean > 0 and verdict != LESS:
        return OPEN, "a seed beats every ERM checkpoint in distribution, so only Gain can be read"
    if row["below"].mean > 0 and verdict != MORE:
        return OPEN, "a seed scores below every ERM checkpoint in distribution"
    return verdict, ""


def in_distribution(runs: pd.DataFrame, metric: str) -> dict[tuple, float]:
    """Each model's score on rows like its training rows, by its values of `_MODEL`.

    That is its unshifted test set. A skewed training set has none, and it is then the accuracy of
    the test groups, weighted as in training. For a loss, or failing that, it is the validation
    score.
    """
    is_whole, is_scored = runs.group == "", runs.metric == metric
    is_test = runs.split == "test"
    # Equal test groups are no sample of the training rows, even where the attribute is even.
    is_unshifted = (runs.severity == 0) & ~runs.origin.isin(["resampled", "generated"])
    sources = [
        is_test & is_unshifted & is_scored,
        is_test & (runs.metric == "train_weighted_accuracy") & (not metrics.is_loss(metric)),
        (runs.split == "validation") & is_scored,
    ]
    scores: dict[tuple, float] = {}
    for source in sources:
        for model, values in comparison.values_by(runs, is_whole & source, _MODEL).items():
            scores.setdefault(model, comparison.mean(values))
    return scores


def points(study: ShiftResults, runs: pd.DataFrame, shift: str | None = None) -> pd.DataFrame:
    """Each model's `in_dist` and `shifted` score at each severity, or under one `shift` alone."""
    is_scored = (runs.split == "test") & (runs.metric == study.results.verdict_metric)
    is_kept = is_scored if shift is None else is_scored & (runs["shift"] == shift)
    shifted = comparison.values_by(runs, is_kept, [*_MODEL, "severity"])
    in_dist = in_distribution(runs, metrics.base_of(study.results.verdict_metric))
    rows = [
        (*key, comparison.mean(shifted[key]), in_dist.get(key[:-1], math.nan))
        for key in sorted(shifted)
    ]
    return pd.DataFrame(rows, columns=[*_MODEL, "severity", "shifted", "in_dist"])


class CurveReading(NamedTuple):
    """ERM's curve, read at one in-distribution score.

    Attributes:
      value: on the straight line between checkpoints.
      low: the least that the curve could be there if it bends.
      high: the most.
      beyond: how far the score lies past the curve's upper end, or if negative its lower end.
    """

    value: float
    low: float
    high: float
    beyond: float


def read_curve(xs: np.ndarray, ys: np.ndarray, x: float) -> CurveReading:
    """Reads the curve through the checkpoints `xs`, `ys` at `x`, between the two nearest."""
    xs, place = np.unique(xs, return_inverse=True)
    if len(xs) < 2 or math.isnan(x):
        return CurveReading(math.nan, math.nan, math.nan, 0.0)
    ys = np.bincount(place, ys) / np.bincount(place)
    value, right = float(np.interp(x, xs, ys)), int(np.searchsorted(xs, x))
    if beyond := float(x - np.clip(x, xs[0], xs[-1])):
        # Holding the curve level there would credit a model for merely being a little better.
        value += max(np.polyfit(xs, ys, 1)[0], 0) * np.clip(beyond, -REACH, REACH)
    if beyond or xs[right] == x:
        return CurveReading(value, value, value, beyond)
    # A curve that bends one way stays between its chord and the neighbouring chords, continued.
    slopes, ends = np.diff(ys) / np.diff(xs), ys[right - 1 : right + 1]
    continued = [
        ys[i] + slopes[i] * (x - xs[i]) for i in (right - 2, right) if 0 <= i < len(slopes)
    ]
    low = np.clip(max(continued, default=-math.inf), ends.min(), value)
    high = np.clip(min(continued, default=math.inf), value, ends.max())
    return CurveReading(value, float(low), float(high), 0.0)


class Baseline:
    """ERM's curves: for each training set, seed and severity, one through each run's checkpoints.

    The chosen run's curve defines effective robustness. The others, a slow run among them, only
    raise the bar for a lead, since a mere change of learning rate must not pass for robustness.
    """

    def __init__(self, study: ShiftResults, shift: str | None = None) -> None:
        self._study, self._shift = study, shift
        self._sign = -1 if metrics.is_loss(study.results.verdict_metric) else 1
        table = study.results.table
        along = points(
            study, table[(table.method == ERM.name) | table.step.notna()], shift
        ).dropna()
        chosen = set(
            study.runs(ERM)[_RUN]
            .fillna(dict.fromkeys(SETTINGS, -1))
            .itertuples(index=False, name=None)
        )
        self._curves: dict[tuple, list[tuple[np.ndarray, np.ndarray]]] = {}
        self._chosen: dict[tuple, tuple[np.ndarray, np.ndarray]] = {}
        for (*run, severity), rows in along.groupby([*_RUN, "severity"]):
            curve = (self._sign * rows.in_dist.to_numpy(), self._sign * rows.shifted.to_numpy())
            self._curves.setdefault(key := (*run[:2], severity), []).append(curve)
            if tuple(run) in chosen:
                self._chosen[key] = curve

    def against(self, method: MethodLevel) -> pd.DataFrame:
        """By (severity, seed), on the seeds that ERM has finished too.

        `least` and `most` are effective robustness against the ends of what ERM may score there.
        `above` and `below` are positive where the in-distribution score is out of ERM's reach.
        """
        found = []
        for row in points(self._study, self._study.runs(method), self._shift).itertuples():
            if (key := (row.scenario, row.seed, row.severity)) not in self._chosen:
                continue
            own = read_curve(*self._chosen[key], x := self._sign * row.in_dist)
            others = (read_curve(*curve, x) for curve in self._curves[key])
            best = max([own.high, *(other.high for other in others if abs(other.beyond) <= REACH)])
            effective, *ends = (row.shifted - self._sign * y for y in (own.value, own.low, best))
            scores = (row.in_dist, row.shifted, effective, *sorted(ends))
            found.append((row.severity, row.seed, *scores, own.beyond > REACH, own.beyond < -REACH))
        frame = pd.DataFrame(found, columns=["severity", "seed", *_COLUMNS], dtype=float)
        return comparison.means(frame, ["severity", "seed"], _COLUMNS)


def interval(
    study: ShiftResults,
    row: dict[str, Estimate],
    method: MethodLevel,
    shifts: int,
    severities: list[int],
) -> Interval:
    """The interval of effective robustness, from a row of `Baseline.against` over seeds.

    It covers both the seeds and what ERM's curve may do between checkpoints. The other arguments
    are those of `ShiftResults.interval`.
    """
    usual, least, most = (
        study.interval(row[column], method, shifts, severities, study.results.verdict_metric)
        for column in ("effective", "least", "most")
    )
    return Interval(usual.mean, min(usual.low, least.low), max(usual.high, most.high))

"""The verdict on each method under each shift, and the rule that gives it."""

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
_COLUMNS = ["familiar", "shifted", "effective", "least", "most", "above", "below"]


def in_distribution(runs: pd.DataFrame, metric: str) -> pd.Series:
    """Each model's score on rows like its training rows.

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
    rows = runs[[*_MODEL, "value"]].assign(source=np.select(sources, [1, 2, 3]))
    rows = _filled(rows[is_whole & (rows.source > 0)])
    scores = comparison.means(rows, ["source", *_MODEL], ["value"]).value.droplevel("source")
    return scores[~scores.index.duplicated()].rename("familiar")


def _filled(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.fillna(dict.fromkeys(("step", *SETTINGS), -1))


def points(study: ShiftResults, runs: pd.DataFrame, shift: str | None = None) -> pd.DataFrame:
    """Each model's `familiar` and `shifted` score at each severity, or under one `shift` alone."""
    is_scored = (runs.split == "test") & (runs.metric == study.results.verdict_metric)
    is_kept = is_scored if shift is None else is_scored & (runs["shift"] == shift)
    tests = runs.loc[is_kept, [*_MODEL, "severity", "value"]]
    shifted = comparison.means(_filled(tests), [*_MODEL, "severity"], ["value"])
    shifted = shifted.reset_index().rename(columns={"value": "shifted"})
    familiar = in_distribution(runs, metrics.base_of(study.results.verdict_metric))
    return shifted.merge(familiar.reset_index(), how="left", on=_MODEL)


class Reading(NamedTuple):
    """A curve's `value`, the range that its bend allows, and how far past its ends it was read."""

    value: float
    low: float
    high: float
    beyond: float


def read_curve(xs: np.ndarray, ys: np.ndarray, x: float) -> Reading:
    """On the straight line between the two nearest checkpoints."""
    xs, place = np.unique(xs, return_inverse=True)
    if len(xs) < 2 or math.isnan(x):
        return Reading(math.nan, math.nan, math.nan, 0.0)
    ys = np.bincount(place, ys) / np.bincount(place)
    value, right = float(np.interp(x, xs, ys)), int(np.searchsorted(xs, x))
    if beyond := float(x - np.clip(x, xs[0], xs[-1])):
        # Holding the curve level there would credit a model for merely being a little better.
        value += max(np.polyfit(xs, ys, 1)[0], 0) * np.clip(beyond, -REACH, REACH)
    if beyond or xs[right] == x:
        return Reading(value, value, value, beyond)
    # A curve that bends one way stays between its chord and the neighbouring chords, continued.
    slopes, ends = np.diff(ys) / np.diff(xs), ys[right - 1 : right + 1]
    continued = [
        ys[i] + slopes[i] * (x - xs[i]) for i in (right - 2, right) if 0 <= i < len(slopes)
    ]
    low = np.clip(max(continued, default=-math.inf), ends.min(), value)
    high = np.clip(min(continued, default=math.inf), value, ends.max())
    return Reading(value, float(low), float(high), 0.0)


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
        chosen = set(_filled(study.runs(ERM))[_RUN].itertuples(index=False, name=None))
        self._curves: dict[tuple, list[tuple[np.ndarray, np.ndarray]]] = {}
        self._chosen: dict[tuple, tuple[np.ndarray, np.ndarray]] = {}
        for (*run, severity), rows in along.groupby([*_RUN, "severity"]):
            curve = (self._sign * rows.familiar.to_numpy(), self._sign * rows.shifted.to_numpy())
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
            own = read_curve(*self._chosen[key], x := self._sign * row.familiar)
            others = (read_curve(*curve, x) for curve in self._curves[key])
            best = max([own.high, *(other.high for other in others if abs(other.beyond) <= REACH)])
            effective, *ends = (row.shifted - self._sign * y for y in (own.value, own.low, best))
            scores = (row.familiar, row.shifted, effective, *sorted(ends))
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
    """Of a row of `Baseline.against`: over seeds, and over the doubt about ERM's curve."""
    usual, least, most = (
        study.interval(row[column], method, shifts, severities, study.results.verdict_metric)
        for column in ("effective", "least", "most")
    )
    return Interval(usual.mean, min(usual.low, least.low), max(usual.high, most.high))


MORE, LESS, SAME, OPEN = "more robust", "less robust", "no detectable difference", "no verdict"
_ENDS = ("", "_low", "_high")


class Verdict(NamedTuple):
    """`reason` says why there is none. The scores are in the study's verdict metric."""

    method: MethodLevel
    severity: int
    verdict: str
    reason: str
    familiar: Estimate
    shifted: Estimate
    effective: Interval
    gain: Interval
    seeds: int


def obstacle(study: ShiftResults) -> str:
    """Why the whole study has no verdict, if so."""
    if ERM not in study.methods or not study.rivals:
        return "it takes ERM and another method"
    if study.runs(CHECKPOINTS).empty:
        return "no ERM checkpoints were scored; run the study with train.checkpoints above 0"
    if not judged_severities(study):
        return "no test set is shifted"
    return ""


def judged_severities(study: ShiftResults) -> list[int]:
    """Where nothing was resampled, the worst group is a shift of its own."""
    is_over_groups = study.results.verdict_metric not in metrics.METRICS
    return list(study.levels) if study.is_natural and is_over_groups else study.severities


def judge(study: ShiftResults) -> list[Verdict]:
    if obstacle(study):
        return []
    score, severities = study.results.verdict_metric, judged_severities(study)
    baseline, found = Baseline(study), []
    for method in study.rivals:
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
                scores = (row["familiar"], row["shifted"], effective, gain, row["effective"].seeds)
                found.append(Verdict(method, severity, verdict, reason, *scores))
    return found


def _outcome(
    effective: Interval, is_loss: bool, row: dict[str, Estimate], gain: Interval
) -> tuple[str, str]:
    if math.isnan(row["familiar"].mean) and not math.isnan(gain.mean):
        return OPEN, "it has no in-distribution score in this metric"
    if math.isnan(effective.mean) or math.isnan(gain.mean):
        return OPEN, "a score is undefined, or a run diverged"
    if math.isnan(effective.low):
        return OPEN, "it takes two seeds or more"
    verdict = MORE if effective.low > 0 else LESS if effective.high < 0 else SAME
    verdict = {MORE: LESS, LESS: MORE}.get(verdict, verdict) if is_loss else verdict
    # Beyond its reach the curve is too low above, and too high below, so one verdict still holds.
    if row["above"].mean > 0 and verdict != LESS:
        return OPEN, "a seed beats every ERM checkpoint in distribution, so only Gain can be read"
    if row["below"].mean > 0 and verdict != MORE:
        return OPEN, "a seed scores below every ERM checkpoint in distribution"
    return verdict, ""


def verdicts(results: Results, *, verdict_metric: str | None = None) -> pd.DataFrame:
    """A shift study's verdicts, one row for each method, noise level and shift.

    They always rest on settings that validation rows chose, whatever the study's `selection`.
    """
    if not isinstance(results, Results):
        raise DpshiftError("verdicts takes what run_study or load_results returns; pass that whole")
    results = results.judged(verdict_metric)
    if results.study == "margin":
        raise DpshiftError("the margin study has no shift to judge; give a shift study's results")
    study = ShiftResults.of(results, results.validated)
    if reason := obstacle(study):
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

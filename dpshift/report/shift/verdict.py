"""The verdict on each method under each shift, and the rule that gives it."""

import math
from typing import NamedTuple

import pandas as pd

from dpshift.checks import DpshiftError
from dpshift.report.estimates import Estimate, Interval
from dpshift.report.shift import gaps, notes, robustness
from dpshift.report.shift.study import CHECKPOINTS, ERM, Method, Study
from dpshift.studies import metrics
from dpshift.studies.results import Results

MORE, LESS, SAME, OPEN = "more robust", "less robust", "no detectable difference", "no verdict"
_ENDS = ("", "_low", "_high")


class Verdict(NamedTuple):
    """`reason` says why there is none. The scores are in the study's verdict metric."""

    method: Method
    severity: int
    verdict: str
    reason: str
    familiar: Estimate
    shifted: Estimate
    effective: Interval
    gain: Interval
    seeds: int


def obstacle(study: Study) -> str:
    """Why the whole study has no verdict, if so."""
    if ERM not in study.methods or not study.rivals:
        return "it takes ERM and another method"
    if study.runs(CHECKPOINTS).empty:
        return "no ERM checkpoints were scored; run the study with train.checkpoints above 0"
    if not judged_severities(study):
        return "no test set is shifted"
    return ""


def judged_severities(study: Study) -> list[int]:
    """Where nothing was resampled, the worst group is a shift of its own."""
    is_over_groups = study.results.verdict_metric not in metrics.METRICS
    return list(study.levels) if study.is_natural and is_over_groups else study.severities


def judge(study: Study) -> list[Verdict]:
    if obstacle(study):
        return []
    score, severities = study.results.verdict_metric, judged_severities(study)
    baseline, found = robustness.Baseline(study), []
    for method in study.rivals:
        gains = gaps.curve(gaps.against_erm(study.runs(ERM), study.runs(method), score), "gain")
        for severity, row in gaps.over_seeds(baseline.against(method)).items():
            if severity in severities:
                effective = robustness.interval(study, row, method, len(severities), [severity])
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
    study = Study.of(results, results.validated)
    if reason := obstacle(study):
        raise DpshiftError(f"this study has no verdict: {reason}")
    return pd.DataFrame(
        {
            "method": row.method.name,
            "noise_multiplier": study.runs(row.method).noise_multiplier.max(),
            "epsilon": study.runs(row.method).epsilon.max(),
            "search_epsilon": study.runs(row.method).search_epsilon.max(),
            "target_epsilon": study.runs(row.method).target_epsilon.max(),
            "not_covered": notes.not_covered(row.method),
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

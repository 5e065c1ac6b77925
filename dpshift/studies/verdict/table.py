"""A study's verdicts as a DataFrame."""

import math
from typing import Any

import pandas as pd

from dpshift.checks import DpshiftError
from dpshift.studies.results import Results
from dpshift.studies.verdict.compared import not_covered
from dpshift.studies.verdict.judge import Judge, Verdict, why_no_verdict

_ENDS = ("", "_low", "_high")


def verdicts(
    results: Results, *, verdict_metric: str | None = None, primary: bool = False
) -> pd.DataFrame:
    """Says whether each method of a shift study is more robust than ordinary training (ERM).

    A method is judged by its effective robustness: its shifted score, minus that of ERM at the same
    in-distribution score. Verdicts always rest on the settings that validation rows chose, whatever
    the study's `selection`. They read exact scores, so no epsilon covers them.

    Args:
      results: what `run_study` or `load_results` returned for a shift study.
      verdict_metric: a stored score to judge by, such as "auc"; by default the study's own.
      primary: gives each method's one primary result, which is the mean over all shifts and noise
        levels. That is the one to quote.

    Returns:
      A DataFrame with a row for each method, noise level and shift, or with `primary` for each
      method, and these columns:

      - `method`, `noise_multiplier` and `target_epsilon`: what is compared with ERM.
      - `epsilon` of one run, `search_epsilon` of its private search, and `not_covered`, which
        says what else the method reads. A primary row has the largest of its levels.
      - `severity`, `shift` and `metric`: where and how it is scored.
      - `verdict`: "more robust", "less robust", "equal" within `equal_within`, or "inconclusive".
        Where the scores give no interval it is "no verdict". The last two have a `reason`.
      - `effective` robustness and the plain `gain` over ERM. Each has its 95% interval in columns
        that end in `_low` and `_high`; one method's intervals hold together.
      - `p_value`: of no effective robustness, corrected as the intervals are.
      - `seeds`: how many both it and ERM finished.
      - `seeds_needed` and `test_rows_needed`: a study that would settle an inconclusive verdict.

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
    judge = Judge.of(results)
    if reason := why_no_verdict(judge.study):
        raise DpshiftError(f"this study has no verdict: {reason}")
    found = judge.primary() if primary else judge.secondary()
    return pd.DataFrame(_row(judge, verdict, primary) for verdict in found)


def _row(judge: Judge, verdict: Verdict, is_primary: bool) -> dict[str, Any]:
    study = judge.study
    runs, severity = pd.concat(map(study.runs, verdict.levels)), int(verdict.shifts[0])
    is_one_level = len(verdict.levels) == 1
    gain = judge.gain(verdict, is_primary)
    return {
        "method": verdict.method.name,
        "noise_multiplier": runs.noise_multiplier.max() if is_one_level else math.nan,
        "epsilon": runs.epsilon.max(),
        "search_epsilon": runs.search_epsilon.max(),
        "target_epsilon": runs.target_epsilon.max() if is_one_level else math.nan,
        "not_covered": " ".join(not_covered(verdict.method.parts)),
        "severity": math.nan if is_primary else severity,
        "shift": "all" if is_primary else study.levels[severity],
        "metric": study.results.verdict_metric,
        "verdict": verdict.verdict,
        "reason": verdict.reason,
        **{f"effective{end}": v for end, v in zip(_ENDS, verdict.effective, strict=True)},
        **{f"gain{end}": v for end, v in zip(_ENDS, gain, strict=True)},
        "seeds": verdict.seeds,
        "p_value": verdict.p_value,
        "equal_within": study.results.equal_within,
        "seeds_needed": verdict.seeds_needed,
        "test_rows_needed": verdict.test_rows_needed,
    }

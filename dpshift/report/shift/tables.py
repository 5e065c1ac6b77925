"""A shift study's tables: the summary, the verdicts, the scores and the settings."""

import math
from collections.abc import Sequence

import pandas as pd

from dpshift.report.estimates import INTERVALS, Cell, interval_cell, p_cell
from dpshift.report.parts import ReportTable, epsilon_text, privacy_cells, quoted_epsilon
from dpshift.report.shift import wording
from dpshift.report.shift.comparison import ShiftResults, on_tests
from dpshift.studies import metrics
from dpshift.studies.shift.methods import SETTINGS
from dpshift.studies.verdict.baseline import in_distribution
from dpshift.studies.verdict.compared import ERM, MethodLevel, by_method
from dpshift.studies.verdict.judge import Judge, Verdict
from dpshift.studies.verdict.samples import Sample

_RUN, _SEARCH = "Epsilon, this run", "Epsilon, whole search"
_EFFECTIVE = (
    "Effective robustness is the shifted {} less that of ERM at the same in-distribution score, "
    "read from ERM's checkpoints. Equal means that its whole interval lies within {:g} of 0. Gain "
    "is the plain difference from the finished ERM."
)
_TV = (
    "The bound is on the gap's expectation over training sets, so a measured gap may pass it by "
    "the sampling error of its rows. It says nothing of a shifted gap, and a bound of 1 nothing."
)
_TV_BY_PERSON = "It holds for scores that weigh each person alike, and these weigh each row alike."
_TV_ALONE = "It is that of the chosen run, had nothing else been tried."


def summary(study: ShiftResults, notes: tuple[str, ...]) -> ReportTable:
    """A row for each method: its privacy, its scores, and its Gain over all shifts."""
    severities, rows = study.severities, []
    compared = severities or [0]
    seeds = {method: study.runs(method).seed.nunique() for method in study.methods}

    def level(method: MethodLevel, score: str, kept: list[int]) -> str:
        return study.cell(study.sample(method, score, kept), score)

    def gain(method: MethodLevel, score: str) -> str:
        found = study.gain([method], score, compared, len(study.levels_of(method.name)))
        return "" if method == ERM else interval_cell(found, signed=True)

    for method in study.methods:
        row = {"Method": method.title} | _privacy(study, method)
        row |= {"Seeds": str(seeds[method])} if len(set(seeds.values())) > 1 else {}
        row["No shift" if severities else "All rows"] = level(method, study.metric, [0])
        row |= {"Shifted": level(method, study.metric, severities)} if severities else {}
        row["Gain"] = gain(method, study.metric)
        if study.has_groups:
            row["Worst group"] = level(method, study.worst, compared)
            row["Its Gain"] = gain(method, study.worst)
        rows.append(row)
    caption = f"Test {study.score}"
    if severities:
        names = ", ".join(study.levels[severity] for severity in severities)
        kind = "" if study.is_natural else "severities " if len(severities) > 1 else "severity "
        subject = "shifted and worst group are" if study.has_groups else "shifted is"
        caption += f"; {subject} {'averaged over' if len(severities) > 1 else 'for'} {kind}{names}"
    return ReportTable(caption, tuple(rows[0]), [tuple(row.values()) for row in rows], notes)


def _privacy(study: ShiftResults, method: MethodLevel) -> dict[str, str]:
    epsilon, tv = study.privacy(method)
    if study.results.tuning != "private":
        return {"Epsilon": epsilon, "TV": tv}
    run = epsilon_text(study.runs(method).epsilon.max()) + study.scope(method)
    return {_SEARCH: epsilon, _RUN: run, "TV, this run": tv}


def verdict_table(
    study: ShiftResults, judge: Judge, verdicts: Sequence[Verdict], *, is_primary: bool
) -> ReportTable:
    """A row for each verdict, with the effective robustness and the plain gain behind it."""
    score = study.results.verdict_metric
    label = metrics.label_of(score)

    def question(row: Verdict) -> tuple[str, ...]:
        if is_primary:
            return (wording.name_of(study, row.levels),)
        return study.labels[row.method], study.levels[int(row.shifts[0])]

    rows = [
        (
            *question(row),
            row.verdict,
            interval_cell(row.effective, signed=True),
            p_cell(row.p_value),
            interval_cell(judge.gain(row, is_primary), signed=True),
            str(row.seeds),
            row.reason,
        )
        for row in verdicts
    ]
    header = ("Method", *[study.level_header] * (not is_primary), "Verdict")
    header += ("Effective robustness", "p", "Gain", "Seeds", "Note")
    if not any(row.reason for row in verdicts):
        header, rows = header[:-1], [row[:-1] for row in rows]
    notes = [_EFFECTIVE.format(label, study.results.equal_within), INTERVALS]
    notes += ["Lower is better here."] if metrics.is_loss(score) else []
    caption = "Primary verdicts" if is_primary else "Verdicts"
    caption += f", by {label}" + ("" if is_primary else ", for each shift and noise level")
    return ReportTable(caption, header, rows, tuple(notes))


def corruption_table(study: ShiftResults) -> ReportTable:
    """Each method's effective robustness under each single corruption."""
    effects = Judge(study, by="shift").effects()
    found = {key: interval_cell(effect, signed=True) for key, effect in effects.items()}
    rows = [
        (name, *(found.get((method, name), "n/a") for method in study.other_methods))
        for name in study.corruptions
    ]
    header = ("Corruption", *(study.labels[method] for method in study.other_methods))
    caption = "Effective robustness under each corruption, averaged over severities"
    return ReportTable(caption, header, rows, (INTERVALS,), is_detail=True)


def stability_table(study: ShiftResults) -> ReportTable:
    """Each method's train-test gap with no shift, beside the total variation that bounds it.

    The bound holds for a mean over rows of a score between 0 and 1, so this is always accuracy.
    """
    rows, several = [], study.table.scenario.nunique() > 1
    for method in (method for method in study.methods if not method.variant):
        for scenario, runs in study.runs(method).groupby("scenario", sort=False):
            seen = runs[(runs.split == "train") & (runs.metric == "accuracy")]
            train = Sample.of(seen).taking_rows_as_given()
            home = Sample.of(in_distribution(runs, "accuracy"))
            cells = [study.cell(sample, "accuracy") for sample in (train, home)]
            cells.append(interval_cell(train.minus(home).interval(study.level), signed=True))
            bound = privacy_cells(runs)[1]
            rows.append((study.labels[method], *[scenario] * several, *cells, bound))
    header = ("Method", *["Training set"] * several, "Train", "In distribution", "Gap", "TV bound")
    caption = "The in-distribution gap in accuracy, beside its replace-one TV bound"
    is_by_person = "persons" in study.results.record["data"]
    notes = [_TV, *[_TV_BY_PERSON] * is_by_person, *[_TV_ALONE] * (study.results.tuning != "free")]
    return ReportTable(caption, header, rows, tuple(notes), is_detail=True)


def group_table(study: ShiftResults) -> ReportTable:
    """Each method's score over all rows, and over groups, at each severity."""
    names = {study.metric: "All rows"}
    names |= {
        f"{kind}_{study.metric}": words.capitalize() for kind, words in metrics.OVER_GROUPS.items()
    }
    stored, rows = [metric for metric in names if (study.tests.metric == metric).any()], []
    for method in study.methods:
        found = Sample.each(on_tests(study.runs(method), *stored), ["severity", "metric"])
        for severity in sorted({severity for severity, _ in found}):
            cells = (study.cell(found[severity, score], score) for score in stored)
            rows.append((study.labels[method], study.levels[severity], *cells))
    header = ("Method", study.level_header, *(names[metric] for metric in stored))
    return ReportTable(f"Test {study.score} over groups", header, rows, is_detail=True)


def test_set_table(study: ShiftResults, metric: str) -> ReportTable:
    """One metric on every test set and group, with a column for each method."""
    keys, scores = ["scenario", "shift", "severity", "group", "origin"], (metric, f"group_{metric}")
    tests, rows = on_tests(study.tests, *scores), []
    columns = [Sample.each(on_tests(study.runs(m), *scores), keys) for m in study.methods]
    has_folds = tests.groupby(["shift", "severity"]).scenario.nunique().max() > 1
    for key, count in tests.groupby(keys, sort=False)["count"].first().items():
        scenario, shift, severity, group, origin = key
        cells = [study.cell(column[key], metric) if key in column else "n/a" for column in columns]
        if group and metric != study.metric and set(cells) == {"n/a"}:
            continue  # such as the AUC of a group of one class
        name = (f"{scenario}, " if has_folds else "") + shift + (f": {group}" if group else "")
        level = () if study.is_natural else (study.levels[severity],)
        size = "n/a" if pd.isna(count) else Cell(f"{count:,}", count)
        rows.append((name, *level, origin, size, *cells))
    level = () if study.is_natural else ("Severity",)
    header = ("Test set", *level, "Origin", "Rows", *study.labels.values())
    label = metrics.label_of(metric)
    return ReportTable(
        f"{label[0].upper()}{label[1:]} on each test set", header, rows, is_detail=True
    )


def settings_table(study: ShiftResults) -> ReportTable:
    """The settings that validation rows chose for each method, and whether epsilon covers that."""
    score, grid, rows = study.results.verdict_metric, by_method(study.grid), []
    for method in (method for method in study.methods if not method.variant):
        tried = grid[method].drop_duplicates(["scenario", *SETTINGS]).scenario.value_counts()
        for scenario, runs in study.runs(method).groupby("scenario", sort=False):
            cells = [_values(runs[name]) for name in (*SETTINGS, "noise_multiplier")]
            scores = Sample.of(runs[(runs.split == "validation") & (runs.metric == score)])
            epsilon, whole = runs.epsilon.max(), epsilon_text(quoted_epsilon(runs))
            if runs.trial.isna().all() and epsilon < math.inf:
                whole = "not covered" if tried[scenario] > 1 else "no search"
            outcome = (study.cell(scores, score), epsilon_text(epsilon), whole)
            rows.append((study.labels[method], scenario, *cells, str(tried[scenario]), *outcome))
    header = ("Method", "Training set", "Learning rate", "Batch size", "Clip norm", "Weight decay")
    more = ("Sigma", "Tried", f"Validation {metrics.label_of(score)}", _RUN, _SEARCH)
    return ReportTable("Settings chosen on validation rows", header + more, rows, is_detail=True)


def _values(setting: pd.Series) -> str:
    """The values of a setting. There may be several: a private search chooses for each seed."""
    return " or ".join(f"{v:g}" if 0 < v < math.inf else "none" for v in sorted(setting.unique()))

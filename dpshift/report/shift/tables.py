"""A shift study's tables: the summary, the verdicts and their controls, scores and settings."""

import math
from collections.abc import Sequence

import pandas as pd

from dpshift.privacy import guarantee
from dpshift.report.estimates import INTERVALS, Cell, Estimate
from dpshift.report.parts import ReportTable, epsilon_text, quoted_epsilon
from dpshift.report.shift import comparison, verdict
from dpshift.report.shift.comparison import ERM, MethodLevel, ShiftResults, by_method
from dpshift.report.shift.verdict import Verdict
from dpshift.studies import metrics
from dpshift.studies.shift.methods import SETTINGS

_RUN, _SEARCH = "Epsilon, this run", "Epsilon, whole search"
_EFFECTIVE = (
    "Effective robustness is the shifted {} less that of ERM at the same in-distribution score, "
    "read from ERM's checkpoints. Its interval also spans the doubt about ERM's curve. The "
    "verdict is the side of 0 on which the whole interval lies."
)
_TV = (
    "The bound is on the gap's expectation over training sets, so a measured gap may pass it by "
    "the sampling error of its rows. It says nothing of a shifted gap, and a bound of 1 nothing."
)
_TV_BY_PERSON = "It holds for scores that weigh each person alike, and these weigh each row alike."
_TV_ALONE = "It is that of the chosen run, had nothing else been tried."


def summary(study: ShiftResults, notes: tuple[str, ...]) -> ReportTable:
    """A row for each method: its privacy, its scores, and its Gain and Delta_G over all shifts."""
    severities, rows = study.severities, []
    compared = severities or [0]
    seeds = {method: study.runs(method).seed.nunique() for method in study.methods}

    def level(method: MethodLevel, metric: str, kept: list[int]) -> str:
        return comparison.pooled(comparison.by_severity(study.runs(method), metric), kept)[
            "test"
        ].text()

    def difference(method: MethodLevel, metric: str, column: str) -> str:
        if method == ERM:
            return ""
        both = comparison.against_erm(study.runs(ERM), study.runs(method), metric)
        return study.interval(
            comparison.pooled(both, compared)[column], method, 1, compared, metric
        ).text()

    for method in study.methods:
        row = {"Method": method.title} | _privacy(study, method)
        row |= {"Seeds": str(seeds[method])} if len(set(seeds.values())) > 1 else {}
        row["No shift" if severities else "All rows"] = level(method, study.metric, [0])
        row |= {"Shifted": level(method, study.metric, severities)} if severities else {}
        row["Gain"] = difference(method, study.metric, "gain")
        row["Delta_G"] = difference(method, study.metric, "delta_g")
        if study.has_groups:
            row["Worst group"] = level(method, study.worst, compared)
            row["Its Gain"] = difference(method, study.worst, "gain")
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


def verdict_table(study: ShiftResults, verdicts: Sequence[Verdict]) -> ReportTable:
    """A row for each verdict, with the effective robustness and the scores behind it."""
    score = study.results.verdict_metric
    rows = [
        (
            study.labels[row.method],
            study.levels[row.severity],
            row.verdict,
            *(cell.text() for cell in (row.effective, row.gain, row.in_dist, row.shifted)),
            str(row.seeds),
        )
        for row in verdicts
    ]
    header = ("Method", study.level_header, "Verdict", "Effective robustness", "Gain")
    scores = ("In distribution", "Shifted", "Seeds")
    notes = [_EFFECTIVE.format(metrics.label_of(score)), INTERVALS]
    notes += ["Lower is better here."] if metrics.is_loss(score) else []
    reasons = dict.fromkeys(row.reason for row in verdicts if row.reason)
    notes += [f"No verdict where {reason}." for reason in reasons]
    return ReportTable(
        f"Verdicts, by {metrics.label_of(score)}", header + scores, rows, tuple(notes)
    )


def corruption_table(study: ShiftResults) -> ReportTable:
    """Each method's effective robustness under each single corruption."""
    rows = []
    for name in study.corruptions:
        baseline, cells = verdict.Baseline(study, name), []
        for method in study.other_methods:
            row = comparison.pooled(baseline.against(method), study.severities)
            found = verdict.interval(study, row, method, len(study.corruptions), study.severities)
            cells.append("out of reach" if row["above"].mean or row["below"].mean else found.text())
        rows.append((name, *cells))
    header = ("Corruption", *(study.labels[method] for method in study.other_methods))
    caption = "Effective robustness under each corruption, averaged over severities"
    note = "Brackets are 95% t intervals, paired by seed, that hold together for each method."
    return ReportTable(caption, header, rows, (note,), is_detail=True)


def delta_g_table(study: ShiftResults) -> ReportTable:
    """Delta_G split into its two parts, which tell robustness from underfitting."""
    rows = []
    for method in study.other_methods:
        for severity, row in comparison.over_seeds(study.gaps[method]).items():
            cells = [
                study.interval(row[column], method, len(study.levels), [severity]).text()
                for column in ("delta_g", "gain", "fit_lost", "net_delta_g")
            ]
            net = cells.pop() if severity else ""
            rows.append((study.labels[method], study.levels[severity], *cells[:3], net))
    header = ("Method", study.level_header, "Delta_G", "Gain", "Fit lost", "Net of no shift")
    note = "A model that learns nothing has nothing to lose, so even the net value can favour it."
    caption = "Delta_G as Gain plus Fit lost, and net of its value with no shift"
    return ReportTable(caption, header, rows, (note, INTERVALS))


def stability_table(study: ShiftResults) -> ReportTable:
    """Each method's train-test gap with no shift, beside the total variation that bounds it.

    The bound holds for a mean over rows of a score between 0 and 1, so this is always accuracy.
    """
    rows, several = [], study.table.scenario.nunique() > 1
    for method in (method for method in study.methods if not method.variant):
        for scenario, runs in study.runs(method).groupby("scenario", sort=False):
            train = (
                runs[(runs.split == "train") & (runs.metric == "accuracy")].set_index("seed").value
            )
            by_model = verdict.in_distribution(runs, "accuracy")
            in_dist = pd.Series(list(by_model.values()), [seed for _, seed, *_ in by_model], float)
            scores: tuple[pd.Series, ...] = (train, in_dist, train - in_dist)
            cells = [Estimate.of(values).text() for values in scores]
            bound = guarantee.rounded_up(runs.tv_replace_one.max(), 3)
            rows.append((study.labels[method], *[scenario] * several, *cells, bound))
    header = ("Method", *["Training set"] * several, "Train", "In distribution", "Gap", "TV bound")
    caption = "The in-distribution gap in accuracy, beside its replace-one TV bound"
    is_by_person = "persons" in study.results.record["data"]
    notes = [_TV, *[_TV_BY_PERSON] * is_by_person, *[_TV_ALONE] * (study.results.tuning != "free")]
    return ReportTable(caption, header, rows, tuple(notes))


def group_table(study: ShiftResults) -> ReportTable:
    """Each method's score over all rows, and over groups, at each severity."""
    names = {study.metric: "All rows"}
    names |= {
        f"{kind}_{study.metric}": words.capitalize() for kind, words in metrics.OVER_GROUPS.items()
    }
    stored, rows = [metric for metric in names if (study.tests.metric == metric).any()], []
    for method in study.methods:
        frame = pd.DataFrame(
            {m: comparison.by_severity(study.runs(method), m).test for m in stored}
        )
        rows += [
            (study.labels[method], study.levels[severity], *(cell.text() for cell in row.values()))
            for severity, row in comparison.over_seeds(frame).items()
        ]
    header = ("Method", study.level_header, *(names[metric] for metric in stored))
    return ReportTable(f"Test {study.score} over groups", header, rows, is_detail=True)


def test_set_table(study: ShiftResults, metric: str) -> ReportTable:
    """One metric on every test set and group, with a column for each method."""
    keys = ["scenario", "shift", "severity", "group", "origin"]

    def wanted(runs: pd.DataFrame) -> pd.DataFrame:
        return runs[(runs.split == "test") & runs.metric.isin([metric, f"group_{metric}"])]

    def by_set(method: MethodLevel) -> dict[tuple, Estimate]:
        return {key: Estimate.of(v) for key, v in wanted(study.runs(method)).groupby(keys).value}

    tests, columns, rows = wanted(study.tests), list(map(by_set, study.methods)), []
    has_folds = tests.groupby(["shift", "severity"]).scenario.nunique().max() > 1
    for key, count in tests.groupby(keys, sort=False)["count"].first().items():
        scenario, shift, severity, group, origin = key
        cells = [column[key].text() if key in column else "n/a" for column in columns]
        if group and metric != study.metric and set(cells) == {"n/a"}:
            continue  # such as the AUC of a group of one class
        name = (f"{scenario}, " if has_folds else "") + shift + (f": {group}" if group else "")
        level = () if study.is_natural else (study.levels[severity],)
        rows.append((name, *level, origin, Cell(f"{count:,}", count), *cells))
    level = () if study.is_natural else ("Severity",)
    header = ("Test set", *level, "Origin", "Rows", *study.labels.values())
    label = metrics.label_of(metric)
    return ReportTable(
        f"{label[0].upper()}{label[1:]} on each test set", header, rows, is_detail=True
    )


def settings_table(study: ShiftResults) -> ReportTable:
    """The settings that validation rows chose for each method, and whether epsilon covers that."""
    score, grid, rows = study.results.verdict_metric, by_method(study.results.table), []
    for method in (method for method in study.methods if not method.variant):
        tried = grid[method].drop_duplicates(["scenario", *SETTINGS]).scenario.value_counts()
        for scenario, runs in study.runs(method).groupby("scenario", sort=False):
            cells = [_values(runs[name]) for name in (*SETTINGS, "noise_multiplier")]
            scores = runs.value[(runs.split == "validation") & (runs.metric == score)]
            epsilon, whole = runs.epsilon.max(), epsilon_text(quoted_epsilon(runs))
            if runs.trial.isna().all() and epsilon < math.inf:
                whole = "not covered" if tried[scenario] > 1 else "no search"
            outcome = (Estimate.of(scores).text(), epsilon_text(epsilon), whole)
            rows.append((study.labels[method], scenario, *cells, str(tried[scenario]), *outcome))
    header = ("Method", "Training set", "Learning rate", "Batch size", "Clip norm", "Weight decay")
    more = ("Sigma", "Tried", f"Validation {metrics.label_of(score)}", _RUN, _SEARCH)
    return ReportTable("Settings chosen on validation rows", header + more, rows, is_detail=True)


def _values(setting: pd.Series) -> str:
    """The values of a setting. There may be several: a private search chooses for each seed."""
    return " or ".join(f"{v:g}" if 0 < v < math.inf else "none" for v in sorted(setting.unique()))

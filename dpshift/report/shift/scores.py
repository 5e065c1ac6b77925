"""The tables of plain scores and settings."""

import math

import pandas as pd

from dpshift.report.estimates import Cell, Estimate
from dpshift.report.parts import Table, epsilon_text, quoted_epsilon
from dpshift.report.shift import gaps
from dpshift.report.shift.study import ERM, Method, Study, by_method
from dpshift.studies import metrics
from dpshift.studies.shift.methods import SETTINGS

_RUN, _SEARCH = "Epsilon, this run", "Epsilon, whole search"


def summary(study: Study, notes: tuple[str, ...]) -> Table:
    severities, rows = study.severities, []
    compared = severities or [0]
    seeds = {method: study.runs(method).seed.nunique() for method in study.methods}

    def level(method: Method, metric: str, kept: list[int]) -> str:
        return gaps.pooled(gaps.by_severity(study.runs(method), metric), kept)["test"].text()

    def difference(method: Method, metric: str, column: str) -> str:
        if method == ERM:
            return ""
        both = gaps.against_erm(study.runs(ERM), study.runs(method), metric)
        return study.interval(
            gaps.pooled(both, compared)[column], method, 1, compared, metric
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
    return Table(caption, tuple(rows[0]), [tuple(row.values()) for row in rows], notes)


def _privacy(study: Study, method: Method) -> dict[str, str]:
    epsilon, tv = study.privacy(method)
    if study.results.tuning != "private":
        return {"Epsilon": epsilon, "TV": tv}
    run = epsilon_text(study.runs(method).epsilon.max()) + study.scope(method)
    return {_SEARCH: epsilon, _RUN: run, "TV, this run": tv}


def group_table(study: Study) -> Table:
    names = {study.metric: "All rows"}
    names |= {
        f"{kind}_{study.metric}": words.capitalize() for kind, words in metrics.OVER_GROUPS.items()
    }
    stored, rows = [metric for metric in names if (study.tests.metric == metric).any()], []
    for method in study.methods:
        frame = pd.DataFrame({m: gaps.by_severity(study.runs(method), m).test for m in stored})
        rows += [
            (study.labels[method], study.levels[severity], *(cell.text() for cell in row.values()))
            for severity, row in gaps.over_seeds(frame).items()
        ]
    header = ("Method", study.level_header, *(names[metric] for metric in stored))
    return Table(f"Test {study.score} over groups", header, rows, is_detail=True)


def test_set_table(study: Study, metric: str) -> Table:
    keys = ["scenario", "shift", "severity", "group", "origin"]

    def wanted(runs: pd.DataFrame) -> pd.DataFrame:
        return runs[(runs.split == "test") & runs.metric.isin([metric, f"group_{metric}"])]

    def by_set(method: Method) -> dict[tuple, Estimate]:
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
    return Table(f"{label[0].upper()}{label[1:]} on each test set", header, rows, is_detail=True)


def settings_table(study: Study) -> Table:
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
    return Table("Settings chosen on validation rows", header + more, rows, is_detail=True)


def _values(setting: pd.Series) -> str:
    """A private search chooses anew for each seed."""
    return " or ".join(f"{v:g}" if 0 < v < math.inf else "none" for v in sorted(setting.unique()))

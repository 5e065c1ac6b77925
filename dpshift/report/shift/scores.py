"""The tables of plain scores and settings."""

import math

import pandas as pd

from dpshift.report.estimates import Estimate, Number
from dpshift.report.parts import Table, epsilon_text
from dpshift.report.shift import gaps
from dpshift.report.shift.study import ERM, Method, Study, by_method
from dpshift.studies import metrics
from dpshift.studies.methods import SETTINGS


def summary(study: Study, notes: tuple[str, ...]) -> Table:
    severities = study.severities
    compared = severities or [0]
    header = ["Method", "Epsilon", "TV", *(["No shift", "Shifted"] if severities else ["All rows"])]
    header += [*(["Worst group"] if study.has_groups else []), "Gain", "Delta_G"]
    rows = []
    for method in study.methods:
        shifted = gaps.pooled(study.gaps[method], compared)
        cells = [gaps.pooled(study.gaps[method], [0])["sl_test"]] if severities else []
        cells.append(shifted["sl_test"])
        if study.has_groups:
            worst = gaps.against_erm(study.runs(ERM), study.runs(method), study.worst)
            cells.append(gaps.pooled(worst, compared)["sl_test"])
        differences = [
            "" if method == ERM else study.interval(shifted[column], method, 1, compared).text()
            for column in ("gain", "delta_g")
        ]
        rows.append(
            (method.title, *study.privacy(method), *(c.text() for c in cells), *differences)
        )
    caption = f"Test {study.score}"
    if severities:
        subject = (
            "shifted and worst group are means over"
            if study.has_groups
            else "shifted is the mean of"
        )
        names = ", ".join(study.levels[severity] for severity in severities)
        caption += f"; {subject} {'' if study.is_natural else 'severities '}{names}"
    return Table(caption, tuple(header), rows, notes)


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
        rows.append((name, *level, origin, Number(f"{count:,}", count), *cells))
    level = () if study.is_natural else ("Severity",)
    header = ("Test set", *level, "Origin", "Rows", *study.labels.values())
    label = metrics.label_of(metric)
    return Table(f"{label[0].upper()}{label[1:]} on each test set", header, rows, is_detail=True)


def settings_table(study: Study) -> Table:
    score, grid, rows = study.results.verdict_metric, by_method(study.results.table), []
    for method in (method for method in study.methods if not method.variant):
        tried = grid[method].drop_duplicates(["scenario", *SETTINGS]).scenario.value_counts()
        for scenario, runs in study.runs(method).groupby("scenario", sort=False):
            settings = runs[[*SETTINGS, "noise_multiplier"]].iloc[0]
            cells = [f"{value:g}" if 0 < value < math.inf else "none" for value in settings]
            scores = runs.value[(runs.split == "validation") & (runs.metric == score)]
            outcome = (Estimate.of(scores).text(), epsilon_text(runs.epsilon.max()))
            rows.append((study.labels[method], scenario, *cells, str(tried[scenario]), *outcome))
    header = ("Method", "Training set", "Learning rate", "Batch size", "Clip norm", "Weight decay")
    more = ("Sigma", "Tried", f"Validation {metrics.label_of(score)}", "Epsilon")
    return Table("Settings chosen on validation rows", header + more, rows, is_detail=True)

"""What a report says about one study, as plain text and tables. It holds no markup."""

from typing import NamedTuple

import pandas as pd

from dpshift.report import figures, margin, tables
from dpshift.report.parts import Parts, Table, privacy_cells, terms
from dpshift.report.tables import ERM, Estimate, Method
from dpshift.studies.store import Results

_DIFFERENCES = ("gain", "fit_lost", "delta_g")
_FIGURE_METRICS = {"accuracy": "Test accuracy", "worst_group_accuracy": "Worst-group test accuracy"}
_GROUP_METRICS = {
    "train_weighted_accuracy": "train-weighted",
    "group_mean_accuracy": "group mean",
    "worst_group_accuracy": "worst group",
}
_GAIN = (
    "ERM is ordinary training and SL is DP-SGD. Gain is SL's shifted accuracy minus ERM's. "
    "Delta_G also rises when SL merely fits worse, so alone it does not show robustness."
)
_MARGIN = (
    "The adaptive-margin classifier is set against ERM in the same way. It scales and whitens its "
    "inputs and has its own optimiser, so its Gain is not the effect of privacy alone."
)


class Section(NamedTuple):
    """`summary` is the table short enough for a terminal; `figures` maps alt text to an image."""

    title: str
    warnings: list[str]
    summary: Table
    figures: dict[str, str]
    tables: list[Table]
    results: Results


def describe(results: Results) -> Section:
    if results.study == "margin":
        warnings = _warnings(results) + margin.warnings(results)
        return Section(margin.title(results), warnings, *margin.parts(results), results)
    record = results.record
    title = f"{results.study.capitalize()} shift on {record['data']['name']} ({record['model']})"
    return Section(title, _warnings(results), *_shift_parts(results.table), results)


def _warnings(results: Results) -> list[str]:
    record, table, warnings = results.record, results.table, []
    if not results.is_complete:
        warnings.append(f"Partial study: {record['runs_done']} of {record['runs_planned']} runs.")
    if table.value[table.metric == "accuracy"].isna().any():
        warnings.append("A run diverged, so its cells read n/a. Lower its learning rate.")
    if len(record["config"]["seeds"]) == 1:
        warnings.append("One seed: the spread between runs is unknown.")
    if record["config"]["delta"] * record["data"]["train_examples"] >= 1:
        warnings.append("Delta is 1/n or more, which allows a whole row to be published.")
    return warnings


def _name(method: Method) -> str:
    if method.name == "sl":
        return f"SL, sigma {method.level:g}"
    return "ERM" if method == ERM else "Adaptive margin"


def _method_label(table: pd.DataFrame, method: Method) -> str:
    if method == ERM:
        return "ERM"
    epsilon, tv = privacy_cells(tables.runs_of(table, method))
    return f"{_name(method)}: epsilon {epsilon}, TV {tv}"


def _severity_text(severity: int) -> str:
    return str(severity) if severity else "none"


def _shift_parts(table: pd.DataFrame) -> Parts:
    private = tables.private_methods(table)
    methods = [ERM, *private] if (table.method == "erm").any() else private

    def curve(method: Method, metric: str) -> dict[float, Estimate]:
        frame = tables.by_severity(tables.runs_of(table, method), metric)
        return {severity: row["test"] for severity, row in tables.over_seeds(frame).items()}

    plots = {
        f"{label} against shift severity": figures.against_severity(
            label, curve(ERM, metric), {_method_label(table, m): curve(m, metric) for m in private}
        )
        for metric, label in _FIGURE_METRICS.items()
        if (table.metric == metric).any()
    }
    details = [_gap_table(table, method) for method in private or methods]
    if (table.metric == "worst_group_accuracy").any():
        details += [_group_table(table, method) for method in methods]
    details.append(_test_set_table(table, methods))
    return _shift_summary(table, methods), plots, details


def _shift_summary(table: pd.DataFrame, methods: list[Method]) -> Table:
    severities, rows = sorted(set(table.severity.dropna()) - {0}), []
    for method in methods:
        gaps = tables.gaps(table, method)
        clean, shifted = tables.pooled(gaps, [0]), tables.pooled(gaps, severities)
        test = "erm_test" if method == ERM else "sl_test"
        cells = [clean[test].text(), shifted[test].text()]
        cells += ["" if method == ERM else shifted[c].text(True) for c in ("gain", "delta_g")]
        rows.append((_name(method), *privacy_cells(tables.runs_of(table, method)), *cells))
    header = ("Method", "Epsilon", "TV", "No shift", "Shifted", "Gain", "Delta_G")
    caption = f"Test accuracy; shifted is the mean of severities {', '.join(map(str, severities))}"
    has_margin = any(method.name == "adaptive_margin" for method in methods)
    notes = (_GAIN, _MARGIN) if has_margin else (_GAIN,)
    return Table(caption, header, rows, (*notes, *terms(table, "private run")))


def _gap_table(table: pd.DataFrame, method: Method) -> Table:
    rows = [
        (
            _severity_text(severity),
            *(row[column].text(column in _DIFFERENCES) for column in tables.GAP_COLUMNS),
            str(row["gain"].seeds),
        )
        for severity, row in tables.over_seeds(tables.gaps(table, method)).items()
    ]
    short = "Margin" if method.name == "adaptive_margin" else "SL"
    header = (
        "ERM train",
        "ERM test",
        f"{short} train",
        f"{short} test",
        "Gain",
        "Fit lost",
        "Delta_G",
    )
    return Table(_method_label(table, method), ("Severity", *header, "Seeds"), rows)


def _group_table(table: pd.DataFrame, method: Method) -> Table:
    runs = tables.runs_of(table, method)
    frame = pd.DataFrame({m: tables.by_severity(runs, m).test for m in _GROUP_METRICS})
    rows = [
        (_severity_text(severity), *(estimate.text() for estimate in row.values()))
        for severity, row in tables.over_seeds(frame).items()
    ]
    caption = f"Test accuracy over groups. {_method_label(table, method)}"
    return Table(caption, ("Severity", *_GROUP_METRICS.values()), rows, is_detail=True)


def _test_set_table(table: pd.DataFrame, methods: list[Method]) -> Table:
    tests = table[(table.split == "test") & table.metric.isin(["accuracy", "group_accuracy"])]
    rows = []
    for (shift, severity, group), runs in tests.groupby(["shift", "severity", "group"], sort=False):
        cells = [Estimate.of(tables.runs_of(runs, method).value).text() for method in methods]
        name = f"{shift}: {group}" if group else shift
        rows.append((name, _severity_text(severity), f"{runs['count'].iloc[0]:,}", *cells))
    header = ("Test set", "Severity", "Rows", *(_method_label(table, m) for m in methods))
    return Table("Accuracy on each test set", header, rows, is_detail=True)

"""What a report says about one study, as plain text and tables. It holds no markup."""

from typing import NamedTuple

import pandas as pd

from dpshift.report import figures, margin, tables
from dpshift.report.parts import Parts, Table, privacy_cells, terms
from dpshift.report.tables import Estimate
from dpshift.studies.store import Results

_GAP_HEADER = ("ERM train", "ERM test", "SL train", "SL test", "Gain", "Fit lost", "Delta_G")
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


def _method_label(table: pd.DataFrame, sigma: float | None) -> str:
    if sigma is None:
        return "ERM"
    epsilon, tv = privacy_cells(tables.runs_of(table, sigma))
    return f"SL, sigma {sigma:g}: epsilon {epsilon}, TV {tv}"


def _severity_text(severity: int) -> str:
    return str(severity) if severity else "none"


def _shift_parts(table: pd.DataFrame) -> Parts:
    sigmas = tables.noise_levels(table)
    methods: list[float | None] = [None, *sigmas] if (table.method == "erm").any() else [*sigmas]

    def curve(sigma: float | None, metric: str) -> dict[float, Estimate]:
        frame = tables.by_severity(tables.runs_of(table, sigma), metric)
        return {severity: row["test"] for severity, row in tables.over_seeds(frame).items()}

    plots = {
        f"{label} against shift severity": figures.against_severity(
            label, curve(None, metric), {_method_label(table, s): curve(s, metric) for s in sigmas}
        )
        for metric, label in _FIGURE_METRICS.items()
        if (table.metric == metric).any()
    }
    details = [_gap_table(table, sigma) for sigma in sigmas or methods]
    if (table.metric == "worst_group_accuracy").any():
        details += [_group_table(table, sigma) for sigma in methods]
    details.append(_test_set_table(table, methods))
    return _shift_summary(table, methods), plots, details


def _shift_summary(table: pd.DataFrame, methods: list[float | None]) -> Table:
    severities, rows = sorted(set(table.severity.dropna()) - {0}), []
    for sigma in methods:
        gaps = tables.gaps(table, sigma)
        clean, shifted = tables.pooled(gaps, [0]), tables.pooled(gaps, severities)
        test = "erm_test" if sigma is None else "sl_test"
        cells = [clean[test].text(), shifted[test].text()]
        cells += ["" if sigma is None else shifted[c].text(True) for c in ("gain", "delta_g")]
        name = "ERM" if sigma is None else f"SL, sigma {sigma:g}"
        rows.append((name, *privacy_cells(tables.runs_of(table, sigma)), *cells))
    header = ("Method", "Epsilon", "TV", "No shift", "Shifted", "Gain", "Delta_G")
    caption = f"Test accuracy; shifted is the mean of severities {', '.join(map(str, severities))}"
    return Table(caption, header, rows, (_GAIN, *terms(table, "SL run")))


def _gap_table(table: pd.DataFrame, sigma: float | None) -> Table:
    rows = [
        (
            _severity_text(severity),
            *(row[column].text(column in _DIFFERENCES) for column in tables.GAP_COLUMNS),
            str(row["gain"].seeds),
        )
        for severity, row in tables.over_seeds(tables.gaps(table, sigma)).items()
    ]
    return Table(_method_label(table, sigma), ("Severity", *_GAP_HEADER, "Seeds"), rows)


def _group_table(table: pd.DataFrame, sigma: float | None) -> Table:
    runs = tables.runs_of(table, sigma)
    frame = pd.DataFrame({m: tables.by_severity(runs, m).test for m in _GROUP_METRICS})
    rows = [
        (_severity_text(severity), *(estimate.text() for estimate in row.values()))
        for severity, row in tables.over_seeds(frame).items()
    ]
    caption = f"Test accuracy over groups. {_method_label(table, sigma)}"
    return Table(caption, ("Severity", *_GROUP_METRICS.values()), rows, is_detail=True)


def _test_set_table(table: pd.DataFrame, methods: list[float | None]) -> Table:
    tests = table[(table.split == "test") & table.metric.isin(["accuracy", "group_accuracy"])]
    rows = []
    for (shift, severity, group), runs in tests.groupby(["shift", "severity", "group"], sort=False):
        cells = [Estimate.of(tables.runs_of(runs, sigma).value).text() for sigma in methods]
        name = f"{shift}: {group}" if group else shift
        rows.append((name, _severity_text(severity), f"{runs['count'].iloc[0]:,}", *cells))
    header = ("Test set", "Severity", "Rows", *(_method_label(table, s) for s in methods))
    return Table("Accuracy on each test set", header, rows, is_detail=True)

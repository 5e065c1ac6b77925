"""The source paper's measure, tables and figures, on this study's runs.

The paper is "Limits of Algorithmic Stability for Distributional Generalization".
"""

import functools
from importlib import resources

import pandas as pd

from dpshift.report import figures
from dpshift.report.estimates import INTERVALS, Estimate, interval_cell
from dpshift.report.figures import Curve, Plot
from dpshift.report.parts import ReportTable
from dpshift.report.shift import comparison, plots
from dpshift.report.shift.comparison import ShiftResults
from dpshift.studies import metrics
from dpshift.studies.verdict.compared import ERM, MethodLevel
from dpshift.studies.verdict.samples import Interval, Sample

_PUBLISHED_COLUMNS = ("erm_train", "erm_test", "sl_train", "sl_test", "gain", "delta_g")
_REVERSED_TABLE = 10  # it prints Gain with the opposite sign
_FIGURE_4 = ("brightness", "spatter", "saturate")  # the corruptions in that figure of the paper
_PUBLISHED = (
    "Published: the CNN on CIFAR-10 for 100 epochs, tuned on each test set; its ± is as printed."
)
_OTHER_TASK = "This study has other data or another model, so compare signs and trends alone."
_OTHER_SEVERITIES = "The source paper does not define its label-shift severities."


@functools.cache
def published() -> pd.DataFrame:
    """The paper's Tables 7 to 11, with the sign of Table 10's Gain corrected."""
    with (resources.files(__package__) / "published.csv").open() as file:
        table = pd.read_csv(file)
    table.loc[table.table == _REVERSED_TABLE, "gain"] *= -1
    return table


def _by_severity(study: ShiftResults, method: MethodLevel) -> dict[int, dict[str, Sample]]:
    found = {severity: study.beside_erm(method, severity) for severity in study.levels}
    return {severity: row for severity, row in found.items() if len(row["test"].seeds)}


def _gain(study: ShiftResults, method: MethodLevel, sample: Sample) -> str:
    found = study.difference(sample, method).within(*metrics.limits_of_a_difference(study.metric))
    return interval_cell(found, signed=True)


def delta_g_table(study: ShiftResults) -> ReportTable:
    """Delta_G split into its two parts, which tell robustness from underfitting."""
    rows = []
    for method in study.other_methods:
        found = _by_severity(study, method)
        for severity, row in found.items():
            delta_g = [row["delta_g"]]
            delta_g += [delta_g[0].minus(found[0]["delta_g"])] if severity and 0 in found else []
            whole, *net = (interval_cell(study.difference(s, method), signed=True) for s in delta_g)
            parts = (_gain(study, method, row[name]) for name in ("gain", "fit_lost"))
            rows.append(
                (study.labels[method], study.levels[severity], whole, *parts, net[0] if net else "")
            )
    header = ("Method", study.level_header, "Delta_G", "Gain", "Fit lost", "Net of no shift")
    note = "A model that learns nothing has nothing to lose, so even the net value can favour it."
    caption = "Delta_G as Gain plus Fit lost, and net of its value with no shift"
    return ReportTable(caption, header, rows, (note, INTERVALS))


def table(study: ShiftResults, method: MethodLevel) -> ReportTable:
    """One method against ERM at each severity, and the paper's rows if it has that sigma."""
    theirs, rows = _counterpart(study, method), []
    for severity, row in _by_severity(study, method).items():
        name, source = study.levels[severity], ["this study"] * (not theirs.empty)
        cells: list[str] = [study.cell(row[column], study.metric) for column in comparison.SCORES]
        cells.append(_gain(study, method, row["gain"]))
        cells.append(interval_cell(study.difference(row["delta_g"], method), signed=True))
        rows.append((name, *source, *cells, str(len(row["test"].seeds))))
        for _, printed in theirs[theirs.severity == severity].iterrows():
            values = (Estimate(printed[c], printed[f"{c}_sd"], 3) for c in _PUBLISHED_COLUMNS)
            texts = (value.text(signed=place >= 4) for place, value in enumerate(values))
            rows.append((name, "published", *texts, "3"))
    who = "DP-SGD" if method.name == "sl" else "Method"
    scores = [f"{name} {split}" for name in ("ERM", who) for split in ("train", "test")]
    source = ["Source"] * (not theirs.empty)
    header = (study.level_header, *source, *scores, "Gain", "Delta_G", "Seeds")
    if theirs.empty:
        return ReportTable(study.labels[method], header, rows, is_detail=True)
    number, record = theirs.table.iloc[0], study.results.record
    is_same_task = (
        record["data"]["name"] in ("cifar10", "cifar10_c") and record["model"] == "cifar_cnn"
    )
    notes = [_PUBLISHED, *[_OTHER_TASK] * (not is_same_task)]
    notes += [_OTHER_SEVERITIES] * (study.results.study == "label")
    notes += ["Its Gain is printed with the wrong sign, corrected here."] * int(
        number == _REVERSED_TABLE
    )
    caption = f"Beside the source paper's Table {number}. {study.labels[method]}"
    return ReportTable(caption, header, rows, tuple(notes), is_detail=not is_same_task)


def _counterpart(study: ShiftResults, method: MethodLevel) -> pd.DataFrame:
    """The published rows for this kind of shift and this sigma; often there are none."""
    theirs, name = published(), study.results.study
    is_comparable = method.name == "sl" and study.metric == "accuracy"
    is_comparable &= bool(study.corruptions) or name == "label"
    return theirs[is_comparable & (theirs.study == name) & (theirs.sigma == method.sigma)]


def paper_figures(study: ShiftResults) -> dict[str, Plot]:
    """The paper's Figures 3 and 4, and Delta_G against the noise."""
    private = study.levels_of("sl")
    if not private or ERM not in study.methods:
        return {}

    def gap(method: MethodLevel) -> Curve:
        found = _by_severity(study, method).items()
        return {s: row["train"].minus(row["test"]).interval(study.level) for s, row in found}

    def delta_g(method: MethodLevel) -> Curve:
        found = {} if method == ERM else _by_severity(study, method)
        return {s: study.difference(row["delta_g"], method) for s, row in found.items()}

    def gap_by_corruption(method: MethodLevel) -> Curve:
        return {
            number: study.gap(method, study.severities, name).interval(study.level)
            for number, name in enumerate(study.corruptions)
        }

    label, plot = f"Train minus test {study.score}", functools.partial(plots.over_shifts, study)
    found = {
        "The generalisation gap (its Figure 3)": plot(label, private, gap),
        "Delta_G against shift (its Figure 3)": plot("Delta_G", private, delta_g),
    }
    if study.corruptions:
        names = dict(enumerate(study.corruptions))
        by_name = plot(label, private, gap_by_corruption, names)
        found["The gap by corruption (its Figure 3)"] = by_name
    for name in [name for name in _FIGURE_4 if name in study.corruptions] or study.corruptions[:3]:
        curve = plots.score_curve(study, study.metric, name)
        found[f"Under {name} (its Figure 4)"] = plot(f"Test {study.score}", private, curve)
    for field, noise in (("sigma", "sigma"), ("target_epsilon", "epsilon")):
        curves: dict[str, dict[float, Estimate | Interval]] = {}
        for method in (method for method in private if getattr(method, field) >= 0):
            for severity, interval in delta_g(method).items():
                name = f"{study.level_header}: {study.levels[int(severity)]}"
                curves.setdefault(name, {})[getattr(method, field)] = interval
        if curves:
            found[f"Delta_G against {noise}"] = figures.against_noise(
                noise.title(), "Delta_G", curves
            )
    return found

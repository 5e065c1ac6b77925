"""Tables in the source paper's form, with its published values beside the study's.

The paper is "Limits of Algorithmic Stability for Distributional Generalization".
"""

import functools
from importlib import resources

import pandas as pd

from dpshift.report.estimates import Estimate
from dpshift.report.parts import ReportTable
from dpshift.report.shift import comparison
from dpshift.report.shift.comparison import MethodLevel, ShiftResults

_COLUMNS = (*comparison.SCORES, "gain", "delta_g")
_REVERSED_TABLE = 10  # it prints Gain with the opposite sign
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


def table(study: ShiftResults, method: MethodLevel) -> ReportTable:
    """One method against ERM at each severity, and the paper's rows if it has that sigma."""
    theirs, rows = _counterpart(study, method), []
    for severity, row in comparison.over_seeds(study.gaps[method]).items():
        name, source = study.levels[severity], ["this study"] * (not theirs.empty)
        rows.append((name, *source, *_cells(row), str(row["sl_test"].seeds)))
        for _, printed in theirs[theirs.severity == severity].iterrows():
            values = {c: Estimate(printed[c], printed[f"{c}_sd"], 3) for c in _COLUMNS}
            rows.append((name, "published", *_cells(values), "3"))
    who = "SL" if method.name == "sl" else "Method"
    scores = [f"{name} {split}" for name in ("ERM", who) for split in ("train", "test")]
    header = (
        study.level_header,
        *["Source"] * (not theirs.empty),
        *scores,
        "Gain",
        "Delta_G",
        "Seeds",
    )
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


def _cells(row: dict[str, Estimate]) -> list[str]:
    return [row[column].text(signed=column in comparison.DIFFERENCES) for column in _COLUMNS]


def _counterpart(study: ShiftResults, method: MethodLevel) -> pd.DataFrame:
    """The published rows for this kind of shift and this sigma; often there are none."""
    theirs, name = published(), study.results.study
    is_comparable = method.name == "sl" and study.metric == "accuracy"
    is_comparable &= bool(study.corruptions) or name == "label"
    return theirs[is_comparable & (theirs.study == name) & (theirs.sigma == method.sigma)]

"""The margin study's accuracy against epsilon."""

import math

import pandas as pd

from dpshift.report import figures, tables
from dpshift.report.parts import Parts, Table, epsilon_text, privacy_cells, terms


def parts(table: pd.DataFrame) -> Parts:
    def accuracies(runs: pd.DataFrame) -> list[str]:
        return [tables.margin_estimate(runs, split).text() for split in ("train", "test")]

    rows, curve, references = [], {}, {}
    for epsilon, runs in table[table.method == "adaptive_margin"].groupby("epsilon"):
        margin = runs.value[runs.metric == "margin"].quantile(0.5, interpolation="lower")
        rows.append(("Adaptive margin", *privacy_cells(runs), *accuracies(runs), f"{margin:.2g}"))
        curve[epsilon] = tables.margin_estimate(runs, "test")
    for method, name in (("svm", "Linear SVM"), ("majority", "Majority class")):
        runs = table[table.method == method]
        rows.append((name, epsilon_text(math.inf), "", *accuracies(runs), ""))
        references[f"{name}, not private"] = tables.margin_estimate(runs, "test").mean
    header = ("Method", "Epsilon", "TV", "Train", "Test", "Median margin")
    summary = Table("Accuracy", header, rows, terms(table, "margin search"))
    if not curve:
        return summary, {}, []
    return (
        summary,
        {"Test accuracy against epsilon": figures.against_epsilon(curve, references)},
        [],
    )

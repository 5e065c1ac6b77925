"""The margin study's accuracy against epsilon."""

import math

import pandas as pd

from dpshift.report import figures
from dpshift.report.estimates import Estimate, margin_estimate
from dpshift.report.parts import Parts, Table, epsilon_text, privacy_cells, terms
from dpshift.studies.store import Results

_METHODS = {"default": "Default method", "adaptive_margin": "Poster's method"}
_REFERENCES = {"svm": "Linear SVM", "majority": "Majority class"}
_MARGIN = "A margin is the chosen setting, on its method's own scale; it does not measure the data."


def parts(results: Results) -> Parts:
    def accuracies(runs: pd.DataFrame) -> list[str]:
        return [margin_estimate(runs, split).text() for split in ("train", "test")]

    table, rows, references = results.table, [], {}
    curves: dict[str, dict[float, Estimate]] = {}
    for method, name in _METHODS.items():
        for epsilon, runs in table[table.method == method].groupby("epsilon"):
            margin = runs.value[runs.metric == "margin"].quantile(0.5, interpolation="lower")
            rows.append((name, *privacy_cells(runs), *accuracies(runs), f"{margin:.2g}"))
            curves.setdefault(name, {})[epsilon] = margin_estimate(runs, "test")
    for method, name in _REFERENCES.items():
        runs = table[table.method == method]
        rows.append((name, epsilon_text(math.inf), "", *accuracies(runs), ""))
        references[f"{name}, not private"] = margin_estimate(runs, "test").mean
    header = ("Method", "Epsilon", "TV", "Train", "Test", "Median margin")
    summary = Table("Accuracy", header, rows, (_MARGIN, *terms(table, "margin search")))
    if not curves:
        return Parts(summary, {}, [])
    figure = figures.against_epsilon("Test accuracy", curves, references)
    return Parts(summary, {"Test accuracy against epsilon": figure}, [])

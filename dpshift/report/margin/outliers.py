"""Margin against the number of outliers removed."""

import pandas as pd

from dpshift.report import figures
from dpshift.report.estimates import Estimate
from dpshift.report.parts import Parts, Table
from dpshift.studies.store import Results

_NOTES = (
    "Each margin is attained on the kept rows by a separator that was found, so it is a lower "
    'bound on the best; "none found" does not prove that none exists. None of this is private.',
    "Few rows in many dimensions can be separated whatever their labels, so a margin means "
    "something only where it exceeds the shuffled labels'. Test accuracy is the separator's, on "
    "all test rows.",
)


def _curve(runs: pd.DataFrame, method: str, metric: str) -> dict[float, Estimate]:
    rows = runs[(runs.method == method) & (runs.metric == metric)]
    return {int(k): Estimate.of(v) for k, v in rows.value.groupby(rows.group.astype(int))}


def _margin_text(margin: Estimate | None) -> str:
    if margin is None:
        return "n/a"
    if margin.mean == 0:
        return "none found"
    return f"{margin.mean:#.2g}" + (f" ± {margin.std:.1g}" if margin.seeds > 1 else "")


def parts(results: Results) -> Parts:
    rows: list[tuple[str, ...]] = []
    curves, sizes = {}, []
    for pair, runs in results.table.groupby("scenario", sort=False):
        true, shuffled = (_curve(runs, m, "margin") for m in ("true_labels", "shuffled_labels"))
        accuracies, size = _curve(runs, "true_labels", "accuracy"), runs[runs.metric == "features"]
        n, features = size["count"].iloc[0], size.value.iloc[0]
        curves[pair] = true, shuffled
        sizes.append(f"{n:,} rows of {features:,.0f} features")
        rows += [
            (
                pair,
                f"{removed:,} ({removed / n:.1%})",
                _margin_text(margin),
                _margin_text(shuffled.get(removed)),
                accuracies[removed].text(),
            )
            for removed, margin in true.items()
        ]
    header = ("Classes", "Removed", "Margin", "With shuffled labels", "Test accuracy")
    caption = f"Margin on the kept rows, out of {' or '.join(dict.fromkeys(sizes))}"
    plots = {"Margin against outliers removed": figures.margin_against_outliers(curves)}
    return Parts(Table(caption, header, rows, _NOTES), plots, [])

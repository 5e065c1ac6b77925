"""Error on planted data, beside the poster's stated rate."""

import pandas as pd

from dpshift.report import figures
from dpshift.report.estimates import Estimate, margin_estimate
from dpshift.report.parts import Parts, Table, terms
from dpshift.studies.store import Results

_METHODS = {"default": "Default", "paper": "Poster"}
_SPLITS = ("test", "train")
_RATE = (
    "The stated rate is 1 / (n margin^2 min(epsilon, 1)) + outliers / (n margin), at most 1. Its "
    "constants and log factors are dropped, so it is no bound on these errors: compare shapes."
)


def _curve(runs: pd.DataFrame, method: str, split: str) -> dict[float, Estimate]:
    rows = runs[runs.method == method]
    return {
        value: margin_estimate(point, split, "error")
        for value, point in rows.groupby(rows.group.astype(float))
    }


def parts(results: Results) -> Parts:
    table, rows, plots = results.table, [], {}
    for sweep, runs in table.groupby("scenario", sort=False):
        rate = {value: stated.mean for value, stated in _curve(runs, "rate", "test").items()}
        curves = {
            name: (_curve(runs, method, "test"), _curve(runs, method, "train"))
            for method, name in _METHODS.items()
        }
        plots[f"Error against {sweep}"] = figures.error_beside_rate(
            sweep.capitalize(), curves, rate
        )
        rows += [
            (
                sweep.capitalize(),
                f"{value:,g}",
                *(curve[value].text() for both in curves.values() for curve in both),
                f"{stated:.3f}",
            )
            for value, stated in rate.items()
        ]
    base = results.record["config"]["margin"]["planted"]["base"]
    caption = "Error as one quantity varies from " + ", ".join(
        f"{name} {v:,g}" for name, v in base.items()
    )
    errors = (f"{name} {split}" for name in _METHODS.values() for split in _SPLITS)
    header = ("Varied", "Value", *errors, "Stated rate")
    return Parts(
        Table(caption, header, rows, (_RATE, *terms(table, "fit", with_tv=False))), plots, []
    )

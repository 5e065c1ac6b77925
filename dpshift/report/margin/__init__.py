"""What a report shows of the margin study: a table and figures for each experiment."""

import math

import pandas as pd

from dpshift.report import figures
from dpshift.report.estimates import Estimate, margin_estimate
from dpshift.report.margin import comparison
from dpshift.report.parts import Exhibits, Parts, ReportTable, epsilon_text, privacy_cells, terms
from dpshift.studies.results import Results

_ACCURACY_METHODS = {"default": "Default method", "adaptive_margin": "Paper's method"}
_REFERENCES = {"svm": "Linear SVM", "majority": "Majority class"}
_MARGIN_NOTE = (
    "A margin is the chosen setting, on its method's own scale; it does not measure the data."
)
_PLANTED_METHODS = {"default": "Default", "paper": "Paper"}
_SPLITS = ("test", "train")
_RATE_NOTE = (
    "The stated rate is 1 / (n margin^2 min(epsilon, 1)) + outliers / (n margin), at most 1. Its "
    "constants and log factors are dropped, so it is no bound on these errors: compare shapes."
)
_OUTLIERS_NOTES = (
    "Each margin is attained on the kept rows by a separator that was found, so it is a lower "
    'bound on the best; "none found" does not prove that none exists. None of this is private.',
    "Few rows in many dimensions can be separated whatever their labels, so a margin means "
    "something only where it exceeds the shuffled labels'. Test accuracy is the separator's, on "
    "all test rows.",
)


def title(results: Results) -> str:
    """Returns the report's title."""
    template, record = _EXPERIMENTS[_experiment(results)][0], results.record
    return template.format(name=record["data"]["name"], model=record["model"])


def warnings(results: Results) -> list[str]:
    """Returns the warnings that only this study has."""
    return comparison.warnings(results) if _experiment(results) == "comparison" else []


def parts(results: Results) -> Parts:
    """Returns the experiment's summary table, figures and further tables."""
    return _EXPERIMENTS[_experiment(results)][1](results)


def _experiment(results: Results) -> str:
    """Returns the experiment's name. A folder without the setting holds "accuracy"."""
    return results.record["config"].get("margin", {}).get("experiment", "accuracy")


def _accuracy_parts(results: Results) -> Parts:
    """Both methods' accuracy against epsilon, beside the references."""

    def accuracies(runs: pd.DataFrame) -> list[str]:
        return [margin_estimate(runs, split).text() for split in ("train", "test")]

    table, rows, references = results.table, [], {}
    curves: dict[str, dict[float, Estimate]] = {}
    for method, name in _ACCURACY_METHODS.items():
        for epsilon, runs in table[table.method == method].groupby("epsilon"):
            margin = runs.value[runs.metric == "margin"].quantile(0.5, interpolation="lower")
            rows.append((name, *privacy_cells(runs), *accuracies(runs), f"{margin:.2g}"))
            curves.setdefault(name, {})[epsilon] = margin_estimate(runs, "test")
    for method, name in _REFERENCES.items():
        runs = table[table.method == method]
        rows.append((name, epsilon_text(math.inf), "", *accuracies(runs), ""))
        references[f"{name}, not private"] = margin_estimate(runs, "test").mean
    header = ("Method", "Epsilon", "TV", "Train", "Test", "Median margin")
    summary = ReportTable("Accuracy", header, rows, (_MARGIN_NOTE, *terms(table, "margin search")))
    if not curves:
        return Parts(summary, Exhibits({}, []))
    figure = figures.against_epsilon("Test accuracy", curves, references)
    return Parts(summary, Exhibits({"Test accuracy against epsilon": figure}, []))


def _planted_parts(results: Results) -> Parts:
    """Error on planted data along each sweep, beside the paper's stated rate."""
    table, rows, plots = results.table, [], {}
    for sweep, runs in table.groupby("scenario", sort=False):
        rate = {
            value: stated.mean for value, stated in _planted_curve(runs, "rate", "test").items()
        }
        curves = {
            name: (_planted_curve(runs, method, "test"), _planted_curve(runs, method, "train"))
            for method, name in _PLANTED_METHODS.items()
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
    errors = (f"{name} {split}" for name in _PLANTED_METHODS.values() for split in _SPLITS)
    header = ("Varied", "Value", *errors, "Stated rate")
    return Parts(
        ReportTable(caption, header, rows, (_RATE_NOTE, *terms(table, "fit", with_tv=False))),
        Exhibits(plots, []),
    )


def _planted_curve(runs: pd.DataFrame, method: str, split: str) -> dict[float, Estimate]:
    rows = runs[runs.method == method]
    return {
        value: margin_estimate(point, split, "error")
        for value, point in rows.groupby(rows.group.astype(float))
    }


def _outliers_parts(results: Results) -> Parts:
    """Margin against the number of outliers removed, for true and shuffled labels."""
    rows: list[tuple[str, ...]] = []
    curves, sizes = {}, []
    for pair, runs in results.table.groupby("scenario", sort=False):
        true, shuffled = (
            _outliers_curve(runs, m, "margin") for m in ("true_labels", "shuffled_labels")
        )
        accuracies, size = (
            _outliers_curve(runs, "true_labels", "accuracy"),
            runs[runs.metric == "features"],
        )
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
    return Parts(ReportTable(caption, header, rows, _OUTLIERS_NOTES), Exhibits(plots, []))


def _outliers_curve(runs: pd.DataFrame, method: str, metric: str) -> dict[float, Estimate]:
    rows = runs[(runs.method == method) & (runs.metric == metric)]
    return {int(k): Estimate.of(v) for k, v in rows.value.groupby(rows.group.astype(int))}


def _margin_text(margin: Estimate | None) -> str:
    if margin is None:
        return "n/a"
    if margin.mean == 0:
        return "none found"
    return f"{margin.mean:#.2g}" + (f" ± {margin.std:.1g}" if margin.seeds > 1 else "")


_EXPERIMENTS = {
    "accuracy": ("Adaptive margin on {name} ({model})", _accuracy_parts),
    "outliers": ("Margin after removing outliers, on {name}", _outliers_parts),
    "planted": ("Adaptive margin on planted data", _planted_parts),
    "comparison": ("Private linear classifiers compared", comparison.parts),
}

"""The report of the comparison experiment: its table of accuracies, and the details behind it."""

import math
from collections.abc import Iterator

import pandas as pd

from dpshift.report import figures
from dpshift.report.estimates import Estimate
from dpshift.report.parts import Exhibits, Parts, ReportTable, epsilon_text, terms
from dpshift.studies.results import Results

_PRIVATE = {
    "default": "Default",
    "paper": "Paper",
    "dp_sgd": "DP-SGD *",
    "known_margin": "Known margin *",
    "surrogate_loss": "Surrogate loss *",
    "diffprivlib": "diffprivlib *",
}
_REFERENCES = {"svm": "Linear SVM *", "majority": "Majority class"}
_NAMES = _PRIVATE | _REFERENCES
_TASKS = {
    "adult": "Adult",
    "diabetes": "Diabetes",
    "sentiment": "Sentiment",
    "fashion_mnist": "Fashion",
    "cifar10": "CIFAR-10",
    "digits": "Digits",
}
_NOTES = (
    "* Tuned on the test rows for free, for each task, epsilon and metric. Known margin is in the "
    "manner of NUZ20 and surrogate loss in that of BMS22's Theorem 3.2; neither is its authors' "
    "code. An average is shown only where every task has run.",
    "The default method was developed on Adult's training file, other Fashion-MNIST classes and "
    "other datasets. Digits and Sentiment were also seen then; Diabetes and CIFAR-10 were not.",
)
_PEER = "diffprivlib's guarantee is a stronger one: delta is 0, and a neighbour replaces a row."
_BOUNDS = ReportTable(
    "Bounds on population error, as Wang, Zhu and Wang state them",
    ("Source", "Separable data", "Added otherwise", "Polynomial time", "Run above as"),
    [
        ("NUZ20", "1 / (n g² e)", "no bound", "yes", "Known margin"),
        ("BMS22 3.1", "1 / (n g² e)", "R + sqrt(R (1 / (n g)² + 1 / n))", "no", "not run"),
        ("BMS22 3.2", "1 / (g sqrt(n e))", "L", "yes", "Surrogate loss"),
        ("Wang, Zhu and Wang", "1 / (n g² e)", "outliers / (n g)", "yes", "Paper"),
    ],
    (
        "g is the margin and e is epsilon; log factors are dropped. R is the least share of rows "
        "within the margin, and L the least hinge loss.",
    ),
)


def _lacks_peer(results: Results) -> bool:
    settings = results.record["config"]["margin"]["comparison"]
    return "diffprivlib" in settings["methods"] and not settings["diffprivlib_python"]


def warnings(results: Results) -> list[str]:
    """Returns a warning if diffprivlib was listed but could not run."""
    reason = "diffprivlib was not run: margin.comparison.diffprivlib_python names no Python."
    return [reason] if _lacks_peer(results) else []


def _lines(results: Results) -> Iterator[tuple[float, str, pd.DataFrame]]:
    """Each planned epsilon and method, with the rows that it has so far."""
    settings, table = results.record["config"]["margin"], results.table
    for epsilon in (*sorted(settings["epsilons"]), math.inf):
        for method in _PRIVATE if epsilon < math.inf else _REFERENCES:
            if method in settings["comparison"]["methods"]:
                yield epsilon, method, table[(table.method == method) & (table.epsilon == epsilon)]


def _by_seed(runs: pd.DataFrame, tasks: list[str], metric: str = "accuracy") -> pd.DataFrame:
    """(seeds, tasks) in percent; NaN where a task has not run."""
    rows = runs[runs.metric == metric].fillna({"seed": 0})
    return 100 * rows.pivot(index="seed", columns="scenario", values="value").reindex(columns=tasks)


def _average(runs: pd.DataFrame, tasks: list[str]) -> Estimate:
    return Estimate.of(_by_seed(runs, tasks).mean(axis=1, skipna=False))


def _percent(estimate: Estimate) -> str:
    if pd.isna(estimate.mean):
        return "not run"
    return f"{estimate.mean:.1f}" + (f" ± {estimate.std:.1f}" if estimate.seeds > 1 else "")


def parts(results: Results) -> Parts:
    """Returns the table of accuracies, the figure of their averages, and the further tables."""
    table, tasks = results.table, results.record["config"]["margin"]["comparison"]["tasks"]
    rare = list(table.scenario[table.metric == "auc"].unique())
    rows, references = [], {}
    curves: dict[str, dict[float, Estimate]] = {}
    for epsilon, method, runs in _lines(results):
        accuracies, aucs = _by_seed(runs, tasks), _by_seed(runs, rare, "auc")
        average, name = _average(runs, tasks), _NAMES[method]
        cells = [*(Estimate.of(accuracies[task]) for task in tasks), average]
        cells += [Estimate.of(aucs[task]) for task in rare]
        rows.append((name, epsilon_text(epsilon), *map(_percent, cells)))
        if pd.notna(average.mean) and method in _PRIVATE:
            curves.setdefault(name, {})[epsilon] = average
        elif pd.notna(average.mean):
            references[f"{name}, not private"] = average.mean
    header = ("Method", "Epsilon", *(_TASKS[task] for task in tasks), "Average")
    header += tuple(f"{_TASKS[task]} AUC" for task in rare)
    is_peer = table.method == "diffprivlib"
    notes = (*_NOTES, *terms(table[~is_peer], "fit", with_tv=False))
    notes += (_PEER,) if is_peer.any() else ()
    summary = ReportTable("Test accuracy in percent", header, rows, notes)
    plots = {}
    if curves:
        figure = figures.against_epsilon("Average test accuracy (%)", curves, references)
        plots["Average test accuracy against epsilon"] = figure
    further = [_leads(results, tasks), _sizes(table), _BOUNDS, _settings(table)]
    return Parts(summary, Exhibits(plots, [shown for shown in further if shown.rows]))


def _leads(results: Results, tasks: list[str]) -> ReportTable:
    """The default method's lead over each other private method."""
    means = {
        (method, epsilon): _by_seed(runs, tasks).mean(skipna=False)
        for epsilon, method, runs in _lines(results)
    }
    epsilons = [epsilon for method, epsilon in means if method == "default"]

    def lead(method: str, epsilon: float) -> str:
        gaps = means["default", epsilon] - means[method, epsilon]
        if gaps.isna().any():
            return "not run"
        return f"{gaps.mean():+.2f}, ahead on {(gaps > 0).sum()} of {len(tasks)}"

    rows = [
        (name, *(lead(method, epsilon) for epsilon in epsilons))
        for method, name in _PRIVATE.items()
        if epsilons and method != "default" and (method, epsilons[0]) in means
    ]
    header = ("Against", *(f"Epsilon {epsilon_text(epsilon)}" for epsilon in epsilons))
    note = "A task counts as ahead however small the gap; see the deviations above."
    return ReportTable("The default's lead in points, averaged over tasks", header, rows, (note,))


def _sizes(table: pd.DataFrame) -> ReportTable:
    """Each task's rows and features."""
    rows = []
    for task, runs in table.groupby("scenario", sort=False):
        train, test = (runs[runs.metric == metric].iloc[0] for metric in ("features", "accuracy"))
        rows.append(
            (_TASKS[task], *(f"{n:,.0f}" for n in (train["count"], test["count"], train.value)))
        )
    return ReportTable("The tasks", ("Task", "Training rows", "Test rows", "Features"), rows)


def _settings(table: pd.DataFrame) -> ReportTable:
    """The setting that tuning on the test rows chose for each baseline."""
    rows: list[tuple[str, ...]] = [
        (
            _TASKS[row.scenario],
            _NAMES[row.method],
            epsilon_text(row.epsilon),
            row.metric.removesuffix("_edge_gain"),
            row.group,
            "all edge" if pd.isna(row.value) else f"{100 * row.value:.2f}",
        )
        for row in table[table.metric.str.endswith("_edge_gain")].itertuples()
    ]
    header = ("Task", "Method", "Epsilon", "Tuned for", "Best setting", "Edge gain")
    note = (
        "Edge gain is the points that the best setting has over the best one away from the grid's "
        "edges. Where it is large, a wider grid might do better still."
    )
    return ReportTable("The settings chosen on test", header, rows, (note,), is_detail=True)

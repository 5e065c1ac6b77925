"""Chooses a shift study's figures. Each function returns them by their captions."""

from collections.abc import Callable, Sequence

import pandas as pd

from dpshift.report import figures
from dpshift.report.estimates import Estimate
from dpshift.report.figures import Curve, Plot
from dpshift.report.shift import comparison, verdict
from dpshift.report.shift.comparison import CHECKPOINTS, ERM, SLOW, MethodLevel, ShiftResults
from dpshift.studies import metrics

_FIGURE_4 = ("brightness", "spatter", "saturate")  # the corruptions in that figure of the paper


def _kinds(study: ShiftResults) -> dict[str, list[MethodLevel]]:
    """Groups the methods that share a figure, by the words that end its caption."""
    found: dict[str, list[MethodLevel]] = {}
    for method in study.other_methods:
        kind = "corrections" if method.variant else method.kind
        found.setdefault("" if kind == "main" else f": {kind}", []).append(method)
    return found or {"": []}


def _plot(
    study: ShiftResults,
    label: str,
    methods: Sequence[MethodLevel],
    curve: Callable[[pd.DataFrame], Curve],
    names: dict[int, str] | None = None,
) -> Plot:
    """Plots ERM and `methods`, each as the `curve` of its rows, over shifts or over `names`."""
    erm, others = curve(study.runs(ERM)), {study.labels[m]: curve(study.runs(m)) for m in methods}
    if names or study.is_natural:
        return figures.by_category(label, names or study.levels, erm, others)
    return figures.against_severity(label, erm, others)


def _test_curve(metric: str, shift: str = "") -> Callable[[pd.DataFrame], Curve]:
    def curve(runs: pd.DataFrame) -> Curve:
        kept = runs[runs["shift"].isin(["", "none", shift])] if shift else runs
        return comparison.curve(comparison.by_severity(kept, metric), "test")

    return curve


def scores(study: ShiftResults) -> dict[str, Plot]:
    """Test scores against the shift, or by group where there is only one test set."""
    plots, test = {}, f"Test {study.score}"
    groups = dict(enumerate(study.tests.group[study.tests.group != ""].unique()))

    def by_group(runs: pd.DataFrame) -> Curve:
        runs = runs[(runs.split == "test") & (runs.metric == f"group_{study.metric}")]
        return {
            n: comparison.seed_estimate(runs[runs.group == name])
            for n, name in groups.items()
            if len(runs)
        }

    shown = {test: study.metric}
    shown |= {f"Worst-group test {study.score}": study.worst} if study.has_groups else {}
    for kind, methods in _kinds(study).items():
        if study.has_groups and len(study.levels) == 1:
            plots[f"{test} by group{kind}"] = _plot(study, test, methods, by_group, groups)
            continue
        for label, metric in shown.items():
            plots[f"{label} against shift{kind}"] = _plot(
                study, label, methods, _test_curve(metric)
            )
    return plots


def effective_robustness(study: ShiftResults) -> dict[str, Plot]:
    """Each method's shifted and in-distribution score, beside the curve of ERM's checkpoints."""
    severities = verdict.judged_severities(study)
    # Where each severity has a training set of its own, their curves cannot be averaged.
    if study.tests.groupby("scenario").severity.nunique().max() == 1:
        severities = severities[-1:]

    def path(method: MethodLevel) -> list[tuple[float, float]]:
        found = verdict.points(study, study.runs(method))
        means = comparison.means(
            found[found.severity.isin(severities)], ["step"], ["in_dist", "shifted"]
        )
        return list(means.dropna().itertuples(index=False, name=None))

    score = metrics.label_of(study.results.verdict_metric)
    where = "averaged over the shifts"
    if len(severities) == 1:
        where = f"{study.level_header.lower()} {study.levels[severities[0]]}"
        where = where if severities[0] else "held-out rows"
    return {
        f"Effective robustness, {where}{kind}": figures.beside_checkpoints(
            "In-distribution score",
            f"Shifted {score}",
            path(CHECKPOINTS),
            path(SLOW),
            path(ERM),
            {study.labels[method]: path(method) for method in methods},
        )
        for kind, methods in _kinds(study).items()
    }


def paper_figures(study: ShiftResults) -> dict[str, Plot]:
    """The source paper's Figures 3 and 4 on this study's runs, and Delta_G against the noise."""
    private = [method for method in study.methods if method.name == "sl"]
    if not private or ERM not in study.methods:
        return {}

    def gap(runs: pd.DataFrame) -> Curve:
        frame = comparison.by_severity(runs, study.metric)
        return comparison.curve(frame.assign(gap=frame.train - frame.test), "gap")

    def delta_g(runs: pd.DataFrame) -> Curve:
        if (runs.method == ERM.name).all():
            return {}
        return comparison.curve(
            comparison.against_erm(study.runs(ERM), runs, study.metric), "delta_g"
        )

    def gap_by_corruption(runs: pd.DataFrame) -> Curve:
        runs, found = runs[runs.metric == study.metric], {}
        for number, name in enumerate(study.corruptions):
            frame = comparison.by_severity(runs[runs["shift"].isin(["", name])], study.metric)
            found[float(number)] = comparison.pooled(
                frame.assign(gap=frame.train - frame.test), study.severities
            )["gap"]
        return found

    label = f"Train minus test {study.score}"
    plots = {
        "The generalisation gap (source paper's Figure 3)": _plot(study, label, private, gap),
        "Delta_G against shift (source paper's Figure 3)": _plot(
            study, "Delta_G", private, delta_g
        ),
    }
    if study.corruptions:
        names = dict(enumerate(study.corruptions))
        plots["The gap by corruption (source paper's Figure 3)"] = _plot(
            study, label, private, gap_by_corruption, names
        )
    for name in [name for name in _FIGURE_4 if name in study.corruptions] or study.corruptions[:3]:
        curve = _test_curve(study.metric, name)
        plots[f"Under {name} (source paper's Figure 4)"] = _plot(
            study, f"Test {study.score}", private, curve
        )
    return plots | _against_noise(study, private)


def _against_noise(study: ShiftResults, private: Sequence[MethodLevel]) -> dict[str, Plot]:
    plots = {}
    for field, label in (("sigma", "sigma"), ("target_epsilon", "epsilon")):
        curves: dict[str, dict[float, Estimate]] = {}
        for method in (method for method in private if getattr(method, field) >= 0):
            for severity, estimate in comparison.curve(study.gaps[method], "delta_g").items():
                name = f"{study.level_header}: {study.levels[int(severity)]}"
                curves.setdefault(name, {})[getattr(method, field)] = estimate
        if curves:
            plots[f"Delta_G against {label}"] = figures.against_noise(
                label.title(), "Delta_G", curves
            )
    return plots

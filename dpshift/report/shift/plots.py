"""Chooses a shift study's figures. Each function returns them by their captions."""

from collections.abc import Callable, Sequence

import numpy as np

from dpshift.report import figures
from dpshift.report.figures import Curve, ForestRow, Plot
from dpshift.report.shift import wording
from dpshift.report.shift.comparison import ShiftResults, on_tests
from dpshift.studies import metrics
from dpshift.studies.verdict.compared import ERM, MethodLevel
from dpshift.studies.verdict.judge import NONE, Judge, Verdict
from dpshift.studies.verdict.samples import Sample

_FIRST_SCREEN_ROWS = 8


def _kinds(study: ShiftResults) -> dict[str, list[MethodLevel]]:
    """Groups the methods that share a figure, by the words that end its caption."""
    found: dict[str, list[MethodLevel]] = {}
    for method in study.other_methods:
        kind = "corrections" if method.variant else method.kind
        found.setdefault("" if kind == "main" else f": {kind}", []).append(method)
    return found or {"": []}


def over_shifts(
    study: ShiftResults,
    label: str,
    methods: Sequence[MethodLevel],
    curve: Callable[[MethodLevel], Curve],
    names: dict[int, str] | None = None,
) -> Plot:
    """Plots the `curve` of ERM and of each of `methods`, over shifts or over `names`."""
    erm, others = curve(ERM), {study.labels[method]: curve(method) for method in methods}
    if names or study.is_natural:
        return figures.by_category(label, names or study.levels, erm, others)
    return figures.against_severity(label, erm, others)


def score_curve(study: ShiftResults, score: str, shift: str = "") -> Callable[[MethodLevel], Curve]:
    """A method's test score at each severity; under one `shift` alone if it is named."""

    def curve(method: MethodLevel) -> Curve:
        runs = on_tests(study.runs(method), score)
        runs = runs[runs["shift"].isin(["none", shift])] if shift else runs
        found = Sample.each(runs, ["severity"])
        return {int(s): study.interval(found[s,], score) for (s,) in sorted(found)}

    return curve


def forests(
    study: ShiftResults, primary: Sequence[Verdict], secondary: Sequence[Verdict]
) -> tuple[dict[str, Plot], dict[str, Plot]]:
    """The first screen's forest plot, and others for the single results that it leaves out."""

    def rows(shown: Sequence[Verdict], *, with_parts: bool) -> list[ForestRow]:
        found = []
        for row in shown:
            found.append(ForestRow(wording.name_of(study, row.levels), row.effective, row.verdict))
            parts = [part for part in secondary if part.method.name == row.method.name]
            found += [
                ForestRow(wording.part_of(study, part), part.effective, part.verdict, True)
                for part in parts
                if with_parts and len(parts) > 1
            ]
        return found

    def forest(shown: list[ForestRow]) -> Plot:
        label = f"Effective robustness, in {metrics.label_of(study.results.verdict_metric)}"
        return figures.forest(label, shown, study.results.equal_within)

    if not (judged := [row for row in primary if row.verdict != NONE]):
        return {}, {}
    caption, whole = "Effective robustness, with 95% intervals", rows(judged, with_parts=True)
    if len(whole) <= max(_FIRST_SCREEN_ROWS, len(judged)):
        return {caption: forest(whole)}, {}
    further = {}
    for kind, methods in _kinds(study).items():
        alike = [row for row in judged if row.method in methods]
        if len(shown := rows(alike, with_parts=True)) > len(alike):
            further[f"Effective robustness by shift and noise level{kind}"] = forest(shown)
    return {caption: forest(rows(judged, with_parts=False))}, further


def scores(study: ShiftResults) -> dict[str, Plot]:
    """Test scores against the shift, or by group where there is only one test set."""
    plots, test = {}, f"Test {study.score}"
    groups = dict(enumerate(study.tests.group[study.tests.group != ""].unique()))

    def by_group(method: MethodLevel) -> Curve:
        found = Sample.each(on_tests(study.runs(method), f"group_{study.metric}"), ["group"])
        known = {n: found[name,] for n, name in groups.items() if (name,) in found}
        return {n: study.interval(sample, study.metric) for n, sample in known.items()}

    shown = {test: study.metric}
    shown |= {f"Worst-group test {study.score}": study.worst} if study.has_groups else {}
    for kind, methods in _kinds(study).items():
        if study.has_groups and len(study.levels) == 1:
            plots[f"{test} by group{kind}"] = over_shifts(study, test, methods, by_group, groups)
            continue
        for label, score in shown.items():
            curve = score_curve(study, score)
            plots[f"{label} against shift{kind}"] = over_shifts(study, label, methods, curve)
    return plots


def beside_curves(study: ShiftResults, judge: Judge) -> dict[str, Plot]:
    """Each method's shifted and in-distribution score, beside the curves of ERM's checkpoints."""
    # The curves of different training sets cannot be averaged, so the last set's are drawn.
    baseline = judge.baselines[-1]
    shifts = [shift for shift in baseline.shifts if shift in judge.pooled_shifts]
    points = baseline.points(shifts)
    rates = [f", learning rate {rate:g}" if np.isfinite(rate) else "" for rate in baseline.rates]
    curves = {f"ERM's checkpoints{rate}": points[baseline.run == n] for n, rate in enumerate(rates)}
    where = "averaged over the shifts"
    if len(shifts) == 1:
        where = f"{study.level_header.lower()} {study.levels[shifts[0]]}"
        where = where if shifts[0] else "held-out rows"
    elif len(judge.baselines) > 1:
        where += f" of {baseline.scenario}"
    return {
        f"Beside ERM's curves, {where}{kind}": figures.beside_checkpoints(
            "In-distribution score",
            f"Shifted {metrics.label_of(study.results.verdict_metric)}",
            curves,
            judge.point(baseline, ERM, shifts),
            {study.labels[method]: judge.point(baseline, method, shifts) for method in methods},
        )
        for kind, methods in _kinds(study).items()
    }

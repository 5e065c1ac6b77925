"""A shift study in words: each method's finding, the summary's notes, and warnings."""

from collections.abc import Sequence

from dpshift.privacy import guarantee
from dpshift.report.estimates import INTERVALS, decimals, interval_cell, p_cell
from dpshift.report.parts import Conclusion, quoted_epsilon, terms
from dpshift.report.shift.comparison import ShiftResults
from dpshift.studies import metrics
from dpshift.studies.imported import STATED
from dpshift.studies.registry import STUDIES
from dpshift.studies.results import CONTEST, Results, with_keys
from dpshift.studies.shift import corrections
from dpshift.studies.shift.methods import MARGIN, METHODS, SETTINGS, title_of
from dpshift.studies.verdict.compared import ERM, MethodLevel, not_covered, unfinished_folds
from dpshift.studies.verdict.judge import (
    EQUAL,
    INCONCLUSIVE,
    LESS,
    MORE,
    NONE,
    Judge,
    Verdict,
    why_no_verdict,
)

_MOST_NAMED = 3  # a sentence counts its single results where there are more
_FEW_ROWS = 200
_GAIN = "ERM is ordinary training. Gain is a method's {0} minus ERM's."
_TUNED = {
    "free": "Each method's settings were chosen by validation {0}; epsilon does not cover that "
    "search.",
    "private": "Private methods chose their settings for each seed by a noisy validation {0}, and "
    "did not stop early. The others chose by its plain mean over the seeds.",
}
_UNPAIRED = (
    "These scores were stored without half-samples, so intervals allow for the worst that the test "
    "rows could do, and a metric that has no such bound has none."
)
_DRAWS = "Intervals of effective robustness also cover the training rows, by {} bootstrap draws."
_BY_PERSON = (
    "Private methods weigh each person alike, while ERM and the scores weigh each row alike, and "
    "one person has up to {rows_per_person} training rows. Part of a Gain may come from that."
)
_ORACLE = (
    "Oracle selection: settings were chosen on each test set by its own score, which flatters "
    "larger grids. The verdicts, effective robustness and the TV table use validation rows' choice."
)
_MARGIN = (
    "The adaptive-margin classifier scales and whitens its inputs and has its own optimiser, so "
    "its Gain is not the effect of privacy alone."
)


def findings(
    study: ShiftResults, judge: Judge, primary: Sequence[Verdict], secondary: Sequence[Verdict]
) -> list[Conclusion]:
    """Each method's primary verdict in words."""
    if not primary:
        reason = why_no_verdict(study) or "no seed has run both ERM and another method"
        return [Conclusion(f"No verdict: {reason}.")]
    if len(reasons := {row.reason for row in primary}) == 1 and primary[0].verdict == NONE:
        return [Conclusion(f"No verdict: {reasons.pop()}.")]
    found = []
    for row in primary:
        parts = [part for part in secondary if part.method.name == row.method.name]
        advice = f"{row.reason[0].upper()}{row.reason[1:]}." if row.verdict == INCONCLUSIVE else ""
        context = (advice, _plain_gain(study, judge, row), _parts(study, row, parts))
        found.append(Conclusion(_answer(study, row), " ".join(filter(None, context))))
    return found


def _answer(study: ShiftResults, row: Verdict) -> str:
    name, effect = name_of(study, row.levels), interval_cell(row.effective, signed=True)
    if row.verdict == NONE:
        return f"There is no verdict on {name}, as {row.reason}."
    p_value = p_cell(row.p_value)
    p = f"< {p_value[1:]}" if p_value.startswith("<") else f"= {p_value}"
    evidence = f"its effective robustness is {effect}, p {p}"
    if row.verdict == INCONCLUSIVE:
        return f"Whether {name} is more robust than ERM is inconclusive: {evidence}."
    if row.verdict == EQUAL:
        return f"{name} is as robust as ERM, within {study.results.equal_within:g}: {evidence}."
    return f"{name} is {row.verdict} than ERM: {evidence}."


def _plain_gain(study: ShiftResults, judge: Judge, row: Verdict) -> str:
    """The plain difference from ERM, and where there is one, why it is not the verdict."""
    if row.verdict == NONE:
        return ""
    gain, score = judge.gain(row, is_primary=True), study.results.verdict_metric
    text = (
        f"Its Gain in {metrics.label_of(score)}, the plain difference from the finished ERM under "
        f"the shift, is {interval_cell(gain, signed=True)}."
    )
    if not (gain.low > 0 or gain.high < 0):
        return text
    own, erm = (decimals(judge.home_score(levels)) for levels in (row.levels, [ERM]))
    return (
        f"{text} That is what its user gets. Effective robustness instead compares it with an ERM "
        f"that scores {own} in distribution, as it does, and not {erm}."
    )


def _parts(study: ShiftResults, row: Verdict, parts: Sequence[Verdict]) -> str:
    """Names the single results that are more or less robust, unless the primary one says so."""
    clauses = []
    for verdict in {MORE: [LESS], LESS: [MORE]}.get(row.verdict, [MORE, LESS]):
        if names := [part_of(study, part) for part in parts if part.verdict == verdict]:
            where = f"in {len(names)} of its {len(parts)} single results"
            named = f"at {' and at '.join(names)}" if len(names) <= _MOST_NAMED else where
            clauses.append(f"{verdict} {named}")
    return f"It is {', and '.join(clauses)}." if clauses and len(parts) > 1 else ""


def name_of(study: ShiftResults, levels: Sequence[MethodLevel]) -> str:
    """A method's name, with the epsilon or the range of epsilons of these noise levels."""
    first = levels[0]
    name = title_of(first.trained_by)
    name += f" with {corrections.TITLES[first.variant]}" if first.variant else ""
    epsilons = [quoted_epsilon(study.runs(method)) for method in levels]
    if not any(map(study.is_private, levels)):
        return f"{name} (not private)"
    span = " to ".join(dict.fromkeys(guarantee.rounded_up(end(epsilons), 3) for end in (min, max)))
    are_weak = [epsilon >= guarantee.WEAK_EPSILON for epsilon in epsilons]
    weak = ", weak" if all(are_weak) else ", in part weak" if any(are_weak) else ""
    is_search = study.runs(first).trial.notna().any()
    scope = " for the whole search" * bool(is_search) + study.scope(first)
    method = METHODS.get(first.trained_by)
    scope += ", group sizes not covered" if method and method.not_covered else ""
    scope += f", {STATED}" * bool((study.runs(first).accountant == STATED).any())
    return f"{name} (epsilon {span}{scope}{weak})"


def part_of(study: ShiftResults, row: Verdict) -> str:
    """What tells a single result from the others of its method: its noise level and its shift."""
    method, severity, names = row.method, int(row.shifts[0]), []
    if len(study.levels_of(method.name)) > 1:
        level = f"sigma {method.sigma:g}" if method.sigma >= 0 else ""
        names.append(level or f"epsilon {method.target_epsilon:g}")
    if len(study.judged_severities) > 1 or not names:
        shift = study.levels[severity] if severity else "held-out rows"
        names.append(shift if study.is_natural else f"severity {shift}")
    return ", ".join(names)


def _is_tuned(results: Results) -> bool:
    return len(results.validated) < results.table.draw.isna().sum()


def _edges(results: Results) -> list[str]:
    """Says where validation rows chose the least or the greatest value that was tried."""
    table = results.table
    runs = with_keys(table[(table.metric == "steps") & table.step.isna() & table.draw.isna()])
    chosen, found = runs.index.isin(results.validated.index), []
    for name in SETTINGS:
        tried = runs.groupby(CONTEST)[name]
        least, most = tried.transform("min"), tried.transform("max")
        for words, edge in (("least", least), ("greatest", most)):
            at_edge = runs.trained_by[chosen & (least < most) & (runs[name] == edge)]
            if names := ", ".join(map(title_of, at_edge.unique())):
                found.append(f"the {words} {name.replace('_', ' ')} for {names}")
    if not found:
        return []
    return [f"Validation rows chose an edge of the grid: {'; '.join(found)}."]


def under_summary(study: ShiftResults) -> tuple[str, ...]:
    """The notes under the summary: what its columns mean, and what epsilon does not cover."""
    results = study.results
    notes = [_GAIN.format(f"{'shifted' if study.severities else 'overall'} {study.score}")]
    notes += [INTERVALS] if study.table.seed.nunique() > 1 else []
    if (study.tests.halves == "")[study.tests.metric == study.metric].all():
        notes.append(_UNPAIRED)
    if draws := results.table.draw.nunique():
        notes.append(_DRAWS.format(draws))
    used = {part for method in study.methods for part in method.parts}
    notes += [_MARGIN] if MARGIN in used else []
    notes += [method.note for name, method in METHODS.items() if name in used and method.note]
    notes += not_covered(used)
    if _is_tuned(results) and results.selection == "validation":
        notes.append(_TUNED[results.tuning].format(metrics.label_of(results.verdict_metric)))
    notes += _edges(results)
    if "persons" in (data := results.record["data"]) and data["rows_per_person"] > 1:
        notes.append(_BY_PERSON.format(**data))
    is_stated = study.table.accountant == STATED
    notes += terms(study.table, "private run")
    for (name, delta), _ in study.table[is_stated].groupby(["method", "delta"]):
        notes.append(f"The epsilon of {name}, at delta = {delta:g}, is {STATED} with its scores.")
    if study.runs(ERM).tv_replace_one.max() <= 0.999:
        notes.append("ERM's TV is below 1 only because so short a run may never draw a given row.")
    notes += _suggested_remedy(study)
    return tuple(notes)


def _suggested_remedy(study: ShiftResults) -> list[str]:
    """The registry's remedy for this kind of shift, if it applies and the study tried none."""
    name = study.results.study
    remedy = STUDIES[name].remedy if name in STUDIES else ""
    # Augmentation needs pixels and helps only under corruptions. The other remedies need classes.
    on_features = study.results.record["config"].get("features", {}).get("model")
    can_augment = bool(study.corruptions) and not on_features
    applies = can_augment if name == "covariate" else study.metric != "pearson_r"
    was_tried = any(method.kind == "remedies" for method in study.methods)
    if remedy and applies and not was_tried:
        return [f"For a remedy to {name} shift, try {remedy}."]
    return []


def warnings(results: Results) -> list[str]:
    """The warnings that only a shift study can get."""
    table, found = results.table, [_ORACLE] if results.selection == "oracle" else []
    if left_out := unfinished_folds(results):
        kept = [name for name in table.scenario.unique() if name not in left_out]
        found.append(f"{left_out[0]} is unfinished, so scores are of {', '.join(kept)} alone.")
    shown = results.selected[results.selected.step.isna()]
    if results.is_complete and shown.groupby("method").seed.agg(frozenset).nunique() > 1:
        found.append(
            "The chosen settings ran on different seeds. A score is over a method's own seeds, "
            "and a difference over those that it shares with ERM."
        )
    if lost := sorted(set(table.method[table.step.isna()].unique()) - set(shown.method.unique())):
        found.append(
            f"{', '.join(lost)} ran only at settings that were not chosen, and is left out."
        )
    natural = table[(table.origin == "natural") & (table.metric == results.metric)]
    sizes = natural.groupby("shift")["count"].min()
    if (sizes < _FEW_ROWS).any():
        found.append(
            f"{sizes.idxmin()} has only {sizes.min()} rows. Its score is rough, and weighs as "
            "much as any other shifted set's."
        )
    groups = results.selected.query(f"split == 'test' and metric == 'group_{results.metric}'")
    if len(undefined := groups[groups.value.isna()]):
        first = undefined.iloc[0]
        found.append(
            "The worst group reads n/a where any group's score is undefined, as for "
            f"{first.group} in test set {first['shift']}, which has {first['count']} rows."
        )
    return found

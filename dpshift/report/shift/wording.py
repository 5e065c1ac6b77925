"""A shift study in words: a sentence on each shift, the summary's notes, and warnings."""

from collections.abc import Sequence

from dpshift.report.estimates import INTERVALS, decimals
from dpshift.report.parts import terms
from dpshift.report.shift.comparison import (
    ERM,
    MethodLevel,
    ShiftResults,
    not_covered,
    unfinished_folds,
)
from dpshift.report.shift.verdict import LESS, MORE, OPEN, SAME, Verdict, why_no_verdict
from dpshift.studies import metrics
from dpshift.studies.registry import STUDIES
from dpshift.studies.results import Results
from dpshift.studies.shift import corrections
from dpshift.studies.shift.methods import MARGIN, METHODS, TITLES

_MOST_NAMED = 2  # a sentence counts its methods where there are more
_FEW_ROWS = 200
_GAIN = (
    "ERM is ordinary training, and DP-SGD is labelled SL. Gain is a method's {0} minus ERM's. "
    "Delta_G also rises when it merely fits worse, so it does not show robustness."
)
_TUNED = {
    "free": "Each method's settings were chosen by validation {0}; epsilon does not cover that "
    "search.",
    "private": "Private methods chose their settings for each seed by a noisy validation {0}, and "
    "did not stop early. The others chose by its plain mean over the seeds.",
}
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


def sentences(study: ShiftResults, verdicts: Sequence[Verdict]) -> list[str]:
    """The verdicts as one sentence for each shift.

    A control is named only if it differs from ERM, or if nothing else was compared.
    """
    if not verdicts:
        return [
            f"No verdict: {why_no_verdict(study) or 'no seed has run both ERM and another method'}."
        ]
    shown = [
        row for row in verdicts if row.method.kind != "controls" or row.verdict in (MORE, LESS)
    ] or verdicts
    if len(reasons := {row.reason for row in shown}) == 1 and shown[0].verdict == OPEN:
        return [f"No verdict: {reasons.pop()}."]
    return [
        _sentence(study, severity, [row for row in shown if row.severity == severity])
        for severity in sorted({row.severity for row in shown})
    ]


def _sentence(study: ShiftResults, severity: int, rows: Sequence[Verdict]) -> str:
    clauses = []
    for verdict in (MORE, LESS):
        if alike := [row for row in rows if row.verdict == verdict]:
            names = _listed([_name(study, row.method) for row in alike], "and")
            leads = _span([abs(row.effective.mean) for row in alike], signed=False)
            gains = _span([row.gain.mean for row in alike], signed=True)
            verb = "is" if len(alike) == 1 else "are"
            clauses.append(
                f"{names} {verb} {verdict} than ERM by {leads} (plain difference {gains})"
            )
    if same := [row for row in rows if row.verdict == SAME]:
        ends = _span([end for row in same for end in row.effective[1:]], signed=True)
        subject = _subject(study, same, len(rows))
        clauses.append(f"there is {SAME} from ERM for {subject} (intervals from {ends})")
    for reason in dict.fromkeys(row.reason for row in rows if row.reason):
        subject = _subject(study, [row for row in rows if row.reason == reason], len(rows))
        clauses.append(f"there is {OPEN} on {subject}, as {reason}")
    name = study.levels[severity] if severity else "the groups of the held-out rows"
    return f"{'On' if study.is_natural else 'At severity'} {name}, {'; '.join(clauses)}."


def _listed(names: Sequence[str], word: str) -> str:
    return f" {word} ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _span(values: Sequence[float], signed: bool) -> str:
    return " to ".join(dict.fromkeys(decimals(end(values), signed) for end in (min, max)))


def _subject(study: ShiftResults, rows: Sequence[Verdict], total: int) -> str:
    if len(rows) <= _MOST_NAMED:
        return _listed([_name(study, row.method) for row in rows], "or")
    if {row.method.name for row in rows} == {"sl"}:
        levels = sum(method.name == "sl" for method in study.other_methods)
        count = "any" if len(rows) == levels else len(rows)
        return f"{TITLES['sl']} at {count} of its {levels} noise levels"
    return f"{'any' if len(rows) == total else len(rows)} of the {total} methods and noise levels"


def _name(study: ShiftResults, method: MethodLevel) -> str:
    """A method's name with its epsilon. Commas stay in brackets, so names can be listed."""
    name, _, level = method._replace(name=method.trained_by).title.partition(", ")
    name += f" with {corrections.TITLES[method.variant]}" if method.variant else ""
    if not study.is_private(method):
        return f"{name} ({', '.join(filter(None, (level, 'not private')))})"
    sigma = f"{level}, " if method.sigma >= 0 else ""
    return f"{name} ({sigma}epsilon {study.privacy(method)[0].replace(' (weak)', ' [weak]')})"


def _is_tuned(results: Results) -> bool:
    return len(results.validated) < len(results.table)


def under_summary(study: ShiftResults) -> tuple[str, ...]:
    """The notes under the summary: what its columns mean, and what epsilon does not cover."""
    results = study.results
    notes = [_GAIN.format(f"{'shifted' if study.severities else 'overall'} {study.score}")]
    notes += [INTERVALS] if study.table.seed.nunique() > 1 else []
    used = {part for method in study.methods for part in method.parts}
    notes += [_MARGIN] if MARGIN in used else []
    notes += [method.note for name, method in METHODS.items() if name in used and method.note]
    notes += not_covered(used)
    if _is_tuned(results) and results.selection == "validation":
        notes.append(_TUNED[results.tuning].format(metrics.label_of(results.verdict_metric)))
    if "persons" in (data := results.record["data"]) and data["rows_per_person"] > 1:
        notes.append(_BY_PERSON.format(**data))
    notes += terms(study.table, "private run")
    if study.runs(ERM).tv_replace_one.max() <= 0.999:
        notes.append("ERM's TV is below 1 only because so short a run may never draw a given row.")
    notes += _suggested_remedy(study)
    return tuple(notes)


def _suggested_remedy(study: ShiftResults) -> list[str]:
    """The registry's remedy for this kind of shift, if it applies and the study tried none."""
    name = study.results.study
    remedy = STUDIES[name].remedy if name in STUDIES else ""
    # Augmentation helps only under corruptions, and the other remedies need classes.
    applies = bool(study.corruptions) if name == "covariate" else study.metric != "pearson_r"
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

"""The verdicts in words: one sentence for each shift."""

from collections.abc import Sequence

from dpshift.report.estimates import decimals
from dpshift.report.shift.study import Method, Study
from dpshift.report.shift.verdict import LESS, MORE, OPEN, SAME, Verdict, obstacle

_MOST_NAMED = 2


def sentences(study: Study, verdicts: Sequence[Verdict]) -> list[str]:
    """The controls are left to the table, unless there is nothing else."""
    if not verdicts:
        return [f"No verdict: {obstacle(study) or 'no seed has run both ERM and another method'}."]
    shown = [row for row in verdicts if row.method.kind != "controls"] or verdicts
    if len(reasons := {row.reason for row in shown}) == 1 and shown[0].verdict == OPEN:
        return [f"No verdict: {reasons.pop()}."]
    return [
        _sentence(study, severity, [row for row in shown if row.severity == severity])
        for severity in sorted({row.severity for row in shown})
    ]


def _sentence(study: Study, severity: int, rows: Sequence[Verdict]) -> str:
    clauses = [
        f"{_name(study, row.method)} is {row.verdict} than ERM, by "
        f"{decimals(abs(row.effective.mean))} (Gain {decimals(row.gain.mean, signed=True)})"
        for verdict in (MORE, LESS)
        for row in rows
        if row.verdict == verdict
    ]
    if same := [row for row in rows if row.verdict == SAME]:
        low, high = min(row.effective.low for row in same), max(row.effective.high for row in same)
        clauses.append(
            f"there is {SAME} from ERM for {_subject(study, same, len(rows))}, with room for "
            f"{decimals(low, signed=True)} to {decimals(high, signed=True)}"
        )
    for reason in dict.fromkeys(row.reason for row in rows if row.reason):
        subject = _subject(study, [row for row in rows if row.reason == reason], len(rows))
        clauses.append(f"there is {OPEN} on {subject} ({reason})")
    name = study.levels[severity] if severity else "the unshifted test rows"
    return f"{'On' if study.is_natural else 'At severity'} {name}, {'; '.join(clauses)}."


def _subject(study: Study, rows: Sequence[Verdict], total: int) -> str:
    if len(rows) <= _MOST_NAMED:
        return " or ".join(_name(study, row.method) for row in rows)
    if {row.method.name for row in rows} == {"sl"} and len(rows) == total:
        return f"SL at any of its {total} noise levels"
    return (
        f"any of the {len(rows)} {'' if len(rows) == total else 'other '}methods and noise levels"
    )


def _name(study: Study, method: Method) -> str:
    privacy = f"epsilon {study.privacy(method)[0]}" if study.is_private(method) else "not private"
    return f"{method.title} [{privacy}]"

"""The verdicts in words: one sentence for each shift."""

from collections.abc import Sequence

from dpshift.report.estimates import decimals
from dpshift.report.shift.study import Method, Study
from dpshift.report.shift.verdict import LESS, MORE, OPEN, SAME, Verdict, obstacle
from dpshift.studies import corrections

_MOST_NAMED = 2


def sentences(study: Study, verdicts: Sequence[Verdict]) -> list[str]:
    """A control is left to the table unless it differs from ERM, or there is nothing else."""
    if not verdicts:
        return [f"No verdict: {obstacle(study) or 'no seed has run both ERM and another method'}."]
    shown = [
        row for row in verdicts if row.method.kind != "controls" or row.verdict in (MORE, LESS)
    ] or verdicts
    if len(reasons := {row.reason for row in shown}) == 1 and shown[0].verdict == OPEN:
        return [f"No verdict: {reasons.pop()}."]
    return [
        _sentence(study, severity, [row for row in shown if row.severity == severity])
        for severity in sorted({row.severity for row in shown})
    ]


def _sentence(study: Study, severity: int, rows: Sequence[Verdict]) -> str:
    clauses = [
        f"{_name(study, row.method)} is {row.verdict} than ERM by {abs(row.effective.mean):.3f} "
        f"(plain difference {decimals(row.gain.mean, signed=True)})"
        for verdict in (MORE, LESS)
        for row in rows
        if row.verdict == verdict
    ]
    if same := [row for row in rows if row.verdict == SAME]:
        low, high = min(row.effective.low for row in same), max(row.effective.high for row in same)
        clauses.append(
            f"there is {SAME} from ERM for {_subject(study, same, len(rows))} (intervals "
            f"from {decimals(low, signed=True)} to {decimals(high, signed=True)})"
        )
    for reason in dict.fromkeys(row.reason for row in rows if row.reason):
        subject = _subject(study, [row for row in rows if row.reason == reason], len(rows))
        clauses.append(f"there is {OPEN} on {subject}, as {reason}")
    name = study.levels[severity] if severity else "the groups of the held-out rows"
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
    """With no comma outside its brackets, so that a list of them can be read."""
    name, _, level = method._replace(name=method.trained_by).title.partition(", ")
    name += f" with {corrections.TITLES[method.variant]}" if method.variant else ""
    if not study.is_private(method):
        return f"{name} ({', '.join(filter(None, (level, 'not private')))})"
    sigma = f"{level}, " if method.sigma >= 0 else ""
    return f"{name} ({sigma}epsilon {study.privacy(method)[0].replace(' (weak)', ', weak')})"

"""The verdicts in words: one sentence for each shift."""

from collections.abc import Sequence

from dpshift.report.estimates import decimals
from dpshift.report.shift.study import Method, Study
from dpshift.report.shift.verdict import LESS, MORE, OPEN, SAME, Verdict, obstacle
from dpshift.studies.shift import corrections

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


def _subject(study: Study, rows: Sequence[Verdict], total: int) -> str:
    if len(rows) <= _MOST_NAMED:
        return _listed([_name(study, row.method) for row in rows], "or")
    if {row.method.name for row in rows} == {"sl"}:
        levels = sum(method.name == "sl" for method in study.rivals)
        return f"SL at {'any' if len(rows) == levels else len(rows)} of its {levels} noise levels"
    return f"{'any' if len(rows) == total else len(rows)} of the {total} methods and noise levels"


def _name(study: Study, method: Method) -> str:
    """With no comma outside its brackets, so that a list of them can be read."""
    name, _, level = method._replace(name=method.trained_by).title.partition(", ")
    name += f" with {corrections.TITLES[method.variant]}" if method.variant else ""
    if not study.is_private(method):
        return f"{name} ({', '.join(filter(None, (level, 'not private')))})"
    sigma = f"{level}, " if method.sigma >= 0 else ""
    return f"{name} ({sigma}epsilon {study.privacy(method)[0].replace(' (weak)', ' [weak]')})"

"""What an audit found, and its table."""

import dataclasses
import decimal
import textwrap
from typing import NamedTuple

from dpshift.privacy.guarantee import Guarantee, rounded_up

_BOUND = (("lower", "bound"), ("", "ceiling"))
_HEADINGS = (
    *(("", "mechanism"), ("trials", "a side"), ("claimed", "epsilon"), *_BOUND),
    *(("", "second claim"), ("", "claimed"), *_BOUND, ("", "verdict")),
)
_TEXT_COLUMNS = (0, 5, 9)


class AuditBound(NamedTuple):
    """One privacy claim, beside what the trials showed of it.

    Attributes:
      claimed: the accountant's upper bound.
      lower: the audit's lower confidence bound. One above `claimed` refutes the claim.
      ceiling: the lower bound that an attack that never errs would reach in as many trials.
      delta: the delta of these three epsilons; None where they are the mu of Gaussian DP.
      attack: the name of the attack that gave `lower`.
    """

    claimed: float
    lower: float
    ceiling: float
    delta: float | None
    attack: str

    @property
    def measure(self) -> str:
        """What the numbers measure, in words: "mu", or such as "epsilon at 0.01"."""
        return "mu" if self.delta is None else f"epsilon at {self.delta:g}"


class Finding(NamedTuple):
    """The audit of one mechanism.

    Attributes:
      mechanism: its name, as `run_audit` takes it.
      trials: how many were scored on each of the two neighbouring datasets.
      guarantee: what the mechanism's accountant claims.
      epsilon: the test of that guarantee.
      second: the test of a claim that takes fewer trials to refute: the same accountant's mu, or
        its epsilon at a larger delta.
    """

    mechanism: str
    trials: int
    guarantee: Guarantee
    epsilon: AuditBound
    second: AuditBound

    @property
    def is_refuted(self) -> bool:
        """Whether either lower bound is above its claim."""
        return any(bound.lower > bound.claimed for bound in (self.epsilon, self.second))

    @property
    def verdict(self) -> str:
        """One of "REFUTED", "not refuted", and "too few trials" if no attack could have refuted."""
        if self.is_refuted:
            return "REFUTED"
        could_fail = any(bound.ceiling > bound.claimed for bound in (self.epsilon, self.second))
        return "not refuted" if could_fail else "too few trials"


@dataclasses.dataclass(frozen=True)
class AuditReport:
    """What `run_audit` returns. Print it for a table.

    Attributes:
      findings: each mechanism's `Finding`, by name.
      confidence: the probability with which all their lower bounds hold together.
      seed: the seed of the trials.

    Example:
      >>> import dpshift
      >>> report = dpshift.run_audit("featurizer", trials=5)
      >>> finding = report.findings["featurizer"]
      >>> finding.epsilon.claimed, finding.second.measure, finding.verdict
      (4.0, 'mu', 'too few trials')
    """

    findings: dict[str, Finding]
    confidence: float
    seed: int

    @property
    def is_refuted(self) -> bool:
        """Whether any mechanism's claim was refuted."""
        return any(finding.is_refuted for finding in self.findings.values())

    def __str__(self) -> str:
        rows = [*zip(*_HEADINGS, strict=True), *map(_cells, self.findings.values())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                cell.ljust(width) if place in _TEXT_COLUMNS else cell.rjust(width)
                for place, (cell, width) in enumerate(zip(row, widths, strict=True))
            ).rstrip()
            for row in rows
        ]
        return "\n".join([*lines, "", *(textwrap.fill(note, 100) for note in self._notes())])

    def _notes(self) -> list[str]:
        def terms(field: str) -> str:
            names: dict[object, list[str]] = {}
            for name, finding in self.findings.items():
                names.setdefault(getattr(finding.guarantee, field), []).append(name)
            usual, *others = sorted(names, key=lambda value: -len(names[value]))
            exceptions = "; ".join(f"{value} for {', '.join(names[value])}" for value in others)
            return f"{usual} ({exceptions})" if others else str(usual)

        refutations = [
            f"{name}: the attack '{bound.attack}' refutes the claimed {bound.measure}."
            for name, finding in self.findings.items()
            for bound in (finding.epsilon, finding.second)
            if bound.lower > bound.claimed
        ]
        return [
            f"Delta: {terms('delta')}. Unit: {terms('unit')}. Neighbours: one unit is blanked, "
            f"accounted as {terms('relation')}. Accountant: {terms('accountant')}.",
            f"All lower bounds hold together with {self.confidence:.0%} confidence (seed "
            f"{self.seed}). A ceiling is the most that so many trials could show. The second "
            "claim is the same accountant's, and takes fewer trials to refute.",
            "An audit can refute a claim and never prove it: a stronger attack may exist.",
            *refutations,
        ]


def _cells(finding: Finding) -> tuple[str, ...]:
    def numbers(bound: AuditBound) -> tuple[str, ...]:
        claimed = rounded_up(bound.claimed, 4)
        return claimed, _rounded_down(bound.lower), _rounded_down(bound.ceiling)

    first = (finding.mechanism, f"{finding.trials:,}", *numbers(finding.epsilon))
    return *first, finding.second.measure, *numbers(finding.second), finding.verdict


def _rounded_down(value: float) -> str:
    return str(decimal.Decimal(repr(value)).quantize(decimal.Decimal("0.001"), decimal.ROUND_FLOOR))

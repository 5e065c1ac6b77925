"""A privacy statement."""

import dataclasses
import decimal
import math
from typing import Any, Self

ROW = "one row"
# From here on the bound allows an attacker to be right more than 99.99% of the time.
WEAK_EPSILON = 10


def rounded_up(value: float, digits: int = 4) -> str:
    """Rounds up to `digits` significant digits, so that what is printed is still a bound."""
    if not math.isfinite(value):
        return str(value)
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    rounded = float(context.create_decimal(repr(float(value))))
    return f"{rounded:,.0f}" if 10**digits <= rounded < 1e7 else f"{rounded:.{digits}g}"


def unit_name(person: str | None) -> str:
    """What is protected, from the name of a person or of their column."""
    return ROW if person is None else f"all rows of one {person}"


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """(epsilon, delta)-differential privacy, with everything needed to quote it.

    Attributes:
      note: what it leaves out, or why its epsilon is infinite.
    """

    epsilon: float
    delta: float
    accountant: str
    unit: str = ROW
    relation: str = "add/remove"
    note: str = dataclasses.field(default="", compare=False)

    def voided(self, reason: str) -> Self:
        """That of the same run where its noise may be known."""
        return dataclasses.replace(self, epsilon=math.inf, accountant="none", note=reason)

    def as_record(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "note"}

    def __str__(self) -> str:
        if math.isinf(self.epsilon):
            reason = self.note and f": {self.note} (unit: {self.unit})"
            return f"not private (epsilon = inf){reason}"
        return (
            f"epsilon = {rounded_up(self.epsilon, 5)} at delta = {self.delta:g} "
            f"(unit: {self.unit}; neighbours: {self.relation}; accountant: {self.accountant})"
            f"{self.note and '; '}{self.note}"
        )

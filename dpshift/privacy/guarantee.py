"""A privacy guarantee, and how its figures are printed. Stored pickles name `Guarantee` here."""

import dataclasses
import decimal
import math
from typing import Any, Self

ROW = "one row"
# From here on the bound allows an attacker to be right more than 99.99% of the time.
WEAK_EPSILON = 10


def rounded_up(value: float, digits: int = 4) -> str:
    """Formats `value`, rounded up to `digits` significant digits so that it is still a bound."""
    if not math.isfinite(value):
        return str(value)
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    rounded = float(context.create_decimal(repr(float(value))))
    return f"{rounded:,.0f}" if 10**digits <= rounded < 1e7 else f"{rounded:.{digits}g}"


def unit_name(person: str | None) -> str:
    """Names the unit of privacy: one row, or all rows of a `person` such as "patient"."""
    return ROW if person is None else f"all rows of one {person}"


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """A statement of (epsilon, delta)-differential privacy. `str` gives the sentence to quote.

    Attributes:
      epsilon: an upper bound; infinite where nothing is guaranteed.
      delta: the delta at which `epsilon` holds.
      accountant: the method that gave the bound, such as "PLD", "RDP" or "Gaussian DP".
      unit: what is protected, such as "one row" or "all rows of one patient".
      relation: how neighbouring datasets differ. Under "add/remove" the number of units is public,
        and in a neighbour one of them contributes nothing.
      note: what the guarantee leaves out, or why its epsilon is infinite.

    Examples:
      >>> import dpshift
      >>> plan = dpshift.Plan(num_examples=1000, batch_size=10, steps=100, noise_multiplier=1.0)
      >>> print(plan.guarantee())
      epsilon = 0.71804 at delta = 1e-05 (unit: one row; neighbours: add/remove; accountant: PLD)
    """

    epsilon: float
    delta: float
    accountant: str
    unit: str = ROW
    relation: str = "add/remove"
    note: str = dataclasses.field(default="", compare=False)

    def voided(self, reason: str) -> Self:
        """Returns a copy whose epsilon is infinite, with `reason` as its note."""
        return dataclasses.replace(self, epsilon=math.inf, accountant="none", note=reason)

    def as_record(self) -> dict[str, Any]:
        """Returns all fields but `note` as a dictionary, for JSON or a row of results."""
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

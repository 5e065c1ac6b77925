"""A privacy statement."""

import dataclasses
import math

from dpshift import formats

ROW = "one row"


def unit_name(person: str | None) -> str:
    """What is protected, from the name of a person or of their column."""
    return ROW if person is None else f"all rows of one {person}"


@dataclasses.dataclass(frozen=True)
class Guarantee:
    """(epsilon, delta)-differential privacy, with everything needed to quote it."""

    epsilon: float
    delta: float
    accountant: str
    unit: str = ROW
    relation: str = "add/remove"

    def __str__(self) -> str:
        if math.isinf(self.epsilon):
            return "not private (epsilon = inf)"
        return (
            f"epsilon = {formats.upper_bound(self.epsilon, 5)} at delta = {self.delta:g} "
            f"(unit: {self.unit}; neighbours: {self.relation}; accountant: {self.accountant})"
        )

"""A budget in Gaussian DP, and the list of what it paid for."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from dpshift.privacy.accounting import gaussian_epsilon, gaussian_mu
from dpshift.privacy.guarantee import Guarantee, rounded_up


class Charge(NamedTuple):
    """One use of the data, which is mu-GDP."""

    purpose: str
    mu: float


def composed_mu(charges: Iterable[Charge]) -> float:
    return math.hypot(*(charge.mu for charge in charges))


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Every use of the data. It cannot be made unless they compose to the guarantee or better.

    Attributes:
      not_covered: what voids the guarantee, whose epsilon is then infinite.
      threshold_delta: the part of delta that is the chance of a lone value passing a threshold.
    """

    guarantee: Guarantee
    charges: tuple[Charge, ...]
    not_covered: tuple[str, ...] = ()
    threshold_delta: float = 0.0

    def __post_init__(self) -> None:
        epsilon, delta = self.guarantee.epsilon, self.guarantee.delta - self.threshold_delta
        # `gaussian_mu` rounds down by 1e-9, which leaves room for the rounding of shares.
        if epsilon != math.inf and not self.mu <= gaussian_mu(epsilon, delta) * (1 + 1e-12):
            raise ValueError(f"charges of mu = {self.mu} exceed {self.guarantee}")

    @classmethod
    def of(
        cls,
        charges: Iterable[Charge],
        *,
        epsilon: float,
        delta: float,
        unit: str,
        threshold_delta: float = 0.0,
    ) -> "Ledger":
        guarantee = Guarantee(float(epsilon), float(delta), "Gaussian DP", unit)
        return cls(guarantee, tuple(charges), (), threshold_delta)

    def without_covering(self, *gaps: str) -> "Ledger":
        guarantee = self.guarantee.voided(f"it does not cover {' or '.join(gaps)}")
        return dataclasses.replace(self, guarantee=guarantee, not_covered=gaps)

    @property
    def mu(self) -> float:
        return composed_mu(self.charges)

    @property
    def neighbours(self) -> str:
        """What the guarantee's relation means, for a reader who has only the model."""
        blanking = "The number of units is public, and a neighbour blanks one."
        if self.guarantee.epsilon == math.inf:
            return blanking
        replacing = gaussian_epsilon(2 * self.mu, self.guarantee.delta - 2 * self.threshold_delta)
        return f"{blanking} Replacing one has epsilon = {rounded_up(replacing, 3)}."

    def __str__(self) -> str:
        lines = [f"  {(mu / self.mu) ** 2:6.1%}  mu {mu:<9.4g} {use}" for use, mu in self.charges]
        if self.threshold_delta:
            lines.append(f"  delta {self.threshold_delta:g}: that a label of one unit shows")
        return "\n".join([str(self.guarantee), *lines, self.neighbours])

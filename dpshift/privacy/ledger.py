"""A budget in Gaussian DP, and the list of what it paid for."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from dpshift import formats
from dpshift.privacy.gaussian import gaussian_epsilon, gaussian_mu
from dpshift.privacy.guarantee import Guarantee


class Charge(NamedTuple):
    """One use of the data, which is mu-GDP."""

    purpose: str
    mu: float


def composed_mu(charges: Iterable[Charge]) -> float:
    return math.hypot(*(charge.mu for charge in charges))


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Every use of the data. It cannot be made unless they compose to the guarantee or better."""

    guarantee: Guarantee
    charges: tuple[Charge, ...]
    not_covered: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # `gaussian_mu` rounds down by 1e-9, which leaves room for the rounding of shares.
        if not self.mu <= gaussian_mu(self.guarantee.epsilon, self.guarantee.delta) * (1 + 1e-12):
            raise ValueError(f"charges of mu = {self.mu} exceed {self.guarantee}")

    @classmethod
    def of(
        cls,
        charges: Iterable[Charge],
        *,
        epsilon: float,
        delta: float,
        unit: str,
        not_covered: Iterable[str] = (),
    ) -> "Ledger":
        guarantee = Guarantee(float(epsilon), float(delta), "Gaussian DP", unit)
        return cls(guarantee, tuple(charges), tuple(not_covered))

    @property
    def mu(self) -> float:
        return composed_mu(self.charges)

    @property
    def neighbours(self) -> str:
        """What the guarantee's relation means, for a reader who has only the model."""
        replacing = formats.upper_bound(gaussian_epsilon(2 * self.mu, self.guarantee.delta), 3)
        return (
            "The number of units is public, and a neighbour blanks one. "
            f"Replacing one has epsilon = {replacing}."
        )

    def __str__(self) -> str:
        lines = [f"  {(mu / self.mu) ** 2:6.1%}  mu {mu:<9.4g} {use}" for use, mu in self.charges]
        gaps = [f"Not covered: {gap}." for gap in self.not_covered]
        return "\n".join([str(self.guarantee), *lines, self.neighbours, *gaps])

"""The list of what a Gaussian-DP budget paid for. Stored pickles name both classes here."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from dpshift.privacy.accounting import gaussian_epsilon, gaussian_mu
from dpshift.privacy.guarantee import Guarantee, rounded_up


class Charge(NamedTuple):
    """One use of the private data.

    Attributes:
      purpose: what the data was used for, in words.
      mu: the use is mu-GDP (Gaussian differential privacy).
    """

    purpose: str
    mu: float


def composed_mu(charges: Iterable[Charge]) -> float:
    """Returns the mu of all the charges together: the root of the sum of their squares."""
    return math.hypot(*(charge.mu for charge in charges))


@dataclasses.dataclass(frozen=True)
class Ledger:
    """Every use of the data in one fit. `str` gives the guarantee and each use's share of it.

    Making a ledger raises `ValueError` unless its charges compose to its guarantee or better.

    Attributes:
      guarantee: what holds for all the charges together.
      charges: each use of the data, with its mu.
      not_covered: what voids the guarantee, whose epsilon is then infinite.
      threshold_delta: the part of delta that is spent on thresholds: the chance that a value which
        only one unit has passes a noisy threshold, and so shows in the result.
      held_out: the uses of units that were drawn at random and kept from all the `charges`. A unit
        pays for these or for those, never for both.

    Examples:
      >>> from dpshift.privacy.ledger import Charge, Ledger
      >>> charges = [Charge("class sizes", 0.12), Charge("gradients", 0.16)]
      >>> ledger = Ledger.of(charges, epsilon=1, delta=1e-5, unit="one row")
      >>> round(ledger.mu, 3), ledger.guarantee.epsilon
      (0.2, 1.0)
    """

    guarantee: Guarantee
    charges: tuple[Charge, ...]
    not_covered: tuple[str, ...] = ()
    threshold_delta: float = 0.0
    held_out: tuple[Charge, ...] = ()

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
        """Returns the ledger of `charges` under a Gaussian-DP guarantee for `unit`."""
        guarantee = Guarantee(float(epsilon), float(delta), "Gaussian DP", unit)
        return cls(guarantee, tuple(charges), (), threshold_delta)

    def without_covering(self, *gaps: str) -> "Ledger":
        """Returns a copy whose guarantee is void, because it does not cover these `gaps`."""
        guarantee = self.guarantee.voided(f"it does not cover {' or '.join(gaps)}")
        return dataclasses.replace(self, guarantee=guarantee, not_covered=gaps)

    @property
    def mu(self) -> float:
        """The Gaussian-DP parameter of all the charges together."""
        return max(composed_mu(self.charges), composed_mu(self.held_out))

    @property
    def neighbours(self) -> str:
        """Explains the neighbour relation in words, with the epsilon of replacing a unit."""
        blanking = "The number of units is public, and a neighbour blanks one."
        if self.guarantee.epsilon == math.inf:
            return blanking
        replacing = gaussian_epsilon(2 * self.mu, self.guarantee.delta - 2 * self.threshold_delta)
        return f"{blanking} Replacing one has epsilon = {rounded_up(replacing, 3)}."

    def __str__(self) -> str:
        def listed(charges: Iterable[Charge]) -> list[str]:
            return [f"  {(mu / self.mu) ** 2:6.1%}  mu {mu:<9.4g} {use}" for use, mu in charges]

        lines = listed(self.charges)
        if self.threshold_delta:
            lines.append(f"  delta {self.threshold_delta:g}: that a value of one unit shows")
        if self.held_out:
            lines += ["A unit that was held out pays for these instead:", *listed(self.held_out)]
        return "\n".join([str(self.guarantee), *lines, self.neighbours])

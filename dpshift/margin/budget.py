"""The budget of one fit in Gaussian DP, divided among its uses of the data.

Mechanisms that are m_1-, m_2-, ... -GDP compose to the root of the sum of the m_i squared. So a
budget is divided by shares of mu squared.
"""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from dpshift.privacy import noise
from dpshift.privacy.ledger import Charge

# Rounding may let a unit move a sum by a hair over 1, so noise is this much larger.
_ROUNDING_ALLOWANCE = 1 + 1e-4
_LEAST_SHARE = 0.001
# Called once a step. Without `jit` it would take a third of a small fit's time.
_fold_in = jax.jit(jax.random.fold_in)


class Purpose(enum.Enum):
    """A use of the data, by the name that the ledger prints.

    A member's position numbers its key, so new members go last or seeded fits would change.
    """

    CLASSES = "class counts"
    FREQUENT = "frequent columns"
    COLUMNS = "column sizes"
    LENGTH = "row length"
    MEAN = "mean"
    NARROW = "spread of each column"
    SECOND_MEAN = "mean, after narrow columns are widened"
    CENTRED_LENGTH = "row length after centring"
    WHITENING = "leading directions"
    WHITENED_LENGTH = "row length after whitening"
    DESCENT = "gradient descent"
    SEARCH = "margin search"
    CALIBRATION = "probabilities"
    SELECTION = "choice of margin"
    OUTSIZED = "columns that outweigh the rest"


class BudgetPart(NamedTuple):
    """A key and the mu that it may spend, either on one `release` or on one `split`."""

    key: jax.Array
    mu: float

    def release(self, total: np.ndarray, sensitivity: float = 1) -> np.ndarray:
        """Adds noise to `total`: mu-GDP if a unit moves it by at most `sensitivity` in L2 norm."""
        return sensitivity * noise.release(self.key, total / sensitivity, self.mu)

    def split(self, count: int) -> list["BudgetPart"]:
        """Returns `count` equal parts with keys of their own, which compose to this one."""
        mu = self.mu / math.sqrt(count)
        return [BudgetPart(_fold_in(self.key, number), mu) for number in range(count)]


@dataclasses.dataclass(frozen=True)
class Budget:
    """A whole budget. `budget[purpose]` is that purpose's part, which must be spent only once.

    Attributes:
      key: the source of every part's key.
      mu: what the parts compose to.
      shares: each purpose's share of mu squared. They add up to 1.
    """

    key: jax.Array
    mu: float
    shares: Mapping[Purpose, float]

    def __contains__(self, purpose: Purpose) -> bool:
        return purpose in self.shares

    def __getitem__(self, purpose: Purpose) -> BudgetPart:
        key = _fold_in(self.key, list(Purpose).index(purpose))
        return BudgetPart(key, self._charge(purpose).mu / _ROUNDING_ALLOWANCE)

    def _charge(self, purpose: Purpose) -> Charge:
        return Charge(purpose.value, self.mu * math.sqrt(self.shares[purpose]))

    @property
    def charges(self) -> tuple[Charge, ...]:
        """The ledger's entries, one for each purpose that has a share."""
        return tuple(self._charge(purpose) for purpose in Purpose if purpose in self)


class RunningBudget:
    """A budget whose parts are sized as a fit goes on, by public numbers and earlier releases.

    Parts that are chosen so still compose to `mu`, since they never add up to more (Smith and
    Thakurta, "Fully Adaptive Composition for Gaussian Differential Privacy", 2022).

    Attributes:
      mu: the whole budget.
      left: the share of mu squared that is not yet taken.
    """

    def __init__(self, key: jax.Array, mu: float) -> None:
        self.mu, self.left = mu, 1.0
        self._key, self._keys = key, 0
        self._shares: dict[str, float] = {}

    def key(self) -> jax.Array:
        """Returns a key that nothing else gets."""
        self._keys += 1
        return _fold_in(self._key, self._keys)

    def take(self, purpose: str, share: float) -> BudgetPart:
        """Charges a share of mu squared to `purpose`, and returns it for one use."""
        if not 0 < share <= self.left:
            raise ValueError(f"{purpose} wants a share of {share}, and {self.left} is left")
        self.left -= share
        self._shares[purpose] = self._shares.get(purpose, 0) + share
        return BudgetPart(self.key(), self.mu * math.sqrt(share) / _ROUNDING_ALLOWANCE)

    def share_for(self, noise: float, most: float) -> float:
        """Returns the share, up to `most`, that gives a count this deviation of noise."""
        return min(max((noise * self.mu) ** -2, _LEAST_SHARE), most)

    @property
    def charges(self) -> tuple[Charge, ...]:
        """The ledger's entries, one for each purpose so far."""
        return tuple(Charge(use, self.mu * math.sqrt(share)) for use, share in self._shares.items())

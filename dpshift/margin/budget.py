"""A fit's budget, divided among its uses of the data."""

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


class Purpose(enum.Enum):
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
    SEARCH = "the poster's margin search"
    CALIBRATION = "probabilities"
    SELECTION = "choice of margin"


class Part(NamedTuple):
    """A key and the mu that it may spend: on one release, or split up."""

    key: jax.Array
    mu: float

    def release(self, total: np.ndarray, sensitivity: float = 1) -> np.ndarray:
        """`total` with noise. One unit must move it by at most `sensitivity` in L2 norm."""
        return sensitivity * noise.release(self.key, total / sensitivity, self.mu)

    def split(self, count: int) -> list["Part"]:
        """Equal parts with keys of their own, which compose to this one."""
        mu = self.mu / math.sqrt(count)
        return [Part(jax.random.fold_in(self.key, number), mu) for number in range(count)]


@dataclasses.dataclass(frozen=True)
class Budget:
    """`shares` of mu squared, which add up to 1. Each use spends its part once."""

    key: jax.Array
    mu: float
    shares: Mapping[Purpose, float]

    def __contains__(self, use: Purpose) -> bool:
        return use in self.shares

    def __getitem__(self, use: Purpose) -> Part:
        key = jax.random.fold_in(self.key, list(Purpose).index(use))
        return Part(key, self._charge(use).mu / _ROUNDING_ALLOWANCE)

    def _charge(self, use: Purpose) -> Charge:
        return Charge(use.value, self.mu * math.sqrt(self.shares[use]))

    @property
    def charges(self) -> tuple[Charge, ...]:
        return tuple(self._charge(use) for use in Purpose if use in self)

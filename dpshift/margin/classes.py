"""Class labels: their numbers, and how to find the classes privately if none are declared.

The list of labels that occur is private. Without a public list, a label becomes a class only if
its noisy count passes a threshold.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from dpshift.checks import DpshiftError
from dpshift.margin.budget import BudgetPart
from dpshift.privacy import noise
from dpshift.privacy.ledger import Charge
from dpshift.privacy.units import Units

_WANTED_THRESHOLD = 0.01  # as a share of the units
_LEAST_SHARE, _LARGEST_SHARE = 0.005, 0.25  # of mu squared
_LARGEST_DELTA = 1e-6


def class_numbers(y: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
    """Returns the position of each of the (rows,) labels `y` in the public list `classes`.

    Raises:
      DpshiftError: if a label is not listed. The message names its row and never the label, which
        is private.
    """
    known = {label: number for number, label in enumerate(classes)}
    numbers = np.array([known.get(label, -1) for label in y.tolist()])
    if numbers[row := numbers.argmin()] < 0:
        raise DpshiftError(
            f"the label of row {row} is not among classes={list(classes)}; correct or remove the "
            "row, or add the class"
        )
    return numbers


class NoisyClassCount(NamedTuple):
    """The mechanism that finds the classes. Public numbers alone decide its cost.

    Attributes:
      mu: the budget of the noisy counts.
      delta: the probability that a label which only one unit has passes the threshold.
    """

    mu: float
    delta: float

    @staticmethod
    def delta_within(delta: float) -> float:
        """Returns the part of a fit's `delta` that is set aside for the threshold."""
        return min(delta / 10, _LARGEST_DELTA)

    @classmethod
    def within(cls, mu: float, delta: float, units: int) -> "NoisyClassCount":
        """Takes as much of a fit's `mu` as brings the threshold to about 1% of the `units`.

        `delta` is the part that `delta_within` set aside.
        """
        wanted = -special.ndtri(delta) / (_WANTED_THRESHOLD * units * mu)
        return cls(mu * math.sqrt(np.clip(wanted**2, _LEAST_SHARE, _LARGEST_SHARE)), delta)

    @property
    def charge(self) -> Charge:
        """The ledger's entry."""
        return Charge("the list of classes", self.mu)

    @property
    def threshold(self) -> float:
        """The noisy count that a label must exceed."""
        # The noise is rounded to a thousandth of its deviation.
        return 1 + (0.002 - special.ndtri(self.delta)) / self.mu

    def passing(self, key: jax.Array, codes: np.ndarray, units: Units) -> tuple[np.ndarray, bool]:
        """Returns whether each label passes, and whether many units seem to have none that does.

        `codes` numbers each row's label from 0. A person votes once, with a random row's label.
        Otherwise each of several labels that only they have would get its own chance to pass.
        """
        vote_key, noise_key = jax.random.split(key)
        votes = codes
        if units.index is not None:
            shuffled = np.argsort(noise.host_words(vote_key, len(codes))[0])
            votes = codes[shuffled[np.unique(units.index[shuffled], return_index=True)[1]]]
        counts = np.bincount(votes, minlength=codes.max() + 1)
        noisy = BudgetPart(noise_key, self.mu).release(counts)
        passes = (counts > 0) & (noisy > self.threshold)
        missing = units.count - noisy[passes].sum()
        return passes, missing > 3 * math.sqrt(passes.sum()) / self.mu

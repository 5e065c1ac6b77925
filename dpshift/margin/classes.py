"""Which labels there are, where the user has not said: a noisy count of each, over a threshold."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from dpshift.checks import DpshiftError
from dpshift.margin.budget import Part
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
    """Public numbers decide its cost. A label of one unit passes with probability `delta`."""

    mu: float
    delta: float

    @staticmethod
    def delta_within(delta: float) -> float:
        return min(delta / 10, _LARGEST_DELTA)

    @classmethod
    def within(cls, mu: float, delta: float, units: int) -> "NoisyClassCount":
        """Out of a whole budget of `mu`, with the `delta` that is set aside for it."""
        wanted = -special.ndtri(delta) / (_WANTED_THRESHOLD * units * mu)
        return cls(mu * math.sqrt(np.clip(wanted**2, _LEAST_SHARE, _LARGEST_SHARE)), delta)

    @property
    def charge(self) -> Charge:
        return Charge("the list of classes", self.mu)

    @property
    def threshold(self) -> float:
        # The noise is rounded to a thousandth of its deviation.
        return 1 + (0.002 - special.ndtri(self.delta)) / self.mu

    def passing(self, key: jax.Array, codes: np.ndarray, units: Units) -> tuple[np.ndarray, bool]:
        """Whether each label's code passes, and whether many units seem to have none that does.

        A person votes once, by a random row, or their many lone labels would each have a chance.
        """
        vote_key, noise_key = jax.random.split(key)
        votes = codes
        if units.index is not None:
            shuffled = np.argsort(noise.host_words(vote_key, len(codes))[0])
            votes = codes[shuffled[np.unique(units.index[shuffled], return_index=True)[1]]]
        counts = np.bincount(votes, minlength=codes.max() + 1)
        noisy = Part(noise_key, self.mu).release(counts)
        passes = (counts > 0) & (noisy > self.threshold)
        missing = units.count - noisy[passes].sum()
        return passes, missing > 3 * math.sqrt(passes.sum()) / self.mu

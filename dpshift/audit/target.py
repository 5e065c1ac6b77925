"""What an audit needs of a mechanism: its claims, and games to play against it.

A game runs the mechanism on one of two neighbouring datasets. One holds the canary, a unit made to
move the result as far as it can, and in the other that unit is blank. Each attack gives the run
a score, which should differ between the two.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.guarantee import Guarantee

# The budget of each audited fit. Its mu is near 1, which takes the fewest trials to refute.
EPSILON, DELTA = 4.0, 1e-5

# Each attack's score in each trial, by the attack's name.
Scores = dict[str, np.ndarray]
# (key, whether the canary is in the data) -> the scores of one block of independent trials
Game = Callable[[jax.Array, bool], Scores]


class Claim(NamedTuple):
    """An epsilon at its `delta`; or, with no delta, the mu of Gaussian DP."""

    value: float
    delta: float | None = None


class AuditTarget(NamedTuple):
    """A mechanism, set up to be attacked.

    Attributes:
      guarantee: from the accountant or ledger that a user would quote.
      second: a claim of the same accountant that needs far fewer trials to refute.
      games: one for each pair of neighbouring datasets. No two share an attack's name.
    """

    guarantee: Guarantee
    second: Claim
    games: Sequence[Game]


def gaussian_target(guarantee: Guarantee, *games: Game) -> AuditTarget:
    """A target whose guarantee was converted from Gaussian DP. Its second claim is that mu."""
    return AuditTarget(guarantee, Claim(gaussian_mu(guarantee.epsilon, guarantee.delta)), games)

"""The privacy-loss distribution (PLD) of DP-SGD, on a grid that fits in time and memory."""

import functools
import math
from collections.abc import Sequence

from dp_accounting import NeighboringRelation
from dp_accounting.pld import privacy_loss_distribution

RELATIONS = {
    "add/remove": NeighboringRelation.ADD_OR_REMOVE_ONE,
    "replace-one": NeighboringRelation.REPLACE_ONE,
}
_USUAL_INTERVAL = 1e-4
_COARSEST_INTERVAL = 0.05
_MAX_STEP_POINTS = 100_000
_MAX_COMPOSED_POINTS = 1_000_000
# dp-accounting raises a grid's size to this power in exact integers, which takes seconds by here.
_MAX_STEPS = 10**6


def _grid_interval(sigma: float, rate: float, steps: int, relation: str) -> float:
    """Sizes the grid as dp-accounting will: ten deviations a step, Chernoff bounds in all."""
    directions = 2 if relation == "replace-one" else 1
    largest_exponent = (0.5 / sigma + 10) / sigma
    one_step = largest_exponent + math.log(rate + (1 - rate) * math.exp(-largest_exponent))
    span = directions * one_step + min(largest_exponent, -math.log1p(-min(rate, 1 - 1e-16)))
    variance = directions**2 * min(
        rate**2 * math.expm1(min(sigma**-2, 500)), rate * (0.25 / sigma**4 + 1 / sigma**2)
    )
    width = 4 * span + 18 * math.sqrt(steps * variance) + steps * variance / span
    # A grid much coarser than one step's loss would overstate it.
    wanted = min(_USUAL_INTERVAL, max(math.sqrt(variance) / 10, 1e-6))
    return max(wanted, span / _MAX_STEP_POINTS, width / _MAX_COMPOSED_POINTS)


@functools.lru_cache(maxsize=2)
def composed(
    sigma: float, rate: float, steps: int, relation: str
) -> privacy_loss_distribution.PrivacyLossDistribution | None:
    """A pessimistic PLD of Poisson-sampled Gaussian steps; None where none is affordable."""
    return of_several([(sigma, rate, steps)], relation)


def of_several(
    runs: Sequence[tuple[float, float, int]], relation: str = "add/remove"
) -> privacy_loss_distribution.PrivacyLossDistribution | None:
    """The same of several runs together, each a sigma, a rate and its steps."""
    if any(
        steps > _MAX_STEPS or not 0.04 <= sigma <= 1e6 or rate < 1e-12
        for sigma, rate, steps in runs
    ):
        return None
    # One grid serves all, and must hold the width of them all.
    interval = max(_grid_interval(s, q, steps * len(runs), relation) for s, q, steps in runs)
    if interval > _COARSEST_INTERVAL:
        return None
    distributions = (
        privacy_loss_distribution.from_gaussian_mechanism(
            sigma,
            sampling_prob=rate,
            value_discretization_interval=interval,
            neighboring_relation=RELATIONS[relation],
        ).self_compose(steps)
        for sigma, rate, steps in runs
    )
    return functools.reduce(lambda total, one: total.compose(one), distributions)

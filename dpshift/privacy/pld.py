"""The privacy-loss distribution (PLD) of DP-SGD, on a grid that fits in time and memory."""

import functools
import math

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
    span = directions * one_step + min(largest_exponent, -math.log1p(-rate))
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
    if steps > _MAX_STEPS or not 0.04 <= sigma <= 1e6 or rate < 1e-12:
        return None
    interval = _grid_interval(sigma, rate, steps, relation)
    if interval > _COARSEST_INTERVAL:
        return None
    one_step = privacy_loss_distribution.from_gaussian_mechanism(
        sigma,
        sampling_prob=rate,
        value_discretization_interval=interval,
        neighboring_relation=RELATIONS[relation],
    )
    return one_step.self_compose(steps)

"""The privacy-loss distribution (PLD) of DP-SGD, on a grid that fits in time and memory."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution
from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss

RELATIONS = {
    "add/remove": (AdjacencyType.REMOVE, AdjacencyType.ADD),
    "replace-one": (AdjacencyType.REPLACE,),
}
_USUAL_INTERVAL = 1e-4
_COARSEST_INTERVAL = 0.05
_MAX_STEP_POINTS = 100_000
_MAX_COMPOSED_POINTS = 1_000_000
# Each step's round-off adds to the probability mass, and beyond this it swamps the result.
_MAX_STEPS = 10**6
_SMALLEST_SIGMA, _LARGEST_SIGMA, _SMALLEST_RATE = 0.04, 1e6, 1e-12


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
) -> PrivacyLossDistribution | None:
    """A pessimistic PLD of Poisson-sampled Gaussian steps; None where none is affordable."""
    return of_several([(sigma, rate, steps)], relation)


def of_several(
    runs: Sequence[tuple[float, float, int]], relation: str = "add/remove"
) -> PrivacyLossDistribution | None:
    """The same of several runs together, each a sigma, a rate and its steps."""
    if any(steps > _MAX_STEPS or sigma < _SMALLEST_SIGMA for sigma, _, steps in runs):
        return None
    # Less noise and a higher rate only overstate the loss, and keep it within float64's reach.
    runs = [(min(s, _LARGEST_SIGMA), max(q, _SMALLEST_RATE), steps) for s, q, steps in runs]
    # One grid serves all, and must hold the width of them all.
    interval = max(_grid_interval(s, q, steps * len(runs), relation) for s, q, steps in runs)
    if interval > _COARSEST_INTERVAL:
        return None
    distributions = (_of_run(*run, relation, interval) for run in runs)
    return functools.reduce(lambda total, one: total.compose(one), distributions)


def _of_run(
    sigma: float, rate: float, steps: int, relation: str, interval: float
) -> PrivacyLossDistribution:
    pmfs = [
        _one_step(GaussianPrivacyLoss(sigma, sampling_prob=rate, adjacency_type=side), interval)
        for side in RELATIONS[relation]
    ]
    if steps >= 10:  # a sparse one would first raise its size to this power in exact integers
        pmfs = [pmf.to_dense_pmf() for pmf in pmfs]
    return PrivacyLossDistribution(*pmfs).self_compose(steps)


def _one_step(loss: GaussianPrivacyLoss, interval: float) -> pld_pmf.PLDPmf:
    """What dp-accounting's `from_gaussian_mechanism` makes for one side of a relation."""
    bounds = loss.connect_dots_bounds()
    low = math.floor(bounds.epsilon_lower / interval)
    high = math.ceil(bounds.epsilon_upper / interval)
    epsilons = np.arange(low, high + 1) * interval
    is_usual = loss.adjacency_type != AdjacencyType.REPLACE and loss.sampling_prob < 1
    deltas = _deltas(loss, epsilons) if is_usual else loss.get_delta_for_epsilon(epsilons)
    return pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(interval, low, high, deltas)


def _deltas(loss: GaussianPrivacyLoss, epsilons: np.ndarray) -> np.ndarray:
    """`loss.get_delta_for_epsilon`, whose loop over the grid is too slow to calibrate with.

    The arithmetic is the same, in the same order, so that the results are too.
    """
    rate, is_removing = loss.sampling_prob, loss.adjacency_type == AdjacencyType.REMOVE
    # Adding a row has the losses of removing it, negated. None of those is below log(1 - rate).
    removal = epsilons if is_removing else -epsilons
    is_reached = removal > math.log1p(-rate)
    scaled = removal[is_reached] + np.log(1 / rate)
    with np.errstate(divide="ignore"):
        unsampled = scaled + np.log1p(-np.exp(np.minimum(np.log(1 / rate - 1) - scaled, 0)))
    unsampled[removal[is_reached] == 0] = np.log(1 / rate + (1 - 1 / rate))
    variance = loss.standard_deviation**2
    cuts = -0.5 - unsampled * variance if is_removing else 1 + (-0.5 + unsampled * variance)
    deltas = -np.expm1(np.minimum(epsilons, 0))
    deltas[is_reached] = loss.mu_upper_cdf(cuts) - np.exp(
        epsilons[is_reached] + loss.mu_lower_log_cdf(cuts)
    )
    return deltas.clip(0, 1)

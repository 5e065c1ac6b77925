"""The privacy-loss distribution (PLD) of DP-SGD, on a grid that fits in time and memory.

The method is dp-accounting's: connect-the-dots for one step, then an FFT to compose the steps.
That library supplies one step's loss, and reads epsilon off the result. The rest is done here:

- The grid is sized first. The library builds one of any size, which small noise makes terabytes.
- Each step's round-off is counted as an infinite loss. The library leaves it out.
- Everything works on whole arrays, and several runs share one transform. With the library's Python
  loops a typical epsilon takes about five times as long, and a calibration needs several.

tests/privacy/test_pld.py checks that the two agree. Even the last bits matter here: a calibrated
noise multiplier is part of a checkpoint's identity, and is folded into a seeded run's key.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from dp_accounting.pld.pld_pmf import DensePLDPmf
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution
from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss
from scipy import fft

RELATIONS = {
    "add/remove": (AdjacencyType.REMOVE, AdjacencyType.ADD),
    "replace-one": (AdjacencyType.REPLACE,),
}
# What float64 round-off may take from a step's Renyi divergence, or from its probability mass.
ROUND_OFF = 1e-15
_USUAL_INTERVAL = 1e-4
_COARSEST_INTERVAL = 0.05
_MAX_STEP_POINTS = 100_000
_MAX_COMPOSED_POINTS = 1_000_000
# Each step's round-off adds to the probability mass, and beyond this it swamps the result.
_MAX_STEPS = 10**6
_SMALLEST_SIGMA, _LARGEST_SIGMA, _SMALLEST_RATE = 0.04, 1e6, 1e-12
# The mass that may lie beyond a composed grid, and the orders of the Chernoff bounds on it.
_TAIL, _CHERNOFF_ORDERS = 1e-15, 20


class _Step(NamedTuple):
    """One step's PLD: the masses of the losses from `lowest` intervals upwards, and of infinity."""

    lowest: int
    masses: np.ndarray
    infinite: float


def _grid_interval(sigma: float, rate: float, steps: int, relation: str) -> float:
    """Chooses the grid's spacing from an estimate of its width.

    `span` is the range of one step's loss, out to ten deviations of the noise. `width` is the range
    that Chernoff bounds will leave for the sum over all steps.
    """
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
    """Returns a pessimistic PLD of one DP-SGD run, or None where none is affordable."""
    return of_several([(sigma, rate, steps)], relation)


def of_several(
    runs: Sequence[tuple[float, float, int]], relation: str = "add/remove"
) -> PrivacyLossDistribution | None:
    """As `composed`, for several runs together. Each is a sigma, a sampling rate and its steps."""
    if any(steps > _MAX_STEPS or sigma < _SMALLEST_SIGMA for sigma, _, steps in runs):
        return None
    # Less noise and a higher rate only overstate the loss, and keep it within float64's reach.
    runs = [(min(s, _LARGEST_SIGMA), max(q, _SMALLEST_RATE), steps) for s, q, steps in runs]
    # One grid serves all, and must hold the width of them all.
    interval = max(_grid_interval(s, q, steps * len(runs), relation) for s, q, steps in runs)
    if interval > _COARSEST_INTERVAL:
        return None

    def of_side(side: AdjacencyType) -> DensePLDPmf:
        losses = [GaussianPrivacyLoss(s, sampling_prob=q, adjacency_type=side) for s, q, _ in runs]
        steps = [_one_step(loss, interval) for loss in losses]
        return _sum_of_losses(steps, [count for _, _, count in runs], interval)

    return PrivacyLossDistribution(*map(of_side, RELATIONS[relation]))


def _sum_of_losses(steps: Sequence[_Step], counts: Sequence[int], interval: float) -> DensePLDPmf:
    """Composes each step `counts` times, and all of them with each other, in one FFT.

    The FFT wraps the tails round, which only adds mass. They also count as an infinite loss.
    """
    first, last = _all_but_tails(steps, counts)
    size = fft.next_fast_len(max(last - first + 1, *(len(s.masses) for s in steps)), real=True)
    lowest, log_finite = first, 0.0
    moduli, angles = np.ones(size // 2 + 1), np.zeros(size // 2 + 1)
    for step, count in zip(steps, counts, strict=True):
        spectrum = fft.rfft(step.masses, size)
        moduli *= np.abs(spectrum) ** count
        angles += count * np.angle(spectrum)
        lowest += count * step.lowest
        log_finite += count * math.log1p(-step.infinite)
    masses = np.roll(fft.irfft(moduli * np.exp(1j * angles), size), -first)[: last - first + 1]
    infinite = _TAIL + sum(counts) * ROUND_OFF - math.expm1(log_finite)
    return DensePLDPmf(interval, lowest, masses, infinite, pessimistic_estimate=True)


def _all_but_tails(steps: Sequence[_Step], counts: Sequence[int]) -> tuple[int, int]:
    """The grid indices between which all but `_TAIL` of the sum lies, from its lowest loss."""
    sizes = np.array([len(step.masses) for step in steps])

    def chernoff_bounds(unit: float) -> np.ndarray:
        log_moments = np.dot(counts, [_log_moments(step.masses, unit) for step in steps])
        return (log_moments + math.log(2 / _TAIL)) / (unit * np.arange(1, _CHERNOFF_ORDERS + 1))

    first, last = chernoff_bounds(-1 / sizes.max()).max(), chernoff_bounds(1 / sizes.max()).min()
    return max(math.floor(first), 0), min(math.ceil(last), int(np.dot(counts, sizes - 1)))


def _log_moments(masses: np.ndarray, unit: float) -> list[float]:
    """Returns log E exp(k * unit * index) for each order k, where `index` counts grid points."""
    growth, terms, moments = np.exp(unit * np.arange(len(masses))), masses.copy(), []
    for _ in range(_CHERNOFF_ORDERS):
        terms *= growth
        moments.append(math.log(terms.sum()))
    return moments


def _one_step(loss: GaussianPrivacyLoss, interval: float) -> _Step:
    """Connect-the-dots (Doroshenko et al., 2022): exact at each grid point, and above between."""
    bounds = loss.connect_dots_bounds()
    low = math.floor(bounds.epsilon_lower / interval)
    high = max(math.ceil(bounds.epsilon_upper / interval), low + 1)
    epsilons = np.arange(low, high + 1) * interval
    is_usual = loss.adjacency_type != AdjacencyType.REPLACE and loss.sampling_prob < 1
    deltas = _deltas(loss, epsilons) if is_usual else loss.get_delta_for_epsilon(epsilons)
    # Round-off can make delta rise, and then the higher value stands.
    deltas = np.maximum.accumulate(deltas[::-1])[::-1]
    changes = np.append(np.diff(deltas), 0)
    masses = (changes - np.append(0, changes[:-1]) * math.exp(interval)) / math.expm1(interval)
    masses[0] += 1 - deltas[0]
    return _Step(low, masses.clip(0), float(deltas[-1]))


def _deltas(loss: GaussianPrivacyLoss, epsilons: np.ndarray) -> np.ndarray:
    """`loss.get_delta_for_epsilon` for a rate below 1, over the whole grid at once."""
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

"""Privacy accounting: the epsilon, the noise for a target epsilon, and total-variation stability.

The mechanism is DP-SGD, that is, Gaussian noise on Poisson-sampled batches. Its epsilon is the
least of three upper bounds: from Gaussian DP (GDP), which ignores sampling; from Renyi DP (RDP);
and from the privacy-loss distribution (PLD), which is tightest where it is affordable. mu-GDP is
the privacy of the Gaussian mechanism with sensitivity 1 and standard deviation 1 / mu.
"""

import collections
import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self

import dp_accounting
import numpy as np
from dp_accounting import rdp
from scipy import optimize

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy import pld

ORDERS = rdp.RdpAccountant().orders  # of the Renyi divergences
_SIGMA_RANGE = (1e-4, 1e6)
# The PLD works with exp(-epsilon), which underflows not far beyond this.
_LARGEST_PLD_EPSILON = 600
# dp-accounting's root-finders land on either side of the root, by up to 1e-11.
_SAFETY = 1 + 1e-9
_MOST_SPENT = 0.85  # of a target, so that even the RDP bound can still meet it


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Returns the epsilon of a mu-GDP mechanism at `delta`, rounded up."""
    if mu > 1e3:
        # The root-finder loses precision here, and the loss's tail bound is tight to 0.2%.
        return mu * mu / 2 + mu * math.sqrt(-2 * math.log(delta))
    with np.errstate(divide="ignore"):
        root = float(dp_accounting.get_epsilon_gaussian(1 / mu, delta))
    return root and root * _SAFETY + 2e-12


def gaussian_mu(epsilon: float, delta: float) -> float:
    """Returns the largest mu for which mu-GDP implies (epsilon, delta)-DP, rounded down."""
    checks.number("epsilon", epsilon, above=0, at_most=1e4)
    checks.number("delta", delta, above=0, below=1)
    return 1 / (float(dp_accounting.get_sigma_gaussian(epsilon, delta)) * _SAFETY)


def gaussian_total_variation(mu: float) -> float:
    """Returns the total variation of a mu-GDP mechanism."""
    return math.erf(mu / math.sqrt(8))


class EpsilonBound(NamedTuple):
    """An upper bound on epsilon, and the accountant that gave it. `min` picks the tightest."""

    epsilon: float
    accountant: str


class GaussianSteps(NamedTuple):
    """A DP-SGD run as the accountant sees it: noise multiplier, sampling rate and steps.

    `count_sigma` is the noise on the group counts that come before the steps, if there are any.
    `spent_mu` is the Gaussian-DP cost of anything else that came before them.
    """

    sigma: float
    rate: float
    steps: int
    count_sigma: float | None = None
    spent_mu: float = 0.0

    @classmethod
    def of(cls, sigma: float, rate: float, steps: int, count_share: float = 0.0) -> Self:
        """A run whose counts cost about `count_share` of what its steps do, in mu squared."""
        if not count_share:
            return cls(sigma, rate, steps)
        return cls(sigma, rate, steps, min(sigma / (rate * math.sqrt(steps * count_share)), 1e12))

    @property
    def parts(self) -> list[tuple[float, float, int]]:
        """The sigma, rate and steps of each mechanism in the run. Counts are one full batch."""
        counts = [] if self.count_sigma is None else [(self.count_sigma, 1.0, 1)]
        spent = [(min(1 / self.spent_mu, 1e12), 1.0, 1)] if self.spent_mu else []
        return [(self.sigma, self.rate, self.steps), *counts, *spent]

    @property
    def divergences(self) -> np.ndarray:
        """An upper bound on the run's Renyi divergence at each of `ORDERS`."""
        return np.sum([renyi_divergences(*part) for part in self.parts], axis=0)


def check_mechanism(noise_multiplier: float, rate: float, steps: int) -> tuple[float, float, int]:
    """Returns the three numbers that describe DP-SGD, after checking their ranges."""
    return (
        checks.number("noise_multiplier", noise_multiplier, at_least=0, at_most=1e12),
        checks.number("sampling_rate", rate, at_least=0, at_most=1),
        checks.integer("steps", steps, at_least=0, at_most=10**12),
    )


def epsilon(*, noise_multiplier: float, sampling_rate: float, steps: int, delta: float) -> float:
    """Returns an upper bound on the epsilon of DP-SGD.

    The bound is for adding or removing one unit (a row, or a person), and holds if batches are
    Poisson-sampled and the key is secret. It does not hold for shuffled batches.

    Args:
      noise_multiplier: the noise's standard deviation over the clip norm; 0 gives `inf`.
      sampling_rate: the probability that a unit is in a batch, independently of all others.
      steps: the number of noisy updates.
      delta: the delta at which epsilon is stated; well below 1 / units.

    Returns:
      The least of the bounds from the privacy-loss distribution, Renyi DP and Gaussian DP.

    Raises:
      DpshiftError: if an argument is out of range.

    Examples:
      >>> import dpshift
      >>> eps = dpshift.epsilon(noise_multiplier=1.0, sampling_rate=0.01, steps=100, delta=1e-5)
      >>> round(eps, 3)
      0.718
    """
    return epsilon_bound(noise_multiplier, sampling_rate, steps, delta).epsilon


def epsilon_bound(
    noise_multiplier: float, sampling_rate: float, steps: int, delta: float
) -> EpsilonBound:
    """Returns the same bound as `epsilon`, with the name of the accountant that gave it."""
    mechanism = check_mechanism(noise_multiplier, sampling_rate, steps)
    return _least_bound(*mechanism, checks.number("delta", delta, above=0, below=1))


@functools.lru_cache(maxsize=1024)
def _least_bound(sigma: float, rate: float, steps: int, delta: float) -> EpsilonBound:
    bound = _quick_bound(sigma, rate, steps, delta)
    if rate == 1 or not suits_pld(bound.epsilon, steps, delta):
        return bound
    distribution = pld.composed(sigma, rate, steps, "add/remove")
    if distribution is None:
        return bound
    return min(bound, EpsilonBound(float(distribution.get_epsilon_for_delta(delta)), "PLD"))


def composition_bound(runs: Mapping[GaussianSteps, int], delta: float) -> EpsilonBound:
    """Bounds the epsilon of releasing all `runs`, which maps each run to its number of repeats."""
    totals: collections.Counter[tuple[float, float]] = collections.Counter()
    for run, times in runs.items():
        for sigma, rate, steps in run.parts:
            totals[sigma, rate] += steps * times
    parts = tuple(check_mechanism(*kind, count) for kind, count in totals.items())
    parts = tuple(part for part in parts if part[2]) or parts[:1]
    return epsilon_bound(*parts[0], delta) if len(parts) == 1 else _bound_of_several(parts, delta)


@functools.lru_cache(maxsize=1024)
def _bound_of_several(parts: tuple[tuple[float, float, int], ...], delta: float) -> EpsilonBound:
    if any(sigma < 1e-100 for sigma, _, _ in parts):
        return EpsilonBound(math.inf, "none")
    mu = math.hypot(*(math.sqrt(steps) / sigma for sigma, _, steps in parts))
    full_batch = EpsilonBound(gaussian_epsilon(mu, delta), "Gaussian DP")
    if all(rate == 1 for _, rate, _ in parts):
        return full_batch
    bound = min(full_batch, from_divergences(sum(renyi_divergences(*p) for p in parts), delta))
    if not suits_pld(bound.epsilon, sum(steps for _, _, steps in parts), delta):
        return bound
    distribution = pld.of_several(parts)
    if distribution is None:
        return bound
    return min(bound, EpsilonBound(float(distribution.get_epsilon_for_delta(delta)), "PLD"))


def from_divergences(divergences: np.ndarray | int, delta: float) -> EpsilonBound:
    """Converts a Renyi divergence at each of `ORDERS` to an epsilon."""
    return EpsilonBound(float(rdp.compute_epsilon(ORDERS, divergences, delta)[0]), "RDP")


def suits_pld(quick_epsilon: float, steps: int, delta: float) -> bool:
    """Whether float64 resolves a PLD at this `delta`, where the RDP or GDP epsilon is as given."""
    is_resolved = delta >= max(1e-12, 100 * steps * pld.ROUND_OFF)
    return is_resolved and 0 < quick_epsilon < _LARGEST_PLD_EPSILON


@functools.lru_cache(maxsize=1024)
def _quick_bound(sigma: float, rate: float, steps: int, delta: float) -> EpsilonBound:
    """The lesser of the GDP and RDP bounds, which need no grid."""
    if steps == 0 or rate == 0:
        return EpsilonBound(0.0, "none")
    if sigma < 1e-100:
        return EpsilonBound(math.inf, "none")
    # Sampling never costs privacy, so the full-batch value holds at every rate.
    full_batch = EpsilonBound(gaussian_epsilon(math.sqrt(steps) / sigma, delta), "Gaussian DP")
    if rate == 1:
        return full_batch
    return min(full_batch, from_divergences(renyi_divergences(sigma, rate, steps), delta))


@functools.lru_cache(maxsize=1024)
def renyi_divergences(sigma: float, rate: float, steps: int) -> np.ndarray:
    """Returns an upper bound on DP-SGD's Renyi divergence at each of `ORDERS`."""
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    with _quiet_about_skipped_orders():
        accountant = rdp.RdpAccountant().compose(step, steps)
    # dp-accounting reads a divergence that rounded below zero as epsilon 0.
    return accountant.rdp.clip(0) + steps * pld.ROUND_OFF


@contextlib.contextmanager
def _quiet_about_skipped_orders() -> Iterator[None]:
    """Hides dp-accounting's warning that it left out an RDP order, which is safe to do."""

    def keep(record: logging.LogRecord) -> bool:
        return "failed to converge" not in str(record.msg)

    logging.getLogger("absl").addFilter(keep)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(keep)


def calibrate_noise(*, epsilon: float, delta: float, sampling_rate: float, steps: int) -> float:
    """Finds the noise multiplier with which DP-SGD meets a target epsilon.

    It errs on the safe side: `dpshift.epsilon` of the result never exceeds the target.

    Args:
      epsilon: the target, for adding or removing one unit.
      delta: the delta at which the target holds; well below 1 / units.
      sampling_rate: the probability that a unit is in a batch, independently of all others.
      steps: the number of noisy updates.

    Returns:
      A noise multiplier within 0.1% of the smallest that meets the target, and at least 1e-4.

    Raises:
      DpshiftError: if an argument is out of range, or no multiplier up to 1e6 meets the target.

    Examples:
      >>> import dpshift
      >>> run = {"sampling_rate": 0.01, "steps": 100, "delta": 1e-5}
      >>> sigma = dpshift.calibrate_noise(epsilon=0.1, **run)
      >>> 0.099 < dpshift.epsilon(noise_multiplier=sigma, **run) <= 0.1
      True
    """
    return least_noise(epsilon, delta, sampling_rate, steps)


def least_noise(
    epsilon: float,
    delta: float,
    rate: float,
    steps: int,
    count_share: float = 0.0,
    spent_mu: float = 0.0,
) -> float:
    """As `calibrate_noise`, for a run that may pay for more than steps; see `GaussianSteps`."""
    target = checks.number("epsilon", epsilon, above=0)
    delta = checks.number("delta", delta, above=0, below=1)
    rate = checks.number("sampling_rate", rate, above=0, at_most=1)
    steps = checks.integer("steps", steps, at_least=1, at_most=10**12)
    if spent_mu and (spent := gaussian_epsilon(spent_mu, delta)) > _MOST_SPENT * target:
        raise DpshiftError(
            f"statistics of the data have spent epsilon {spent:.3g} before training, which leaves "
            f"too little of {target:g}; raise epsilon, or give them more noise"
        )

    def epsilon_at(log_sigma: float) -> float:
        run = GaussianSteps.of(math.exp(log_sigma), rate, steps, count_share)
        return composition_bound({run._replace(spent_mu=spent_mu): 1}, delta).epsilon

    def excess(of: Callable[[float], float]) -> Callable[[float], float]:
        return lambda log_sigma: math.log(max(of(log_sigma) / target, 1e-9))

    quick = excess(lambda log_sigma: _quick_bound(math.exp(log_sigma), rate, steps, delta).epsilon)
    exact = excess(epsilon_at)
    lowest, highest = map(math.log, _SIGMA_RANGE)
    if quick(lowest) <= 0 and exact(lowest) <= 0:
        return _SIGMA_RANGE[0]
    if quick(highest) > 0:
        raise DpshiftError(
            f"no noise multiplier up to {_SIGMA_RANGE[1]:g} reaches epsilon {target:g}; "
            "raise epsilon or delta, or take fewer steps"
        )
    # The quick bound is never the lower one, so its root starts the search from above. It leaves
    # out the counts and what was spent, which may take more noise.
    high = lowest if quick(lowest) <= 0 else optimize.brentq(quick, lowest, highest, xtol=1e-2)
    high, stride = high + 2e-2, 0.15
    while (count_share or spent_mu) and exact(high) > 0:
        high += stride
    while exact(high - stride) <= 0:
        high, stride = high - stride, 2 * stride
    log_sigma = optimize.brentq(exact, high - stride, high, xtol=4e-4)
    while epsilon_at(log_sigma) > target:
        log_sigma += 4e-4
    return math.exp(log_sigma)


def tv_stability(epsilon: float, delta: float) -> float:
    """Returns the bound on total variation that (epsilon, delta)-DP implies.

    Total variation is the most that one unit can change the probability of any outcome. For DP-SGD,
    `total_variation` gives a much tighter bound.

    Args:
      epsilon: the guarantee's epsilon, which may be infinite.
      delta: the guarantee's delta.

    Returns:
      (e^epsilon - 1 + 2 delta) / (e^epsilon + 1), for the neighbour relation of the guarantee.

    Examples:
      >>> import dpshift
      >>> round(dpshift.tv_stability(1.0, 1e-5), 3)
      0.462
    """
    epsilon = checks.number("epsilon", epsilon, at_least=0, allow_inf=True)
    delta = checks.number("delta", delta, at_least=0, at_most=1)
    pure = math.tanh(epsilon / 2)  # the same formula, without overflow
    return pure + delta * (1 - pure)


def total_variation(
    *, noise_multiplier: float, sampling_rate: float, steps: int, relation: str = "add/remove"
) -> float:
    """Returns an upper bound on DP-SGD's total variation, from its privacy-loss distribution.

    Total variation is the most that one unit can change the probability of any outcome. Under
    "replace-one" it bounds the expected gap between training accuracy and in-distribution test
    accuracy. It says nothing about a shifted test set.

    Args:
      noise_multiplier: the noise's standard deviation over the clip norm.
      sampling_rate: the probability that a unit is in a batch, independently of all others.
      steps: the number of noisy updates.
      relation: how neighbouring datasets differ: "add/remove" or "replace-one".

    Returns:
      A bound from 0, which is perfectly stable, to 1, which promises nothing.

    Raises:
      DpshiftError: if an argument is out of range.

    Examples:
      >>> import dpshift
      >>> round(dpshift.total_variation(noise_multiplier=1.0, sampling_rate=0.01, steps=100), 3)
      0.051
    """
    sigma, rate, steps = check_mechanism(noise_multiplier, sampling_rate, steps)
    checks.one_of("relation", relation, pld.RELATIONS)
    if steps == 0 or rate == 0:
        return 0.0
    step_mu = (2 if relation == "replace-one" else 1) / sigma if sigma else math.inf
    full_batch = gaussian_total_variation(step_mu * math.sqrt(steps))
    if rate == 1:
        return full_batch
    # Two coupled runs can diverge only in a step that draws the unit, and whose noise shows it.
    coupled = -math.expm1(steps * math.log1p(-rate * gaussian_total_variation(step_mu)))
    distribution = pld.composed(sigma, rate, steps, relation)
    if distribution is None:
        return min(full_batch, coupled)
    return min(full_batch, coupled, float(distribution.get_delta_for_epsilon(0.0)))


def run_total_variation(run: GaussianSteps, relation: str) -> float:
    """As `total_variation`, for a run that may also pay for counts."""
    each = [
        total_variation(noise_multiplier=sigma, sampling_rate=rate, steps=steps, relation=relation)
        for sigma, rate, steps in run.parts
    ]
    if len(each) == 1:
        return each[0]
    coupled = 1 - math.prod(1 - part for part in each)
    distribution = pld.of_several(run.parts, relation)
    if distribution is None:
        return coupled
    return min(coupled, float(distribution.get_delta_for_epsilon(0.0)))

"""The epsilon of several DP-SGD runs on the same units, for add/remove neighbours."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from dp_accounting import rdp

from dpshift.privacy import accounting, gaussian, pld
from dpshift.privacy.accounting import Bound

_FEWEST_EXPECTED_TRIALS = 10


class Steps(NamedTuple):
    """All that the accountant knows of a run."""

    sigma: float
    rate: float
    steps: int


def of_all(runs: Mapping[Steps, int], delta: float) -> Bound:
    """Of releasing every run, each as many times as `runs` says."""
    totals: collections.Counter[tuple[float, float]] = collections.Counter()
    for run, times in runs.items():
        totals[run.sigma, run.rate] += run.steps * times
    parts = [Steps(*kind, count) for kind, count in totals.items()]
    if len(parts) == 1:
        return accounting.epsilon_bound(*parts[0], delta)
    if any(part.sigma == 0 for part in parts):
        return Bound(math.inf, "none")
    mu = math.hypot(*(math.sqrt(part.steps) / part.sigma for part in parts))
    full_batch = Bound(gaussian.gaussian_epsilon(mu, delta), "Gaussian DP")
    bound = min(full_batch, _from_divergences(sum(map(_divergences, parts)), delta))
    if not accounting.suits_pld(bound.epsilon, sum(totals.values()), delta):
        return bound
    distribution = pld.of_several(parts)
    if distribution is None:
        return bound
    return min(bound, Bound(float(distribution.get_epsilon_for_delta(delta)), "PLD"))


def expected_trials(candidates: int) -> int:
    """With a lower mean, a search would often end after a trial or two, on a poor candidate."""
    return max(candidates, _FEWEST_EXPECTED_TRIALS)


def best_of_random(candidates: Sequence[Steps], delta: float) -> Bound:
    """Of the best of a geometric number of runs, with `expected_trials` as its mean.

    This is Theorem 2 of Papernot and Steinke (2022) at shape 1. dp-accounting has it for one event
    alone, and a run of a random candidate is bounded by the largest divergence at each order.
    """
    if any(run.sigma == 0 for run in candidates):
        return Bound(math.inf, "none")
    orders, log_mean = accounting.ORDERS, math.log(expected_trials(len(candidates)))
    one = np.max([_divergences(run) for run in set(candidates)], axis=0)
    choosing = 2 * np.min((1 - 1 / orders) * one + log_mean / orders)
    best = one + choosing + log_mean / (orders - 1)
    # A divergence is at most that of any higher order.
    return _from_divergences(np.minimum.accumulate(best[::-1])[::-1], delta)


@functools.lru_cache(maxsize=1024)
def _divergences(run: Steps) -> np.ndarray:
    return accounting.renyi_divergences(*run)


def _from_divergences(divergences: np.ndarray | int, delta: float) -> Bound:
    return Bound(float(rdp.compute_epsilon(accounting.ORDERS, divergences, delta)[0]), "RDP")

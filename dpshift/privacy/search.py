"""Private hyperparameter search: one guarantee for every trial and the choice of the winner.

Each trial trains on the training units and gets a noisy score on other, validation units. No unit
is in both, so each part may spend the whole budget. `Search` accounts for the trials and runs them.

`margin_search` is not such a search. It scores its candidates on the rows that trained them, so its
runs and its scores must share one budget, and it is one compiled function.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import optimize

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy import accounting
from dpshift.privacy.accounting import EpsilonBound, GaussianSteps, composition_bound
from dpshift.privacy.guarantee import Guarantee
from dpshift.privacy.plan import Plan

COMPOSITION, RANDOM_STOPPING = "composition", "random stopping"
_FEWEST_EXPECTED_TRIALS = 10
_PRECISION = 2e-3  # of a calibrated noise scale
_Model = TypeVar("_Model")


def expected_trials(candidates: int) -> int:
    """Returns the mean number of trials under random stopping.

    It has a floor, or a small search would often end after a trial or two, on a poor candidate.
    """
    return max(candidates, _FEWEST_EXPECTED_TRIALS)


def random_stopping_bound(candidates: Sequence[GaussianSteps], delta: float) -> EpsilonBound:
    """Bounds the epsilon of releasing the best of a geometric number of runs of random candidates.

    This is Theorem 2 of Papernot and Steinke (2022) at shape 1, with `expected_trials` as the mean.
    dp-accounting has it only for repeats of one event. A run of a random candidate is bounded by
    the largest of the candidates' divergences at each order.
    """
    if any(run.sigma == 0 for run in candidates):
        return EpsilonBound(math.inf, "none")
    orders, log_mean = accounting.ORDERS, math.log(expected_trials(len(candidates)))
    one = np.max([run.divergences for run in set(candidates)], axis=0)
    choosing = 2 * np.min((1 - 1 / orders) * one + log_mean / orders)
    best = one + choosing + log_mean / (orders - 1)
    # A divergence is at most that of any higher order.
    return accounting.from_divergences(np.minimum.accumulate(best[::-1])[::-1], delta)


def best_trial(scores: Sequence[float | None]) -> int:
    """Returns the position of the highest score, and of the earliest among equals.

    A trial without a score, marked by NaN or None, loses to any that has one.
    """
    values = np.asarray(scores, float)
    return 0 if np.isnan(values).all() else int(np.flatnonzero(values == np.nanmax(values))[0])


class SearchState(NamedTuple):
    """How far a search has come. No guarantee covers it, so it must stay secret.

    Attributes:
      trials: the candidate of each trial, from `Search.trials`.
      done: how many trials have finished.
      best: the number of the best finished trial.
      score: that trial's noisy score, if it has one.
    """

    trials: Sequence[int]
    done: int = 0
    best: int | None = None
    score: float | None = None

    def after(self, score: float) -> "SearchState":
        """Returns the state once the next trial has finished with `score`, which may be NaN."""
        if self.best is not None and best_trial([self.score, score]) == 0:
            return self._replace(done=self.done + 1)
        kept = None if math.isnan(score) else float(score)
        return SearchState(self.trials, self.done + 1, self.done, kept)


@dataclasses.dataclass(frozen=True)
class Search:
    """A private search among candidates, accounted in whichever of two ways gives less epsilon.

    By composition, every candidate runs once. By random stopping (Papernot and Steinke, 2022), each
    trial draws a candidate, and is the last with probability 1 / `expected_trials`. Then only the
    winner may be released, and the number of trials must stay secret.

    Attributes:
      plans: one for each candidate, all with the same number of units, delta and unit.
    """

    plans: tuple[Plan, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "plans", tuple(self.plans))
        if len({(plan.num_examples, plan.delta, plan.unit) for plan in self.plans}) != 1:
            raise DpshiftError("a search needs one or more plans, alike in rows, delta and unit")

    @classmethod
    def for_epsilon(cls, epsilon: float, plans: Sequence[Plan]) -> "Search":
        """Returns a search among `plans`, with the least noise at which it meets `epsilon`."""
        target, search = checks.number("epsilon", epsilon, above=0), cls(tuple(plans))
        delta, count = search.plans[0].delta, len(search.plans)
        spent = math.hypot(*(plan.spent_mu for plan in search.plans))
        sigmas = [
            _sigma(target, delta, p.sampling_rate, count * p.steps, p.paid_share, spent)
            for p in search.plans
        ]

        def scaled(log_scale: float) -> "Search":
            pairs = zip(search.plans, np.exp(log_scale) * np.array(sigmas), strict=True)
            return cls(tuple(dataclasses.replace(p, noise_multiplier=s) for p, s in pairs))

        def by_stopping(log_scale: float) -> float:
            return random_stopping_bound(scaled(log_scale)._steps, delta).epsilon

        log_scale = _last_within(by_stopping, target, -1) if by_stopping(0) < target else 0.0
        # Plans that differ in batch size compose to nearly, but not exactly, the target.
        while (search := scaled(log_scale)).guarantee.epsilon > target:
            log_scale += max(math.log(search.guarantee.epsilon / target) / 2, _PRECISION)
        return search

    @property
    def _steps(self) -> tuple[GaussianSteps, ...]:
        return tuple(plan.mechanism for plan in self.plans)

    @functools.cached_property
    def _bound(self) -> tuple[EpsilonBound, str]:
        return _tighter(self._steps, self.plans[0].delta)

    @property
    def way(self) -> str:
        """How the trials are run and accounted: `COMPOSITION` or `RANDOM_STOPPING`."""
        return self._bound[1]

    @property
    def guarantee(self) -> Guarantee:
        """Covers the winner, its settings and its score, for training and validation units."""
        (epsilon, accountant), plan = self._bound[0], self.plans[0]
        name = f"{accountant}, by {self.way}" if len(self.plans) > 1 else accountant
        return Guarantee(epsilon, plan.delta, name, plan.protected)

    @functools.cached_property
    def score_mu(self) -> float:
        """The Gaussian-DP budget of each trial's score."""
        delta, count = self.plans[0].delta, len(self.plans)
        epsilon = min(self.guarantee.epsilon, 1e4)
        composed = accounting.gaussian_mu(max(epsilon, 1e-12), delta) / math.sqrt(count)
        if self.way == COMPOSITION:
            return composed

        # Composition does not hold here: there may be more trials than candidates.
        def by_stopping(log_mu: float) -> float:
            score = GaussianSteps(math.exp(-log_mu), 1.0, 1)
            return random_stopping_bound((score,) * count, delta).epsilon

        start = math.log(composed)
        while by_stopping(start) > epsilon:
            start -= 1
        return math.exp(start + _last_within(lambda up: by_stopping(start + up), epsilon, 1))

    def trials(self, rng: np.random.Generator) -> list[int]:
        """Draws the candidate of each trial. Draw only once: a redraw favours short searches."""
        count = len(self.plans)
        if self.way == COMPOSITION:
            return list(range(count))
        trials = rng.geometric(1 / expected_trials(count))
        return rng.integers(count, size=trials).tolist()

    def run(
        self,
        state: SearchState,
        train: Callable[[int], _Model],
        score: Callable[[_Model, float], float],
        save: Callable[[SearchState], None] | None = None,
    ) -> tuple[_Model, SearchState]:
        """Runs the trials that `state` still lacks, one after another, and keeps the best model.

        A caller that trains trials side by side, as a study does, uses the parts of this loop:
        `trials`, `score_mu` and `best_trial`.

        Args:
          state: `SearchState(search.trials(rng))` to begin, or a saved state to resume.
          train: returns the model of the trial with this number, trained under the plan
            `plans[state.trials[number]]`. On resuming it is first asked for the best trial so far,
            which it must restore and not train again.
          score: `score(model, mu)` is a mu-GDP score on the validation units, where higher is
            better, or NaN for a model that diverged. A lone candidate is not scored.
          save: called with the new state after each trial.

        Returns:
          The winning model and the final state.
        """
        # Restored first, so that a changed model or loss is refused before another trial starts.
        best = None if state.best is None else train(state.best)
        for trial in range(state.done, len(state.trials)):
            model = train(trial)
            state = state.after(score(model, self.score_mu) if len(self.plans) > 1 else math.nan)
            if state.best == trial:
                best = model
            if save:
                save(state)
        assert best is not None
        return best, state


_sigma = functools.lru_cache(maxsize=256)(accounting.least_noise)


@functools.lru_cache(maxsize=256)
def _tighter(steps: tuple[GaussianSteps, ...], delta: float) -> tuple[EpsilonBound, str]:
    composed = composition_bound(collections.Counter(steps), delta)
    stopped = random_stopping_bound(steps, delta)
    is_stopped = len(steps) > 1 and stopped.epsilon < composed.epsilon
    return (stopped, RANDOM_STOPPING) if is_stopped else (composed, COMPOSITION)


def _last_within(epsilon_at: Callable[[float], float], target: float, direction: int) -> float:
    """Returns the point farthest from 0 in `direction` that meets the target, as 0 must."""
    far = float(direction)
    while epsilon_at(far) <= target:
        far *= 2
    found = optimize.brentq(lambda x: epsilon_at(x) - target, 0, far, xtol=_PRECISION / 2)
    while epsilon_at(found) > target:
        found -= direction * _PRECISION / 2
    return found

"""The estimator on made-up mechanisms, whose true privacy is known."""

import math

import jax
import numpy as np
import pytest
from scipy import stats

from dpshift.audit import estimator
from dpshift.audit.target import gaussian_target
from dpshift.privacy.accounting import gaussian_epsilon
from dpshift.privacy.guarantee import Guarantee

GUARANTEE = Guarantee(gaussian_epsilon(1.0, 1e-5), 1e-5, "Gaussian DP")


def audited(game, count, risk=0.01):
    target = gaussian_target(GUARANTEE, game)
    return estimator.audit(jax.random.key(0), "made up", target, count, risk, lambda share: None)


def gaussian(mu, size, attacks=1):
    rng = np.random.default_rng(0)
    return lambda key, has_canary: {
        str(attack): rng.normal(mu * has_canary, 1, size) for attack in range(attacks)
    }


@pytest.mark.parametrize("hits", [0, 1, 17, 50])
def test_a_rate_s_bound_is_clopper_and_pearson_s(hits):
    interval = stats.binomtest(hits, 50, alternative="greater").proportion_ci(0.99, "exact")
    assert estimator.least_rate(hits, 50, 0.01) == pytest.approx(interval.low, abs=1e-9)


def test_the_bounds_reach_the_true_values_and_allow_for_delta():
    often, seldom = (round(1e12 * stats.norm.sf(t)) for t in (1, 2.5))
    assert estimator.lower_bound(often, seldom, 10**12, 0.01, None) == pytest.approx(1.5, abs=1e-3)
    epsilon = estimator.lower_bound(3 * 10**11, 10**11, 10**12, 0.01, 0.1)
    assert epsilon == pytest.approx(math.log(2), abs=1e-3)
    # An event that only the canary causes is allowed, if it is rarer than delta.
    assert estimator.lower_bound(5000, 0, 10**6, 0.01, 0.01) < 0


@pytest.mark.parametrize(("mu", "delta"), [(0.0, None), (1.0, None), (1.0, 0.1)])
def test_a_bound_is_too_high_no_more_often_than_its_risk(mu, delta):
    rng, risk = np.random.default_rng(1), 0.2
    truth = mu if delta is None else gaussian_epsilon(mu, delta)
    threshold = mu / 2 + (truth if delta else 0)  # where the bound is tight
    often, seldom = rng.binomial(500, stats.norm.sf([threshold - mu, threshold]), (5000, 2)).T
    too_high = np.mean(estimator.lower_bound(often, seldom, 500, risk, delta) > truth)
    assert 0.005 < too_high <= risk


def test_trying_many_attacks_and_thresholds_raises_no_false_alarms():
    game = gaussian(1.0, 90, attacks=4)
    found = np.array([audited(game, 90, risk=0.5).second.lower for _ in range(40)])
    assert np.mean(found > 1) <= 0.1
    assert np.median(found) > 0.4


def test_a_signal_too_faint_for_the_strictest_choice_still_gets_a_threshold():
    blank = stats.norm.ppf((np.arange(3000) + 0.5) / 3000)
    sides = {"shift": blank + 0.15}, {"shift": blank}
    often, seldom = estimator.best_rule(*sides, 0.005, 1e-5).counts(*sides)
    assert estimator.lower_bound(3 * often, 3 * seldom, 9000, 0.005, 1e-5) > 0.05


def test_no_trial_is_used_twice():
    keys, game = [], gaussian(1.0, 4)

    def noting(key, has_canary):
        keys.append(tuple(jax.random.key_data(key).tolist()))
        return game(key, has_canary)

    audited(noting, 24)
    assert len(set(keys)) == len(keys) == 2 * (24 + 8) // 4


def test_a_gaussian_mechanism_is_refuted_only_if_it_has_too_little_noise():
    honest, weak = (audited(gaussian(mu, 100_000), 100_000) for mu in (1.0, 1.1))
    assert GUARANTEE.epsilon / 2 < honest.epsilon.lower < GUARANTEE.epsilon
    assert 0.95 < honest.second.lower < 1 < weak.second.lower < 1.1
    assert (honest.verdict, weak.verdict) == ("not refuted", "REFUTED")


def test_trials_that_could_refute_nothing_are_said_to_be_too_few():
    few, enough = (audited(gaussian(1e3, 5), count) for count in (10, 30))
    assert few.second.lower == few.second.ceiling < 1
    assert (few.verdict, enough.verdict) == ("too few trials", "REFUTED")


@pytest.mark.parametrize("value", [9.0, -9.0, np.inf, np.nan])
@pytest.mark.parametrize("is_on_canary", [True, False])
def test_an_odd_score_is_found_in_either_tail_of_either_side(value, is_on_canary):
    sides = [{"odd": np.repeat([value, 0], [100, 900])}, {"odd": np.zeros(1000)}]
    canary, blank = sides if is_on_canary else sides[::-1]
    assert estimator.best_rule(canary, blank, 0.01, 1e-5).counts(canary, blank) == (100, 0)

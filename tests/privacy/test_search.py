import dataclasses
import math

import dp_accounting
import jax
import numpy as np
import pytest
from dp_accounting import dp_event, rdp
from sklearn.metrics import roc_auc_score

from dpshift import Plan
from dpshift.privacy import noise, scores
from dpshift.privacy.accounting import gaussian_epsilon
from dpshift.privacy.search import (
    COMPOSITION,
    RANDOM_STOPPING,
    GaussianSteps,
    Search,
    SearchState,
    best_trial,
    composition_bound,
    random_stopping_bound,
)
from dpshift.privacy.units import Units

CIFAR = GaussianSteps(1.54, 1024 / 50_000, 1465)
FULL = Plan(num_examples=100, batch_size=100, steps=4, noise_multiplier=8.0)


def repeated_and_selected(event, mean):
    search = dp_event.RepeatAndSelectDpEvent(event, mean, 1)
    return rdp.RdpAccountant().compose(search).get_epsilon(1e-5)


def test_random_stopping_agrees_with_dp_accounting():
    step = dp_accounting.PoissonSampledDpEvent(CIFAR.rate, dp_accounting.GaussianDpEvent(1.54))
    expected = repeated_and_selected(dp_accounting.SelfComposedDpEvent(step, CIFAR.steps), 10)
    assert expected == pytest.approx(5.057, abs=1e-3)
    assert random_stopping_bound([CIFAR] * 10, 1e-5).epsilon == pytest.approx(expected)


def test_a_random_candidate_costs_what_the_least_private_one_does():
    mixed = random_stopping_bound(
        [GaussianSteps(9, 1, 1), GaussianSteps(3, 1, 1), GaussianSteps(9, 1, 2)], 1e-5
    )
    worst = repeated_and_selected(dp_accounting.GaussianDpEvent(3), 10)
    assert mixed.epsilon == pytest.approx(worst)


def test_unlike_runs_compose_as_their_privacy_losses_do():
    runs = {
        GaussianSteps(2.0, 0.1, 20): 2,
        GaussianSteps(3.0, 0.2, 10): 1,
        GaussianSteps(9.0, 1.0, 3): 1,
    }
    accountant = dp_accounting.pld.PLDAccountant()
    for (sigma, rate, count, *_), times in runs.items():
        step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
        accountant.compose(step, count * times)
    found = composition_bound(runs, 1e-5)
    assert found == (pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3), "PLD")


def test_few_candidates_are_composed_and_many_stopped_at_random():
    few, many = Search((FULL,) * 2), Search((FULL,) * 30)
    assert (few.way, many.way) == (COMPOSITION, RANDOM_STOPPING)
    assert few.guarantee.epsilon == pytest.approx(gaussian_epsilon(math.sqrt(8) / 8, 1e-5))
    assert FULL.guarantee().epsilon < many.guarantee.epsilon < gaussian_epsilon(120**0.5 / 8, 1e-5)
    assert few.trials(np.random.default_rng(0)) == [0, 1]


def test_the_number_of_trials_has_the_distribution_that_is_accounted():
    rng, search = np.random.default_rng(0), Search((dataclasses.replace(FULL, steps=400),) * 8)
    assert np.mean([len(search.trials(rng)) for _ in range(5000)]) == pytest.approx(10, abs=0.4)
    search = Search((FULL,) * 12)
    draws = [search.trials(rng) for _ in range(5000)]
    counts = np.array([len(draw) for draw in draws])
    for count in (1, 2, 12):
        assert np.mean(counts > count) == pytest.approx((11 / 12) ** count, abs=0.02)
    shares = np.bincount(np.concatenate(draws)) / counts.sum()
    np.testing.assert_allclose(shares, np.full(12, 1 / 12), atol=0.005)


@pytest.mark.parametrize("count", [1, 3, 20])
def test_a_target_covers_the_training_units_and_the_validation_units(count):
    plans = [dataclasses.replace(FULL, steps=4 + number % 2) for number in range(count)]
    search = Search.for_epsilon(2.0, plans)
    assert 1.97 < search.guarantee.epsilon <= 2
    if search.way == COMPOSITION:
        scored = gaussian_epsilon(search.score_mu * math.sqrt(count), 1e-5)
    else:
        scored = repeated_and_selected(dp_accounting.GaussianDpEvent(1 / search.score_mu), count)
    assert 1.95 < scored <= 2


def test_a_candidate_without_noise_voids_the_search():
    bare = dataclasses.replace(FULL, noise_multiplier=0)
    assert Search((FULL,) * 20 + (bare,)).guarantee.epsilon == math.inf


@pytest.mark.parametrize(
    ("values", "winner"),
    [
        ([0.2, 0.7, 0.7, 0.1], 1),
        ([math.nan, -math.inf, math.nan], 1),
        ([0.1, math.nan, 0.3], 2),
        ([math.nan, math.nan], 0),
    ],
)
def test_a_search_resumes_from_any_trial_with_the_same_winner(values, winner):
    search, saved = Search((FULL,) * 2), [SearchState([0] * len(values))]

    def score(trial, mu):
        assert mu == search.score_mu
        return values[trial]

    found, last = search.run(saved[0], lambda trial: trial, score, saved.append)
    assert found == last.best == best_trial(values) == winner
    assert last.score == (None if math.isnan(values[winner]) else values[winner])
    assert [state.done for state in saved] == list(range(len(values) + 1))
    for state in saved[1:]:
        asked = []
        assert search.run(state, lambda n, log=asked: log.append(n) or n, score) == (winner, last)
        assert asked == [state.best, *range(state.done, len(values))]


def test_a_lone_candidate_is_not_scored():
    model, state = Search((FULL,)).run(SearchState([0]), str, lambda *_: pytest.fail("scored"))
    assert (model, state.best, state.score) == ("0", 0, None)


def test_scores_with_little_noise_are_the_exact_ones():
    rng, key, units = np.random.default_rng(0), jax.random.key(0), Units(2000)
    y = rng.integers(2, size=2000)
    log_odds, merits = rng.normal(y - 2), rng.random(2000) ** (1 + y)
    assert scores.noisy_mean(key, merits, units, 50) == pytest.approx(merits.mean(), abs=1e-3)
    by_cell = [merits[y == 0].mean(), merits[y == 1].mean(), math.nan]
    np.testing.assert_allclose(scores.noisy_mean(key, merits, units, 50, y, 3), by_cell, atol=1e-3)
    auc = scores.noisy_auc(key, log_odds, y, units, 50)
    assert auc == pytest.approx(roc_auc_score(y, log_odds), abs=0.01)


@pytest.mark.parametrize("value", [0.0, 1.0, 1e30, -math.inf, math.nan])
def test_a_person_moves_a_score_s_counts_by_at_most_one(monkeypatch, value):
    seen = []
    monkeypatch.setattr(noise, "release", lambda key, total, mu: seen.append((total, mu)) or total)
    units, values, y = Units.of_persons(np.zeros(7)), np.full(7, value), np.ones(7, int)
    scores.noisy_mean(None, values, units, 0.5)
    scores.noisy_mean(None, values, units, 0.5, y * 9, 2)
    scores.noisy_auc(None, values, y, units, 0.5)
    assert [(np.linalg.norm(total), mu) for total, mu in seen] == [(pytest.approx(1), 0.5)] * 3

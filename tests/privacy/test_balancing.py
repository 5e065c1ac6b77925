import dataclasses

import dp_accounting
import jax
import numpy as np
import pytest
from dp_accounting import pld, rdp

from dpshift import DpshiftError, Plan
from dpshift.privacy import balancing, keys, search
from dpshift.privacy.balancing import GroupWeights

PLAIN = Plan(num_examples=1000, batch_size=100, steps=40, noise_multiplier=2.0, clip_norm=3.0)
PLAN = dataclasses.replace(PLAIN, num_groups=4, count_share=0.4)
COUNT_STDDEV = 5.0  # 2 / (0.1 * sqrt(40 * 0.4))


def event(sigma=2.0, rate=0.1, count_stddev=COUNT_STDDEV):
    step = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    steps = dp_accounting.SelfComposedDpEvent(step, 40)
    return dp_accounting.ComposedDpEvent([dp_accounting.GaussianDpEvent(count_stddev), steps])


def accounted(event, times=1):
    return pld.PLDAccountant(value_discretization_interval=1e-3).compose(event, times)


def test_the_guarantee_is_that_of_the_counts_and_the_steps_together():
    assert PLAN.count_stddev == pytest.approx(COUNT_STDDEV)
    both = accounted(event())
    assert PLAN.guarantee().epsilon == pytest.approx(both.get_epsilon(1e-5), rel=1e-3)
    assert PLAN.guarantee().epsilon > 1.1 * PLAIN.guarantee().epsilon
    assert PLAN.total_variation() == pytest.approx(both.get_delta(0), rel=1e-3)
    counts_alone = dp_accounting.get_epsilon_gaussian(COUNT_STDDEV, 1e-5)
    assert PLAN.guarantee(steps=0).epsilon == pytest.approx(counts_alone)


def test_the_noise_for_a_target_pays_for_the_counts():
    sizes = {"num_examples": 100, "batch_size": 100, "steps": 40}
    plan = Plan.for_epsilon(3, **sizes, num_groups=4, count_share=1.0)
    mu = np.hypot(np.sqrt(40) / plan.noise_multiplier, 1 / plan.count_stddev)
    assert 2.99 < dp_accounting.get_epsilon_gaussian(1 / mu, 1e-5) <= 3
    plain = Plan.for_epsilon(3, **sizes)
    assert plan.noise_multiplier == pytest.approx(2**0.5 * plain.noise_multiplier, rel=2e-3)


def test_a_search_pays_for_the_counts_of_every_trial():
    two, many = search.Search((PLAN,) * 2), search.Search((PLAN,) * 30)
    assert (two.way, many.way) == (search.COMPOSITION, search.RANDOM_STOPPING)
    expected = accounted(event(), 2).get_epsilon(1e-5)
    assert two.guarantee.epsilon == pytest.approx(expected, rel=1e-3)
    repeated = dp_accounting.dp_event.RepeatAndSelectDpEvent(event(), 30, 1)
    expected = rdp.RdpAccountant().compose(repeated).get_epsilon(1e-5)
    assert many.guarantee.epsilon == pytest.approx(expected, rel=1e-3)


def test_a_group_s_weight_follows_its_size_and_an_empty_one_silences_no_other():
    weights = GroupWeights([1600.0, 100.0, 400.0, 14.0], np.zeros(4))  # the last may be noise
    groups = dataclasses.replace(PLAN, balance=1.0).group_settings(weights)
    assert [g.sampling_rate for g in groups] == pytest.approx([0.025, 0.1, 0.05, 0.1])
    assert [g.clip_norm for g in groups] == pytest.approx([0.75, 3, 1.5, 3])


def test_many_empty_groups_do_not_pass_for_a_tiny_one():
    counts = np.append([500.0, 500.0], np.random.default_rng(0).normal(0, COUNT_STDDEV, 998))
    assert counts[2:].max() > 3 * COUNT_STDDEV
    plan = dataclasses.replace(PLAN, num_groups=1000)
    assert np.min(plan.group_factors(GroupWeights(counts, np.zeros(1000)))) == 1


def test_no_noise_gives_a_group_more_than_the_rate_and_clip_norm_that_are_accounted():
    rng, top = np.random.default_rng(0), PLAN.sampler_rates()
    odd = [0, -1e30, 1e30, 15, 15.001, np.inf, -np.inf, np.nan]
    for _ in range(200):
        counts = np.where(rng.random(4) < 0.4, rng.choice(odd, 4), rng.normal(50, 100, 4))
        rates, clips = PLAN.group_factors(GroupWeights(counts, rng.uniform(-2, 2, 4)))
        assert np.all((np.array([rates, clips]) >= 0) & (np.array([rates, clips]) <= 1))
        assert np.max(clips) == 1
        assert np.all(np.array(top.thinned(rates).thresholds) <= top.thresholds)


def test_a_person_in_several_groups_adds_one_to_the_counts_in_all():
    groups, owners = np.array([0, 0, 0, 2, 1, 2]), np.array([0, 0, 0, 0, 1, 2])
    assert balancing.exact_counts(groups, owners, 4).tolist() == [0.75, 1, 1.25, 0]
    assert balancing.exact_counts(groups, None, 4).tolist() == [3, 1, 2, 0]
    tenths = balancing.exact_counts(np.arange(10) % 2, np.zeros(10, int), 2)
    assert 1 - 1e-6 < tenths.sum() <= 1


def test_the_counts_key_is_that_of_no_step():
    key, steps = keys.secret_key(), np.array([0, 1, 2**31 - 2])
    of_steps = jax.jit(jax.vmap(lambda step: keys.of_step(key, 7, step)[::2]))(steps)
    own = jax.random.key_data(keys.of_counts(key, 7))
    assert not np.isin(own, [jax.random.key_data(each) for each in of_steps]).any()


def test_a_row_s_errors_are_bounded_whatever_its_loss():
    losses = np.array([np.log(4), 0, -5, np.inf, -np.inf, np.nan], np.float32)
    found = jax.jit(balancing.tallies, static_argnums=2)(losses, np.ones(6, int), 2)
    errors = [0.75, 0, 0, 1, 0, 1]
    np.testing.assert_allclose(found, [[0, e, 0, 1 - e] for e in errors], atol=1e-6)


def test_weight_moves_to_the_group_that_errs_unless_the_noise_hides_it():
    drawn, errors = np.array([1000.0, 1000.0, 1.0, -3.0]), np.array([0.1, 0.3, 9.0, 0.0])
    tallies = np.append(drawn * errors, drawn * (1 - errors))
    moved = balancing.reweighted([0.0] * 4, tallies, drawn, 3.0, 0.1)
    assert moved == pytest.approx([-0.2, 0.2, 0, 0], abs=0.02)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_sizes": (500, 500)}, "give one of the two"),
        ({"num_groups": 0}, "count_share is for Balanced DP-SGD"),
        ({"count_share": 0}, "count_share must be"),
        ({"balance": 1.5}, "balance must be"),
        ({"clip_norm": np.inf, "noise_multiplier": 0}, "set a finite clip_norm"),
    ],
)
def test_a_plan_that_cannot_balance_is_refused(changes, message):
    with pytest.raises(DpshiftError, match=message):
        dataclasses.replace(PLAN, **changes)

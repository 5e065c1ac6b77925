"""Small batches from many rows, which are drawn by darts."""

import jax
import numpy as np
import optax
import pytest
from scipy import stats

import dpshift
from dpshift.privacy import sampling
from dpshift.privacy.clipping.graph import all_equations

ROWS = 10_000


def draws(count, rates, *membership, room=400):
    """Each draw's rows."""
    assert len(rates.counts)

    def listed(key, membership):
        return sampling.draw(key, ROWS, rates, *membership).rows(np.arange(room))

    rows, masks = jax.device_get(
        jax.jit(jax.vmap(listed, (0, None)))(jax.random.split(jax.random.key(0), count), membership)
    )
    assert not masks[:, -1].any()
    return [own[mask] for own, mask in zip(rows, masks, strict=True)]


@pytest.mark.optimised
def test_every_row_joins_independently_at_the_rate():
    batches = draws(20_000, sampling.Rates.of([0.008], ROWS), room=160)
    assert all(np.all(np.diff(rows) > 0) for rows in batches)
    sizes = np.array([len(rows) for rows in batches])
    # Darts that were not made up for their repeats would give 79.68, and a fixed size no spread.
    assert sizes.mean() == pytest.approx(80, abs=0.19)
    assert sizes.var() == pytest.approx(80 * 0.992, rel=0.03)
    counts = np.bincount(np.concatenate(batches), minlength=ROWS)
    assert len(counts) == ROWS
    assert 0.001 < stats.chisquare(counts).pvalue < 0.999
    low = np.array([np.sum(rows < ROWS // 2) for rows in batches])
    assert abs(np.corrcoef(low, sizes - low)[0, 1]) < 0.025


@pytest.mark.parametrize(
    ("rows", "batch"), [(10**5, 256), (10**7, 1), (2**31 - 1, 4096), (3 * 2**29, 9)]
)
def test_the_table_gives_each_row_the_accounted_rate(rows, batch):
    counts = sampling.Rates.of([batch / rows], rows).counts
    below = counts.astype(object) @ [2**64, 2**32, 1]
    assert below[-1] == 2**96 - 1
    # The chance that one row is missed by every dart, in 200-bit fixed point.
    missed, power = 0, 2**200
    for mass in np.diff(below, prepend=0):
        missed, power = missed + mass * power, power * (2**32 - 2**32 // rows) >> 32
    rate = sampling.rate_threshold(batch / rows) + 1
    assert abs(2**296 - missed - (rate << 264)) < 2**216


@pytest.mark.optimised
def test_each_group_has_its_own_rate():
    groups = np.arange(ROWS) % 4 - 1  # numbers out of range too
    rows = np.concatenate(draws(4000, sampling.Rates.of([0.008, 0.002], ROWS), groups))
    np.testing.assert_allclose(np.bincount(groups[rows] + 1) / 4000, [20, 20, 5, 5], rtol=0.025)


@pytest.mark.parametrize("rates", [[0.008], [0.002, 0.008, 0.004]])
def test_a_person_s_rows_share_their_random_bits_with_or_without_the_index(rates):
    rng = np.random.default_rng(0)
    owners = rng.permutation(np.append(np.arange(ROWS), rng.integers(ROWS, size=ROWS)))
    groups = rng.integers(len(rates), size=len(owners))
    membership = (sampling.Rates.of(rates, ROWS), groups if len(rates) > 1 else None, owners)
    indexed = draws(300, *membership, sampling.Members.of(owners, membership[1]))
    own_rates = np.take(rates, groups)
    for rows, expected in zip(indexed, draws(300, *membership), strict=True):
        np.testing.assert_array_equal(rows, expected)
        assert (np.diff(owners[rows]) >= 0).all()
        lowest = np.ones(ROWS)
        np.minimum.at(lowest, owners[rows], own_rates[rows])
        np.testing.assert_array_equal(np.flatnonzero(own_rates >= lowest[owners]), np.sort(rows))
    assert np.mean([len(rows) for rows in indexed]) == pytest.approx(own_rates.sum(), rel=0.03)


def test_a_step_makes_nothing_as_long_as_the_data():
    plan = dpshift.Plan(num_examples=10**7, batch_size=256, steps=9, noise_multiplier=1.0)
    step = dpshift.PrivateStep(lambda w, x: w @ x, optax.sgd(0.1), plan)
    data = jax.ShapeDtypeStruct((10**7, 2), np.float32)
    traced = jax.make_jaxpr(step)(jax.random.key(0), step.init(np.ones(2, np.float32)), data)
    assert max(v.aval.size for eqn in all_equations(traced.jaxpr) for v in eqn.outvars) < 20_000


@pytest.mark.parametrize("has_persons", [False, True])
def test_stacked_runs_draw_what_they_would_alone(has_persons):
    x = np.random.default_rng(0).normal(size=(ROWS * (1 + has_persons), 3)).astype(np.float32)
    data, units = (x, (x[:, 0] > 0).astype(int)), np.arange(len(x)) % ROWS if has_persons else None
    unit = "person" if has_persons else None
    plan = dpshift.Plan(num_examples=ROWS, batch_size=16, steps=20, noise_multiplier=0.1, unit=unit)
    model, optimizer = dpshift.models.LogisticRegression(2), optax.sgd(0.5)
    keys = jax.random.split(jax.random.key(0))
    runs = [dpshift.StackedRun(key, plan) for key in keys]
    stacked = dpshift.train_stacked(runs, model, data, optimizer=optimizer, units=units)
    alone = dpshift.train(keys[1], model, data, plan=plan, optimizer=optimizer, units=units)
    np.testing.assert_allclose(stacked[1].outputs(x[:9]), alone.outputs(x[:9]), atol=1e-5)
    assert np.mean(alone.outputs(x).argmax(axis=1) == data[1]) > 0.9

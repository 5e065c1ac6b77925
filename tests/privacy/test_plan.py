import dataclasses
import math

import jax
import numpy as np
import pytest

import dpshift
from dpshift.privacy import sampling

PLAN = dpshift.Plan(num_examples=100, batch_size=10, steps=50, noise_multiplier=2.0)


def test_batches_are_poisson_not_shuffled():
    draws = jax.jit(jax.vmap(PLAN.sample))(jax.random.split(jax.random.key(0), 2000))
    assert draws.size.mean() == pytest.approx(10, abs=0.25)
    assert draws.size.var() == pytest.approx(9, abs=0.9)
    rows = [row[:size] for row, size in zip(*jax.device_get(draws), strict=True)]
    assert all(len(set(row)) == len(row) for row in rows)
    counts = np.bincount(np.concatenate(rows), minlength=100)
    assert 145 < counts.min() <= counts.max() < 255


@pytest.mark.parametrize("chunk_size", [1, 7, 100, 128])
def test_chunks_hold_a_draw_of_every_row_exactly_once(chunk_size):
    draw = jax.jit(dataclasses.replace(PLAN, batch_size=100).sample)(jax.random.key(0))
    chunk = jax.jit(sampling.Draw.chunk, static_argnums=2)
    chunks = [chunk(draw, i, chunk_size) for i in range(draw.num_chunks(chunk_size))]
    rows = np.concatenate([np.array(rows)[np.array(mask)] for rows, mask in chunks])
    np.testing.assert_array_equal(rows, np.arange(100))


@pytest.mark.parametrize("rate", [1e-9, 1e-6, 0.01, 1 / 3, 1.0])
def test_the_real_rate_never_exceeds_the_accounted_one(rate):
    real = (sampling.rate_threshold(rate) + 1) / 2**32
    assert rate - 2**-32 < real <= rate


def test_the_guarantee_names_its_terms_and_grows_with_steps():
    guarantee = PLAN.guarantee()
    expected = dpshift.epsilon(noise_multiplier=2.0, sampling_rate=0.1, steps=50, delta=1e-5)
    assert guarantee.epsilon == expected
    assert PLAN.guarantee(0).epsilon == 0 < PLAN.guarantee(10).epsilon < expected
    for term in ("1e-05", "one row", "add/remove", "PLD"):
        assert term in str(guarantee)


def test_a_plan_for_an_epsilon_meets_it():
    plan = dpshift.Plan.for_epsilon(1.0, num_examples=100, batch_size=10, steps=50)
    assert 0.99 < plan.guarantee().epsilon <= 1


def test_no_clipping_and_no_noise_is_not_private():
    plan = dataclasses.replace(PLAN, noise_multiplier=0, clip_norm=math.inf)
    assert (plan.guarantee().epsilon, plan.noise_stddev) == (math.inf, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clip_norm": math.inf}, "noise without clipping"),
        ({"batch_size": 101}, "smaller batch"),
        ({"batch_size": 0}, "batch_size"),
        ({"steps": 1.5}, "whole number"),
        ({"noise_multiplier": -1}, "noise_multiplier"),
        ({"delta": 1}, "delta"),
    ],
)
def test_impossible_plans_are_refused(changes, message):
    with pytest.raises(dpshift.DpshiftError, match=message):
        dataclasses.replace(PLAN, **changes)


@pytest.mark.parametrize("rows", [1, 31, 32, 33, 1000])
@pytest.mark.parametrize("rate", [1e-6, 0.3, 1.0])
def test_a_draw_lists_exactly_the_rows_whose_bits_are_low(rows, rate):
    key, threshold = jax.random.key(rows), np.uint32(sampling.rate_threshold(rate))
    rates = sampling.Rates.of([rate], rows)
    expected = np.flatnonzero(jax.random.bits(key, (rows,), np.uint32) <= threshold)
    listed = jax.jit(lambda: sampling.draw(key, rows, rates).rows(np.arange(rows + 5)))
    found, mask = map(np.array, listed())
    np.testing.assert_array_equal(found[mask], expected)
    assert 0 <= found.min() <= found.max() < rows

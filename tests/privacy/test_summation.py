"""One unit moves the sum as computed by no more than the noise pays for."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpshift
from dpshift import Plan, PrivateStep
from dpshift.privacy import summation
from dpshift.privacy.summation import Total
from dpshift.training import sizing

pytestmark = pytest.mark.default_compiler
KEEP = optax.GradientTransformation(lambda w: w, lambda g, _, w=None: (0 * g, g))
ROW = np.float32([30, -17, 5, 0.3])


def pull(w, x):
    return w @ x


def summed(rows, ids, persons, **options):
    plan = Plan(num_examples=persons, batch_size=persons, steps=1, noise_multiplier=0, unit="p")
    step = PrivateStep(pull, KEEP, plan, **options)
    state, _ = step(jax.random.key(0), step.init(jnp.zeros(rows.shape[1])), rows, units=ids)
    return np.float64(state.opt_state) * persons


@pytest.mark.parametrize(
    ("persons", "count", "chunk_size", "is_hosted"),
    [
        (4096, 11_000, None, False),
        (4096, 15_000, 64, False),
        (4096, 11_000, 200, True),
        (64, 200_000, None, False),
        (32_768, 15_000, 5000, True),
    ],
)
def test_a_person_with_very_many_rows_adds_one_clip_norm(
    monkeypatch, persons, count, chunk_size, is_hosted
):
    monkeypatch.setattr(sizing, "is_hosted", lambda *_: is_hosted)
    ids = np.random.default_rng(0).permutation(np.append(np.arange(1, persons), np.zeros(count)))
    rows, kept = np.tile(ROW, (len(ids), 1)), (ids > 0) | (np.arange(len(ids)) == ids.argmin())
    blanked = (rows * np.float32(ids > 0)[:, None])[kept]
    with_them = summed(rows, ids, persons, chunk_size=chunk_size)
    move = np.linalg.norm(with_them - summed(blanked, ids[kept], persons, chunk_size=chunk_size))
    assert abs(move - 1) < (summation.allowance(persons) - 1) / 4


def test_a_long_batch_of_the_primitive_equals_the_exact_sum():
    rows = jnp.tile(ROW, (100_003, 1))
    mask, keyed = np.arange(len(rows)) != 100_001, lambda w, x, key: (w @ x, x[0])
    total, info = dpshift.clipped_grad_sum(
        keyed, jnp.zeros(4), rows, mask=mask, key=dpshift.secret_key(), has_aux=True
    )
    np.testing.assert_allclose(total, 100_002 * np.float64(ROW) / np.linalg.norm(ROW), rtol=1e-5)
    np.testing.assert_array_equal(info.weights > 0, mask)
    assert info.aux.shape == mask.shape


@pytest.mark.parametrize("way", ["one by one", "over blocks"])
def test_blocks_add_up_with_twice_float32_s_digits(way):
    rng = np.random.default_rng(0)
    blocks = np.float32(rng.uniform(1, 2, (300, 5)) * 10.0 ** rng.integers(-3, 3, (300, 1)))

    @jax.jit
    def add_up(blocks):
        if way == "over blocks":
            return Total(blocks).over_blocks()
        start = Total(jnp.zeros(5), jnp.zeros(5))
        return jax.lax.scan(lambda total, x: (total.plus(x), None), start, blocks)[0]

    found, exact = np.float64(add_up(blocks)).sum(axis=0), list(map(math.fsum, blocks.T))
    np.testing.assert_allclose(found, exact, rtol=1e-11)


def test_rounding_is_paid_for_in_noise():
    plan = Plan(num_examples=2**17, batch_size=2**17, steps=1, noise_multiplier=2, clip_norm=3)
    assert plan.noise_stddev == 6 * (1 + 2**-8 + 2**-4)
    step = PrivateStep(lambda w, x: w[x, 0], KEEP, plan)
    state, _ = step(jax.random.key(0), step.init(jnp.zeros((20_000, 1))), jnp.zeros(2**17, int))
    assert np.std(state.opt_state[1:]) * 2**17 == pytest.approx(plan.noise_stddev, rel=0.015)

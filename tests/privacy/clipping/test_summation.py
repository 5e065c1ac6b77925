"""One unit moves the sum as computed by no more than the noise pays for."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpshift
from dpshift import Plan, PrivateStep
from dpshift.privacy import sampling
from dpshift.privacy.clipping.summation import Total
from dpshift.training import sizing

KEEP = optax.GradientTransformation(lambda w: w, lambda g, _, w=None: (0 * g, g))
ROW = np.float32([30, -17, 5, 0.3])


def pull(w, x):
    return w @ x


def summed(rows, ids, persons, **options):
    plan = Plan(num_examples=persons, batch_size=persons, steps=1, noise_multiplier=0, unit="p")
    step = PrivateStep(pull, KEEP, plan, **options)
    state, _ = step(jax.random.key(0), step.init(jnp.zeros(rows.shape[1])), rows, units=ids)
    return np.float64(state.opt_state) * persons


@pytest.mark.default_compiler
@pytest.mark.parametrize(
    ("persons", "count", "chunk_size", "in_python"),
    [
        (4096, 11_000, None, False),
        (4096, 15_000, 64, False),
        (4096, 11_000, 200, True),
        (64, 200_000, None, False),
        (32_768, 15_000, 5000, True),
    ],
)
def test_a_person_with_very_many_rows_adds_one_clip_norm(
    monkeypatch, persons, count, chunk_size, in_python
):
    monkeypatch.setattr(sizing, "needs_python_loop", lambda *_: in_python)
    ids = np.random.default_rng(0).permutation(np.append(np.arange(1, persons), np.zeros(count)))
    rows, kept = np.tile(ROW, (len(ids), 1)), (ids > 0) | (np.arange(len(ids)) == ids.argmin())
    blanked = (rows * np.float32(ids > 0)[:, None])[kept]
    with_them = summed(rows, ids, persons, chunk_size=chunk_size)
    move = np.linalg.norm(with_them - summed(blanked, ids[kept], persons, chunk_size=chunk_size))
    assert abs(move - 1) < 1e-3 + persons * 2.0**-22


@pytest.mark.default_compiler
@pytest.mark.parametrize("chunk_size", [None, 64])
def test_a_person_who_shifts_all_other_rows_changes_only_their_own_cell(chunk_size):
    """Small gradients are lost after large ones in a block, and kept before them."""
    persons, ids = 2**15, np.append(np.zeros(161), np.arange(1, 2**15))
    moves = []
    for period, small in ((256, 2**-17), (64, 2**-19), (320, 2**-16)):
        sizes = np.where(np.arange(persons + 160) % period < period // 2, 99, small)
        rows = np.float32(sizes[:, None] * ROW / np.linalg.norm(ROW))
        blanked = np.vstack([0 * ROW, rows[161:]])
        rows[:161] = ROW
        sums = [summed(x, ids[-len(x) :], persons, chunk_size=chunk_size) for x in (rows, blanked)]
        moves.append(np.linalg.norm(sums[0] - sums[1]))
    np.testing.assert_allclose(moves, 1, atol=5e-3)


@pytest.mark.parametrize("has_persons", [False, True])
@pytest.mark.parametrize("rate", [0.004, 0.05])
def test_cells_hold_every_drawn_row_once_and_begin_blocks(rate, has_persons):
    units, cells, block = 40_000, 7, 16
    owners = (
        np.random.default_rng(0).permutation(np.arange(60_000) % units) if has_persons else None
    )
    places = np.arange(6000)
    for members in [None, sampling.Members.of(owners, None)] if has_persons else [None]:

        @jax.jit
        def lay_out(key, owners, members):
            batch = sampling.draw(
                key, units, sampling.Rates.of([rate], units), None, owners, members
            )
            laid = sampling.in_cells(batch, units, cells, block, owners, members)
            return batch.rows(places), laid.rows(places)

        laid_out = lay_out(jax.random.key(0), owners, members)
        (drawn, is_drawn), (rows, mask) = jax.device_get(laid_out)
        np.testing.assert_array_equal(rows[mask], drawn[is_drawn])
        whose = owners[rows[mask]] if has_persons else rows[mask]
        cell = np.searchsorted(np.round(np.arange(1, cells) * units / cells), whose, "right")
        firsts = places[mask][np.unique(cell, return_index=True)[1]]
        assert (firsts % block).tolist() == [0] * cells
        assert places[mask][-1] < len(whose) + cells * block


@pytest.mark.default_compiler
def test_a_long_batch_of_the_primitive_equals_the_exact_sum():
    rows = np.tile(ROW, (100_003, 1))
    mask, keyed = np.arange(len(rows)) != 100_001, lambda w, x, key: (w @ x, x[0])
    clipped = jax.jit(functools.partial(dpshift.clipped_grad_sum, keyed, has_aux=True))
    total, info = clipped(0 * ROW, rows, mask=mask, key=dpshift.secret_key())
    np.testing.assert_allclose(total, 100_002 * np.float64(ROW) / np.linalg.norm(ROW), rtol=1e-5)
    np.testing.assert_array_equal(info.weights > 0, mask)
    assert info.aux.shape == mask.shape


@pytest.mark.default_compiler
@pytest.mark.parametrize("way", ["one by one", "over blocks"])
def test_blocks_add_up_with_twice_float32_s_digits(way):
    rng = np.random.default_rng(0)
    blocks = np.float32(rng.uniform(1, 2, (300, 5)) * 10.0 ** rng.integers(-3, 3, (300, 1)))

    @jax.jit
    def add_up(blocks):
        if way == "over blocks":
            return Total(blocks).over_blocks()
        start = Total(jnp.zeros(5), jnp.zeros(5))
        return jax.lax.scan(lambda total, x: (total.plus(Total(x)), None), start, blocks)[0]

    found, exact = np.float64(add_up(blocks)).sum(axis=0), list(map(math.fsum, blocks.T))
    np.testing.assert_allclose(found, exact, rtol=1e-11)


@pytest.mark.parametrize("batch", [300, 5000, 10**5, 10**8])
def test_the_extra_noise_is_small_at_any_batch_size(batch):
    plan = Plan(num_examples=10**8, batch_size=batch, steps=1, noise_multiplier=2, clip_norm=3)
    assert 1.009 < plan.noise_stddev / 6 < 1.012


def test_a_step_adds_the_extra_noise():
    plan = Plan(num_examples=400, batch_size=400, steps=1, noise_multiplier=2, unit="person")
    step, ids = PrivateStep(lambda w, x: w[x, 0], KEEP, plan), np.arange(400)
    state, _ = step(jax.random.key(0), step.init(jnp.zeros((300_000, 1))), 0 * ids, units=ids)
    assert plan.noise_stddev > 2.04
    assert np.std(state.opt_state[1:]) * 400 == pytest.approx(plan.noise_stddev, rel=0.005)

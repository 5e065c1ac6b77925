import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import dpshift
from dpshift.margin import descent
from dpshift.margin.rows import clip_rows
from dpshift.privacy import sampling
from dpshift.privacy.clipping import summation
from dpshift.privacy.plan import Plan

KEY = jax.random.key(0)


def test_descent_adds_fresh_noise_of_the_accounted_size_to_each_column():
    # With blank rows the iterates are a random walk, too short to reach the ball's edge.
    n, dim, steps, mu = 2000, 4000, 4, 1.0
    w = descent.hinge_descent(KEY, jnp.zeros((n, dim)), jnp.ones(n), jnp.ones(2), mu, steps, n)
    stddev = np.sqrt(steps) / mu
    step_size = 1 / np.sqrt(steps * (n**2 + dim * stddev**2))
    walk = np.linalg.norm(np.arange(1, steps + 1)) / steps
    np.testing.assert_allclose(w.std(axis=1), step_size * stddev * walk, rtol=0.04)
    assert abs(np.corrcoef(w)[0, 1]) < 0.06


@pytest.mark.parametrize("form", [jnp.asarray, sparse.csr_array])
def test_the_sum_bound_covers_float32_rounding(form):
    n, rng = 100_000, np.random.default_rng(0)
    z = form(clip_rows(rng.uniform(1, 2, (n, 3))))
    hinge_sum = jax.jit(descent.hinge_sum) if form is jnp.asarray else descent.hinge_sum

    def gradient(blanked):
        weights = (np.arange(n) != blanked).astype(np.float32)
        return np.float64(hinge_sum(z, weights, np.ones(1), jnp.zeros((1, 3), z.dtype)).rounded())

    whole = gradient(-1)
    moves = [np.linalg.norm(whole - gradient(row)) for row in range(0, n, 5000)]
    assert 0.99 < max(moves) < summation.allowance(n)


def test_each_column_s_sum_is_the_clipped_sum_of_the_drawn_rows():
    rng = np.random.default_rng(0)
    z = jnp.asarray(rng.normal(size=(60, 4)) * rng.uniform(0, 1, (60, 1)))
    w, clips = jnp.asarray(rng.normal(size=(3, 4))), jnp.array([1.0, 0.3, 0.003])
    norms = jnp.linalg.norm(z, axis=1, keepdims=True)
    marks = sampling.draw(KEY, 60, sampling.Rates.of([0.5], 60))
    draw = sampling.as_draw(marks, 60)
    assert draw.size % 7  # the last chunk holds padding

    def factors(margins, drawn):
        return descent.logistic_factors(norms, clips, margins, drawn)

    @jax.jit
    def reference(w, rows, clip):
        def loss(w, row):
            return jax.nn.softplus(-row @ w)

        return dpshift.clipped_grad_sum(loss, w, rows, clip_norm=clip, method="vmap")[0]

    pulls = np.array(descent.batch_sum(z, marks, 7, w, factors))
    rows = np.array(z)[np.array(draw.indices)[: int(draw.size)]]
    for pull, weights, clip in zip(pulls, np.array(w), clips.tolist(), strict=True):
        np.testing.assert_allclose(-clip * pull, reference(weights, rows, clip), atol=1e-3 * clip)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_batches_and_noise_are_those_of_the_plan(loss):
    # Row i pulls on weight i alone, and the other weights get nothing but noise.
    n, dim, steps, sigma = 500, 3000, 2, 0.02
    z, one = jnp.asarray(np.eye(n, dim)), np.ones(1, np.float32)
    plan = Plan(num_examples=n, batch_size=n / 5, steps=steps, noise_multiplier=sigma)
    if loss == "logistic":
        last, _ = descent.logistic_sgd(KEY, z, plan, one, one / 100)
        sums, shares = (
            np.array(last[0]) * 100 * plan.batch_size,
            np.array([1 + descent.MOMENTUM, 1]),
        )
    else:
        scale = np.sqrt(steps * (plan.batch_size**2 + dim * sigma**2))
        sums, shares = np.array(descent.hinge_sgd(KEY, z, plan, one)[0]) * scale, np.array([1, 0.5])
    assert sums[n:].std() == pytest.approx(sigma * np.linalg.norm(shares), rel=0.05)
    for drawn, chance in ((0, 0.64), (shares[0], 0.16), (shares[1], 0.16), (shares.sum(), 0.04)):
        assert np.mean(np.abs(sums[:n] - drawn) < 0.2) == pytest.approx(chance, rel=0.2, abs=0.02)

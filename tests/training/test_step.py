import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import dpshift
from dpshift import DpshiftError, Plan, PrivateStep

KEY = jax.random.key(0)
SGD = optax.sgd(1.0)
RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 6)).astype(np.float32)
Y = (X[:, 0] + X[:, 1] > 0).astype(np.int32)


def linear(w, x):
    return w @ x


def flat(w, x):
    return 0 * w.sum() * x.sum()


def logistic(w, example):
    return optax.sigmoid_binary_cross_entropy(w @ example[0], example[1])


def plan(n, batch, sigma=0.0, steps=100, **more):
    return Plan(num_examples=n, batch_size=batch, steps=steps, noise_multiplier=sigma, **more)


def run(step, params, data, steps, call=None, state=None):
    state = state or step.init(params)
    for _ in range(steps):
        state, _ = (call or step)(KEY, state, data)
    return state


def assert_close(a, b, **tolerance):
    jax.tree.map(functools.partial(np.testing.assert_allclose, **tolerance), a, b)


def test_an_empty_draw_is_a_counted_noise_only_step():
    step = PrivateStep(linear, SGD, plan(10, 0.1, sigma=1.0, steps=20))
    state, moves = step.init(jnp.zeros(500)), []
    for _ in range(20):
        before, (state, info) = state, step(KEY, state, jnp.ones((10, 500)))
        if info.batch_size == 0:
            moves.append(state.params - before.params)
            assert info.loss == 0
    assert state.step == 20
    assert len(moves) >= 15
    np.testing.assert_allclose(np.std(moves, axis=1), 10, rtol=0.15)
    assert abs(np.corrcoef(moves[0], moves[1])[0, 1]) < 0.2


def test_chunks_give_the_unchunked_sum():
    data, seen = jnp.eye(8) * jnp.arange(1, 9) / 4, set()
    for seed in range(200):
        moves = []
        for chunk_size in (4, 8):
            step = PrivateStep(linear, SGD, plan(8, 3), chunk_size=chunk_size)
            state, info = step(jax.random.key(seed), step.init(jnp.zeros(8)), data)
            moves.append(-3 * np.array(state.params))
        drawn = moves[1] > 0
        assert drawn.sum() == info.batch_size
        for move in moves:
            np.testing.assert_allclose(move, drawn * np.minimum(np.diag(data), 1), rtol=1e-6)
        seen.add(int(info.batch_size))
    assert {0, 1, 4, 5} <= seen


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
@pytest.mark.parametrize(("sigma", "clip"), [(1, 1), (3, 0.5)])
def test_noise_is_drawn_once_on_the_sum_and_divided_by_the_batch(transform, sigma, clip):
    step = PrivateStep(flat, SGD, plan(100, 100, sigma, clip_norm=clip), chunk_size=25)
    state, _ = transform(step)(KEY, step.init(jnp.zeros(40_000)), jnp.ones((100, 1)))
    assert np.std(state.params) == pytest.approx(0.01 * sigma * clip, rel=0.02)


def test_the_divisor_is_the_expected_batch_size():
    step, g = PrivateStep(linear, SGD, plan(64, 16)), np.array([0.6, 0.8])
    results = (
        step(jax.random.key(seed), step.init(jnp.zeros(2)), jnp.tile(g, (64, 1)))
        for seed in range(500)
    )
    state = next(state for state, info in results if info.batch_size == 10)
    np.testing.assert_allclose(state.params, -10 * g / 16, rtol=1e-5)


@pytest.mark.parametrize("clip_norm", [math.inf, 1e6])
@pytest.mark.parametrize("optimizer", [optax.sgd(0.3, 0.9, nesterov=True), optax.adamw(0.1)])
def test_no_noise_and_no_clipping_is_plain_optax(clip_norm, optimizer):
    w = jnp.zeros(6)
    step = PrivateStep(logistic, optimizer, plan(200, 200, clip_norm=clip_norm), chunk_size=64)
    private, opt_state = run(step, w, (X, Y), 5).params, optimizer.init(w)
    for _ in range(5):
        grad = jax.grad(lambda w: jax.vmap(logistic, (None, 0))(w, (X, Y)).mean())(w)
        updates, opt_state = optimizer.update(grad, opt_state, w)
        w = optax.apply_updates(w, updates)
    assert_close(private, w, rtol=1e-4, atol=1e-6)


def test_jit_scan_vmap_method_and_chunks_equal_the_direct_call():
    def loss(w, example, key):
        return logistic(w * jax.random.bernoulli(key, 0.8, w.shape), example)

    make = functools.partial(PrivateStep, loss, optax.adam(0.1), plan(200, 30, 1.0), has_key=True)
    step, w, data = make(), jnp.zeros(6), (X, Y)
    expected = run(step, w, data, 4).params
    scanned, _ = jax.lax.scan(lambda s, _: step(KEY, s, data), step.init(w), length=4)
    keys = jnp.stack([KEY, jax.random.key(1)])
    stacked = jax.vmap(lambda key: step(key, run(step, w, data, 3), data)[0].params)(keys)
    for result in (
        run(step, w, data, 4, jax.jit(step)).params,
        scanned.params,
        stacked[0],
        run(make(method="vmap"), w, data, 4).params,
        run(make(chunk_size=7), w, data, 4).params,
    ):
        assert_close(result, expected, rtol=1e-4, atol=1e-6)


def test_a_step_can_be_differentiated_by_its_parameters():
    x = RNG.normal(size=(4, 2, 30)).astype(np.float32)  # two positions, so Gram norms
    step = PrivateStep(lambda w, x: jnp.sum((x @ w) ** 2) / 2, SGD, plan(4, 4, clip_norm=1e6))
    found = jax.grad(lambda w: step(KEY, step.init(w), x)[0].params.sum())(jnp.ones((30, 30)))
    rows = x.reshape(8, 30)
    assert_close(found, 1 - rows.T @ rows @ np.ones((30, 30)) / 4, atol=1e-4)


def test_dropout_is_new_for_each_example_chunk_and_step():
    def loss(w, x, key):
        return w @ (x * jax.random.uniform(key))

    step = PrivateStep(loss, SGD, plan(8, 8), has_key=True, chunk_size=4)
    first, second = (np.array(run(step, jnp.zeros(8), jnp.eye(8), n).params) for n in (1, 2))
    assert len(set(np.round([*first, *(second - first)], 6))) == 16


def test_plans_that_share_a_key_share_no_noise():
    one, two = (
        run(PrivateStep(flat, SGD, plan(4, 4, sigma)), jnp.zeros(5000), jnp.ones(4), 1).params
        for sigma in (1, 2)
    )
    assert abs(np.corrcoef(one, two)[0, 1]) < 0.06


def test_examples_with_no_finite_gradient_are_counted():
    step = PrivateStep(linear, SGD, plan(3, 3))
    state, info = step(KEY, step.init(jnp.ones(1)), jnp.array([[1], [jnp.nan], [jnp.inf]]))
    assert (info.batch_size, info.dropped) == (3, 2)
    assert state.params[0] == pytest.approx(2 / 3)


def test_a_saved_state_resumes_to_the_same_parameters_and_epsilon():
    step = PrivateStep(logistic, optax.sgd(0.1, 0.9), plan(200, 200, 5.0))
    w, data = jnp.zeros(6), (X, Y)
    saved = serialization.to_bytes(run(step, w, data, 5))
    resumed = run(step, w, data, 5, state=serialization.from_bytes(step.init(w), saved))
    np.testing.assert_array_equal(resumed.params, run(step, w, data, 10).params)
    assert step.plan.guarantee(resumed.step) == step.plan.guarantee(10)


def test_steps_beyond_the_plan_spend_nothing():
    step = PrivateStep(logistic, SGD, plan(200, 20, 1.0, steps=2))
    spent = run(step, jnp.zeros(6), (X, Y), 2)
    with pytest.raises(DpshiftError, match="2 steps are spent"):
        step(KEY, spent, (X, Y))
    assert_close(jax.jit(step)(KEY, spent, (X, Y))[0], spent, rtol=0)


def test_a_minibatch_in_place_of_the_dataset_is_refused():
    step = PrivateStep(logistic, SGD, plan(200, 20))
    with pytest.raises(DpshiftError, match="whole training set"):
        run(step, jnp.zeros(6), (X[:20], Y[:20]), 1)


@pytest.mark.parametrize("frozen", [{"a": True, "b": False}, lambda path: path.startswith("a/")])
def test_frozen_parameters_neither_move_nor_count_towards_the_norm(frozen):
    def loss(p, x):
        return 100 * p["a"]["w"] * x + p["b"] * x

    params, decaying = {"a": {"w": 1.0}, "b": 0.0}, optax.add_decayed_weights(0.5)
    step = PrivateStep(loss, optax.chain(decaying, SGD), plan(1, 1), frozen=frozen)
    assert_close(run(step, params, jnp.ones(1), 1).params, {"a": {"w": 1}, "b": -1}, rtol=1e-6)


def test_half_precision_parameters_keep_their_type_under_scan():
    step = PrivateStep(logistic, optax.adam(0.1), plan(200, 50, 1.0))
    start = step.init(jnp.zeros(6, jnp.bfloat16))
    state, _ = jax.lax.scan(lambda s, _: step(KEY, s, (X, Y)), start, length=10)
    assert state.params.dtype == jnp.bfloat16
    assert state.params[0] > 0.5


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.1, deterministic=not train)(nn.tanh(nn.Dense(16, name="body")(x)))
        return nn.Dense(2, name="head")(x)


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.body, self.head = nnx.Linear(6, 16, rngs=rngs), nnx.Linear(16, 2, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)

    def __call__(self, x, rngs=None):
        return self.head(self.dropout(nnx.tanh(self.body(x)), rngs=rngs))


def scored(logits, label):
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, label)
    return loss, {"correct": logits.argmax() == label}


def linen_recipe():
    def loss(params, example, key):
        logits = LinenNet().apply({"params": params}, example[0], True, rngs={"dropout": key})
        return scored(logits, example[1])

    return loss, LinenNet().init(KEY, X[0], False)["params"]


def nnx_recipe():
    graphdef, params = nnx.split(NnxNet(nnx.Rngs(0)), nnx.Param)

    def loss(params, example, key):
        return scored(nnx.merge(graphdef, params)(example[0], nnx.Rngs(dropout=key)), example[1])

    return loss, params


@pytest.mark.parametrize("recipe", [linen_recipe, nnx_recipe])
def test_flax_models_learn_with_dropout_aux_and_a_frozen_layer(recipe):
    loss, params = recipe()
    routes = dpshift.clipping_routes(loss, params, (X, Y), key=KEY, has_aux=True)
    assert sorted(routes.values()) == ["dense", "dense", "vmap", "vmap"]
    step = PrivateStep(
        loss,
        optax.adam(0.05),
        plan(200, 100, 1.0),
        frozen=lambda path: path.startswith("body"),
        has_aux=True,
        has_key=True,
    )
    state, info = step(KEY, run(step, params, (X, Y), 60), (X, Y))
    assert 0.85 < info.aux["correct"] <= 1
    assert_close(state.params["body"], params["body"], rtol=0)

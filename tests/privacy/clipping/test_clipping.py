import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import dpshift
from dpshift import DpshiftError
from plain_loop import random_params

W = jnp.zeros(2)


def linear(w, x):
    """Its gradient is the example itself."""
    return w @ x


@pytest.fixture(params=["auto", "vmap"])
def clipped(request):
    return functools.partial(dpshift.clipped_grad_sum, method=request.param)


def test_long_gradients_shrink_and_short_ones_stay(clipped):
    total, info = clipped(linear, W, np.array([[3.0, 4], [0.1, 0], [0, 0]]))
    np.testing.assert_allclose(total, [0.7, 0.8], rtol=1e-6)
    np.testing.assert_allclose(info.norms, [5, 0.1, 0], rtol=1e-6, atol=1e-15)


def test_half_precision_does_not_overflow(clipped):
    total, _ = clipped(linear, W.astype(jnp.float16), np.array([[300, 400]], np.float16))
    assert total.dtype == jnp.float32
    np.testing.assert_allclose(total, [0.6, 0.8], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("clip_norm", [1.0, np.inf])
def test_a_non_finite_example_adds_zero(clipped, bad, clip_norm):
    total, info = clipped(linear, W, np.array([[1, 0], [bad, 0]]), clip_norm=clip_norm)
    np.testing.assert_array_equal(total, [1, 0])
    np.testing.assert_array_equal(info.weights, [1, 0])


def test_a_non_finite_example_is_contained_in_every_kind_of_layer(clipped):
    class Mixed(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Conv(16, (2,))(x + nn.Embed(3, 2)(jnp.arange(3)))
            return nn.Dense(1)(jnp.tanh(nn.Dense(32)(x)).ravel())[0]

    x = np.random.default_rng(0).normal(size=(3, 3, 2))
    params = random_params(Mixed(), x[0])
    x[2, 1, 0] = np.nan
    total = jax.jit(lambda x: clipped(Mixed().apply, params, x)[0])
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), total(x), total(x[:2]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(total(x)))


def test_masked_rows_add_nothing_whatever_they_hold(clipped):
    total, info = clipped(linear, W + 1, np.array([[1, 0], [np.nan, 0], [0, 9]]), mask=[1, 0, 0])
    np.testing.assert_array_equal(total, [1, 0])
    np.testing.assert_array_equal(info.losses, [1, 0, 0])


def test_a_mask_cannot_weigh_an_example_up(clipped):
    np.testing.assert_allclose(clipped(linear, W, np.array([[2.0, 0]]), mask=[5.0])[0], [1, 0])


def test_an_empty_batch_sums_to_zero(clipped):
    total, info = clipped(linear, W, np.zeros((0, 2)), key=None)
    np.testing.assert_array_equal(total, [0, 0])
    assert info.losses.shape == (0,)


def test_a_tied_weight_has_its_whole_norm(clipped):
    assert clipped(lambda w, x: w * (w * x), 1.0, np.ones(1))[1].norms[0] == pytest.approx(2)


def test_each_example_and_step_gets_its_own_dropout(clipped):
    def loss(w, x, key):
        kept = nn.Dropout(0.5, deterministic=False).apply({}, x, rngs={"dropout": key})
        return w @ kept, kept

    def masks(seed):
        key = jax.random.key(seed)
        total, info = clipped(loss, np.zeros(64), np.ones((8, 64)), key=key, has_aux=True)
        np.testing.assert_allclose(total, info.weights @ info.aux, rtol=1e-5)
        return [tuple(row) for row in info.aux.tolist()]

    assert len(set(masks(0) + masks(1))) == 16


def test_jit_and_vmap_equal_eager(clipped):
    x = np.random.default_rng(0).normal(size=(6, 2))

    def total(w, clip_norm):
        return clipped(lambda w, x: jnp.sin(w @ x), w, x, clip_norm=clip_norm)[0]

    ws, clips = jnp.array([[0.1, 0.2], [1, -1]]), jnp.array([0.3, 1.0])
    eager = np.array([total(w, clip) for w, clip in zip(ws, clips, strict=True)])
    np.testing.assert_allclose(jax.jit(total)(ws[0], clips[0]), eager[0], rtol=1e-5)
    np.testing.assert_allclose(jax.vmap(total)(ws, clips), eager, rtol=1e-5)


def test_linen_batchnorm_works_frozen_and_is_refused_updating(clipped):
    x = np.ones((3, 1, 2))
    variables = nn.BatchNorm(True).init(jax.random.key(0), x[0])

    def loss(is_frozen, params, x):
        return nn.BatchNorm(is_frozen).apply({**variables, "params": params}, x).sum()

    total, _ = clipped(functools.partial(loss, True), variables["params"], x)
    np.testing.assert_allclose(total["bias"], [1.5, 1.5], rtol=1e-4)
    with pytest.raises(DpshiftError, match=r"use_running_average=True.*GroupNorm"):
        clipped(functools.partial(loss, False), variables["params"], x)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_linen_batchnorm_is_refused_when_made_mutable_too(clipped, wrap):
    x, layer = np.ones((3, 1, 2)), nn.BatchNorm(False)
    variables = layer.init(jax.random.key(0), x[0])

    def loss(params, x):
        y, statistics = layer.apply({**variables, "params": params}, x, mutable="batch_stats")
        return y.sum(), statistics

    with pytest.raises(DpshiftError, match="GroupNorm"):
        clipped(wrap(loss), variables["params"], x, has_aux=True)


@pytest.mark.parametrize("copy", [False, True])
def test_nnx_batchnorm_is_refused_updating(clipped, copy):
    graphdef, params, rest = nnx.split(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), nnx.Param, ...)
    with pytest.raises(DpshiftError, match="GroupNorm"):
        clipped(
            lambda p, x: nnx.merge(graphdef, p, rest, copy=copy)(x).sum(),
            params,
            np.ones((3, 1, 2)),
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clip_norm": 0}, "clip_norm"),
        ({"clip_norm": np.nan}, "clip_norm"),
        ({"method": "ghost"}, "choose from auto, vmap"),
        ({"mask": [True]}, "one entry for each of 3 rows"),
        ({"batch": (np.ones((3, 2)), np.ones(4))}, "same leading axis"),
        ({"params": np.zeros(2, int)}, "float type"),
        ({"loss_fn": lambda w, x: w * x}, "one example's scalar"),
        ({"loss_fn": lambda w, x: (w @ x, 1)}, "has_aux"),
        ({"has_aux": True}, "has_aux"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"loss_fn": linear, "params": W, "batch": np.ones((3, 2))} | changes
    with pytest.raises(DpshiftError, match=message):
        dpshift.clipped_grad_sum(**arguments)

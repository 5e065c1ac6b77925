"""Weights that are tied, repeated, scanned, sliced or computed still take one pass."""

import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import dpshift
from dpshift.privacy.clipping.graph import all_equations
from plain_loop import (
    SIZE,
    bent,
    check_against_loop,
    check_each_device_kind,
    flat,
    normal,
    random_params,
    tokens,
    weights,
)

D, T, L = 40, 3, 3
SEQUENCES, WORDS, IMAGES = normal(SIZE, T, D), tokens(SIZE, 5, high=7), normal(SIZE, 1, 2, 2, 16)
W, STACK, TABLE = {"w": (D, D)}, {"w": (L, D, D)}, {"e": (48, D)}
LORA = {"a": (D, 2), "b": (2, D)}
BASE = normal(D, D) / 8


def fused(x, queries, keys):
    return layer(x, queries) * layer(x, keys)


def layer(x, w):
    return jnp.tanh(x @ w / 3)


def scanned(block, x, stack, **options):
    return lax.scan(lambda h, w: (block(h, w), None), x, stack, **options)[0]


def standardised(w):
    return jax.nn.standardize(w, tuple(range(w.ndim - 1))) / 2


def convolved(x, w, **options):
    names = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=names, **options) / 9


def recurrent(p, x):
    def cell(h, token):
        return (h := layer(h + p["e"][token] + p["bias"], p["w"])), h @ p["e"].T / 9

    return lax.scan(cell, p["start"], x)[1]


def carried(p, x):
    body = jax.remat(lambda carry, _: ((layer(*carry), carry[1]), None))
    h, w = lax.scan(body, (x, p["w"]), length=2)[0]
    return layer(h, w)


FUNCTIONS = {
    "tied table": (lambda p, x: jnp.tanh(p["e"][x] * 2) @ p["e"].T / 3, TABLE, WORDS),
    "tied table in columns": (lambda p, x: p["e"].T[x] @ p["e"] / 9, {"e": (D, 48)}, WORDS),
    "table read twice": (lambda p, x: p["e"][x] * p["e"][x[0] + 1], TABLE, WORDS),
    "grown table": (
        lambda p, x: jnp.concatenate([p["e"], p["new"]])[x + 44] * 3,
        TABLE | {"new": (48, D)},
        WORDS,
    ),
    "block thrice": (lambda p, x: layer(layer(layer(x, p["w"]), p["w"].T), p["w"]), W, SEQUENCES),
    "scan": (lambda p, x: scanned(layer, x, p["w"]), STACK, SEQUENCES),
    "scan backwards": (
        lambda p, x: scanned(layer, x, p["w"], reverse=True, unroll=2),
        STACK,
        SEQUENCES,
    ),
    "scan of remat": (lambda p, x: scanned(jax.remat(layer), x, p["w"]), STACK, SEQUENCES),
    "remat of scan": (jax.remat(lambda p, x: scanned(layer, x, p["w"])), STACK, SEQUENCES),
    "scan of scans": (
        lambda p, x: scanned(lambda h, w: scanned(layer, layer(h, w[0]), w[1:]), x, p["w"]),
        {"w": (2, L, D, D)},
        SEQUENCES,
    ),
    "stack run twice": (
        lambda p, x: scanned(lambda h, _: scanned(layer, h, p["w"]), x, None, length=2),
        STACK,
        SEQUENCES[:, :2],
    ),
    "scanned convolutions": (
        lambda p, x: scanned(lambda h, w: jnp.tanh(convolved(h, w)), x, p["w"]),
        {"w": (2, 3, 3, 16, 16)},
        IMAGES,
    ),
    "weight in the carry": (carried, W, SEQUENCES[:, :2]),
    "recurrent cell": (recurrent, TABLE | W | {"bias": (D,), "start": (D,)}, WORDS),
    "sliced": (
        lambda p, x: layer(layer(layer(x, p["w"][0]), p["w"][2]), p["w"][0]),
        STACK,
        SEQUENCES,
    ),
    "iterated": (lambda p, x: functools.reduce(layer, p["w"], x), STACK, SEQUENCES),
    "split": (
        lambda p, x: functools.reduce(layer, jnp.split(p["w"], 2, axis=1), x),
        {"w": (D, 2 * D)},
        SEQUENCES,
    ),
    "indexed": (
        lambda p, x: layer(x, lax.dynamic_index_in_dim(p["w"], -2, keepdims=False)),
        STACK,
        SEQUENCES,
    ),
    "fori_loop": (
        lambda p, x: lax.fori_loop(0, L, lambda i, h: layer(h, p["w"][i]), x),
        STACK,
        SEQUENCES,
    ),
    "scan of indices": (
        lambda p, x: scanned(lambda h, i: layer(h, p["w"][i]), x, jnp.array([2, 0, 2])),
        STACK,
        SEQUENCES,
    ),
    "stacked by the loss": (
        lambda p, x: scanned(layer, x, jnp.stack([p["v"], p["w"], p["v"]])),
        W | {"v": (D, D)},
        SEQUENCES,
    ),
    "shared part of a stack": (
        lambda p, x: scanned(lambda h, w: layer(h, w + p["v"] * 2), x, p["w"]),
        STACK | {"v": (D, D)},
        SEQUENCES[:, :2],
    ),
    "standardised": (
        lambda p, x: layer(x, standardised(p["w"]) * p["g"]),
        W | {"g": (D,)},
        SEQUENCES,
    ),
    "standardised in scan": (
        lambda p, x: scanned(lambda h, w: layer(h, standardised(w)), x, p["w"]),
        STACK,
        SEQUENCES,
    ),
    "standardised convolution": (
        lambda p, x: convolved(x, standardised(p["w"])),
        {"w": (3, 3, 16, 24)},
        IMAGES,
    ),
    "rows of norm one": (
        lambda p, x: x @ (p["w"] / jnp.linalg.norm(p["w"], axis=1, keepdims=True)),
        W,
        SEQUENCES,
    ),
    "lora": (lambda p, x: layer(x, BASE + 0.5 * (p["a"] @ p["b"])), LORA, SEQUENCES),
    "lora and its base": (lambda p, x: layer(x, p["w"] + p["a"] @ p["b"]), W | LORA, SEQUENCES),
    "lora of a fused weight": (
        lambda p, x: fused(x, *jnp.split(np.tile(BASE, 2) + p["a"] @ p["b"], 2, axis=1)),
        {"a": (D, 2), "b": (2, 2 * D)},
        SEQUENCES,
    ),
    "lora of a weight that is sliced twice": (
        lambda p, x: layer(x[:, :18], (BASE + p["a"] @ p["b"])[2:-2][::2, 5:]),
        LORA,
        SEQUENCES,
    ),
    "lora in scan": (
        lambda p, x: scanned(lambda h, ab: layer(h, BASE + ab["a"] @ ab["b"]), x, p),
        {"a": (L, D, 2), "b": (L, 2, D)},
        SEQUENCES,
    ),
    "weight decay": (lambda p, x: layer(x, p["w"]) + jnp.mean(p["w"] ** 2), W, SEQUENCES),
}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(D)(nn.LayerNorm()(x)), None


def linen_scan(block, **variables):
    scan = nn.scan(
        block, split_rngs={"params": "variable_axes" in variables}, length=2, **variables
    )
    return nn.Sequential([lambda x: (x, None), scan(), lambda x, _: x])


MODULES = {
    "linen scan": linen_scan(Block, variable_axes={"params": 0}),
    "linen scan of remat": linen_scan(nn.remat(Block), variable_axes={"params": 1}),
    "linen shared block": linen_scan(Block, variable_broadcast="params"),
    "lstm": nn.RNN(nn.LSTMCell(D)),
    "optimised lstm": nn.RNN(nn.OptimizedLSTMCell(D)),
    "gru": nn.RNN(nn.GRUCell(D), reverse=True),
    "weight norm": nn.WeightNorm(nn.Dense(D)),
}


def nnx_scan():
    layers = nnx.vmap(lambda key: nnx.Linear(D, D, rngs=nnx.Rngs(key)))
    definition, params = nnx.split(layers(jax.random.split(jax.random.key(0), L)))
    block = nnx.remat(lambda h, linear: jnp.tanh(linear(h)))
    run = nnx.scan(block, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return lambda p, x: bent(run(x, nnx.merge(definition, p, copy=True))), params, SEQUENCES


@functools.cache
def case(name):
    if name in MODULES:
        params = random_params(MODULES[name], SEQUENCES[:1])
        return lambda p, x: bent(MODULES[name].apply(p, x[None])), params, SEQUENCES
    if name == "nnx scan":
        return nnx_scan()
    f, shapes, batch = FUNCTIONS[name]
    return lambda p, x: bent(f(p, x)), weights(shapes), batch


NAMES = [*FUNCTIONS, *MODULES, "nnx scan"]


@pytest.mark.parametrize("name", NAMES)
def test_one_pass_equals_the_loop(name):
    check_each_device_kind(*case(name))


@pytest.mark.parametrize("name", NAMES)
def test_no_matrix_is_written_out_for_every_example(name):
    loss, params, batch = case(name)
    routes = dpshift.clipping_routes(loss, params, batch).values()
    for route, leaf in zip(routes, jax.tree.leaves(params), strict=True):
        assert route != "vmap" or leaf.size < D * D

    def size_of_largest(rows):
        many = jax.ShapeDtypeStruct((rows, *batch.shape[1:]), batch.dtype)
        traced = jax.make_jaxpr(functools.partial(dpshift.clipped_grad_sum, loss))(params, many)
        made = [var.aval for eqn in all_equations(traced.jaxpr) for var in eqn.outvars]
        return max(aval.size for aval in made if rows in getattr(aval, "shape", ()))

    assert size_of_largest(1009) < 1009 * D * D


MAKERS = [
    lambda p: p["w"],
    lambda p: p["w"].T,
    lambda p: p["w"][::-1],
    lambda p: p["w"].reshape(4, -1).T.reshape(12, 12),
    lambda p: p["stack"][1],
    lambda p: p["stack"][0].T,
    lambda p: p["stack"].mean(axis=0),
    lambda p: p["table"][2:],
    lambda p: p["a"] @ p["b"],
    lambda p: jnp.tanh(p["w"]),
]
CHANGES = [
    lambda p, w: w,
    lambda p, w: -w / 2,
    lambda p, w: standardised(w),
    lambda p, w: w * p["gain"] / jnp.linalg.norm(w, axis=0),
    lambda p, w: w + p["a"] @ p["b"],
    lambda p, w: w - p["gain"][:, None],
    lambda p, w: w * np.tri(12, dtype=np.float32),
    lambda p, w: jnp.concatenate([w[:, ::2], w[:, 1::2]], axis=1),
]
USES = [
    lambda p, weight, x: layer(x, weight()),
    lambda p, weight, x: jax.remat(lambda x: layer(x, weight()))(x),
    lambda p, weight, x: scanned(lambda h, _: layer(h, weight()), x, None, length=2),
    lambda p, weight, x: scanned(lambda h, w: layer(h, w + weight()), x, p["stack"]),
    lambda p, weight, x: lax.scan(lambda h, v: (layer(h + v, weight()),) * 2, p["gain"], x)[1],
    lambda p, weight, x: lax.cond(x[0, 0] > 0, lambda: layer(x, weight()), lambda: x),
    lambda p, weight, x: x + weight()[x.argmax(axis=1)],
]
PARTS = st.tuples(*(st.integers(0, len(kind) - 1) for kind in (MAKERS, CHANGES, USES)))


@pytest.mark.parametrize("is_tied", [False, True])
@settings(max_examples=8)
@given(parts=st.lists(PARTS, min_size=1, max_size=3), length=st.sampled_from([2, 1, 9]))
def test_random_losses_equal_the_loop(is_tied, parts, length):
    def loss(p, words):
        x = p["table"][words]
        for maker, change, use in parts:
            x = x + USES[use](p, lambda m=maker, c=change: CHANGES[c](p, MAKERS[m](p)), x)
        return bent(x @ p["table"].T / 3 if is_tied else x)

    shapes = {"w": (12, 12), "stack": (2, 12, 12), "table": (14, 12), "a": (12, 2), "b": (2, 12)}
    check_each_device_kind(loss, weights(shapes | {"gain": (12,)}), tokens(SIZE, length))


@pytest.mark.parametrize("name", ["tied table", "scan", "standardised", "lora", "recurrent cell"])
def test_a_masked_example_adds_nothing_even_if_it_is_not_finite(name, tolerance):
    loss, params, batch = case(name)

    def total(scales, mask):
        def scaled(p, example):
            return example[1] * loss(p, example[0])

        return dpshift.clipped_grad_sum(scaled, params, (batch, scales), mask=mask)[0]

    total, mask = jax.jit(total), np.arange(SIZE) != 1
    expected = flat(total(np.ones(SIZE), mask))
    assert np.linalg.norm(expected) > 0.5
    for given_mask in (mask, np.ones(SIZE, bool)):
        np.testing.assert_array_equal(flat(total(np.where(mask, 1, np.nan), given_mask)), expected)


def test_a_derivative_that_is_not_linear_sees_each_step_of_a_scan_apart():
    @jax.custom_vjp
    def limited(w):
        return w

    limited.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

    def loss(p, x):
        return bent(scanned(lambda h, _: layer(h, limited(p["w"])), x, None, length=3))

    check_against_loop(loss, weights(W), SEQUENCES)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda w, x: lax.cond(x[0] > 0, lambda: x @ w, lambda: x), "it is used inside `cond`"),
        (lambda w, x: x @ jnp.tanh(w), "it goes through `tanh`"),
        (lambda w, x: x @ w + x[:70] @ w[:70], "its uses overlap in part"),
        (lambda w, x: x @ w[:, x.argsort()[:3]], "it is read by `gather`"),
    ],
)
def test_a_slow_parameter_is_named_once_with_its_size_and_the_reason(f, reason):
    params, batch = weights({"head": (128, 128), "bias": (1,)}), normal(SIZE, 128)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (2, 3):
            clipped = functools.partial(
                dpshift.clipped_grad_sum, lambda p, x: bent(f(p["head"], x) + p["bias"])
            )
            jax.eval_shape(clipped, params, batch[:rows])
    (warning,) = caught
    assert f"head (16,384 values): {reason}" in str(warning.message)
    assert "bias" not in str(warning.message)


def test_a_table_of_positions_is_not_called_slow():
    clipped = functools.partial(dpshift.clipped_grad_sum, lambda p, x: bent(x + p[:100]))
    with warnings.catch_warnings(action="error"):
        total, _ = jax.eval_shape(clipped, normal(512, 128), normal(SIZE, 100, 128))
    assert total.shape == (512, 128)

"""One pass = vmap = a plain loop over examples, by the route that is expected."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dpshift
from dpshift.privacy.clipping import terms
from dpshift.privacy.clipping.graph import all_equations
from plain_loop import (
    SIZE,
    bent,
    check_against_loop,
    check_each_device_kind,
    contributions,
    normal,
    random_params,
    tokens,
    weights,
)

CASES = {}


def function_case(name, f, shapes, x, routes):
    def build():
        return (lambda p, x: bent(f(p, x))), weights(shapes), x, routes

    CASES[name] = build


def module_case(name, module, x, routes, wrap=lambda loss: loss):
    def build():
        params = random_params(module, x[0])
        return wrap(lambda p, x: bent(module.apply(p, x))), params, x, routes

    CASES[name] = build


def conv(features=4, kernel=(3, 2), **options):
    return nn.Conv(features, kernel, use_bias=False, **options)


class Tied(nn.Module):
    @nn.compact
    def __call__(self, x):
        table = nn.Embed(6, 5)
        return table.attend(nn.Dense(5, use_bias=False)(table(x)))


@jax.custom_vjp
def doubled_gradient_product(w, x):
    return x @ w


doubled_gradient_product.defvjp(
    lambda w, x: (x @ w, (w, x)), lambda r, g: (2 * jnp.outer(r[1], g), r[0] @ g)
)


@jax.custom_jvp
def straight_through(w):
    return jnp.round(w)


straight_through.defjvp(lambda w, dw: (straight_through(*w), dw[0]))


def with_closed_over_derivative(p, x):
    @jax.custom_vjp
    def gate(y):
        return y

    gate.defvjp(lambda y: (y, None), lambda _, g: (g * x[0],))
    return gate(x @ p["w"])


MLP = nn.Sequential([nn.Dense(7), nn.relu, nn.Dense(3)])
MLP_ROUTES = ["vmap", "dense"] * 2
VECTORS, IMAGES, CONV = normal(SIZE, 5), normal(SIZE, 1, 9, 8, 4), ["convolution"]

module_case("dense", MLP, VECTORS, MLP_ROUTES)
module_case("jitted", MLP, VECTORS, MLP_ROUTES, jax.jit)
module_case("remat", MLP, VECTORS, MLP_ROUTES, jax.checkpoint)
module_case("jit in remat", MLP, VECTORS, MLP_ROUTES, lambda f: jax.remat(jax.jit(jax.remat(f))))
module_case("long sequence", MLP, normal(SIZE, 20, 5), MLP_ROUTES)
module_case("short sequence", nn.Dense(40), normal(SIZE, 3, 50), ["vmap", "dense"])
module_case("wide sequence", nn.Dense(512), normal(SIZE, 32, 1000), ["vmap", "dense"])
module_case("conv", conv(), IMAGES, CONV)
module_case("conv stride", conv(strides=(2, 3), padding="VALID"), IMAGES, CONV)
module_case("conv padding", conv(padding=((2, 0), (-1, 3))), IMAGES, CONV)
module_case("conv circular", conv(padding="CIRCULAR"), IMAGES, CONV)
module_case("conv dilation", conv(kernel_dilation=(2, 3), strides=(1, 2)), IMAGES, CONV)
module_case("conv input dilation", conv(input_dilation=2, padding=1), IMAGES, CONV)
module_case("conv groups", conv(6, feature_group_count=2), IMAGES, CONV)
module_case("conv depthwise", conv(8, feature_group_count=4), IMAGES, CONV)
module_case("conv by gram", conv(64, strides=5, feature_group_count=2), IMAGES, CONV)
module_case("conv on a pixel", conv(kernel=(3, 3)), normal(SIZE, 1, 1, 1, 4), CONV)
module_case(
    "conv past the edge",
    conv(6, (5, 3), strides=2, feature_group_count=2),
    normal(SIZE, 1, 2, 2, 4),
    CONV,
)
module_case("conv 1d", conv(kernel=(3,), padding="CAUSAL"), normal(SIZE, 9, 2), CONV)
module_case(
    "conv long", conv(kernel=(61,), strides=2, kernel_dilation=2), normal(SIZE, 150, 2), CONV
)
module_case("conv wide", conv(kernel=(8, 7), strides=(2, 1)), IMAGES, CONV)
module_case(
    "conv of many positions", conv(2, (3, 3), kernel_dilation=2), normal(SIZE, 1, 12, 9, 3), CONV
)
module_case(
    "conv in groups, many positions",
    conv(2, padding=((2, -1), (0, 1)), feature_group_count=2),
    normal(SIZE, 2, 9, 9, 4),
    CONV,
)
module_case("conv in tiles", conv(kernel=(3, 2), strides=(3, 2)), IMAGES, CONV)
module_case("conv pointwise", conv(kernel=(1, 1)), IMAGES, CONV)
module_case("conv 3d", conv(kernel=(2, 3, 2)), normal(SIZE, 4, 5, 3, 2), CONV)
module_case("conv of frames", conv(), normal(SIZE, 3, 5, 5, 2), CONV)
module_case("conv transposed", nn.ConvTranspose(3, (3, 3), (2, 2), use_bias=False), IMAGES, CONV)
module_case(
    "conv flipped",
    nn.ConvTranspose(3, (3, 2), use_bias=False, transpose_kernel=True),
    IMAGES,
    CONV,
)
module_case("groupnorm", nn.Sequential([conv(), nn.GroupNorm(2)]), IMAGES, [*CONV, "vmap", "vmap"])
module_case("embedding", nn.Embed(6, 5), tokens(SIZE, 9), ["embedding"])
module_case("embedding of one", nn.Embed(6, 5), tokens(SIZE), ["embedding"])
module_case("tied embedding", Tied(), tokens(SIZE, 9), ["dense", "embedding"])
module_case(
    "attention",
    nn.MultiHeadDotProductAttention(2, use_bias=False),
    normal(SIZE, 5, 6),
    ["dense"] * 4,
)

W, SQUARE = {"w": (5, 3)}, {"w": (5, 5)}
for name, f, shapes, x, routes in [
    ("left operand", lambda p, x: p["w"] @ x, {"w": (3, 5)}, VECTORS, ["dense"]),
    ("vector", lambda p, x: p["w"] @ x, {"w": (5,)}, VECTORS, ["dense"]),
    ("aliases", lambda p, x: x @ p["w"].T.reshape(5, 3), W, VECTORS, ["dense"]),
    (
        "two parameters",
        lambda p, x: x @ (p["a"] @ p["b"]),
        {"a": (5, 2), "b": (2, 3)},
        VECTORS,
        ["dense"] * 2,
    ),
    (
        "batched product",
        lambda p, x: jnp.einsum("kho,thk->oth", p["w"], x),
        {"w": (4, 2, 3)},
        normal(SIZE, 6, 2, 4),
        ["dense"],
    ),
    (
        "channels first",
        lambda p, x: lax.conv(x, p["w"], (1, 2), "SAME"),
        {"w": (3, 9, 2, 3)},
        IMAGES,
        CONV,
    ),
    (
        "learned image",
        lambda p, x: lax.conv(p["w"], x, (1, 1), "SAME"),
        {"w": (1, 9, 8, 8)},
        IMAGES,
        ["vmap"],
    ),
    ("indexing", lambda p, x: p["w"][x - 2], {"w": (6, 2, 3)}, tokens(SIZE, 2, 4), ["embedding"]),
    (
        "rows clipped",
        lambda p, x: jnp.take(p["w"], x, 0, mode="clip"),
        W,
        tokens(SIZE, 9, high=9),
        ["embedding"],
    ),
    (
        "rows filled",
        lambda p, x: jnp.take(p["w"], x, 0, fill_value=0),
        W,
        tokens(SIZE, 9, high=9),
        ["embedding"],
    ),
    ("columns", lambda p, x: p["w"][:, x], SQUARE, tokens(SIZE, 4, high=5), ["vmap"]),
    ("tied", lambda p, x: jnp.tanh(x @ p["w"]) @ p["w"], SQUARE, VECTORS, ["dense"]),
    ("tied by alias", lambda p, x: jnp.tanh(x @ p["w"]) @ p["w"].T, W, VECTORS, ["dense"]),
    (
        "tied in jit",
        lambda p, x: jax.jit(lambda a, b: x @ a @ b)(p["w"], p["w"]),
        SQUARE,
        VECTORS,
        ["dense"],
    ),
    (
        "one jit twice",
        lambda p, x: jnp.matmul(jnp.matmul(x, p["a"]), p["b"]),
        {"a": (5, 5), "b": (5, 5)},
        VECTORS,
        ["dense"] * 2,
    ),
    (
        "tied by remat",
        lambda p, x: x @ jax.remat(lambda w: w.T)(p["w"]) @ p["w"],
        SQUARE,
        VECTORS,
        ["dense"],
    ),
    ("alias in remat", lambda p, x: jax.remat(lambda w: w.T)(p["w"]) @ x, W, VECTORS, ["dense"]),
    ("squared", lambda p, x: x @ (p["w"] @ p["w"]), SQUARE, VECTORS, ["dense"]),
    ("weight decay", lambda p, x: x @ p["w"] + jnp.sum(p["w"] ** 2), W, VECTORS, ["dense"]),
    (
        "broadcast",
        lambda p, x: x @ jnp.broadcast_to(p["w"], (5, 3)),
        {"w": (3,)},
        VECTORS,
        ["vmap"],
    ),
    ("unused", lambda p, x: x @ p["w"], {"spare": (2,), **W}, VECTORS, ["vmap", "dense"]),
    (
        "stopped",
        lambda p, x: x @ lax.stop_gradient(p["a"]) @ p["w"],
        {"a": (5, 5), **W},
        VECTORS,
        ["vmap", "dense"],
    ),
    (
        "custom vjp",
        lambda p, x: doubled_gradient_product(p["w"], x @ p["a"]),
        {"a": (5, 5), **W},
        VECTORS,
        ["dense", "vmap"],
    ),
    ("custom jvp", lambda p, x: x @ straight_through(p["w"]), W, VECTORS, ["vmap"]),
    (
        "scan",
        lambda p, x: lax.scan(lambda h, _: (jnp.tanh(h @ p["w"]), 0), x, length=3)[0],
        SQUARE,
        VECTORS,
        ["dense"],
    ),
    (
        "cond",
        lambda p, x: lax.cond(x[0] > 0, lambda: x @ p["w"], lambda: -x @ p["w"]),
        W,
        VECTORS,
        ["vmap"],
    ),
    ("inner gradient", lambda p, x: jax.grad(lambda v: bent(v @ p["w"]))(x), W, VECTORS, ["dense"]),
]:
    function_case(name, f, shapes, x, routes)


@pytest.mark.parametrize("name", CASES)
def test_one_pass_equals_vmap_equals_loop(name):
    loss, params, batch, routes = CASES[name]()
    grads = check_each_device_kind(loss, params, batch, routes)
    # This method has the same code on every kind of device.
    check_against_loop(loss, params, batch, method="vmap", grads=grads)


def test_a_convolution_s_program_does_not_grow_with_its_kernel(tolerance):
    def length(taps):
        model = nn.Sequential([conv(kernel=(taps,)), conv(kernel=(taps,))])
        x = normal(SIZE, 1000, 1)
        params = jax.eval_shape(model.init, jax.random.key(0), x[0])
        clipped = functools.partial(dpshift.clipped_grad_sum, lambda *a: bent(model.apply(*a)))
        return len(list(all_equations(jax.make_jaxpr(clipped)(params, x).jaxpr)))

    assert length(801) < 1.2 * length(33)


def test_gradients_flow_back_through_either_form_of_convolution():
    strided = conv(strides=2, kernel_dilation=2, padding=(2, 1))
    model = nn.Sequential(
        [conv(), nn.tanh, strided, conv(strides=3), conv(kernel=(5, 5), strides=2)]
    )
    params = random_params(model, IMAGES[0])
    check_each_device_kind(jax.remat(lambda p, x: bent(model.apply(p, x))), params, IMAGES)


def test_an_accelerator_makes_no_whole_patches_of_a_large_image(monkeypatch):
    monkeypatch.setenv("DPSHIFT_TUNE_FOR", "accelerator")
    model, x = conv(8, (3, 3)), normal(SIZE, 1, 32, 32, 8)
    params = jax.eval_shape(model.init, jax.random.key(0), x[0])
    clipped = functools.partial(dpshift.clipped_grad_sum, lambda *a: bent(model.apply(*a)))
    made = all_equations(jax.make_jaxpr(clipped)(params, x).jaxpr)
    assert max(var.aval.size for eqn in made for var in eqn.outvars) == 3 * x.size


def test_the_cases_reach_both_kinds_of_norm():
    assert terms.prefers_gram(3, 50, 40)  # "short sequence"
    assert terms.prefers_gram(4, 12, 32)  # "conv by gram"
    assert not terms.prefers_gram(20, 5, 7)  # "long sequence"


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (dpshift.models.LogisticRegression(10), (8, 8, 1)),
        (dpshift.models.GreyCNN(), (28, 28, 1)),
        (dpshift.models.CifarCNN(), (32, 32, 3)),
    ],
)
def test_shipped_models_take_the_fast_route(model, shape):
    batch = normal(SIZE, 1, *shape)
    params = random_params(model, batch[0])

    def loss(p, x):
        return bent(model.apply(p, x))

    for path, route in dpshift.clipping_routes(loss, params, batch).items():
        layer = "convolution" if "Conv" in path else "dense"
        assert route == (layer if path.endswith("kernel") else "vmap")
    check_against_loop(loss, params, batch)


def transformer(dtype):
    model, batch = dpshift.models.Transformer(3, 6, 64, 2, 1), tokens(SIZE, 1, 9)
    params = random_params(model, batch[0])

    def loss(p, x):
        return bent(model.apply(jax.tree.map(lambda w: w.astype(dtype), p), x))

    return loss, params, batch


def test_the_transformer_equals_the_loop():
    check_against_loop(*transformer(jnp.float32))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.default_compiler
def test_the_transformer_takes_the_fast_route_and_stays_within_the_clip_norm(dtype):
    loss, params, batch = transformer(dtype)
    fast = {"kernel": "dense", "embedding": "embedding"}
    for path, route in dpshift.clipping_routes(loss, params, batch).items():
        assert route == fast.get(path.split("/")[-1], "vmap")
    sizes = contributions(loss, params, batch)
    assert 0.999 < sizes.min() <= sizes.max() < 1 + 1e-6


def test_bfloat16_casts_are_followed():
    model = nn.Sequential([conv(dtype=jnp.bfloat16), nn.Dense(3, False, dtype=jnp.bfloat16)])
    params = random_params(model, IMAGES[0])

    def loss(p, x):
        return bent(model.apply(p, x))

    assert list(dpshift.clipping_routes(loss, params, IMAGES).values()) == [*CONV, "dense"]
    check_against_loop(loss, params, IMAGES, tolerance=2e-2)


def test_what_only_the_aux_output_reads_is_no_use_of_a_parameter():
    def loss(p, x):
        return bent(x @ p["w"]), (p["w"], lax.cond(x[0] > 0, jnp.sum, jnp.max, p["w"]))

    routes = dpshift.clipping_routes(loss, {"w": normal(5, 3)}, VECTORS, has_aux=True)
    assert routes == {"w": "dense"}


def test_a_derivative_that_closes_over_the_example_fails_loudly_and_works_by_vmap():
    def total(method):
        def loss(p, x):
            return bent(with_closed_over_derivative(p, x))

        clipped = functools.partial(dpshift.clipped_grad_sum, loss, method=method)
        return jax.jit(clipped)({"w": normal(5, 3)}, VECTORS)[0]["w"]

    assert np.linalg.norm(total("vmap")) > 0.1
    with pytest.raises(jax.errors.UnexpectedTracerError):  # as `grad(jit(loss))` does
        total("auto")


def test_remat_is_kept():
    loss, params, batch, _ = CASES["remat"]()
    traced = jax.make_jaxpr(lambda: dpshift.clipped_grad_sum(loss, params, batch))()
    assert "remat" in str(traced)

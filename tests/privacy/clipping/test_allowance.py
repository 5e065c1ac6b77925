"""Inputs crafted to cancel or underflow add no more than the clip norm, in any arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import dpshift
from dpshift.privacy.clipping import terms
from dpshift.privacy.clipping.graph import all_equations
from plain_loop import SIZE, bent, check_against_loop, check_each_device_kind, contributions, normal

pytestmark = pytest.mark.default_compiler
GAPS = np.repeat(10 ** np.arange(-7, 0.1, 0.5), 3)
FAN_IN, FAN_OUT = 1024, 64


def dictated(a, w, g):
    """A loss whose layer has the inputs `a` and the cotangents `g`."""
    return jnp.sum((a @ w.astype(a.dtype)) * g, dtype=jnp.float32)


def of_one_layer(inputs, cotangents, clip=1e-3):
    w = np.zeros((inputs.shape[-1], cotangents.shape[-1]), np.float32)
    assert terms.prefers_gram(inputs.shape[1], *w.shape)
    return contributions(lambda w, x: dictated(x[0], w, x[1]), w, (inputs, cotangents), clip)


def nearly_opposite(dtype, is_constant):
    """Two positions an example. Constant vectors round the same way at every addition."""
    rng = np.random.default_rng(0)
    a, g = (
        rng.uniform(1, 2, (len(GAPS), 1, 1 if is_constant else n)) * np.ones(n)
        for n in (FAN_IN, FAN_OUT)
    )
    a = 100 * np.hstack([a, a * (1 + GAPS[:, None, None]) / 3])
    return a.astype(dtype), np.hstack([g, -3 * g]).astype(dtype)


def assert_within_the_clip_norm(sizes):
    assert 0.98 < sizes.max() <= 1 + 1e-6


def in_scan(w, a, g):
    return lax.scan(lambda total, x: (total + dictated(x[0], w, x[1]), None), 0.0, (a, g))[0]


def in_stack(w, a, g):
    return lax.scan(lambda total, w: (total + dictated(a, w, g), None), 0.0, w)[0]


def in_convolution(w, a, g):
    image = a.reshape(1, 2, -1)[:, :, None]
    names = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(image, w.astype(a.dtype), (1, 1), "SAME", None, None, names)
    return jnp.sum(y.reshape(g.shape) * g, dtype=jnp.float32)


MATRIX = (FAN_IN, FAN_OUT)
ROUTES = {
    "positions": (lambda w, a, g: dictated(a, w, g), [MATRIX]),
    "two uses": (lambda w, a, g: dictated(a[0], w, g[0]) + dictated(g[1], w.T, a[1]), [MATRIX]),
    "steps of a scan": (in_scan, [MATRIX]),
    "stack": (in_stack, [(2, *MATRIX)]),
    "slice": (lambda w, a, g: dictated(a, w[1], g), [(2, *MATRIX)]),
    "convolution": (in_convolution, [(1, 1, *MATRIX)]),
    "lora": (lambda u, v, a, g: dictated(a, u @ v, g), [(FAN_IN, 8), (8, FAN_OUT)]),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", ROUTES)
def test_positions_that_cancel(name, dtype, tolerance):
    f, shapes = ROUTES[name]
    halves = [nearly_opposite(dtype, is_constant) for is_constant in (False, True)]
    batch = jax.tree.map(lambda *x: np.concatenate(x), *halves)
    params = [normal(*shape) for shape in shapes]
    assert_within_the_clip_norm(contributions(lambda p, x: f(*p, *x), params, batch))


def test_positions_that_cancel_in_float16(tolerance):
    assert_within_the_clip_norm(of_one_layer(*nearly_opposite(jnp.float16, True)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_lookup_that_cancels_its_tied_product(dtype, tolerance):
    def loss(table, example):
        hidden, to_logits, to_row = example
        looked_up = table.astype(dtype)[to_logits.argmax()]
        return dictated(hidden, table.T, to_logits) + jnp.sum(looked_up * to_row, dtype=jnp.float32)

    hidden = 100 * normal(len(GAPS), 512)
    batch = (hidden, 3 * np.eye(64)[np.arange(len(GAPS))], -3 * hidden * (1 + GAPS[:, None]))
    batch = [np.asarray(x, dtype) for x in batch]
    assert_within_the_clip_norm(contributions(loss, normal(64, 512), batch))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("positions", [1, 64])
@pytest.mark.parametrize(
    "normalised", [lambda w: w / jnp.linalg.norm(w, axis=0), lambda w: jax.nn.standardize(w, 0)]
)
def test_a_gradient_that_normalising_the_weight_cancels(normalised, positions, dtype, tolerance):
    # Every column points along the input, and its length is all that the loss asks to change.
    direction = normal(256, 1)
    a = 100 * (direction.T + GAPS[:, None, None] * normal(len(GAPS), positions, 256))
    batch = np.asarray(a, dtype), np.asarray(normal(len(GAPS), positions, FAN_OUT), dtype)
    w = direction * np.linspace(1, 2, FAN_OUT, dtype=np.float32)
    sizes = contributions(lambda w, x: dictated(x[0], normalised(w), x[1]), w, batch, 1e-6)
    assert_within_the_clip_norm(sizes)


@pytest.mark.parametrize("positions", [1, 2])
@pytest.mark.parametrize("scales", [(5e-20, 1e18), (1e18, 5e-20)])
def test_squares_that_underflow_do_not_hide_a_gradient(positions, scales, tolerance):
    a, g = (np.full((1, positions, 64), scale, np.float32) for scale in scales)
    assert 0 < of_one_layer(a, g, 1e-2)[0] <= 1 + 1e-5


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_many_positions_of_constant_rows(dtype, tolerance):
    rng = np.random.default_rng(0)
    a, g = (np.asarray(rng.normal(size=(60, 32, 1)) * np.ones(n), dtype) for n in (1024, 512))
    assert_within_the_clip_norm(of_one_layer(a, g))


@pytest.mark.parametrize("gap", [0.1, 0.01])
def test_paired_inputs_that_nearly_cancel_keep_their_weight(gap):
    x = normal(SIZE, 1, 1024)
    batch = np.hstack([x, x + gap * normal(SIZE, 1, 1024, seed=1)])
    batch[0, 1] = normal(1024)  # one example that does not cancel
    check_against_loop(lambda w, x: bent(jnp.subtract(*(x @ w))), normal(1024, 64) / 32, batch)


def test_the_allowance_of_a_tied_table_does_not_grow_with_its_vocabulary():
    def loss(table, words):
        logits = jnp.tanh(table[words]) @ table.T
        return -jax.nn.log_softmax(logits)[jnp.arange(16), words[::-1]].sum()

    words = np.random.default_rng(0).integers(50_000, size=(SIZE, 16))
    check_each_device_kind(loss, normal(50_000, 32) / 4, words)


def test_a_cancelling_example_is_written_out_in_a_stack_of_runs_too():
    a = normal(2, SIZE, 2, 64)
    a[1, 2, 1] = a[1, 2, 0] * 1.001
    g = np.broadcast_to(np.float32([[1], [-1]]), a.shape)

    def norms(*batch):
        loss = lambda w, x: dictated(x[0], w, x[1])  # noqa: E731
        return dpshift.clipped_grad_sum(loss, jnp.zeros((64, 64)), batch)[1].norms

    exact = np.linalg.norm(np.einsum("rbtk,rbto->rbko", np.float64(a), g), axis=(2, 3))
    found = jax.jit(jax.vmap(norms))(a, g)
    np.testing.assert_allclose(found, exact, rtol=5e-3)
    assert np.all(found >= exact)


@pytest.mark.parametrize(
    ("kind", "dtype", "asked", "operands", "precision"),
    [
        ("cpu", jnp.bfloat16, "default", "float32", lax.Precision.HIGHEST),
        ("accelerator", jnp.float32, "highest", "float32", lax.Precision.HIGHEST),
        ("accelerator", jnp.float32, "default", "float32", lax.Precision.HIGH),
        ("accelerator", jnp.bfloat16, "default", "bfloat16", lax.Precision.DEFAULT),
    ],
)
def test_the_program_asks_for_the_arithmetic_that_the_allowance_is_for(
    kind, dtype, asked, operands, precision, monkeypatch
):
    # A CPU has no tensor cores, so read the request from the program itself.
    def loss(params, x):
        for w in params:
            x = x @ w.astype(dtype)
        return bent(x)

    monkeypatch.setenv("DPSHIFT_TUNE_FOR", kind)
    with jax.default_matmul_precision(asked):
        traced = jax.make_jaxpr(lambda *a: dpshift.clipped_grad_sum(loss, *a))(
            [normal(64, 64)] * 3, jnp.ones((5, 2, 64), dtype)
        )
    bounding = [
        eqn
        for eqn in traced.eqns
        if eqn.primitive.name == "dot_general" and eqn.params["dimension_numbers"][1][0]
    ]
    assert len(bounding) == 3 * (4 if operands == "bfloat16" else 3)
    for eqn in bounding:
        assert set(eqn.params["precision"]) == {precision}
        assert {str(var.aval.dtype) for var in eqn.invars} == {operands}
        assert eqn.outvars[0].aval.dtype == jnp.float32
    assert [eqn.primitive.name for eqn in all_equations(traced.jaxpr)].count("while") == 1

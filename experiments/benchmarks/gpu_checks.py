"""What must hold on an accelerator before its speed matters. Each check exits if it fails."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import dpshift
from workload import flat

_WIDTH, _WORDS = 256, 512
_GAPS = np.repeat(10 ** np.arange(-7, 0.1, 0.5), 2)


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _every_route(dtype: Any, params: Any, words: jax.Array) -> jax.Array:
    """A tied table, a standardised convolution, scanned LoRA, and a recurrent cell."""

    def block(x: jax.Array, layer: Any) -> tuple[jax.Array, None]:
        return x + jnp.tanh(x @ (layer["w"] + layer["a"] @ layer["b"]).astype(dtype)), None

    def cell(state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (state := jnp.tanh(x + state @ params["cell"].astype(dtype))), state

    table, layout = params["table"].astype(dtype), ("NHWC", "HWIO", "NHWC")
    kernel = (jax.nn.standardize(params["kernel"], (0, 1, 2)) / 8).astype(dtype)
    x = table[words].reshape(1, 4, 4, _WIDTH)
    x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout)
    x = jax.lax.scan(block, x.reshape(-1, _WIDTH), params["blocks"])[0]
    logits = (jax.lax.scan(cell, x[0], x)[1] @ table.T).astype(jnp.float32)
    return -jax.nn.log_softmax(logits)[jnp.arange(len(words)), words[::-1]].mean()


def _agreement(dtype: Any) -> float:
    """With the reference, which writes out every gradient in float32 at the highest precision."""
    shapes = {"table": (_WORDS, _WIDTH), "kernel": (3, 3, _WIDTH, _WIDTH), "cell": (_WIDTH,) * 2}
    blocks = {"w": (2, _WIDTH, _WIDTH), "a": (2, _WIDTH, 8), "b": (2, 8, _WIDTH)}
    params: dict[str, Any] = {name: _normal(*shape) / 32 for name, shape in shapes.items()}
    params["blocks"] = {name: _normal(*shape) / 32 for name, shape in blocks.items()}
    words = np.random.default_rng(0).integers(_WORDS, size=(8, 16))

    def total(dtype: Any, method: str) -> np.ndarray:
        loss = functools.partial(_every_route, dtype)
        clipped = functools.partial(dpshift.clipped_grad_sum, loss, clip_norm=0.01, method=method)
        return flat(jax.jit(clipped)(params, words)[0])

    with jax.default_matmul_precision("highest"):
        expected = total(jnp.float32, "vmap")
    return float(np.linalg.norm(total(dtype, "auto") - expected) / np.linalg.norm(expected))


def _largest_contribution(dtype: Any, positions: int) -> float:
    """Over the clip norm, of examples whose positions cancel in pairs, to every depth."""

    def loss(w: jax.Array, example: Any) -> jax.Array:
        return jnp.sum((example[0] @ w.astype(dtype)) * example[1], dtype=jnp.float32)

    alone = jax.jit(lambda w, x: dpshift.clipped_grad_sum(loss, w, x, clip_norm=1e-3)[0])
    rng, sizes = np.random.default_rng(0), []
    for number, gap in enumerate(_GAPS):
        # Constant vectors round the same way at every addition.
        a, g = (
            rng.uniform(1, 2, (1, positions // 2, 1 if number % 2 else n)) * np.ones(n)
            for n in (2048, 1024)
        )
        example = np.hstack([a, a * (1 + gap) / 3]), np.hstack([g, -3 * g])
        total = alone(jnp.zeros((2048, 1024)), [jnp.asarray(x, dtype) for x in example])
        sizes.append(np.linalg.norm(np.asarray(total, np.float64)) / 1e-3)
    return float(np.max(sizes))


def _margin_search() -> tuple[float, float]:
    """As shares of the rows: how far its counts of errors are from a CPU's, and its own errors."""
    x = _normal(2000, 32) / 8
    y = x[:, 0] > 0
    x[:, 0] += np.where(y, 0.3, -0.3)

    def search() -> Any:
        fit = dpshift.margin_search(jax.random.key(0), x, y, epsilon=1.0, max_steps=100)
        return jax.device_get(fit)

    with jax.default_device(jax.devices("cpu")[0]):
        expected = search()
    found = search()
    distance = np.abs(found.noisy_errors - expected.noisy_errors).max() / len(y)
    return float(distance), float(np.mean((x @ found.weights > 0) != y))


def _findings() -> Iterator[tuple[str, float, float]]:
    for dtype, limit in ((jnp.float32, 1e-2), (jnp.bfloat16, 5e-2)):
        yield f"Distance from the reference, {dtype.__name__}", _agreement(dtype), limit
        for positions in (2, 32):
            name = (
                f"Largest contribution over the clip norm, {dtype.__name__}, {positions} positions"
            )
            yield name, _largest_contribution(dtype, positions), 1 + 1e-6
    distance, errors = _margin_search()
    yield "Margin search: distance from a CPU's", distance, 1e-2
    yield "Margin search: errors on separable rows", errors, 1e-2


def run() -> list[tuple[str, float, float]]:
    """Each check's name, what it found, and the most that it allows."""
    findings = list(_findings())
    if failed := [f"{name} is {found:.7g}" for name, found, most in findings if not found <= most]:
        raise SystemExit(f"this device fails its checks: {'; '.join(failed)}")
    return findings

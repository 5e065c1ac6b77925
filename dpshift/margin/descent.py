"""Noisy projected gradient descent on the hinge loss, for several margins at once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.privacy.clipping.summation import BLOCK_ROWS, Total
from dpshift.privacy.noise import noisy_total

_HIGHEST = jax.lax.Precision.HIGHEST
_CHUNK_ENTRIES = 2**20

Scalar = float | jax.Array


def descent_steps(num_examples: int, dim: int, mu: float, max_steps: int) -> int:
    """Enough steps to bring the error bound, sqrt(1/T + dim/(n mu)^2), within 5% of its limit."""
    return max(1, min(max_steps, math.ceil(10 * (num_examples * mu) ** 2 / dim)))


def into_ball(w: jax.Array) -> jax.Array:
    return w / jnp.maximum(jnp.linalg.norm(w, axis=1, keepdims=True), 1)


def noisy_descent(
    key: jax.Array, z: Any, row_weights: Any, hinges: Any, mu: Scalar, steps: Any, count: Scalar
) -> jax.Array:
    """Minimises the weighted sum of max(0, c - z.w) in the unit ball, for each c in `hinges`.

    Args:
      key: draws the noise.
      z: (n, dim) rows times their labels, of norm at most 1; a JAX array, or for sums in float64
        a NumPy array or SciPy CSR.
      row_weights: (n,), which add up to at most 1 in each unit.
      hinges: (m,) margins at which the loss reaches zero.
      mu: each row of the result is mu-GDP, with noise of its own.
      steps: the number of full-batch steps.
      count: the public number of units.

    Returns:
      (m, dim) averaged iterates.
    """
    if isinstance(z, jax.Array):
        return _dense_descent(key, z, row_weights, hinges, mu, steps, count)
    row_weights, hinges = np.asarray(row_weights, np.float64)[:, None], np.asarray(hinges)
    w = total = jnp.zeros((len(hinges), z.shape[1]), jnp.float32)
    for t in range(steps):
        pull = z.T @ ((z @ np.asarray(w).T < hinges) * row_weights)
        high = pull.T.astype(np.float32)
        exact = Total(high, (pull.T - high).astype(np.float32))
        w, total = _step(key, t, w, total, exact, mu, steps, count)
    return total / steps


@jax.jit
def _step(
    key: jax.Array,
    t: Scalar,
    w: jax.Array,
    total: jax.Array,
    pull: Total,
    mu: Scalar,
    steps: Scalar,
    count: Scalar,
) -> tuple[jax.Array, jax.Array]:
    stddev = jnp.sqrt(steps) / mu  # a unit moves a gradient by at most 1
    # The ball's radius over sqrt(steps * E|gradient|^2): the standard rate for a convex loss.
    step_size = jax.lax.rsqrt(steps * (count**2 + w.shape[1] * stddev**2))
    noisy = noisy_total(jax.random.fold_in(key, t), pull, stddev)
    w = into_ball(w + step_size * noisy).astype(w.dtype)
    return w, total + w


@jax.jit
def _dense_descent(
    key: jax.Array,
    z: jax.Array,
    row_weights: jax.Array,
    hinges: jax.Array,
    mu: Scalar,
    steps: Any,
    count: Scalar,
) -> jax.Array:
    n, dim = z.shape
    # A chunk of rows stays in the cache between its two products.
    chunks = math.ceil(n / min(max(_CHUNK_ENTRIES // dim, 64), BLOCK_ROWS))
    size = math.ceil(n / chunks)
    zero = jnp.zeros((len(hinges), dim), z.dtype)

    def step(t: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        w, total = carry

        def add_chunk(chunk: jax.Array, pull: Total) -> Total:
            start = jnp.minimum(chunk * size, n - size)
            rows, weights = (jax.lax.dynamic_slice_in_dim(a, start, size) for a in (z, row_weights))
            # The last chunk overlaps the one before, and no row may count twice.
            weights = jnp.where(start + jnp.arange(size) >= chunk * size, weights, 0)
            violated = jnp.where(rows @ w.T < hinges, weights[:, None], 0)
            return pull.plus(Total(jnp.matmul(violated.T, rows, precision=_HIGHEST)))

        pull = jax.lax.fori_loop(0, chunks, add_chunk, Total(zero, zero))
        return _step(key, t, w, total, pull, mu, steps, count)

    return jax.lax.fori_loop(0, steps, step, (zero, zero))[1] / steps

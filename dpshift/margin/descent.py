"""Noisy projected gradient descent on the hinge loss, for several margins at once."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.privacy import sampling
from dpshift.privacy.clipping.summation import BLOCK_ROWS, Total
from dpshift.privacy.noise import noisy_total, standard_normal
from dpshift.privacy.plan import Plan

_HIGHEST = jax.lax.Precision.HIGHEST
_CHUNK_ENTRIES = 2**20

Scalar = float | jax.Array


def descent_steps(num_examples: int, dim: int, mu: float, max_steps: int) -> int:
    """Enough steps to bring the error bound, sqrt(1/T + dim/(n mu)^2), within 5% of its limit."""
    return max(1, min(max_steps, math.ceil(10 * (num_examples * mu) ** 2 / dim)))


def project_to_unit_ball(w: jax.Array) -> jax.Array:
    return w / jnp.maximum(jnp.linalg.norm(w, axis=1, keepdims=True), 1)


def hinge_descent(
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
    w = project_to_unit_ball(w + step_size * noisy).astype(w.dtype)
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


MOMENTUM = 0.9

# From drawn rows' (rows, m) margins and their row numbers, to each row's factor in each sum.
Factors = Callable[[jax.Array, jax.Array], jax.Array]


def logistic_factors(margins: jax.Array, norms: jax.Array, clip_norms: jax.Array) -> jax.Array:
    """A row's clipped logistic gradient is minus this, times the clip norm, times the row."""
    return jnp.minimum(jax.nn.sigmoid(-margins) / clip_norms, 1 / jnp.maximum(norms, 1e-30))


def batch_sum(
    z: jax.Array,
    draw: sampling.Batch,
    chunk_size: int,
    w: jax.Array,
    factors: Factors,
) -> jax.Array:
    """(m, dim) sums of the drawn rows, each times `factors(margins, row numbers)`."""

    def add_chunk(number: jax.Array, pull: jax.Array) -> jax.Array:
        drawn, mask = draw.rows(number * chunk_size + jnp.arange(chunk_size))
        rows = z[drawn]
        scaled = jnp.where(mask[:, None], factors(rows @ w.T, drawn), 0)
        return pull + jnp.matmul(scaled.T, rows, precision=jax.lax.Precision.HIGHEST)

    return jax.lax.fori_loop(0, -(-draw.size // chunk_size), add_chunk, jnp.zeros_like(w))


def _noisy_batch_sum(
    key: jax.Array,
    z: jax.Array,
    w: jax.Array,
    factors: Factors,
    rates: sampling.Rates,
    sigma: float,
) -> jax.Array:
    batch_key, noise_key = jax.random.split(key)
    draw = sampling.draw(batch_key, len(z), rates)
    chunk_size = min(max(2**18 // z.shape[1], 64), 1024, len(z))
    pull = batch_sum(z, draw, chunk_size, w, factors)
    return pull + sigma * standard_normal(noise_key, z.shape[1:])


def _traced(plan: Plan) -> tuple[sampling.Rates, float, float, int]:
    """A plan's numbers as arguments, so that plans of one size share a compilation."""
    return plan.sampler_rates(), plan.noise_multiplier, plan.batch_size, plan.steps


def logistic_sgd(
    key: jax.Array, z: jax.Array, plan: Plan, learning_rates: jax.Array, clip_norms: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Logistic regression with momentum, for each pair of a learning rate and a clip norm.

    `z` is rows times their labels. Returns the (m, dim) last iterates, and the means of the
    second half of the iterates.
    """
    return _logistic_sgd(key, z, learning_rates, clip_norms, *_traced(plan))


@jax.jit
def _logistic_sgd(
    key: jax.Array,
    z: jax.Array,
    learning_rates: jax.Array,
    clip_norms: jax.Array,
    rates: sampling.Rates,
    sigma: float,
    batch_size: float,
    steps: int,
) -> tuple[jax.Array, jax.Array]:
    norms = jnp.linalg.norm(z, axis=1, keepdims=True)
    step_sizes = (learning_rates * clip_norms / batch_size)[:, None]

    def factors(margins: jax.Array, drawn: jax.Array) -> jax.Array:
        return logistic_factors(margins, norms[drawn], clip_norms)

    def step(t: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        w, velocity, total = carry
        pull = _noisy_batch_sum(jax.random.fold_in(key, t), z, w, factors, rates, sigma)
        velocity = MOMENTUM * velocity + pull
        w = w + step_sizes * velocity
        return w, velocity, total + jnp.where(t >= steps // 2, w, 0)

    zero = jnp.zeros((len(clip_norms), z.shape[1]), z.dtype)
    last, _, total = jax.lax.fori_loop(0, steps, step, (zero, zero, zero))
    return last, total / (steps - steps // 2)


def hinge_sgd(key: jax.Array, z: jax.Array, plan: Plan, hinges: jax.Array) -> jax.Array:
    """The (m, dim) averaged iterates of the hinge loss in the unit ball; rows have norm at most 1.

    The step is the standard rate for a convex loss, as in `noisy_descent`.
    """
    spread = math.hypot(plan.batch_size, math.sqrt(z.shape[1]) * plan.noise_multiplier)
    threshold, sigma, _, steps = _traced(plan)
    step_size = 1 / (spread * math.sqrt(steps))
    return _hinge_sgd(key, z, hinges, step_size, threshold, sigma, steps)


@jax.jit
def _hinge_sgd(
    key: jax.Array,
    z: jax.Array,
    hinges: jax.Array,
    step_size: float,
    rates: sampling.Rates,
    sigma: float,
    steps: int,
) -> jax.Array:
    def factors(margins: jax.Array, drawn: jax.Array) -> jax.Array:
        return (margins < hinges).astype(z.dtype)

    def step(t: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        w, total = carry
        pull = _noisy_batch_sum(jax.random.fold_in(key, t), z, w, factors, rates, sigma)
        w = project_to_unit_ball(w + step_size * pull)
        return w, total + w

    zero = jnp.zeros((len(hinges), z.shape[1]), z.dtype)
    return jax.lax.fori_loop(0, steps, step, (zero, zero))[1] / steps

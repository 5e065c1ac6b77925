"""Noisy gradient descent for linear models, with m models side by side in one matrix product.

Throughout, `z` holds the rows times their labels of +-1, so that `z @ w` is each row's margin.
`noisy_descent` is the one loop. What feeds it comes in two kinds, kept apart for privacy:

- `hinge_descent` is fit to release. Its sums lose nothing to rounding, and each of its models
  gets noise of its own, so that their guarantees compose.
- `logistic_sgd` and `hinge_sgd` are baselines to measure. Each model alone has the plan's
  epsilon, but all share their batches and their noise, which the difference of two cancels. Their
  sums and noise are also plain float32.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from dpshift.privacy import sampling
from dpshift.privacy.clipping.summation import BLOCK_ROWS, Total
from dpshift.privacy.noise import noisy_total, standard_normal
from dpshift.privacy.plan import Plan

MOMENTUM = 0.9  # of `logistic_sgd`
_HIGHEST = jax.lax.Precision.HIGHEST
_CHUNK_ENTRIES = 2**20

Scalar = float | jax.Array
# Maps a chunk's (rows, m) margins and its row numbers to each row's (rows, m) factor in each sum.
Factors = Callable[[jax.Array, jax.Array], jax.Array]


class DescentRule(NamedTuple):
    """The hyperparameters of a descent. Any of them may be traced.

    Attributes:
      steps: the number of steps.
      step_size: one for all models, or (m, 1).
      momentum: heavy-ball momentum.
      radius: after each step, the weights are projected into the ball of this radius.
      first_averaged: the step from which on the iterates are averaged.
    """

    steps: Any
    step_size: Scalar
    momentum: float = 0.0
    radius: float = math.inf
    first_averaged: Any = 0


class DescentState(NamedTuple):
    """(m, dim) arrays. `total` is the sum of the iterates that are to be averaged."""

    weights: jax.Array
    velocity: jax.Array
    total: jax.Array


def noisy_descent(
    rule: DescentRule,
    noisy_sum: Callable[[Any, jax.Array], jax.Array],
    start: jax.Array,
    *,
    on_host: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """Runs a descent. It sees the data only through `noisy_sum`, so it is post-processing.

    Args:
      rule: the hyperparameters.
      noisy_sum: maps a step's number and the weights to minus the sum of gradients, with noise.
      start: the (m, dim) first weights.
      on_host: loop in Python, for a `noisy_sum` that cannot be traced.

    Returns:
      The (m, dim) last iterates, and the averaged ones.
    """

    def step(t: Any, state: DescentState) -> DescentState:
        return _update(rule, t, state, noisy_sum(t, state.weights))

    state = DescentState(start, jnp.zeros_like(start), jnp.zeros_like(start))
    if on_host:
        for t in range(rule.steps):
            state = step(t, state)
    else:
        state = jax.lax.fori_loop(0, rule.steps, step, state)
    return state.weights, state.total / (rule.steps - rule.first_averaged)


@jax.jit
def _update(rule: DescentRule, t: Any, state: DescentState, direction: jax.Array) -> DescentState:
    velocity = (rule.momentum * state.velocity + direction).astype(state.weights.dtype)
    w = state.weights + rule.step_size * velocity
    w /= jnp.maximum(jnp.linalg.norm(w, axis=1, keepdims=True) / rule.radius, 1)
    w = w.astype(state.weights.dtype)
    return DescentState(w, velocity, state.total + jnp.where(t >= rule.first_averaged, w, 0))


# Full batches, for the margin search.


def hinge_descent(
    key: jax.Array, z: Any, row_weights: Any, hinges: Any, mu: Scalar, steps: Any, count: Scalar
) -> jax.Array:
    """Minimises the weighted sum of max(0, c - z.w) in the unit ball, for each c in `hinges`.

    Args:
      key: draws the noise.
      z: (n, dim) rows times their labels, of norm at most 1. A JAX array is summed in compiled
        code, and a NumPy array or SciPy CSR matrix in float64 on the host.
      row_weights: (n,), which add up to at most 1 in each unit.
      hinges: (m,) margins at which the loss reaches zero.
      mu: each of the m models is mu-GDP, with noise of its own.
      steps: the number of full-batch steps.
      count: the public number of units.

    Returns:
      (m, dim) averaged iterates.
    """
    descend = _compiled_hinge_descent if isinstance(z, jax.Array) else _hinge_descent
    return descend(key, z, row_weights, hinges, mu, steps, count)


def _hinge_descent(
    key: jax.Array, z: Any, row_weights: Any, hinges: Any, mu: Scalar, steps: Any, count: Scalar
) -> jax.Array:
    on_host = not isinstance(z, jax.Array)
    stddev, step_size = _noise_and_step_size(mu, steps, count, z.shape[1])

    def noisy_sum(t: Any, w: jax.Array) -> jax.Array:
        return _with_noise(key, t, hinge_sum(z, row_weights, hinges, w), stddev)

    start = jnp.zeros((len(hinges), z.shape[1]), jnp.float32 if on_host else z.dtype)
    rule = DescentRule(steps, step_size, radius=1.0)
    return noisy_descent(rule, noisy_sum, start, on_host=on_host)[1]


_compiled_hinge_descent = jax.jit(_hinge_descent)


def descent_steps(num_examples: int, dim: int, mu: float, max_steps: int) -> int:
    """Enough steps to bring the error bound, sqrt(1/T + dim/(n mu)^2), within 5% of its limit."""
    return max(1, min(max_steps, math.ceil(10 * (num_examples * mu) ** 2 / dim)))


@jax.jit
def _noise_and_step_size(
    mu: Scalar, steps: Scalar, count: Scalar, dim: int
) -> tuple[jax.Array, jax.Array]:
    stddev = jnp.sqrt(steps) / mu  # a unit moves a gradient by at most 1
    # The ball's radius over sqrt(steps * E|gradient|^2): the standard rate for a convex loss.
    return stddev, jax.lax.rsqrt(steps * (count**2 + dim * stddev**2))


@jax.jit
def _with_noise(key: jax.Array, t: Any, total: Total, stddev: jax.Array) -> jax.Array:
    return noisy_total(jax.random.fold_in(key, t), total, stddev)


def hinge_sum(z: Any, row_weights: Any, hinges: Any, w: jax.Array) -> Total:
    """Returns minus the hinge loss's (m, dim) gradients at `w`, added up over the rows.

    The sum comes in two float32 parts, so that rounding cannot let one unit move it by much more
    than 1. The arguments are those of `hinge_descent`.
    """
    if not isinstance(z, jax.Array):
        weights = np.asarray(row_weights, np.float64)[:, None]
        exact = (z.T @ ((z @ np.asarray(w).T < np.asarray(hinges)) * weights)).T
        high = exact.astype(np.float32)
        return Total(high, (exact - high).astype(np.float32))
    n, dim = z.shape
    # A chunk of rows stays in the cache between its two products.
    chunks = math.ceil(n / min(max(_CHUNK_ENTRIES // dim, 64), BLOCK_ROWS))
    size = math.ceil(n / chunks)

    def add_chunk(chunk: jax.Array, total: Total) -> Total:
        start = jnp.minimum(chunk * size, n - size)
        rows, weights = (jax.lax.dynamic_slice_in_dim(a, start, size) for a in (z, row_weights))
        # The last chunk overlaps the one before, and no row may count twice.
        weights = jnp.where(start + jnp.arange(size) >= chunk * size, weights, 0)
        violated = jnp.where(rows @ w.T < hinges, weights[:, None], 0)
        return total.plus(Total(jnp.matmul(violated.T, rows, precision=_HIGHEST)))

    return jax.lax.fori_loop(0, chunks, add_chunk, Total(jnp.zeros_like(w), jnp.zeros_like(w)))


# Poisson batches, for the margin study's baselines. Never release their results.


def logistic_sgd(
    key: jax.Array, z: jax.Array, plan: Plan, learning_rates: jax.Array, clip_norms: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Runs DP-SGD with momentum on the logistic loss, for m learning rates and their clip norms.

    Returns the (m, dim) last iterates, and the means of the second half of the iterates.
    """
    step_sizes = (learning_rates * clip_norms / plan.batch_size)[:, None]
    rule = DescentRule(plan.steps, step_sizes, MOMENTUM, first_averaged=plan.steps // 2)
    norms = jnp.linalg.norm(z, axis=1, keepdims=True)
    factors = Partial(logistic_factors, norms, clip_norms)
    return _sgd(key, z, rule, factors, len(clip_norms), plan.sampler_rates(), plan.noise_multiplier)


def hinge_sgd(key: jax.Array, z: jax.Array, plan: Plan, hinges: jax.Array) -> jax.Array:
    """Runs DP-SGD on the hinge loss in the unit ball, and returns the (m, dim) averaged iterates.

    Rows must have norm at most 1. The step size follows the same rule as in `hinge_descent`.
    """
    gradient_size = math.hypot(plan.batch_size, math.sqrt(z.shape[1]) * plan.noise_multiplier)
    rule = DescentRule(plan.steps, 1 / (gradient_size * math.sqrt(plan.steps)), radius=1.0)
    factors = Partial(_hinge_factors, hinges)
    return _sgd(key, z, rule, factors, len(hinges), plan.sampler_rates(), plan.noise_multiplier)[1]


def logistic_factors(
    norms: jax.Array, clip_norms: jax.Array, margins: jax.Array, drawn: jax.Array
) -> jax.Array:
    """Returns minus the factor that turns each row into its clipped gradient over the clip norm.

    `norms` are the (n, 1) norms of all rows. The last two arguments are those of `Factors`.
    """
    return jnp.minimum(jax.nn.sigmoid(-margins) / clip_norms, 1 / jnp.maximum(norms[drawn], 1e-30))


def _hinge_factors(hinges: jax.Array, margins: jax.Array, drawn: jax.Array) -> jax.Array:
    return (margins < hinges).astype(margins.dtype)


@functools.partial(jax.jit, static_argnames="models")
def _sgd(
    key: jax.Array,
    z: jax.Array,
    rule: DescentRule,
    factors: Factors,
    models: int,
    rates: sampling.Rates,
    sigma: float,
) -> tuple[jax.Array, jax.Array]:
    """Takes a plan's numbers and not the plan, so that all plans share one compilation."""
    n, dim = z.shape
    chunk_size = min(max(2**18 // dim, 64), 1024, n)

    def noisy_sum(t: jax.Array, w: jax.Array) -> jax.Array:
        batch_key, noise_key = jax.random.split(jax.random.fold_in(key, t))
        total = batch_sum(z, sampling.draw(batch_key, n, rates), chunk_size, w, factors)
        return total + sigma * standard_normal(noise_key, (dim,))

    return noisy_descent(rule, noisy_sum, jnp.zeros((models, dim), z.dtype))


def batch_sum(
    z: jax.Array, draw: sampling.Batch, chunk_size: int, w: jax.Array, factors: Factors
) -> jax.Array:
    """Returns the (m, dim) sums of the drawn rows, each row times its `factors` at weights `w`."""

    def add_chunk(number: jax.Array, total: jax.Array) -> jax.Array:
        drawn, mask = draw.rows(number * chunk_size + jnp.arange(chunk_size))
        rows = z[drawn]
        scaled = jnp.where(mask[:, None], factors(rows @ w.T, drawn), 0)
        return total + jnp.matmul(scaled.T, rows, precision=_HIGHEST)

    return jax.lax.fori_loop(0, -(-draw.size // chunk_size), add_chunk, jnp.zeros_like(w))

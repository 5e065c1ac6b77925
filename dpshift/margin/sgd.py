"""Linear baselines trained by DP-SGD, a whole grid of settings as the columns of one product.

Each column alone has the plan's guarantee. Columns share batches and noise, so they are
alternatives to compare and must never be released together.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from dpshift.margin.descent import into_ball
from dpshift.privacy import sampling
from dpshift.privacy.noise import standard_normal
from dpshift.privacy.plan import Plan

MOMENTUM = 0.9

# From drawn rows' (rows, m) margins and their row numbers, to each row's factor in each sum.
Factors = Callable[[jax.Array, jax.Array], jax.Array]


def logistic_factors(margins: jax.Array, norms: jax.Array, clip_norms: jax.Array) -> jax.Array:
    """A row's clipped logistic gradient is minus this, times the clip norm, times the row."""
    return jnp.minimum(jax.nn.sigmoid(-margins) / clip_norms, 1 / jnp.maximum(norms, 1e-30))


def batch_pull(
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


def _noisy_pull(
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
    pull = batch_pull(z, draw, chunk_size, w, factors)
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
        pull = _noisy_pull(jax.random.fold_in(key, t), z, w, factors, rates, sigma)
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
        pull = _noisy_pull(jax.random.fold_in(key, t), z, w, factors, rates, sigma)
        w = into_ball(w + step_size * pull)
        return w, total + w

    zero = jnp.zeros((len(hinges), z.shape[1]), z.dtype)
    return jax.lax.fori_loop(0, steps, step, (zero, zero))[1] / steps

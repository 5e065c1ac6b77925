"""Noisy projected gradient descent on the hinge loss, for several margins at once."""

import math

import jax
import jax.numpy as jnp

from dpshift.privacy.noise import standard_normal

_HIGHEST = jax.lax.Precision.HIGHEST


def clip_rows(x: jax.Array) -> jax.Array:
    """Scales each row down to a norm of at most 1. A row that is not finite becomes zero."""
    norms = jnp.linalg.norm(x, axis=1, keepdims=True)
    return jnp.where(jnp.isfinite(norms), x / jnp.maximum(norms, 1), 0)


def descent_steps(num_examples: int, dim: int, mu: float, max_steps: int) -> int:
    """Enough steps to bring the error bound, sqrt(1/T + dim/(n mu)^2), within 5% of its limit."""
    return max(1, min(max_steps, math.ceil(10 * (num_examples * mu) ** 2 / dim)))


def noisy_descent(
    key: jax.Array, z: jax.Array, hinges: jax.Array, mu: float | jax.Array, steps: int | jax.Array
) -> jax.Array:
    """Minimises the sum over rows of max(0, c - z.w) in the unit ball, for each c in `hinges`.

    Args:
      key: draws the noise.
      z: (n, dim) rows times their labels, of norm at most 1.
      hinges: (m,) margins at which the loss reaches zero.
      mu: each column of the result is mu-GDP, with noise of its own.
      steps: the number of full-batch steps.

    Returns:
      (dim, m) averaged iterates.
    """
    n, dim = z.shape
    stddev = jnp.sqrt(steps) / mu  # a row moves a gradient by at most 1
    # The ball's radius over sqrt(steps * E|gradient|^2): the standard rate for a convex loss.
    step_size = jax.lax.rsqrt(steps * (float(n) ** 2 + dim * stddev**2))

    def step(t: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        w, total = carry
        violated = (w @ z.T < hinges[:, None]).astype(z.dtype)
        pull = jnp.matmul(violated, z, precision=_HIGHEST)
        noise = stddev * standard_normal(jax.random.fold_in(key, t), w.shape)
        w = clip_rows(w + step_size * (pull + noise)).astype(z.dtype)
        return w, total + w

    zero = jnp.zeros((len(hinges), dim), z.dtype)
    return jax.lax.fori_loop(0, steps, step, (zero, zero))[1].T / steps

"""Private choice among candidates."""

import jax
import jax.numpy as jnp

from dpshift.privacy.noise import add_noise


def noisy_argmin(
    key: jax.Array, scores: jax.Array, mu: float | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Picks the lowest noisy score, and returns its index and all the noisy scores.

    Where one example moves each score by at most 1, each noisy score is mu-GDP.
    """
    noisy = add_noise(key, scores.astype(jnp.float32), 1 / mu)
    return jnp.argmin(noisy), noisy

"""Keys that nobody knows. A run whose key is known has no guarantee."""

import os

import jax
import jax.numpy as jnp


def secret_key() -> jax.Array:
    """A key filled from the operating system; an integer seed would keep only 32 bits."""
    words = jnp.frombuffer(os.urandom(8), jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")

"""Keys that nobody knows. A run whose key is known has no guarantee."""

import os

import jax
import jax.numpy as jnp

from dpshift.checks import DpshiftError


def secret_key() -> jax.Array:
    """A key filled from the operating system; an integer seed would keep only 32 bits.

    Take a new one for each run: two runs that share noise can cancel it.
    """
    words = jnp.frombuffer(os.urandom(8), jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def check_key(key: object) -> None:
    if not hasattr(key, "dtype") or jnp.issubdtype(key.dtype, jnp.signedinteger):
        raise DpshiftError(f"key must be a JAX key such as dpshift.secret_key(), not {key!r}")

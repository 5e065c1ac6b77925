"""Keys that nobody knows. A run whose key is known has no guarantee."""

import os

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError


def secret_key() -> jax.Array:
    """A key filled from the operating system; an integer seed would keep only 32 bits.

    Take a new one for each run: two runs that share noise can cancel it.
    """
    return _from_bytes(os.urandom(8))


def key_from(seed: int | np.random.RandomState | np.random.Generator | None) -> jax.Array:
    """A secret key for None, and otherwise one that anyone with the seed can make again."""
    if seed is None:
        return secret_key()
    if not isinstance(seed, np.random.RandomState | np.random.Generator):
        seed = np.random.default_rng(checks.integer("the seed", seed, at_least=0))
    return _from_bytes(seed.bytes(8))


def _from_bytes(raw: bytes) -> jax.Array:
    return jax.random.wrap_key_data(jnp.frombuffer(raw, jnp.uint32), impl="threefry2x32")


def is_key(x: object) -> bool:
    return jax.dtypes.issubdtype(getattr(x, "dtype", np.float32), jax.dtypes.prng_key)


def check_key(key: object) -> None:
    if not hasattr(key, "dtype") or jnp.issubdtype(key.dtype, jnp.signedinteger):
        raise DpshiftError(f"key must be a JAX key such as dpshift.secret_key(), not {key!r}")

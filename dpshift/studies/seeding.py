"""Independent random streams, each named by its purpose so that none depends on run order."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np


def _words(*names: object) -> np.ndarray:
    return np.frombuffer(hashlib.sha256("\0".join(map(str, names)).encode()).digest(), "<u4")


def key_for(*names: object) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(_words(*names)[:2]), impl="threefry2x32")


def rng_for(*names: object) -> np.random.Generator:
    return np.random.default_rng(_words(*names))

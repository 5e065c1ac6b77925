"""Random numbers for corruptions, from a keyed hash of each value's position.

On a CPU, JAX's generator would take most of the time of the noise corruptions. This one is not fit
for privacy noise. `use` tells apart the draws that one corruption makes from one key.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]


def _mixed(x: jax.Array) -> jax.Array:
    """A bijection of 32-bit words in which every input bit reaches every output bit."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * np.uint32(factor)
    return x ^ (x >> 16)


def bits(key: jax.Array, shape: Shape, use: int = 0) -> jax.Array:
    """Returns random uint32 words."""
    state, words = jnp.uint32(use + 1), jnp.arange(math.prod(shape), dtype=jnp.uint32)
    for word in jax.random.key_data(key):
        state = _mixed(state) ^ word
    for _ in range(2):
        state = _mixed(state + np.uint32(0x9E3779B9))
        words = _mixed(words + state)
    return words.reshape(shape)


def uniform(key: jax.Array, shape: Shape, low: float, high: float, use: int = 0) -> jax.Array:
    """Returns uniform floats strictly between `low` and `high`."""
    share = ((bits(key, shape, use) >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) / 2**23
    return low + (high - low) * share


def normal(key: jax.Array, shape: Shape) -> jax.Array:
    """Returns standard normal floats."""
    return math.sqrt(2) * jax.lax.erf_inv(uniform(key, shape, -1, 1))


def integers(key: jax.Array, shape: Shape, power_of_two: int) -> jax.Array:
    """Returns uniform integers from 0 to below `power_of_two`."""
    return (bits(key, shape) % power_of_two).astype(jnp.int32)

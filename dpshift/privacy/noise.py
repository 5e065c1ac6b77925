"""Gaussian noise."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.scipy import special

from dpshift import checks

_SMALL_BLOCK, _LARGE_BLOCK = 2**11, 2**16


def normal_from_bits(high: jax.Array, low: jax.Array) -> jax.Array:
    """A standard normal from two uint32 words: one bit of sign and 63 of tail probability.

    It reaches 9.1 standard deviations. `jax.random.normal` stops at 5.4 in float32, and an output
    beyond a neighbour's reach reveals the example with a probability that rivals delta.
    """
    tail = ((high >> 1).astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32) * 2.0**-32
    return jnp.where(high & 1, 1.0, -1.0).astype(jnp.float32) * special.ndtri(tail)


def standard_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    high, low = jax.random.bits(key, (2, *shape), jnp.uint32)
    return normal_from_bits(high, low)


def add_noise(key: jax.Array, tree: Any, stddev: float | jax.Array) -> Any:
    """Adds independent Gaussian noise to every entry. The result is in float32 or better.

    Call it once for each logical batch, on the whole clipped sum, with a key used nowhere else.
    """
    if not isinstance(stddev, jax.core.Tracer):
        checks.number("stddev", stddev, at_least=0)
    leaves, structure = jax.tree.flatten(tree)
    ends = list(itertools.accumulate((jnp.size(leaf) for leaf in leaves), initial=0))
    noise = stddev * standard_normal(key, (ends[-1],))
    noisy = [
        leaf + noise[start:end].reshape(jnp.shape(leaf))
        for leaf, (start, end) in zip(leaves, itertools.pairwise(ends), strict=True)
    ]
    return jax.tree.unflatten(structure, noisy)


def snapped(noisy: Any, stddev: Any, xp: Any = jnp) -> Any:
    """Rounds to about a thousandth of the noise.

    Floating-point noise takes only some values, so a sum's last bits show what it was added to.
    """
    step = 2.0 ** (xp.floor(xp.log2(stddev)) - 10)
    return xp.round(noisy / step) * step


@functools.partial(jax.jit, static_argnums=2)
def _words(key: jax.Array, block: int, size: int) -> jax.Array:
    return jax.random.bits(jax.random.fold_in(key, block), (2, size), jnp.uint32)


def release(key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
    """A mu-GDP copy, in float64, of a host array that one unit moves by at most 1 in L2 norm."""
    # Blocks of two fixed sizes compile twice in all, not once for every shape.
    size = _SMALL_BLOCK if total.size <= 8 * _SMALL_BLOCK else _LARGE_BLOCK
    blocks = [_words(key, block, size) for block in range(total.size // size + 1)]
    high, low = np.concatenate(blocks, axis=1)[:, : total.size].reshape(2, *total.shape)
    # As `normal_from_bits`, in a precision that JAX has only under a global flag.
    tail = ((high >> 1) + (low + 0.5) * 2.0**-32) * 2.0**-32
    normal = np.where(high & 1, 1, -1) * scipy.special.ndtri(tail)
    return snapped(total + normal / mu, 1 / mu, np)

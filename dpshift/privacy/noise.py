"""Gaussian noise."""

import bisect
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from numpy.polynomial import Chebyshev, Polynomial

from dpshift import checks
from dpshift.privacy import bits

_SMALL_BLOCK, _LARGE_BLOCK = 2**11, 2**16
_PIECE = 2**20


def _quantile_series() -> list[Any]:
    """With u = -log P(|Z| > z) and r = (1 + u)^-1/2, z / (u r) is a polynomial in r to 3e-8."""

    def ratio(r: np.ndarray) -> np.ndarray:
        u = r**-2 - 1
        return -scipy.special.ndtri_exp(-u - math.log(2)) / (u * r)

    series = Chebyshev.interpolate(ratio, 11, domain=(46**-0.5, 1))
    return series.convert(kind=Polynomial, domain=(0, 1)).coef.tolist()


_SERIES = _quantile_series()


def normal_from_bits(high: jax.Array, low: jax.Array) -> jax.Array:
    """A standard normal from two uint32 words: one bit of sign and 63 of tail probability.

    It reaches 9.1 standard deviations. `jax.random.normal` stops at 5.4 in float32, and an output
    beyond a neighbour's reach reveals the example with a probability that rivals delta. JAX's
    `ndtri` is no more exact than this series, and fills seven arrays where this fills two.
    """
    coarse, fine = (high >> 1).astype(jnp.int32).astype(jnp.float32), low.astype(jnp.float32)
    tail = (coarse + (fine + 0.5) * 2.0**-32) * 2.0**-31
    signed_u = jnp.where(high & 1, 1.0, -1.0).astype(jnp.float32) * jnp.log(tail)
    r = jax.lax.rsqrt(1 + jnp.abs(signed_u))
    x = 2 * r - 1
    return signed_u * r * functools.reduce(lambda total, c: total * x + c, reversed(_SERIES))


def standard_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return normal_from_bits(*bits.words(key, 2, math.prod(shape))).reshape(shape)


def add_noise(key: jax.Array, tree: Any, stddev: float | jax.Array) -> Any:
    """Adds independent Gaussian noise to every entry. The result is in float32 or better.

    Call it once for each logical batch, on the whole clipped sum, with a key used nowhere else.
    """
    if not isinstance(stddev, jax.core.Tracer):
        checks.number("stddev", stddev, at_least=0)
    leaves, structure = jax.tree.flatten(tree)
    ends = list(itertools.accumulate((jnp.size(leaf) for leaf in leaves), initial=0))
    # The values of one long draw, made piece by piece so that a large model needs little memory.
    cuts = [0]
    for end in ends[1:]:
        if end - cuts[-1] >= _PIECE or end == ends[-1]:
            cuts.append(end)
    pieces = [
        stddev * normal_from_bits(*bits.words(key, 2, ends[-1], range(*span)))
        for span in itertools.pairwise(cuts)
    ]
    noisy = []
    for leaf, start in zip(leaves, ends, strict=False):
        number = min(bisect.bisect_right(cuts, start), len(pieces)) - 1
        noise = pieces[number][start - cuts[number] :][: jnp.size(leaf)]
        noisy.append(leaf + noise.reshape(jnp.shape(leaf)))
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

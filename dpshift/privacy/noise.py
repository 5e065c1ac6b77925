"""Gaussian noise, rounded so that low bits show nothing. docs/privacy.md has the argument."""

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
from dpshift.privacy.summation import Total, power_of_two

_SMALL_BLOCK, _LARGE_BLOCK = 2**11, 2**16
_PIECE = 2**20
_GRID_BITS = 10  # a deviation of the noise spans 2^10 to 2^11 steps of the grid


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
    The result is rounded to under a thousandth of `stddev`, so that its low bits show nothing.
    """
    if not isinstance(stddev, jax.core.Tracer):
        checks.number("stddev", stddev, at_least=0)
    return _compiled(key, Total(tree), stddev)


def noisy_total(key: jax.Array, total: Total, stddev: float | jax.Array, finer: int = 0) -> Any:
    """`add_noise`, with no rounding of the sum before the noise. `finer` bits refine its grid."""
    highs, structure = jax.tree.flatten(total.high)
    lows = jax.tree.leaves(total.low) or [None] * len(highs)
    ends = list(itertools.accumulate((jnp.size(leaf) for leaf in highs), initial=0))
    # The values of one long draw, made piece by piece so that a large model needs little memory.
    cuts = [0]
    for end in ends[1:]:
        if end - cuts[-1] >= _PIECE or end == ends[-1]:
            cuts.append(end)
    deviation = jnp.asarray(stddev, jnp.float32)
    step = power_of_two(jax.lax.stop_gradient(deviation), -_GRID_BITS - finer)
    pieces = [
        in_steps(deviation / step, *bits.words(key, 2, ends[-1], range(*span)))
        for span in itertools.pairwise(cuts)
    ]
    noisy = []
    for high, low, start in zip(highs, lows, ends, strict=False):
        number = min(bisect.bisect_right(cuts, start), len(pieces)) - 1
        whole, fraction = (
            part[start - cuts[number] :][: jnp.size(high)].reshape(jnp.shape(high))
            for part in pieces[number]
        )
        dtype = jnp.result_type(high, jnp.float32)
        parts = [jnp.asarray(x, dtype) for x in (high, low) if x is not None]
        rounded = on_grid(parts, whole.astype(dtype), fraction.astype(dtype), step.astype(dtype))
        noisy.append(jnp.where(deviation > 0, rounded, sum(parts[1:], parts[0])))
    return jax.tree.unflatten(structure, noisy)


_compiled = jax.jit(noisy_total)


def in_steps(scale: jax.Array, high: jax.Array, low: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Noise of deviation `scale` plus a uniform from 0 to 1, as a whole number and the rest.

    The uniform makes the rounding unbiased, and evens out the gaps between float32 normals. Its
    bits are the least of the normal's 63.
    """
    noise = scale * normal_from_bits(high, low)
    uniform = ((low & 0xFFFF).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-16
    return jnp.floor(noise), (noise - jnp.floor(noise)) + uniform


@jax.custom_jvp
def on_grid(
    parts: list[jax.Array], whole: jax.Array, fraction: jax.Array, step: jax.Array
) -> jax.Array:
    """The sum of `parts` and of `in_steps` noise, rounded down to a multiple of `step`.

    Floating-point noise takes only some values, so a plain sum's last bits show what it was added
    to. Here whole steps add up exactly, and only the fractions of a step are ever rounded.
    """
    uppers: list[jax.Array] = []
    for part in parts:
        steps = part / step
        rest = jnp.where(jnp.isfinite(steps), steps - jnp.floor(steps), 0)
        exact = jnp.where(jnp.isfinite(steps), jnp.floor(steps) * step, part)
        fraction, uppers = fraction + rest, [*uppers, exact]
    # The largest comes last, so that the one addition that may round sees only the noisy result.
    return sum(reversed(uppers), (whole + jnp.floor(fraction)) * step)


@on_grid.defjvp
def _as_if_unrounded(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    parts, _, fraction, _ = tangents
    return on_grid(*primals), sum(parts) + fraction * primals[-1]


@functools.partial(jax.jit, static_argnums=2)
def _words(key: jax.Array, block: int, size: int) -> jax.Array:
    return jax.random.bits(jax.random.fold_in(key, block), (2, size), jnp.uint32)


def host_words(key: jax.Array, count: int) -> np.ndarray:
    """(2, count) random words."""
    # Blocks of two fixed sizes compile twice in all, not once for every count.
    size = _SMALL_BLOCK if count <= 8 * _SMALL_BLOCK else _LARGE_BLOCK
    blocks = [_words(key, block, size) for block in range(count // size + 1)]
    return np.concatenate(blocks, axis=1)[:, :count]


def release(key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
    """A mu-GDP copy, in float64, of a host array that one unit moves by at most 1 in L2 norm."""
    high, low = host_words(key, total.size).reshape(2, *total.shape)
    # As `normal_from_bits`, in a precision that JAX has only under a global flag.
    tail = ((high >> 1) + (low + 0.5) * 2.0**-32) * 2.0**-32
    normal = np.where(high & 1, 1, -1) * scipy.special.ndtri(tail)
    step = 2.0 ** (math.floor(-math.log2(mu)) - _GRID_BITS)
    whole, rest = np.divmod(total / step, 1)
    # Adding 0 turns -0 into 0, since that sign would tell of the total's.
    return (whole + np.round(rest + normal / (mu * step))) * step + 0.0

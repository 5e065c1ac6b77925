"""Gaussian noise for the privacy mechanisms.

Floating-point noise takes only some values, so the last bits of a plain noisy sum can reveal what
the noise was added to. Every noisy value here is therefore rounded to a grid whose spacing depends
only on the noise's scale. docs/privacy.md has the argument.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from numpy.polynomial import Chebyshev, Polynomial

from dpshift import checks, hardware
from dpshift.privacy import chacha, keys
from dpshift.privacy.clipping.summation import Total, power_of_two

_SMALL_BLOCK, _LARGE_BLOCK = 2**11, 2**16  # the lengths in which `host_words` draws
_PIECE, _TILE = 2**20, 2**18  # the lengths in which `_pieces` and `_in_tiles` work
_ALIGNMENT = 64  # on a CPU, a draw whose length is no multiple of this takes several times as long
_GRID_BITS = 10  # a deviation of the noise spans 2^10 to 2^11 steps of the grid

_Noise = tuple[jax.Array, jax.Array]  # as `in_steps` gives it


def _quantile_series() -> list[Any]:
    """Fits the polynomial by which `normal_from_bits` computes normal quantiles.

    With u = -log P(|Z| > z) and r = (1 + u)^-1/2, z / (u r) is a polynomial in r, to 3e-8.
    """

    def ratio(r: np.ndarray) -> np.ndarray:
        u = r**-2 - 1
        return -scipy.special.ndtri_exp(-u - math.log(2)) / (u * r)

    series = Chebyshev.interpolate(ratio, 11, domain=(46**-0.5, 1))
    return series.convert(kind=Polynomial, domain=(0, 1)).coef.tolist()


_SERIES = _quantile_series()


def normal_from_bits(high: jax.Array, low: jax.Array) -> jax.Array:
    """Makes a standard normal from two uint32 words: one bit of sign and 63 of tail probability.

    It reaches 9.1 standard deviations. `jax.random.normal` stops at 5.4 in float32, and an output
    that a neighbouring dataset cannot give reveals the example, with a probability that rivals
    delta. JAX's `ndtri` is no more exact than this series, and fills seven arrays instead of two.
    """
    coarse, fine = (high >> 1).astype(jnp.int32).astype(jnp.float32), low.astype(jnp.float32)
    tail = (coarse + (fine + 0.5) * 2.0**-32) * 2.0**-31
    signed_u = jnp.where(high & 1, 1.0, -1.0).astype(jnp.float32) * jnp.log(tail)
    r = jax.lax.rsqrt(1 + jnp.abs(signed_u))
    x = 2 * r - 1
    return signed_u * r * functools.reduce(lambda total, c: total * x + c, reversed(_SERIES))


def standard_normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draws float32 normals with the long tails of `normal_from_bits`, on no grid."""
    return normal_from_bits(*keys.random_words(key, 2, math.prod(shape))).reshape(shape)


def add_noise(key: jax.Array, tree: Any, stddev: float | jax.Array) -> Any:
    """Adds independent Gaussian noise to every entry of a pytree.

    This is the Gaussian mechanism: if one unit moves `tree` by at most C in L2 norm, and the key is
    secret and used nowhere else, the result is (C / stddev)-GDP. In DP-SGD, call it once for each
    logical batch, on the whole clipped sum, with `Plan.noise_stddev`.

    Args:
      key: a JAX key. The same key gives the same noise, so split it for each call.
      tree: a pytree of arrays.
      stddev: the noise's standard deviation.

    Returns:
      A pytree like `tree`, in float32 or better. Each value is rounded at random to a grid finer
      than a thousandth of `stddev`, so that its low bits reveal nothing.

    Raises:
      DpshiftError: if `stddev` is negative or not finite.

    Examples:
      >>> import dpshift, jax.numpy as jnp
      >>> noisy = dpshift.add_noise(dpshift.secret_key(), {"w": jnp.zeros(10_000)}, stddev=2.0)
      >>> round(float(noisy["w"].std()))
      2
    """
    if not isinstance(stddev, jax.core.Tracer):
        checks.number("stddev", stddev, at_least=0)
    return _compiled(key, Total(tree), stddev)


def noisy_total(key: jax.Array, total: Total, stddev: float | jax.Array, finer: int = 0) -> Any:
    """As `add_noise`, for a two-part `Total`, which is not rounded before the noise is added.

    `finer` makes the grid 2^`finer` times as fine, for seeded runs.
    """
    highs, structure = jax.tree.flatten(total.high)
    lows = jax.tree.leaves(total.low) or [None] * len(highs)
    deviation = jnp.asarray(stddev, jnp.float32)
    step = power_of_two(jax.lax.stop_gradient(deviation), -_GRID_BITS - finer)

    def drawn(high: jax.Array, low: jax.Array) -> _Noise:
        # A fine grid rounds to nearest. Reading `low` again would make a seeded key's bits twice.
        return in_steps(deviation / step, high, low, np.uint32(0x7FFF) if finer else low & 0xFFFF)

    def added(parts: list[jax.Array], noise: _Noise) -> jax.Array:
        rounded = on_grid(parts, *(x.astype(parts[0].dtype) for x in (*noise, step)))
        return jnp.where(deviation > 0, rounded, sum(parts[1:], parts[0]))

    sums = [
        [jnp.asarray(x, jnp.result_type(high, jnp.float32)) for x in (high, low) if x is not None]
        for high, low in zip(highs, lows, strict=True)
    ]
    sizes, noisy = [parts[0].size for parts in sums], {}
    for start, members in _pieces(sizes):
        count = sum(sizes[n] for n in members)
        if keys.is_secret(key) and hardware.is_cpu() and len(members) == 1 and count >= _PIECE:
            noisy[members[0]] = _in_tiles(
                key, start, sums[members[0]], lambda parts, words: added(parts, drawn(*words))
            )
            continue
        noise, done = drawn(*_words_of(key, start, _aligned(count), sizes)), 0
        for n in members:
            own = [x[done : done + sizes[n]].reshape(sums[n][0].shape) for x in noise]
            noisy[n], done = added(sums[n], (own[0], own[1])), done + sizes[n]
    return jax.tree.unflatten(structure, [noisy[n] for n in range(len(sums))])


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT


def _pieces(sizes: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Cuts one long draw for leaves of these `sizes` into pieces, each a start and its leaves.

    Many small leaves compile faster together, and a large model needs less memory in pieces.
    """
    members: list[int] = []
    start, count = 0, 0
    for number, size in enumerate(sizes):
        members, count = [*members, number], count + size
        if number + 1 == len(sizes) or max(count, sizes[number + 1]) >= _PIECE:
            yield start, members
            start, count, members = start + _aligned(count), 0, []


def _words_of(key: jax.Array, start: int, count: int, sizes: list[int]) -> list[jax.Array]:
    """Returns two random words for each value of a piece. No two pieces share a word."""
    if keys.is_secret(key):
        return _secret_words(key, start // _ALIGNMENT, count)
    return keys.random_words(key, 2, sum(map(_aligned, sizes)), range(start, start + count))


def _secret_words(key: jax.Array, aligned_start: Any, count: int) -> list[jax.Array]:
    first_block = aligned_start * (2 * _ALIGNMENT // chacha.BLOCK_WORDS)
    return jnp.split(chacha.stream(jax.random.key_data(key), first_block, 2 * count), 2)


def _in_tiles(
    key: jax.Array, start: int, parts: list[jax.Array], noised: Callable[..., jax.Array]
) -> jax.Array:
    """Adds noise to one large leaf in tiles, so that its random words stay in a CPU's cache."""
    flat, size = [x.ravel() for x in parts], parts[0].size
    whole_tiles, rest = divmod(size, _TILE)

    def add_tile(number: Any, result: jax.Array, count: int = _TILE) -> jax.Array:
        words = _secret_words(
            key, start // _ALIGNMENT + number * (_TILE // _ALIGNMENT), _aligned(count)
        )
        own = [jax.lax.dynamic_slice_in_dim(x, number * _TILE, count) for x in (result, *flat[1:])]
        tile = noised(own, [x[:count] for x in words])
        return jax.lax.dynamic_update_slice_in_dim(result, tile, number * _TILE, 0)

    result = jax.lax.fori_loop(0, whole_tiles, add_tile, flat[0])
    return (add_tile(whole_tiles, result, rest) if rest else result).reshape(parts[0].shape)


_compiled = jax.jit(noisy_total)


def in_steps(scale: jax.Array, high: jax.Array, low: jax.Array, uniform: Any) -> _Noise:
    """Makes noise in units of the grid's step, and returns its whole part and the rest.

    The noise is a normal of deviation `scale`, from the words `high` and `low`, plus a uniform from
    0 to 1, from the 16 bits `uniform`. The uniform makes rounding down unbiased, and evens out the
    gaps between float32 normals. Its bits may be the least significant of the normal's 63.
    """
    noise = scale * normal_from_bits(high, low)
    uniform = (uniform.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-16
    return jnp.floor(noise), (noise - jnp.floor(noise)) + uniform


@jax.custom_jvp
def on_grid(
    parts: list[jax.Array], whole: jax.Array, fraction: jax.Array, step: jax.Array
) -> jax.Array:
    """Adds `parts` and the noise from `in_steps`, and rounds down to a multiple of `step`.

    Whole steps add up exactly, and only fractions of a step are ever rounded. So the result depends
    on `parts` only through the grid point that it lands on.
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
    """Returns random uint32 words as a NumPy array of shape (2, count)."""
    # Blocks of two fixed sizes compile twice in all, not once for every count.
    size = _SMALL_BLOCK if count <= 8 * _SMALL_BLOCK else _LARGE_BLOCK
    blocks = [_words(key, block, size) for block in range(count // size + 1)]
    return np.concatenate(blocks, axis=1)[:, :count]


# (key, total, mu) -> the noisy total
Release = Callable[[jax.Array, np.ndarray, float], np.ndarray]
_Listener = Callable[[Release, jax.Array, np.ndarray, float], np.ndarray]
_listener: contextvars.ContextVar[_Listener | None] = contextvars.ContextVar(
    "listener", default=None
)


@contextlib.contextmanager
def releases_through(listener: _Listener) -> Iterator[None]:
    """Hands each `release` of this thread to `listener`, so the audit can record and replay a fit.

    `release` then returns `listener(draw, key, total, mu)`, where `draw` is the real mechanism.
    The listener sees the exact totals, so nothing that runs in this context has a guarantee.
    """
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def release(key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
    """Applies the Gaussian mechanism to a NumPy array, in float64.

    The noise has standard deviation 1 / `mu`. So the result is mu-GDP if one unit moves `total` by
    at most 1 in L2 norm. It is rounded to a grid, as that of `add_noise` is.
    """
    listen = listener()
    return _release(key, total, mu) if listen is None else listen(_release, key, total, mu)


def listener() -> _Listener | None:
    """Returns the listener of `releases_through`, for code that adds its noise under `jit`."""
    return _listener.get()


def _release(key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
    return with_normals(np, total, host_normals(key, total.shape), mu, release_grid(mu))


def host_normals(key: jax.Array, shape: tuple[int, ...]) -> np.ndarray:
    """As `standard_normal`, in float64 and as a NumPy array."""
    high, low = host_words(key, math.prod(shape)).reshape(2, *shape)
    tail = ((high >> 1) + (low + 0.5) * 2.0**-32) * 2.0**-32
    return np.where(high & 1, 1, -1) * scipy.special.ndtri(tail)


def release_grid(mu: float) -> float:
    """Returns the power of two to which a release with this budget is rounded."""
    return 2.0 ** (math.floor(-math.log2(mu)) - _GRID_BITS)


def with_normals(xp: Any, total: Any, normals: Any, mu: Any, grid: Any) -> Any:
    """The arithmetic of `release`, in `numpy` or in `jax.numpy` with float64 enabled."""
    whole = xp.floor(steps := total / grid)
    # Adding 0 turns -0 into 0, since that sign would tell of the total's.
    return (whole + xp.round(steps - whole + normals / (mu * grid))) * grid + 0.0

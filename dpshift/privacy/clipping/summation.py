"""Sums over a batch whose rounding does not grow with the number of its rows.

Float32 rounds each addend against the running total, so in a long sum one unit can move the result
by more than its own size. Here a plain sum spans one block of rows, and blocks add up without loss.
A batch is laid out in cells, fixed ranges of units that each begin a block, so that one unit
changes the blocks of its own cell and no others. docs/privacy.md derives the allowance.
"""

import bisect
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

BLOCK_ROWS = 320
_CELL_SQUARES = 384**2  # the most that the squared lengths of a cell's blocks add up to
_ROUNDING, _OWN_NORM = 2.0**-24, 2.0**-10


def _most(units: float) -> float:
    """A Poisson draw of this mean is larger with a chance of 2^-96, by Bernstein's inequality."""
    return units + 11.6 * math.sqrt(units) + 45


def allowance(units: float, crowding: float = 1.0, has_persons: bool = False) -> float:
    """The factor on the noise that pays for rounding, in batches of so many units on average.

    `crowding` is the most by which a range of units can be drawn more often than the average.
    """
    most = _most(units)
    whole, cell = most * min(most, max(BLOCK_ROWS, _CELL_SQUARES / most)), float(_CELL_SQUARES)
    if has_persons:  # a block's weight may lie in its first rows, and meet every addition
        whole, cell = 2 * BLOCK_ROWS * most, 2 * _CELL_SQUARES + BLOCK_ROWS**2 / 2
    between_chunks = 2 * (plain_chunks(units) - 1) * most
    return 1 + _OWN_NORM + _ROUNDING * (min(whole, crowding * cell) + between_chunks)


def plain_chunks(units: float) -> int:
    """How many chunks' sums are added plainly. That is faster, but errs with the batch's size."""
    return int(np.clip(2**14 // max(units, 1), 1, 6))


def is_one_sum(units: float) -> bool:
    """Whether a batch of so many rows on average may be added up in any order."""
    return _most(units) ** 2 <= _CELL_SQUARES


def block_rows(chunk_rows: int) -> int:
    """The length of a chunk's blocks, which are equal."""
    return chunk_rows // math.ceil(chunk_rows / BLOCK_ROWS)


def cell_count(units: float, block: int) -> int:
    """Into how many cells a batch of so many units on average is cut, for blocks of this length."""

    def is_too_large(cell: int) -> bool:
        whole, rest = divmod(_most(cell), block)
        return whole * block**2 + rest**2 > _CELL_SQUARES

    return math.ceil(units / (bisect.bisect(range(_CELL_SQUARES), False, key=is_too_large) - 1))


class Total(NamedTuple):
    """A pytree's sum in two parts: `low` holds what rounding has taken from `high`, if anything."""

    high: Any
    low: Any = None

    def plus(self, other: "Total") -> Self:
        low = other._low_plus(self._low_plus(jax.tree.map(_lost, self.high, other.high)))
        high = jax.tree.map(jnp.add, self.high, other.high)
        # Carried over, or `low` would grow until it too was rounded.
        return type(self)(jax.tree.map(jnp.add, high, low), jax.tree.map(_lost, high, low))

    def over_blocks(self) -> Self:
        """The sum over each array's leading axis."""
        return self._over(lambda x: x.sum(axis=0), lambda largest, x: len(x) * largest)

    def over_devices(self, axis: str) -> Self:
        def add_up(x: jax.Array, *_: Any) -> jax.Array:
            return jax.lax.psum(x, axis)

        return self._over(add_up, add_up)

    def _over(self, add_up: Callable[..., jax.Array], bound: Callable[..., jax.Array]) -> Self:
        """Cuts each addend at a power of two so large that the upper parts add up exactly."""

        def upper(x: jax.Array) -> jax.Array:
            largest = jnp.abs(jax.lax.stop_gradient(x)).max(initial=0)
            step = power_of_two(bound(largest, x), 1 - jnp.finfo(x.dtype).nmant)
            return jnp.round(x / step) * step

        high = jax.tree.map(upper, self.high)
        low = self._low_plus(jax.tree.map(jnp.subtract, self.high, high))
        return type(self)(*jax.tree.map(add_up, (high, low)))

    def _low_plus(self, more: Any) -> Any:
        return more if self.low is None else jax.tree.map(jnp.add, self.low, more)

    def rounded(self) -> Any:
        return self._low_plus(self.high)


def _lost(a: jax.Array, b: jax.Array) -> jax.Array:
    """What rounding takes from `a + b`, exactly, by Knuth's two-sum."""
    from_b = (a + b) - a
    return (a - ((a + b) - from_b)) + (b - from_b)


def power_of_two(x: jax.Array, shift: int) -> jax.Array:
    """The largest that is at most `x`, times 2^`shift`; never so small that it would vanish."""
    whole = jnp.dtype(f"int{8 * x.dtype.itemsize}")
    fraction_bits = jnp.finfo(x.dtype).nmant
    exponent = (jax.lax.bitcast_convert_type(x, whole) >> fraction_bits) + shift
    return jax.lax.bitcast_convert_type(jnp.maximum(exponent, 1) << fraction_bits, x.dtype)


def in_blocks(tree: Any, rows: int) -> Any:
    """Gives arrays of `rows` rows a leading axis of blocks. Padding repeats the last row."""
    blocks = -(-rows // BLOCK_ROWS)
    size = -(-rows // blocks)
    padded = np.minimum(np.arange(blocks * size), rows - 1) if rows % blocks else ...
    return jax.tree.map(lambda x: x[padded].reshape(blocks, size, *x.shape[1:]), tree)

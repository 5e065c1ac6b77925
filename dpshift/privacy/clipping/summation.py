"""Sums over a batch whose rounding error does not grow with the number of rows.

Float32 rounds each addend against the running total, so in a long sum one unit can move the result
by more than its clip norm. Here a plain sum spans only one *block* of rows, and blocks are added
with a second float that keeps the error. A batch is laid out in *cells*, fixed ranges of units that
each begin a new block, so that one unit changes the blocks of its own cell and no others. A little
extra noise pays for the error that is left; docs/privacy.md derives how much.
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
_ROUNDING = 2.0**-24  # the relative error of one float32 addition
_OWN_NORM = 2.0**-10  # the relative error allowed for a unit's own clipped norm


def _largest_draw(units: float) -> float:
    """A size that a Poisson draw of this mean exceeds with probability under 2^-96 (Bernstein)."""
    return units + 11.6 * math.sqrt(units) + 45


def allowance(units: float, crowding: float = 1.0, has_persons: bool = False) -> float:
    """Returns the factor on the noise that pays for rounding in a batch's sum.

    Args:
      units: the expected batch size, in rows or persons.
      crowding: the largest sampling rate over the mean one, which is above 1 with unequal groups.
      has_persons: whether a unit may have several rows.
    """
    most = _largest_draw(units)
    whole, cell = most * min(most, max(BLOCK_ROWS, _CELL_SQUARES / most)), float(_CELL_SQUARES)
    if has_persons:  # a block's weight may lie in its first rows, and meet every addition
        whole, cell = 2 * BLOCK_ROWS * most, 2 * _CELL_SQUARES + BLOCK_ROWS**2 / 2
    between_chunks = 2 * (plain_chunks(units) - 1) * most
    return 1 + _OWN_NORM + _ROUNDING * (min(whole, crowding * cell) + between_chunks)


def plain_chunks(units: float) -> int:
    """Returns how many chunks' sums may be added plainly, for batches of this expected size.

    Plain addition is faster than `Total.plus`, but its error grows with the batch.
    """
    return int(np.clip(2**14 // max(units, 1), 1, 6))


def is_one_sum(units: float) -> bool:
    """Whether a batch of this expected size is small enough to be added up in any order."""
    return _largest_draw(units) ** 2 <= _CELL_SQUARES


def block_rows(chunk_rows: int) -> int:
    """Returns the length of the equal blocks into which a chunk of this many rows is cut."""
    return chunk_rows // math.ceil(chunk_rows / BLOCK_ROWS)


def cell_count(units: float, block: int) -> int:
    """Returns how many cells a batch of expected size `units` needs, with `block` rows a block."""

    def is_too_large(cell: int) -> bool:
        whole, rest = divmod(_largest_draw(cell), block)
        return whole * block**2 + rest**2 > _CELL_SQUARES

    return math.ceil(units / (bisect.bisect(range(_CELL_SQUARES), False, key=is_too_large) - 1))


class Total(NamedTuple):
    """A compensated sum of pytrees, whose value is `high + low`.

    Attributes:
      high: the sum as floating-point arithmetic gives it.
      low: what rounding has taken from `high`; None for a plain sum.
    """

    high: Any
    low: Any = None

    def plus(self, other: "Total") -> Self:
        """Adds another total, and keeps the rounding error in `low`."""
        low = other._low_plus(self._low_plus(jax.tree.map(_lost, self.high, other.high)))
        high = jax.tree.map(jnp.add, self.high, other.high)
        # Carried over, or `low` would grow until it too was rounded.
        return type(self)(jax.tree.map(jnp.add, high, low), jax.tree.map(_lost, high, low))

    def over_blocks(self) -> Self:
        """Sums over each array's leading axis, and keeps the rounding error in `low`."""
        return self._over(lambda x: x.sum(axis=0), lambda largest, x: len(x) * largest)

    def over_devices(self, axis: str) -> Self:
        """Sums over the devices of the mesh axis `axis`, and keeps the rounding error in `low`."""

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
        """Returns the sum as one pytree."""
        return self._low_plus(self.high)


def _lost(a: jax.Array, b: jax.Array) -> jax.Array:
    """What rounding takes from `a + b`, exactly, by Knuth's two-sum."""
    from_b = (a + b) - a
    return (a - ((a + b) - from_b)) + (b - from_b)


def power_of_two(x: jax.Array, shift: int) -> jax.Array:
    """Returns the largest power of two up to `x`, times 2^`shift`; never subnormal or zero."""
    whole = jnp.dtype(f"int{8 * x.dtype.itemsize}")
    fraction_bits = jnp.finfo(x.dtype).nmant
    exponent = (jax.lax.bitcast_convert_type(x, whole) >> fraction_bits) + shift
    return jax.lax.bitcast_convert_type(jnp.maximum(exponent, 1) << fraction_bits, x.dtype)


def in_blocks(tree: Any, rows: int) -> Any:
    """Reshapes arrays of `rows` rows to (blocks, length, ...). Padding repeats the last row."""
    blocks = -(-rows // BLOCK_ROWS)
    size = -(-rows // blocks)
    padded = np.minimum(np.arange(blocks * size), rows - 1) if rows % blocks else ...
    return jax.tree.map(lambda x: x[padded].reshape(blocks, size, *x.shape[1:]), tree)

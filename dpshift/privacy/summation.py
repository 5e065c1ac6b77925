"""Sums over a batch whose rounding does not grow with the number of its rows.

Float32 rounds each addend against the running total, so in a long sum one unit can move the result
by more than its own size. Here a plain sum spans one block of rows, and blocks add up without loss.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

BLOCK_ROWS = 512


def allowance(units: float) -> float:
    """The factor on the noise that pays for rounding in a sum over so many units, on average.

    docs/privacy.md says which part of this is proved, and which is measured.
    """
    return 1 + 2.0**-8 + units * 2.0**-21


def is_one_block(units: float) -> bool:
    """Whether a Poisson batch of so many rows on average fits, bar a chance of 2^-96."""
    return units + 11.6 * units**0.5 + 45 <= BLOCK_ROWS  # by Bernstein's inequality


class Total(NamedTuple):
    """A pytree's sum in two parts: `low` holds what rounding has taken from `high`, if anything."""

    high: Any
    low: Any = None

    def plus(self, addend: Any) -> Self:
        """By Knuth's two-sum, whose error term is exact."""

        def lost(a: jax.Array, b: jax.Array) -> jax.Array:
            from_b = (a + b) - a
            return (a - ((a + b) - from_b)) + (b - from_b)

        high = jax.tree.map(jnp.add, self.high, addend)
        return type(self)(high, self._low_plus(jax.tree.map(lost, self.high, addend)))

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

"""The arithmetic of the products that bound a contribution, and the most that it can be off by.

Operands are rounded once, before anything is measured, so the norm is that of the very numbers
that are summed. What is left is each product's error and each addition's.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpshift import hardware
from dpshift.privacy.onepass.factors import widen


def settled(x: jax.Array) -> jax.Array:
    """XLA may skip a rounding to half precision for one reader and not for another."""
    return lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x


def squares(x: jax.Array) -> jax.Array:
    rows = widen(x).reshape(-1, x.shape[-1])  # with axes of length 1, a CPU takes ten times as long
    return jnp.sum(rows * rows, axis=1).reshape(x.shape[:-1])


class Arithmetic(NamedTuple):
    """Errors are relative, and the worst possible.

    Attributes:
      fraction_bits: of an operand; None where it is widened and kept whole.
      addition: the error of one addition.
      product: that of a product of two operands, beyond the additions'.
      scaling: that of an operand times an example's weight.
      block: inner products are summed in blocks of at most this length.
    """

    fraction_bits: int | None
    precision: lax.Precision
    addition: float
    product: float
    scaling: float
    block: int

    def operand(self, x: jax.Array) -> jax.Array:
        if self is _TF32:
            return lax.optimization_barrier(self._rounded(widen(x)))
        return settled(x) if self is _BFLOAT16 else widen(settled(x))

    def pieces(self, scaled: jax.Array) -> list[jax.Array]:
        """Operands that add up to these float32 values, to within `scaling`."""
        if self is _BFLOAT16:
            high = self._rounded(scaled)
            return [high.astype(jnp.bfloat16), (scaled - high).astype(jnp.bfloat16)]
        return [self._rounded(scaled) if self is _TF32 else scaled]

    def _rounded(self, x: jax.Array) -> jax.Array:
        return lax.reduce_precision(x, 8, self.fraction_bits or 23)

    def dot(self, left: jax.Array, right: jax.Array, axes: Any) -> jax.Array:
        wide = jnp.result_type(left, right, jnp.float32)
        return lax.dot_general(left, right, axes, self.precision, wide)

    def error(self, count: int) -> float:
        """Of a sum of `count` products in any order, as a share of their absolute values' sum."""
        first_order = count * self.addition + self.product
        return first_order * (1 + 2 * first_order)


# Tensor cores multiply exactly and cut their sums off where a CPU rounds to nearest (Fasi et al.
# 2021), which doubles an addition's error. A TPU makes a TF32 product from three of bfloat16.
# Scaling rounds to the operands' bits, and 2^-20 covers the float32 steps on either side of that.
_BFLOAT16 = Arithmetic(7, lax.Precision.DEFAULT, 2.0**-23, 0, 2.0**-16 + 2.0**-20, 512)
_TF32 = Arithmetic(10, lax.Precision.HIGH, 2.0**-23, 2.0**-16, 2.0**-11 + 2.0**-20, 512)


def whole(dtype: Any) -> Arithmetic:
    """Float32 or better, at the highest precision."""
    eps = float(jnp.finfo(jnp.promote_types(dtype, jnp.float32)).eps)
    unit = eps / 2 if hardware.is_cpu() else eps
    return Arithmetic(None, lax.Precision.HIGHEST, unit, 0, unit, 256)


def for_layer(dtype: Any, precision: Any) -> Arithmetic:
    """Tensor cores where the layer itself runs on them."""
    if hardware.is_cpu() or dtype == jnp.float64:
        return whole(dtype)
    if dtype == jnp.bfloat16:
        return _BFLOAT16
    asked = precision if isinstance(precision, tuple) else (precision,)
    is_fast = all(p in (None, lax.Precision.DEFAULT, lax.Precision.HIGH) for p in asked)
    return _TF32 if is_fast else whole(dtype)

"""Bounds a layer's per-example gradient norm by Gram matrices, with an allowance for rounding.

One example's gradient is a sum over positions of input times cotangent. With A and G the Gram
matrices of the inputs and of the cotangents, its squared norm is the sum of the entries of A * G.
Positions can cancel, so the worst rounding error of the `Arithmetic` in use is added. Operands are
rounded once, before anything is measured, so the norm is that of the very numbers that are summed.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpshift import hardware
from dpshift.privacy.clipping.terms import widen


def materialised(x: jax.Array) -> jax.Array:
    """Fixes a half-precision array's values. XLA may otherwise round them for only some readers."""
    return lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x


def squares(x: jax.Array) -> jax.Array:
    """Returns the sum of squares over the last axis, in float32 or better."""
    rows = widen(x).reshape(-1, x.shape[-1])  # with axes of length 1, a CPU takes ten times as long
    return jnp.sum(rows * rows, axis=1).reshape(x.shape[:-1])


class Arithmetic(NamedTuple):
    """How matrix products are computed, and their worst relative errors.

    Attributes:
      fraction_bits: how many an operand is rounded to; None where it is only widened.
      precision: what the product asks of XLA.
      addition: the error of one addition.
      product: the error of one product of two operands.
      scaling: the error of an operand times an example's clipping weight.
      block: inner products are summed in blocks of at most this length.
    """

    fraction_bits: int | None
    precision: lax.Precision
    addition: float
    product: float
    scaling: float
    block: int

    def operand(self, x: jax.Array) -> jax.Array:
        """Rounds an array to the values that the product will read."""
        if self is _TF32:
            return lax.optimization_barrier(self._rounded(widen(x)))
        return materialised(x) if self is _BFLOAT16 else widen(materialised(x))

    def pieces(self, scaled: jax.Array) -> list[jax.Array]:
        """Splits float32 values into operands that add up to them, to within `scaling`."""
        if self is _BFLOAT16:
            high = self._rounded(scaled)
            return [high.astype(jnp.bfloat16), (scaled - high).astype(jnp.bfloat16)]
        return [self._rounded(scaled) if self is _TF32 else scaled]

    def _rounded(self, x: jax.Array) -> jax.Array:
        return lax.reduce_precision(x, 8, self.fraction_bits or 23)

    def dot(self, left: jax.Array, right: jax.Array, axes: Any) -> jax.Array:
        """Applies `lax.dot_general` in this arithmetic, with a result in float32 or better."""
        wide = jnp.result_type(left, right, jnp.float32)
        return lax.dot_general(left, right, axes, self.precision, wide)

    def error(self, count: int) -> float:
        """Bounds the error of a sum of `count` products, relative to the sum of their sizes."""
        first_order = count * self.addition + self.product
        return first_order * (1 + 2 * first_order)


# Tensor cores multiply exactly and cut their sums off where a CPU rounds to nearest (Fasi et al.
# 2021), which doubles an addition's error. A TPU makes a TF32 product from three of bfloat16.
# Scaling rounds to the operands' bits, and 2^-20 covers the float32 steps on either side of that.
_BFLOAT16 = Arithmetic(7, lax.Precision.DEFAULT, 2.0**-23, 0, 2.0**-16 + 2.0**-20, 512)
_TF32 = Arithmetic(10, lax.Precision.HIGH, 2.0**-23, 2.0**-16, 2.0**-11 + 2.0**-20, 512)


def full_precision(dtype: Any) -> Arithmetic:
    """Returns the arithmetic of float32, or of a wider `dtype`, at the highest precision."""
    eps = float(jnp.finfo(jnp.promote_types(dtype, jnp.float32)).eps)
    unit = eps / 2 if hardware.is_cpu() else eps
    return Arithmetic(None, lax.Precision.HIGHEST, unit, 0, unit, 256)


def layer_arithmetic(dtype: Any, precision: Any) -> Arithmetic:
    """Returns the arithmetic for a layer's norms: tensor cores if the layer itself uses them."""
    if hardware.is_cpu() or dtype == jnp.float64:
        return full_precision(dtype)
    if dtype == jnp.bfloat16:
        return _BFLOAT16
    asked = precision if isinstance(precision, tuple) else (precision,)
    is_fast = all(p in (None, lax.Precision.DEFAULT, lax.Precision.HIGH) for p in asked)
    return _TF32 if is_fast else full_precision(dtype)


class Operands(NamedTuple):
    """Inputs and cotangents, each (groups, examples, positions, width), rounded for `numbers`."""

    numbers: Arithmetic
    a: jax.Array
    g: jax.Array


class Norms(NamedTuple):
    """For each example, a bound on the squared norm, and the norm if no positions cancelled."""

    squared: jax.Array
    size: jax.Array


class _Gram(NamedTuple):
    """Gram matrices, with an entry off by at most `error` times its two norms, plus `lost`."""

    products: jax.Array
    error: np.ndarray
    lost: np.ndarray


def norms(layers: Sequence[Operands]) -> list[Norms]:
    """Bounds each layer's norms. Those with equal positions go together, which compiles faster."""
    found, alike = {}, collections.defaultdict(list)
    for number, (_, a, g) in enumerate(layers):
        if a.shape[2] == 1:
            squared = ((squares(a) + _lost(a)) * (squares(g) + _lost(g))).sum(axis=(0, 2))
            found[number] = Norms(squared, jnp.sqrt(squared))
        else:
            alike[a.shape[2], a.dtype].append(number)
    for own in alike.values():
        a_grams = _stacked([_gram(layers[n].numbers, layers[n].a) for n in own])
        g_grams = _stacked([_gram(layers[n].numbers, layers[n].g) for n in own])
        squared, sizes = _bounds(a_grams, g_grams)
        ends = itertools.accumulate((len(layers[n].a) for n in own), initial=0)
        for n, (start, end) in zip(own, itertools.pairwise(ends), strict=True):
            size = sizes[start] if end == start + 1 else jnp.linalg.norm(sizes[start:end], axis=0)
            found[n] = Norms(squared[start:end].sum(axis=0), size)
    return [found[number] for number in range(len(layers))]


def _lost(x: jax.Array) -> float:
    """Bounds what underflow takes from a sum of squares, which the other factor can magnify."""
    return x.shape[3] * float(jnp.finfo(jnp.result_type(x, jnp.float32)).tiny)


def _gram(numbers: Arithmetic, x: jax.Array) -> _Gram:
    lost, blocks = _lost(x), -(-x.shape[3] // numbers.block)
    x = jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[3] % (1 if blocks == 1 else 16 * blocks))])
    x = x.reshape(*x.shape[:3], blocks, -1)
    products = numbers.dot(x, x, (((4,), (4,)), ((0, 1, 3), (0, 1, 3))))
    # Without the barrier XLA may fuse the blocks back into one long sum.
    products = lax.optimization_barrier(products) if blocks > 1 else products
    each = np.ones((len(x), 1, 1, 1), products.dtype)
    return _Gram(products.sum(axis=2), each * numbers.error(x.shape[4] + blocks), each * lost)


def _stacked(grams: Sequence[_Gram]) -> _Gram:
    products, errors, lost = zip(*grams, strict=True)
    return _Gram(jnp.concatenate(products), np.concatenate(errors), np.concatenate(lost))


def _bounds(a: _Gram, g: _Gram) -> tuple[jax.Array, jax.Array]:
    """Returns the two fields of `Norms`, for each group separately."""
    positions = a.products.shape[2]

    def lengths(gram: _Gram) -> jax.Array:
        flat = gram.products.reshape(*gram.products.shape[:2], 1, -1)
        diagonal = lax.slice_in_dim(flat, 0, None, positions + 1, axis=3)
        return jnp.sqrt(diagonal * (1 + 2 * gram.error) + gram.lost)

    a_lengths, g_lengths = lengths(a), lengths(g)
    a_off = a.error * a_lengths * a_lengths.swapaxes(2, 3) + a.lost
    g_off = g.error * g_lengths * g_lengths.swapaxes(2, 3) + g.lost
    products = a.products * g.products
    allowance = a_off * (abs(g.products) + g_off) + abs(a.products) * g_off
    allowance += full_precision(products.dtype).error(2 * positions) * abs(products)
    rows = lax.optimization_barrier((products + lax.stop_gradient(allowance)).sum(axis=3))
    return jnp.maximum(rows.sum(axis=2), 0), (a_lengths * g_lengths).sum(axis=(2, 3))

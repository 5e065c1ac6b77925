"""The norm of a sum of outer products, from the inner products of its positions.

With A and G the Gram matrices of inputs and of cotangents, the squared norm is the sum of A * G.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpshift.privacy.onepass import arithmetic
from dpshift.privacy.onepass.arithmetic import Arithmetic, squares


class Operands(NamedTuple):
    """Inputs and cotangents, each (groups, examples, positions, width), rounded for `numbers`."""

    numbers: Arithmetic
    a: jax.Array
    g: jax.Array


class Norms(NamedTuple):
    """For each example: a bound on the squared norm, and the norm if nothing cancelled."""

    squared: jax.Array
    size: jax.Array


class _Gram(NamedTuple):
    """An entry is off by at most `error` times its two positions' norms, plus `lost`."""

    products: jax.Array
    error: np.ndarray
    lost: np.ndarray


def norms(layers: Sequence[Operands]) -> list[Norms]:
    """Layers of one length are finished together, which takes far less time to compile."""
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
    """A square that underflows can still matter once the other factor multiplies it."""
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
    """`Norms` for each group apart."""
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
    allowance += arithmetic.whole(products.dtype).error(2 * positions) * abs(products)
    rows = lax.optimization_barrier((products + lax.stop_gradient(allowance)).sum(axis=3))
    return jnp.maximum(rows.sum(axis=2), 0), (a_lengths * g_lengths).sum(axis=(2, 3))

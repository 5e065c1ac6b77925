"""Per-example gradients held in whichever form makes their norms and their sum cheap.

Whatever bounds a contribution is computed in float32 or better at the highest matrix precision,
so neither half-precision layers nor TF32 can push an example past the clip norm.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

# Writing an entry of a gradient and reading it back takes as long as this many multiply-adds.
# The CPU's is measured. The other is reckoned from a GPU's ratio of arithmetic to bandwidth.
_CPU_ENTRY_COST, _ACCELERATOR_ENTRY_COST = 8, 32
# Inner products are summed in blocks of this length, which keeps their rounding error small.
_GRAM_BLOCK = 64
_OVER_EXAMPLES = (((0, 2), (0, 2)), ((1,), (1,)))

_exact_einsum = functools.partial(jnp.einsum, precision=jax.lax.Precision.HIGHEST)


class ExampleGrads(NamedTuple):
    """One parameter's gradients for a batch. An example of weight 0 adds 0, even if it is NaN."""

    squared_norms: jax.Array
    weighted_sum: Callable[[jax.Array], jax.Array]


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _settled(x: jax.Array) -> jax.Array:
    """XLA may skip a rounding to half precision for one reader and not for another, and the norm
    must be that of the very numbers that are summed."""
    return jax.lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x


def _per_example(weights: jax.Array, x: jax.Array) -> jax.Array:
    return weights.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))


def _kept(weights: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(_per_example(weights, x) > 0, x, 0)


def _scaled(weights: jax.Array, x: jax.Array) -> jax.Array:
    return _kept(weights, x) * _per_example(weights, x)


def _squares(x: jax.Array) -> jax.Array:
    rows = x.reshape(-1, x.shape[-1])  # with axes of length 1, a CPU takes ten times as long
    return jnp.sum(rows * rows, axis=1).reshape(x.shape[:-1])


def explicit(grads: jax.Array) -> ExampleGrads:
    """Gradients written out along a leading example axis."""
    grads = widen(_settled(grads))
    flat = grads.reshape(len(grads), -1)

    def weighted_sum(weights: jax.Array) -> jax.Array:
        total = _exact_einsum("b,bp->p", weights.astype(flat.dtype), _kept(weights, flat))
        return total.reshape(grads.shape[1:])

    return ExampleGrads(_squares(flat), weighted_sum)


def prefers_gram(positions: int, fan_in: int, fan_out: int) -> bool:
    """Both ways multiply inputs by cotangents once, so they differ in these two costs alone."""
    entry_cost = _CPU_ENTRY_COST if jax.default_backend() == "cpu" else _ACCELERATOR_ENTRY_COST
    gram_cost = positions**2 * (fan_in + fan_out)
    return positions == 1 or gram_cost < entry_cost * fan_in * fan_out


def outer_products(inputs: jax.Array, cotangents: jax.Array) -> ExampleGrads:
    """Gradients that are sums over positions of input times cotangent.

    Args:
      inputs: (examples, groups, positions, fan_in).
      cotangents: (examples, groups, positions, fan_out).

    Returns:
      Gradients of shape (groups, fan_in, fan_out).
    """
    if not prefers_gram(inputs.shape[2], inputs.shape[3], cotangents.shape[3]):
        # Any precision will do for a product whose result is what gets measured.
        a, g = widen(inputs), widen(cotangents)
        operands = (a, g) if jax.default_backend() == "cpu" else (inputs, cotangents)
        wide = jnp.result_type(a, g)
        return explicit(jnp.einsum("bgtk,bgto->bgko", *operands, preferred_element_type=wide))
    a, g = widen(_settled(inputs)), widen(_settled(cotangents))

    def weighted_sum(weights: jax.Array) -> jax.Array:
        kept, scaled = _kept(weights, a), _scaled(weights, g)
        # XLA copies the left operand to transpose it, so that should be the smaller one.
        if 8 * g.shape[3] <= a.shape[3]:
            product = jax.lax.dot_general(scaled, kept, _OVER_EXAMPLES, "highest")
            return jax.lax.optimization_barrier(product).swapaxes(1, 2)
        return jax.lax.dot_general(kept, scaled, _OVER_EXAMPLES, "highest")

    return ExampleGrads(_gram_squared_norms(a, g).sum(axis=1), weighted_sum)


def _gram(x: jax.Array) -> jax.Array:
    x = jnp.pad(x, [(0, 0)] * 3 + [(0, -x.shape[3] % _GRAM_BLOCK)])
    x = x.reshape(*x.shape[:3], -1, _GRAM_BLOCK)
    # Without the barrier XLA may fuse the blocks back into one long sum.
    return jax.lax.optimization_barrier(_exact_einsum("bgtnk,bgsnk->bgnts", x, x)).sum(axis=2)


def _gram_squared_norms(a: jax.Array, g: jax.Array) -> jax.Array:
    positions, fan_in, fan_out = a.shape[2], a.shape[3], g.shape[3]
    limits = jnp.finfo(jnp.result_type(a, g))
    # A square that underflows can still matter once the other factor multiplies it.
    a_lost, g_lost = fan_in * limits.tiny, fan_out * limits.tiny
    a_squares = _squares(a) + a_lost
    g_squares = _squares(g) + g_lost
    if positions == 1:
        return (a_squares * g_squares)[..., 0]

    estimate = jnp.maximum((_gram(a) * _gram(g)).sum(axis=-1).sum(axis=-1), 0)
    estimate += positions * (a_lost * g_squares + g_lost * a_squares).sum(axis=-1)
    # Positions can cancel, so rounding error scales with their uncancelled total.
    total = jnp.sum(jnp.sqrt(a_squares) * jnp.sqrt(g_squares), axis=-1)
    by_gram = estimate + 16 * limits.eps * total**2

    # Unrelated positions give total^2 = positions * estimate. Far past that, Gram loses its digits.
    cancels = (total**2 > 4 * positions * estimate).any(axis=1)

    def write_out_next(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        left, squares = loop
        i = left.argmax()
        norm = jnp.linalg.norm(_exact_einsum("gtk,gto->gko", a[i], g[i]), axis=(1, 2))
        # The allowance is the worst rounding of this product and of the weighted sum.
        bound = norm + (positions + 1) * limits.eps * total[i]
        return left.at[i].set(False), squares.at[i].set(bound**2)

    # Under `vmap` a `cond` would always take both branches; a loop still runs only as needed.
    # It has no derivative, which a gradient of the clipped sum would ask for.
    a, g, total, start = jax.lax.stop_gradient((a, g, total, by_gram))
    _, squares = jax.lax.while_loop(lambda loop: loop[0].any(), write_out_next, (cancels, start))
    return jnp.where(cancels[:, None], squares, by_gram)


def table_rows(rows: jax.Array, cotangents: jax.Array, num_rows: int) -> ExampleGrads:
    """Gradients of a lookup table; a row number outside the table is dropped.

    Args:
      rows: (examples, positions) row numbers.
      cotangents: (examples, positions, width).
      num_rows: the table's length.
    """
    positions = rows.shape[1]
    rows = jnp.where((rows >= 0) & (rows < num_rows), rows, num_rows)

    def merge_repeats(row: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        distinct, slot = jnp.unique(row, return_inverse=True, size=positions, fill_value=num_rows)
        merged = jax.ops.segment_sum(g, slot, positions)
        return distinct, jnp.where((distinct < num_rows)[:, None], merged, 0)

    rows, merged = jax.vmap(merge_repeats)(rows, widen(cotangents))

    def weighted_sum(weights: jax.Array) -> jax.Array:
        table = jnp.zeros((num_rows, merged.shape[2]), merged.dtype)
        return table.at[rows].add(_scaled(weights, merged), mode="drop")

    return ExampleGrads(_squares(merged.reshape(len(merged), -1)), weighted_sum)

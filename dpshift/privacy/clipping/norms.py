"""Bounds each example's gradient norm from its terms, and sums the gradients with weights.

A parameter's terms are first split into *regions* that share no entry, whose squared norms add up.
The bound covers rounding, in the norm and in the sum, however much an example's terms cancel.
docs/privacy.md derives the allowance.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpshift.privacy.clipping import gram
from dpshift.privacy.clipping import terms as algebra
from dpshift.privacy.clipping.gram import squares
from dpshift.privacy.clipping.terms import EXAMPLE, POSITION, Factor, Form, Term, contract, widen

_HIGHEST = lax.Precision.HIGHEST
_OVER_EXAMPLES = (((1, 2), (1, 2)), ((0,), (0,)))
_SMALL_SIZE = 4096

# Each example's clipping weight -> the weighted sum of each region
WeightedSums = Callable[[jax.Array], list[jax.Array]]


def split_into_regions(terms: Sequence[Term]) -> list[list[Term]]:
    """Groups a parameter's terms, so that no two groups touch the same entry.

    Each group is one term, or has a rule for the inner product of every pair of its terms. Terms
    for which there is no such rule are written out and added.
    """
    groups = collections.defaultdict(list)
    for term in algebra.joined(terms):
        groups[term.shape, term.moves].append(term)
    firsts = [group[0] for group in groups.values()]
    if not all(itertools.starmap(_are_apart, itertools.combinations(firsts, 2))):
        return [[_added(algebra.joined(terms), "its uses overlap in part")]]
    return [
        _in_order(group) if _can_stay_apart(group) else [_added_in_place(group)]
        for group in groups.values()
    ]


def _are_apart(first: Term, second: Term) -> bool:
    """Whether they are different slices of one array."""
    ways_back = [zip(t.moves[::-1], t.shapes()[::-1], strict=False) for t in (first, second)]
    for (one, whole), (other, other_whole) in zip(*ways_back, strict=False):
        if whole != other_whole:
            return False
        if one != other:
            return one.name == other.name == "pad" and any(
                a[0] >= length - b[1] or b[0] >= length - a[1]
                for a, b, length in zip(one.argument, other.argument, whole, strict=True)
            )
    return False


def _can_stay_apart(terms: Sequence[Term]) -> bool:
    """Whether there is a rule for the inner product of each pair, and it is worth using."""
    if any(map(algebra.is_best_written_out, terms)):
        return False
    return all(itertools.starmap(_has_inner_product, itertools.combinations(_in_order(terms), 2)))


def _in_order(terms: Sequence[Term]) -> list[Term]:
    order = (Form.OUTER, Form.LOOKUP, Form.SCALED, Form.EXPLICIT)
    return sorted(terms, key=lambda term: order.index(term.form))


def _has_inner_product(first: Term, second: Term) -> bool:
    if second.form is Form.OUTER or first.form is Form.LOOKUP:
        return False
    if second.form is Form.LOOKUP:
        return {f.spans for f in first.factors} == {f.spans for f in second.factors}
    coefficients = second.factors[0].spans
    return first.form is not Form.OUTER or any(coefficients <= f.spans for f in first.factors)


def _added(terms: Sequence[Term], reason: str) -> Term:
    term = algebra.total(terms, reason)
    if len(terms) == 1:
        return term
    # Added again for each reader, terms that cancel could round differently each time.
    (factor,) = term.factors
    return term._replace(factors=(factor._replace(array=lax.optimization_barrier(factor.array)),))


def _added_in_place(terms: Sequence[Term]) -> Term:
    is_cheap = any(term.route != "vmap" and algebra.is_best_written_out(term) for term in terms)
    reason = "" if is_cheap else "no rule joins its uses"
    return _added([term._replace(moves=()) for term in terms], reason)._replace(
        moves=terms[0].moves
    )


class Remeasure(NamedTuple):
    """A second, slower way to a norm that loses its digits when terms cancel.

    Attributes:
      floor: the squared norm below which it is used; far less than unrelated terms would give.
      squared_norm: writes out the gradient of the example with this number, for a tight bound.
    """

    floor: jax.Array
    squared_norm: Callable[[jax.Array], jax.Array]


class ExampleGrads(NamedTuple):
    """A batch's gradients in one region of a parameter.

    Attributes:
      squared_norms: a bound for each example.
      weighted_sum: sums the gradients with one weight each. Weight 0 adds 0, even for a NaN.
      remeasure: set if the region's terms can cancel.
    """

    squared_norms: jax.Array
    weighted_sum: Callable[[jax.Array], jax.Array]
    remeasure: Remeasure | None = None


def measure(regions: Sequence[Sequence[Term]], size: int) -> tuple[jax.Array, WeightedSums]:
    """Bounds the squared norm of each of `size` examples, over all `regions` together.

    Also returns a function that sums each region's gradients, given each example's weight.
    """
    small = [n for n, terms in enumerate(regions) if _is_small(terms[0])]
    outers = {n: _operands(ts[0]) for n, ts in enumerate(regions) if ts[0].form is Form.OUTER}
    found = dict(zip(outers, gram.norms(list(outers.values())), strict=True))

    def part(n: int, term: Term) -> _Part:
        if term.form is Form.OUTER:
            return _measure_outer(term, outers[n], found[n])
        return (_measure_lookup if term.form is Form.LOOKUP else _measure_entries)(term)

    grads = {
        n: _sum_of([part(n, term) for term in terms])
        for n, terms in enumerate(regions)
        if n not in small
    }
    # Biases and scales are many, and take far less time to compile as one.
    rows = [widen(gram.materialised(algebra.as_array(regions[n][0]))) for n in small]
    flat = [x.reshape(size, -1) for x in rows]
    together = [_sum_of([_measure_entries(Term.explicit(jnp.hstack(flat)))])] if small else []

    def weighted_sums(weights: jax.Array) -> list[jax.Array]:
        sums = {n: own.weighted_sum(weights) for n, own in grads.items()}
        for whole in together:
            parts = lax.split(whole.weighted_sum(weights).ravel(), [x.shape[1] for x in flat])
            for n, piece, x in zip(small, parts, rows, strict=True):
                sums[n] = regions[n][0].moved(piece.reshape(x.shape[1:]))
        return [sums[n] for n in range(len(regions))]

    return _squared_norms([*grads.values(), *together], size), weighted_sums


def _is_small(term: Term) -> bool:
    is_single = term.factors[0].array.dtype.itemsize <= 4
    return term.is_written_out and is_single and term.count(term.axes) <= _SMALL_SIZE


def _squared_norms(grads: Sequence[ExampleGrads], size: int) -> jax.Array:
    """Adds up the regions' squared norms. A loop remeasures the few examples whose terms cancel."""
    remeasures = [g.remeasure for g in grads if g.remeasure]
    plain = sum((g.squared_norms for g in grads if not g.remeasure), start=jnp.zeros(size))
    if not remeasures:
        return plain
    rest = sum(g.squared_norms for g in grads if g.remeasure)
    cancels = sum(remeasure.floor for remeasure in remeasures) > plain + rest

    def remeasure_next(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        left, found = loop
        i = left.argmax()
        squared = sum(remeasure.squared_norm(i) for remeasure in remeasures)
        # The loop has no derivative, which a gradient of the clipped sum would ask for.
        return left.at[i].set(False), found.at[i].set(lax.stop_gradient(squared))

    # Under `vmap` a `cond` would always take both branches; a loop still runs only as needed.
    start = (cancels, jnp.zeros_like(rest))
    _, found = lax.while_loop(lambda loop: loop[0].any(), remeasure_next, start)
    return plain + jnp.where(cancels, found, rest)


class _Part(NamedTuple):
    """One term, measured.

    Attributes:
      term: with the very numbers that were measured and will be summed.
      squared: its squared norm, with the allowance for that.
      size: its norm if nothing in it cancelled.
      addends: how many of one example's values meet in an entry of the sum.
      sum_error: the share of `size` by which rounding can move its sum.
    """

    term: Term
    squared: jax.Array
    size: jax.Array
    weighted_sum: Callable[[jax.Array], Factor]
    addends: int = 1
    sum_error: float = 0.0


def _sum_of(parts: Sequence[_Part]) -> ExampleGrads:
    """Combines one region's terms, with their inner products and the allowance for rounding."""
    first = parts[0]

    def weighted_sum(weights: jax.Array) -> jax.Array:
        shape = first.term.shape
        sums = [part.weighted_sum(weights).aligned(range(len(shape))) for part in parts]
        return first.term.moved(jnp.broadcast_to(functools.reduce(jnp.add, sums), shape))

    addends = sum(part.addends for part in parts)
    if addends == 1 and not first.sum_error:
        return ExampleGrads(first.squared, weighted_sum)

    exact = gram.full_precision(first.squared.dtype)
    sizes = lax.stop_gradient([part.size for part in parts])
    slack: Any = sum(
        size * (part.sum_error + (len(parts) > 1) * exact.error(len(parts) + 2))
        for part, size in zip(parts, sizes, strict=True)
    )
    squared = functools.reduce(jnp.add, (part.squared for part in parts))
    if len(parts) > 1:
        for i, j in itertools.combinations_with_replacement(range(len(parts)), 2):
            one, other = parts[i].term, parts[j].term
            if i != j:
                squared += 2 * _inner_product(one, other)
            if i != j or one.form is not Form.OUTER:  # which has its allowance already
                squared += 2 * exact.error(_roundings(one, other)) * sizes[i] * sizes[j]
        squared = jnp.maximum(squared, 0) + exact.error(len(parts) ** 2) * sum(sizes) ** 2
    squared += slack * (2 * jnp.sqrt(lax.stop_gradient(squared)) + slack)
    if addends == 1:
        return ExampleGrads(squared, weighted_sum)

    def squared_norm(i: jax.Array) -> jax.Array:
        (grad,) = algebra.total([_one_example(part.term, i) for part in parts]).factors
        rounding = exact.error(addends + len(parts) - 1) * sum(size[i] for size in sizes)
        return (jnp.sqrt(squares(grad.array.reshape(1, -1))[0]) + rounding + slack[i]) ** 2

    # Normalising a weight cancels much of most gradients, so several terms get a lower floor.
    floor = functools.reduce(jnp.add, sizes) ** 2 / ((4 if len(parts) == 1 else 16) * addends)
    return ExampleGrads(squared, weighted_sum, Remeasure(floor, squared_norm))


def _one_example(term: Term, i: jax.Array) -> Term:
    def pick(factor: Factor) -> Factor:
        if EXAMPLE not in factor.axes:
            return factor
        row = lax.dynamic_slice_in_dim(factor.array, i, 1, factor.axes.index(EXAMPLE))
        return factor._replace(array=row)

    return term._replace(factors=tuple(map(pick, term.factors)), moves=(), precision=_HIGHEST)


def _kept(weights: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    return jnp.where(weights.reshape(-1, *[1] * (x.ndim - 1 - axis)) > 0, x, 0)


def _scaled(weights: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    x = widen(_kept(weights, x, axis))
    return x * weights.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))


def _in_stages(factor: Factor, keep: Collection[int]) -> Factor:
    """Sums one axis at a time. Without the barriers XLA would make one long sum of them."""
    x, axes = factor
    for place in reversed(range(len(axes))):
        if axes[place] not in keep:
            x = lax.optimization_barrier(x.sum(axis=place))
    return Factor(x, tuple(axis for axis in axes if axis in keep))


def _measure_entries(term: Term) -> _Part:
    if term.form is Form.SCALED:
        return _measure_scaled(term)
    if not term.is_written_out:
        one = Factor(jnp.ones(()), ())
        return _measure_scaled(term._replace(form=Form.SCALED, factors=(*term.factors, one)))
    (factor,) = term.factors
    place = factor.axes.index(EXAMPLE)
    before, after = factor.axes[:place], factor.axes[place + 1 :]
    flat = widen(gram.materialised(factor.arranged(before, [EXAMPLE], after)))

    def weighted_sum(weights: jax.Array) -> Factor:
        kept = _kept(weights, flat, 1)
        kept, product = (kept, "b,gbp->gp") if before else (kept[0], "b,bp->p")
        total = jnp.einsum(product, weights.astype(flat.dtype), kept, precision=_HIGHEST)
        return term.factor(total, before + after)

    squared = squares(flat).sum(axis=0)
    return _Part(term, squared, jnp.sqrt(squared), weighted_sum)


def _measure_scaled(term: Term) -> _Part:
    coefficients, pattern = (
        Factor(lax.optimization_barrier(widen(array)), axes) for array, axes in term.factors
    )
    term = term._replace(factors=(coefficients, pattern))

    def weighted_sum(weights: jax.Array) -> Factor:
        place = coefficients.axes.index(EXAMPLE)
        total = _scaled(weights, coefficients.array, place).sum(axis=place)
        return Factor(total, coefficients.axes[:place] + coefficients.axes[place + 1 :]).times(
            pattern
        )

    # A square that underflows can still matter once the other factor multiplies it.
    tiny = jnp.finfo(pattern.array.dtype).tiny
    both = [Factor(array**2 + tiny, axes) for array, axes in term.factors]
    squared = _sum_of_products(term, *both)
    return _Part(term, squared, jnp.sqrt(squared), weighted_sum)


def _sum_of_products(term: Term, coefficients: Factor, pattern: Factor) -> jax.Array:
    repeats = term.count(term.axes - coefficients.spans - pattern.spans)
    shared = _in_stages(pattern, coefficients.spans)
    return float(repeats) * _in_stages(coefficients.times(shared), [EXAMPLE]).array


def _measure_lookup(term: Term) -> _Part:
    """Measures an embedding's term. Row numbers outside the table are dropped."""
    (axis,), rows, values = algebra.looked_up(term)
    num_rows, positions, others = term.shape[axis], rows.shape[1], term.sides()[2]
    rows = jnp.where((rows >= 0) & (rows < num_rows), rows, num_rows)

    def merge_repeats(row: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
        distinct, slot = jnp.unique(row, return_inverse=True, size=positions, fill_value=num_rows)
        merged = jax.ops.segment_sum(g, slot, positions)
        return distinct, jnp.where((distinct < num_rows)[:, None], merged, 0)

    rows, merged = jax.vmap(merge_repeats)(rows, values)

    def weighted_sum(weights: jax.Array) -> Factor:
        table = jnp.zeros((num_rows, merged.shape[2]), merged.dtype)
        table = table.at[rows].add(_scaled(weights, merged, 0), mode="drop")
        return term.factor(table, [axis, *others])

    factors = (
        Factor(rows[..., None], (EXAMPLE, POSITION, axis)),
        term.factor(merged, [EXAMPLE, POSITION, *others]),
    )
    squared = lax.optimization_barrier(squares(merged)).sum(axis=1)
    return _Part(term._replace(factors=factors), squared, jnp.sqrt(squared), weighted_sum)


def _operands(term: Term) -> gram.Operands:
    dtype = jnp.result_type(*(factor.array for factor in term.factors))
    numbers = gram.layer_arithmetic(dtype, term.precision)
    return gram.Operands(numbers, *(numbers.operand(x.astype(dtype)) for x in term.matrices()))


def _measure_outer(term: Term, operands: gram.Operands, found: gram.Norms) -> _Part:
    (groups, left, right), (numbers, a, g) = term.sides(), operands
    positions = a.shape[2]

    def weighted_sum(weights: jax.Array) -> Factor:
        kept, pieces = _kept(weights, a, 1), numbers.pieces(_scaled(weights, g, 1))
        # XLA copies the left operand to transpose it. The result may be the cheaper one to turn.
        if 8 * g.shape[3] <= a.shape[3] and g.shape[3] < 3 * a.shape[1] * positions:
            products = [numbers.dot(piece, kept, _OVER_EXAMPLES) for piece in pieces]
            total = lax.optimization_barrier(functools.reduce(jnp.add, products))
            return term.factor(total, [*groups, *right, *left])
        products = [numbers.dot(kept, piece, _OVER_EXAMPLES) for piece in pieces]
        return term.factor(functools.reduce(jnp.add, products), [*groups, *left, *right])

    factors = tuple(
        term.factor(x, [*groups, EXAMPLE, POSITION, *own]) for x, own in ((a, left), (g, right))
    )
    is_plain = positions == 1 and numbers.fraction_bits is None  # nothing can cancel
    sum_error = (
        0 if is_plain else numbers.error(positions) * (1 + numbers.scaling) + numbers.scaling
    )
    return _Part(term._replace(factors=factors), *found, weighted_sum, positions, sum_error)


def _roundings(first: Term, second: Term) -> int:
    """Counts the most roundings that any product goes through in two terms' inner product."""
    positions = sum(
        t.factors[0].length(POSITION) for t in (first, second) if POSITION in t.factors[0].axes
    )
    if second.form is Form.LOOKUP:
        return second.count(second.factors[1].spans) + positions + 4
    sides = first.sides() if first.form is Form.OUTER else [[axis] for axis in first.axes]
    return sum(map(first.count, sides)) + positions + 4


def _inner_product(first: Term, second: Term) -> jax.Array:
    """Returns the inner product of two measured terms, for each example."""
    if second.form is Form.LOOKUP:  # a tied table
        spans, rows, values = algebra.looked_up(second)
        by_row, by_width = sorted(first.factors, key=lambda factor: factor.spans != spans)
        picked = jnp.take_along_axis(
            by_row.arranged([EXAMPLE], [POSITION], spans), rows[:, None], axis=2, mode="clip"
        )
        others = widen(by_width.arranged([EXAMPLE], [POSITION], sorted(by_width.spans)))
        products = picked * jnp.einsum("btk,bsk->bts", others, values, precision=_HIGHEST)
        return _in_stages(Factor(products, (EXAMPLE, 0, 1)), [EXAMPLE]).array
    coefficients, pattern = second.factors
    if first.form is Form.SCALED:
        own, own_pattern = first.factors
        return _sum_of_products(first, own.times(coefficients), own_pattern.times(pattern))
    near, far = sorted(first.factors, key=lambda factor: not coefficients.spans <= factor.spans)
    across = contract([far, pattern], near.axes, _HIGHEST)
    return _in_stages(near.times(coefficients).times(across), [EXAMPLE]).array

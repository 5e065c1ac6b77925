"""A weight's per-example gradient in factored form, which is often far smaller than the weight.

The gradient is a sum of `Term`s, and a term is a product of `Factor`s. A dense layer's term, for
example, is its inputs times its output's gradients, summed over *positions*: the tokens, pixels or
repeated uses at which one example meets the weight. A factor's axes carry labels, so that no array
is transposed until a product reads it.
"""

import collections
import enum
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpshift import hardware

# Two labels for a factor's axes. A label from 0 up is that axis of the weight.
EXAMPLE, POSITION = -2, -1

# Writing an entry of a gradient and reading it back takes as long as this many multiply-adds.
# The CPU's is measured. The other is reckoned from tensor cores' ratio of arithmetic to bandwidth.
_CPU_ENTRY_COST, _ACCELERATOR_ENTRY_COST = 20, 512


def widen(x: jax.Array) -> jax.Array:
    """Casts to float32, unless the dtype is already wider."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


class Factor(NamedTuple):
    """An array with a label for each axis.

    It is constant along those of the weight's axes that it lacks, and lacks all of length 1.
    """

    array: jax.Array
    axes: tuple[int, ...]

    @classmethod
    def of(cls, array: jax.Array, axes: Iterable[int]) -> "Factor":
        """Labels an array's axes, and drops the weight's axes of length 1."""
        kept = [(a, n) for a, n in zip(axes, array.shape, strict=True) if a < 0 or n != 1]
        return cls(array.reshape([n for _, n in kept]), tuple(a for a, _ in kept))

    @classmethod
    def over_positions(cls, array: jax.Array, axes: Sequence[int]) -> "Factor":
        """As `of`, with exactly one position axis, which merges all that have that label."""
        factor = cls.of(array, axes)
        labels = list(dict.fromkeys([*factor.axes, POSITION]))
        return cls(factor.arranged(*([label] for label in labels)), tuple(labels))

    @property
    def spans(self) -> frozenset[int]:
        """The axes of the weight that it has."""
        return frozenset(axis for axis in self.axes if axis >= 0)

    def length(self, axis: int) -> int:
        """Returns the length of the axis with this label."""
        return self.array.shape[self.axes.index(axis)]

    def arranged(self, *groups: Iterable[int]) -> jax.Array:
        """Returns the array with one axis for each group of labels; of length 1 if it has none."""
        places = [[i for b in group for i, a in enumerate(self.axes) if a == b] for group in groups]
        sizes = [math.prod(self.array.shape[i] for i in group) for group in places]
        return self.array.transpose([i for group in places for i in group]).reshape(sizes)

    def aligned(self, axes: Iterable[int]) -> jax.Array:
        """Returns the array, ready to broadcast against one with these axes."""
        return self.arranged(*([axis] for axis in axes))

    def relabelled(self, labels: Mapping[int, int]) -> "Factor":
        """Renumbers the weight's axes by the mapping `labels`."""
        return Factor(self.array, tuple(labels[a] if a >= 0 else a for a in self.axes))

    def times(self, other: "Factor") -> "Factor":
        """Returns the elementwise product, with axes matched by label."""
        axes = tuple(dict.fromkeys(self.axes + other.axes))
        return Factor(widen(self.aligned(axes)) * other.aligned(axes), axes)

    def spread(self, axes: Iterable[int], shape: Sequence[int]) -> "Factor":
        """Repeats it along those of the weight's `axes` that it lacks."""
        new = [axis for axis in axes if axis not in self.axes and shape[axis] != 1]
        sizes = (*self.array.shape, *(shape[axis] for axis in new))
        return Factor(jnp.broadcast_to(self.aligned([*self.axes, *new]), sizes), (*self.axes, *new))


def contract(factors: Sequence[Factor], keep: Collection[int], precision: Any) -> Factor:
    """Multiplies the factors, and sums over every axis whose label is not in `keep`."""
    axes = tuple(sorted({axis for factor in factors for axis in factor.axes if axis in keep}))
    operands: list[Any] = []
    for factor in factors:
        operands += [widen(factor.array), [axis - EXAMPLE for axis in factor.axes]]
    return Factor(jnp.einsum(*operands, [a - EXAMPLE for a in axes], precision=precision), axes)


class Form(enum.Enum):
    """What a term's factors are."""

    EXPLICIT = "the gradient itself"
    OUTER = "two factors, whose product is summed over positions"
    LOOKUP = "row numbers, on an axis of length 1 labelled as the table's, and what each row gets"
    SCALED = "an example's coefficients, and a pattern that all examples share"


class Move(NamedTuple):
    """A reshape, transpose, reversal or zero padding, none of which changes a norm.

    `name` is the function of `jax.lax`, and `argument` its shape, axes or padding.
    """

    name: str
    argument: tuple[Any, ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.name == "pad":
            return lax.pad(x, jnp.zeros((), x.dtype), self.argument)
        return getattr(lax, self.name)(x, self.argument)

    def shape_after(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the shape that it gives to an array of this shape."""
        if self.name == "pad":
            pads = zip(shape, self.argument, strict=True)
            return tuple(low + n + (n - 1) * gap + high for n, (low, high, gap) in pads)
        if self.name == "transpose":
            return tuple(shape[axis] for axis in self.argument)
        return self.argument if self.name == "reshape" else shape


class Term(NamedTuple):
    """One addend of a weight's gradient, for all examples of a batch.

    Attributes:
      form: how the factors combine.
      factors: one for an explicit term, and otherwise two.
      shape: the shape of the array that the factors make for one example.
      moves: take that array to the weight's shape.
      route: the kind of layer that it came from, as `clipping_routes` reports it.
      precision: the matrix precision that this layer asked for.
      reason: why it was written out, if that is slow.
    """

    form: Form
    factors: tuple[Factor, ...]
    shape: tuple[int, ...]
    moves: tuple[Move, ...] = ()
    route: str = "vmap"
    precision: Any = None
    reason: str | None = None

    @classmethod
    def explicit(cls, grads: jax.Array, **origin: Any) -> "Term":
        """Makes a term from gradients with a leading example axis."""
        factor = Factor.of(grads, (EXAMPLE, *range(grads.ndim - 1)))
        return cls(Form.EXPLICIT, (factor,), grads.shape[1:], **origin)

    @property
    def axes(self) -> frozenset[int]:
        """The axes of `shape` that are longer than 1."""
        return frozenset(axis for axis, length in enumerate(self.shape) if length != 1)

    @property
    def is_written_out(self) -> bool:
        """Whether its one factor holds every entry of the gradient."""
        return self.form is Form.EXPLICIT and self.factors[0].spans == self.axes

    def shapes(self) -> list[tuple[int, ...]]:
        """Returns its shape before each move, and after the last."""
        return [
            *itertools.accumulate(self.moves, lambda s, m: m.shape_after(s), initial=self.shape)
        ]

    def moved(self, x: jax.Array) -> jax.Array:
        """Applies its moves to an array of its `shape`."""
        return functools.reduce(lambda x, move: move(x), self.moves, x)

    def sides(self) -> tuple[list[int], list[int], list[int]]:
        """Returns the axes that both factors have, those of the first alone, and the second's."""
        first, second = (factor.spans for factor in self.factors)
        return sorted(first & second), sorted(first - second), sorted(second - first)

    def matrices(self) -> tuple[jax.Array, jax.Array]:
        """Returns an outer product's factors, each as (groups, examples, positions, width)."""
        groups, *widths = self.sides()
        left, right = (
            factor.arranged(groups, [EXAMPLE], [POSITION], width)
            for factor, width in zip(self.factors, widths, strict=True)
        )
        return left, right

    def count(self, axes: Sequence[int] | frozenset[int]) -> int:
        """Returns the product of the lengths of these axes."""
        return math.prod(self.shape[axis] for axis in axes)

    def factor(self, array: jax.Array, axes: Sequence[int]) -> Factor:
        """Labels an array whose entries run over these axes in order."""
        sizes = [self.shape[axis] if axis >= 0 else self.factors[0].length(axis) for axis in axes]
        return Factor(array.reshape(sizes), tuple(axes))


def prefers_gram(positions: int, fan_in: int, fan_out: int) -> bool:
    """Whether Gram matrices give a layer's norm faster than writing its gradient out.

    Both ways multiply inputs by cotangents once, so only the two costs below differ.
    """
    entry_cost = _CPU_ENTRY_COST if hardware.is_cpu() else _ACCELERATOR_ENTRY_COST
    gram_cost = positions**2 * (fan_in + fan_out)
    return positions == 1 or gram_cost < entry_cost * fan_in * fan_out


def is_best_written_out(term: Term) -> bool:
    """Whether writing the term out is the fastest way to its norm anyway."""
    if term.form is not Form.OUTER:
        return term.is_written_out
    _, left, right = term.sides()
    return not prefers_gram(term.factors[0].length(POSITION), term.count(left), term.count(right))


def written_out(term: Term) -> Term:
    """Multiplies a term's factors out. Any precision is safe, as the result is what is measured."""
    if term.form is Form.OUTER:
        groups, left, right = term.sides()
        a, g = term.matrices()
        wide = jnp.result_type(a, g, jnp.float32)
        a, g = (widen(a), widen(g)) if hardware.is_cpu() else (a, g)
        product = jnp.einsum(
            "gbtk,gbto->gbko", a, g, precision=term.precision, preferred_element_type=wide
        )
        whole = term.factor(product, [*groups, EXAMPLE, *left, *right])
    elif term.form is Form.LOOKUP:
        (axis,), rows, values = looked_up(term)
        add_up = functools.partial(jax.ops.segment_sum, num_segments=term.shape[axis])
        whole = term.factor(jax.vmap(add_up)(values, rows), [EXAMPLE, axis, *term.sides()[2]])
    else:
        whole = functools.reduce(Factor.times, term.factors)
    return term._replace(form=Form.EXPLICIT, factors=(whole.spread(sorted(term.axes), term.shape),))


def looked_up(term: Term) -> tuple[frozenset[int], jax.Array, jax.Array]:
    """Returns a lookup's table axis, its row numbers (examples, positions), and their values."""
    rows, values = term.factors
    return (
        rows.spans,
        rows.arranged([EXAMPLE], [POSITION, *rows.spans]),
        widen(values.arranged([EXAMPLE], [POSITION], sorted(values.spans))),
    )


def total(terms: Sequence[Term], reason: str | None = None) -> Term:
    """Writes terms out and adds them. `reason` is recorded if any of them had a faster way."""
    if any(t.route != "vmap" and not is_best_written_out(t) for t in terms) and reason:
        terms = [terms[0]._replace(reason=terms[0].reason or reason), *terms[1:]]
    if len(terms) == 1 and not terms[0].moves:
        return written_out(terms[0])
    grads = [widen(jax.vmap(term.moved)(as_array(written_out(term)))) for term in terms]
    return Term.explicit(functools.reduce(jnp.add, grads), **origin(terms))


def as_array(term: Term) -> jax.Array:
    """Returns a written-out term as an array with a leading example axis."""
    return term.factors[0].aligned([EXAMPLE, *range(len(term.shape))])


def origin(terms: Sequence[Term]) -> dict[str, Any]:
    """Returns the `route`, `precision` and `reason` for a term that is the sum of these."""
    order = ("embedding", "convolution", "dense", "vmap")
    precisions = [term.precision for term in terms if term.precision is not None]
    return {
        "route": min((term.route for term in terms), key=order.index, default="vmap"),
        "precision": precisions[0] if precisions else None,
        "reason": next(filter(None, (term.reason for term in terms)), None),
    }


def joined(terms: Sequence[Term]) -> list[Term]:
    """Merges terms of the same form and shape. A layer's several uses become more positions."""
    alike = collections.defaultdict(list)
    for term in terms:
        if term.form is Form.OUTER:  # the same weight may also be used transposed
            term = term._replace(factors=tuple(sorted(term.factors, key=lambda f: sorted(f.spans))))
        pattern = id(term.factors[1].array) if term.form is Form.SCALED else None
        spans = tuple(f.spans if EXAMPLE in f.axes else f.axes for f in term.factors)
        alike[term.form, term.shape, term.moves, spans, pattern].append(term)
    return [group[0] if len(group) == 1 else _join(group) for group in alike.values()]


def _join(terms: Sequence[Term]) -> Term:
    def join(factors: Sequence[Factor]) -> Factor:
        axes = factors[0].axes
        if EXAMPLE not in axes:
            return factors[0]
        if POSITION not in axes:
            return Factor(
                functools.reduce(jnp.add, (widen(f.aligned(axes)) for f in factors)), axes
            )
        axes = (EXAMPLE, POSITION, *(axis for axis in axes if axis >= 0))
        return Factor(jnp.concatenate([f.aligned(axes) for f in factors], axis=1), axes)

    factors = tuple(map(join, zip(*(term.factors for term in terms), strict=True)))
    return terms[0]._replace(factors=factors, **origin(terms))

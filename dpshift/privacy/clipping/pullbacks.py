"""Takes the gradient of a computed weight back to the parameters that it was made from.

A layer's weight may be a transpose, a slice, a normalisation or a LoRA product of parameters. Each
op on the way has a rule that keeps a term in factors where it can. Where it cannot, it returns
None. The term is then written out and goes through the op's own derivative, which is always right.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpshift.privacy.clipping import layers
from dpshift.privacy.clipping import terms as algebra
from dpshift.privacy.clipping.graph import Graph, Op
from dpshift.privacy.clipping.terms import (
    EXAMPLE,
    POSITION,
    Factor,
    Form,
    Move,
    Term,
    contract,
    widen,
)


class WeightValues:
    """Computes, on demand and outside all loops, the values of a graph that no example affects.

    The rules below read them. The loss itself still makes its weights where the user's code does.

    Args:
      graph: the traced loss.
      inputs: each parameter's array, by its number in the graph.
    """

    def __init__(self, graph: Graph, inputs: Mapping[int, Any]) -> None:
        self.graph = graph
        self._values = dict(inputs)
        self._stacks: dict[int, int] = {}
        self._factors: dict[int, Factor] = {}

    def stacked(self, value: int) -> int:
        """Returns a value that holds this one at every step of the scans in which it changes."""
        graph = self.graph
        if not graph.loops[value]:
            return value
        if value in graph.sliced:
            return self.stacked(graph.sliced[value])
        if value not in self._stacks:
            op = graph.makers[value]
            function = self._static_slices(op) or self._at_every_step(op)
            _, outputs = graph.trace(function, *map(self.stacked, op.inputs))
            self._stacks.update(zip(op.outputs, outputs, strict=True))
        return self._stacks[value]

    def _at_every_step(self, op: Op) -> Callable[..., Any]:
        def function(*operands: Any) -> list[Any]:
            return op(*operands)

        for loop in reversed(self.graph.loops[op.outputs[0]]):
            axes = tuple(0 if loop in self.graph.loops[value] else None for value in op.inputs)
            function = jax.vmap(function, axes)
        return function

    def _static_slices(self, op: Op) -> Callable[..., Any] | None:
        """Stacks `stack[i]` over a loop's counter by slices, where `vmap` would make a gather."""
        loops = self.graph.loops[op.outputs[0]]
        if op.name != "dynamic_slice" or self.graph.loops[op.inputs[0]] or len(loops) > 1:
            return None
        if (starts := self.slice_starts(op)) is None:
            return None
        sizes, length = op.output_shape, loops[0].length
        in_order = np.array_equal(starts[:, 0], range(length))
        if in_order and sizes[0] == 1 and op.input_shape(0) == (length, *sizes[1:]):
            return lambda stack, *_: [stack[:, None]]
        return lambda stack, *_: [jnp.stack([lax.slice(stack, s, s + sizes) for s in starts])]

    def slice_starts(self, op: Op) -> np.ndarray | None:
        """Returns where a `dynamic_slice` begins, or None unless that is known when tracing."""
        indices = [self.stacked(index) for index in op.inputs[1:]]
        sources = [s for index in indices for s in self._ancestors(index, {})]
        given = [self.graph.constants.get(s) for s in sources if s not in self.graph.makers]
        if not indices or any(x is None or isinstance(x, jax.core.Tracer) for x in given):
            return None
        with jax.ensure_compile_time_eval():
            starts = np.stack(np.broadcast_arrays(*(self._compute(i, {}) for i in indices)), -1)
        return np.clip(starts, 0, np.subtract(op.input_shape(0), op.output_shape))

    def __getitem__(self, value: int) -> jax.Array:
        return jnp.asarray(self._compute(value, self._values))

    def factor(self, value: int) -> Factor:
        """Returns a value as a factor: the same object each time, so that `joined` can match it."""
        if value not in self._factors:
            self._factors[value] = Factor.of(widen(self[value]), range(self[value].ndim))
        return self._factors[value]

    def _ancestors(self, value: int, known: Mapping[int, Any]) -> list[int]:
        found, waiting = set(), [value]
        while waiting:
            if (latest := waiting.pop()) not in found and latest not in known:
                found.add(latest)
                waiting += self.graph.makers[latest].inputs if latest in self.graph.makers else ()
        return sorted(found)

    def _compute(self, value: int, known: dict[int, Any]) -> Any:
        for needed in self._ancestors(value, known):
            if needed in self.graph.constants:
                known[needed] = self.graph.constants[needed]
            elif needed not in known:
                op = self.graph.makers[needed]
                known.update(zip(op.outputs, op(*(known[i] for i in op.inputs)), strict=True))
        return known[value]


# (the op, an operand's place, a term of the op's output, the weights) -> that operand's term
Rule = Callable[[Op, int, Term, WeightValues], Term | None]


def to_parameters(
    weights: WeightValues, found: Sequence[tuple[int, Term]]
) -> dict[int, list[Term]]:
    """Takes each (weight, term) pair back through the graph, and returns each parameter's terms."""
    pending = collections.defaultdict(list)
    for value, term in found:
        pending[weights.stacked(value)].append(term)
    makers = weights.graph.makers
    for value in sorted(makers, reverse=True):
        if value in pending:
            op = makers[value]
            outputs = [algebra.joined(pending.pop(output, [])) for output in op.outputs]
            for place, term in _through(op, outputs, weights):
                pending[op.inputs[place]].append(term)
    return pending


def _through(op: Op, outputs: list[list[Term]], weights: WeightValues) -> list[tuple[int, Term]]:
    graph = weights.graph
    places = [p for p, i in enumerate(op.inputs) if i in graph.learned and graph.types[i].size]
    if op.name in ("split", "unstack"):
        return [(0, _from_part(op, n, t)) for n, terms in enumerate(outputs) for t in terms]
    if op.name in _ELEMENTWISE and any(op.input_shape(p) != op.output_shape for p in places):
        # A learned scale or mean reads the whole gradient, so it is written out once for all.
        outputs = [[_at_its_cheapest(term) for term in outputs[0]]]
    rule, passed = _RULES.get(op.name), []
    if rule and len(outputs) == 1:
        left = []
        for term in outputs[0]:
            results = [(p, result) for p in places if (result := rule(op, p, term, weights))]
            if len(results) == len(places):
                passed += results
            else:
                left.append(term)
        outputs = [left]
    return passed + (_by_derivative(op, places, outputs, weights) if any(outputs) else [])


def _at_its_cheapest(term: Term) -> Term:
    return algebra.total([term]) if algebra.is_best_written_out(term) else term


def _by_derivative(
    op: Op, places: list[int], outputs: list[list[Term]], weights: WeightValues
) -> list[tuple[int, Term]]:
    reason = f"it goes through `{op.name}` on its way to a layer"
    totals = {n: algebra.total(terms, reason) for n, terms in enumerate(outputs) if terms}
    operands = [weights[value] for value in op.inputs]

    def function(*learned: jax.Array) -> list[jax.Array]:
        given = dict(zip(places, learned, strict=True))
        results = op(*(given.get(place, x) for place, x in enumerate(operands)))
        return [widen(results[number]) for number in totals]

    results, backward = jax.vjp(function, *(operands[place] for place in places))
    cotangents = [
        algebra.as_array(term).astype(result.dtype)
        for term, result in zip(totals.values(), results, strict=True)
    ]
    origin, size = algebra.origin(list(totals.values())), sum(result.size for result in results)
    spreading = origin | {"reason": origin["reason"] or f"it is read by `{op.name}`"}
    return [
        (place, Term.explicit(grads, **(spreading if operands[place].size > size else origin)))
        for place, grads in zip(places, jax.vmap(backward)(cotangents), strict=True)
    ]


def _with_move(term: Term, name: str, argument: Sequence[Any]) -> Term:
    return term._replace(moves=(*term.moves, Move(name, tuple(argument))))


def _relabelled(term: Term, labels: dict[int, int], shape: Sequence[int]) -> Term:
    factors = tuple(factor.relabelled(labels) for factor in term.factors)
    return term._replace(factors=factors, shape=tuple(shape))


def _transposed(op: Op, place: int, term: Term, weights: WeightValues) -> Term:
    order = op.params["permutation"]
    if term.moves:
        return _with_move(term, "transpose", np.argsort(order).tolist())
    return _relabelled(term, dict(enumerate(order)), op.input_shape(0))


def _runs(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same entries before and after a reshape."""
    ends = [list(itertools.accumulate(shape, np.multiply)) for shape in (old, new)]
    cuts = sorted({1, *ends[0]} & {1, *ends[1]})

    def between(side: int, low: int, high: int) -> list[int]:
        shape = (old, new)[side]
        return [a for a, end in enumerate(ends[side]) if low < end <= high and shape[a] != 1]

    return [(between(0, *cut), between(1, *cut)) for cut in itertools.pairwise(cuts)]


def _reshaped(term: Term, shape: tuple[int, ...]) -> Term:
    if term.moves:
        return _with_move(term, "reshape", shape)
    runs = _runs(term.shape, shape)
    simple = {old[0]: new[0] for old, new in runs if len(old) == len(new) == 1}
    factors = []
    for number, factor in enumerate(term.factors):
        own = [(old, new) for old, new in runs if factor.spans.intersection(old)]
        if factor.spans <= simple.keys():
            factors.append(factor.relabelled(simple))
        elif _is_rows(term, number) or not all(factor.spans.issuperset(old) for old, _ in own):
            return _with_move(term, "reshape", shape)
        else:
            leading = [axis for axis in factor.axes if axis < 0]
            axes = [axis for _, new in own for axis in new]
            sizes = [*map(factor.length, leading), *(shape[axis] for axis in axes)]
            array = factor.aligned([*leading, *sorted(factor.spans)]).reshape(sizes)
            factors.append(Factor(array, (*leading, *axes)))
    return term._replace(factors=tuple(factors), shape=shape)


def _is_rows(term: Term, number: int) -> bool:
    return term.form is Form.LOOKUP and number == 0


def _reshape(op: Op, place: int, term: Term, weights: WeightValues) -> Term | None:
    is_plain = len(op.inputs) == 1 and op.params.get("dimensions") is None
    return _reshaped(term, op.input_shape(0)) if is_plain or op.name == "squeeze" else None


def _padded(term: Term, whole: Sequence[int], starts: Any, part: Any, strides: Any = None) -> Term:
    """The gradient of an array, from that of a slice of it."""
    gaps = np.subtract(strides or 1, np.ones(len(whole), int))
    after = np.subtract(whole, starts) - part - np.subtract(part, 1) * gaps
    padding = [tuple(map(int, sides)) for sides in zip(starts, after, gaps, strict=True)]
    return _with_move(term, "pad", padding) if np.any(padding) else term


def _slice(op: Op, place: int, term: Term, weights: WeightValues) -> Term | None:
    starts = op.params["start_indices"] if op.name == "slice" else weights.slice_starts(op)
    if starts is None:
        return None
    return _padded(term, op.input_shape(0), starts, op.output_shape, op.params.get("strides"))


def _from_part(op: Op, number: int, term: Term) -> Term:
    """The rule for `split` and `unstack`: pads the term of output `number` to the whole."""
    whole, axis = op.input_shape(0), op.params["axis"]
    lengths = op.params.get("sizes") or [1] * whole[axis]
    part = (*whole[:axis], int(lengths[number]), *whole[axis + 1 :])
    starts = [sum(lengths[:number]) * (a == axis) for a in range(len(whole))]
    return _padded(term if op.name == "split" else _reshaped(term, part), whole, starts, part)


def _to_part(op: Op, place: int, term: Term, weights: WeightValues) -> Term | None:
    """The rule for `concatenate` and `stack`: cuts one operand's part out of the term."""
    if term.moves:
        return None
    axis = op.params["axis" if op.name == "stack" else "dimension"]
    lengths = [1 if op.name == "stack" else op.input_shape(p)[axis] for p in range(len(op.inputs))]
    start, length = sum(lengths[:place]), lengths[place]

    def cut(number: int, factor: Factor) -> Factor:
        if axis not in factor.axes:
            return factor
        if _is_rows(term, number):  # rows that now fall outside the table are dropped
            return factor._replace(array=factor.array - start)
        part = lax.slice_in_dim(factor.array, start, start + length, axis=factor.axes.index(axis))
        return Factor.of(part, factor.axes)

    if term.form is Form.LOOKUP and axis in term.factors[0].axes and length == 1:
        return None
    factors = tuple(itertools.starmap(cut, enumerate(term.factors)))
    shape = (*term.shape[:axis], length, *term.shape[axis + 1 :])
    return _reshaped(term._replace(factors=factors, shape=shape), op.input_shape(place))


def _reduce_sum(op: Op, place: int, term: Term, weights: WeightValues) -> Term | None:
    if term.moves:
        return None
    shape, summed = op.input_shape(0), op.params["axes"]
    kept = [axis for axis in range(len(shape)) if axis not in summed]
    term = _relabelled(term, dict(enumerate(kept)), shape)
    if term.form in (Form.OUTER, Form.LOOKUP):
        return term._replace(factors=(term.factors[0], term.factors[1].spread(summed, shape)))
    return term


def _times(term: Term, by: Factor) -> Term | None:
    if term.moves and by.spans:
        return None
    fitting = [
        number
        for number, factor in enumerate(term.factors)
        if by.spans <= factor.spans and EXAMPLE in factor.axes and not _is_rows(term, number)
    ]
    factors = list(term.factors)
    if fitting:
        number = min(fitting, key=lambda n: factors[n].array.size)
        factors[number] = factors[number].times(by)
    elif term.form is Form.SCALED:
        factors[1] = factors[1].times(by)
    elif term.form is Form.EXPLICIT:
        return term._replace(form=Form.SCALED, factors=(factors[0], by))
    else:
        return None
    return term._replace(factors=tuple(factors))


def _times_all(term: Term, by: Sequence[Factor]) -> Term | None:
    for factor in by:
        if (scaled := _times(term, factor)) is None:
            return None
        term = scaled
    return term


def _to_operand(term: Term, shape: tuple[int, ...], by: Sequence[Factor] = ()) -> Term | None:
    """The term times `by`, summed over the axes along which an operand of `shape` was repeated."""
    if math.prod(shape) == math.prod(term.shapes()[-1]):
        scaled = _times_all(term, by)
        return scaled and (scaled if shape == term.shapes()[-1] else _reshaped(scaled, shape))
    if term.form is Form.LOOKUP or term.moves:
        return None
    kept = {axis for axis, length in enumerate(shape) if length != 1}
    if term.form is Form.OUTER and all(kept.intersection(own) for own in term.sides()[1:]):
        scaled = _times_all(term, by)
        return scaled and _summed_outer(scaled, shape, term.axes - kept)
    factors = [*term.factors, *by]
    if repeats := term.axes.difference(kept, *(factor.spans for factor in factors)):
        factors.append(_number(term.count(repeats)))
    whole = contract(factors, {EXAMPLE, *kept}, term.precision)
    return Term(Form.EXPLICIT, (whole,), shape, precision=term.precision, reason=term.reason)


def _summed_outer(term: Term, shape: tuple[int, ...], summed: frozenset[int]) -> Term:
    """Where both factors have a summed axis, its entries become more positions."""
    shared = sorted(summed.intersection(term.sides()[0]))

    def summed_factor(factor: Factor) -> Factor:
        factor = contract([factor], {*factor.axes} - summed | {*shared}, term.precision)
        own = sorted(factor.spans - summed)
        array = factor.arranged([EXAMPLE], [POSITION, *shared], *([axis] for axis in own))
        return Factor(array, (EXAMPLE, POSITION, *own))

    return term._replace(factors=tuple(map(summed_factor, term.factors)), shape=shape)


def _broadcast(op: Op, place: int, term: Term, weights: WeightValues) -> Term | None:
    lengths = dict(zip(op.params["broadcast_dimensions"], op.input_shape(0), strict=True))
    summed = _to_operand(term, tuple(lengths.get(a, 1) for a in range(len(op.output_shape))))
    return summed and _reshaped(summed, op.input_shape(0))


def _elementwise(op: Op, place: int, term: Term, weights: WeightValues) -> Term | None:
    def operand(place: int) -> Factor:
        return weights.factor(op.inputs[place])

    return _to_operand(term, op.input_shape(place), _ELEMENTWISE[op.name](op, place, operand))


def _number(value: float) -> Factor:
    return Factor(jnp.float32(value), ())


def _power(x: Factor, exponent: int) -> Factor:
    return x if exponent == 1 else x._replace(array=x.array**exponent)


# The factors of each op's derivative with respect to one operand.
_ELEMENTWISE: dict[str, Callable[[Op, int, Callable[[int], Factor]], list[Factor]]] = {
    "add": lambda op, place, x: [],
    "add_any": lambda op, place, x: [],
    "sub": lambda op, place, x: [_number(-1)] * place,
    "neg": lambda op, place, x: [_number(-1)],
    "mul": lambda op, place, x: [x(1 - place)],
    "div": lambda op, p, x: [_number(-1), _power(x(1), -2), x(0)] if p else [_power(x(1), -1)],
    "square": lambda op, place, x: [_number(2), x(0)],
    "integer_pow": lambda op, place, x: (
        [_number(op.params["y"]), _power(x(0), op.params["y"] - 1 if op.params["y"] else 0)]
    ),
}


def _as_layer(op: Op, place: int, term: Term, weights: WeightValues) -> Term | None:
    """An op between weights is still a layer, whose input is the same for all examples."""
    layer = layers.layer_of(op, place, is_stacked=False)
    if layer is None or term.form is not Form.EXPLICIT:
        return None
    cotangents = algebra.as_array(algebra.total([term]))
    _, kept = layer.forward(op, place, [weights[value] for value in op.inputs])
    inputs = jnp.broadcast_to(kept, (len(cotangents), *kept.shape))
    return layer.term(op, place, layers.LayerBatch(inputs, cotangents, (EXAMPLE,)))


def _with_padded_factors(term: Term) -> Term:
    """Puts an outer product's padding into its factors, if it has no other moves."""
    is_padded = term.form is Form.OUTER and {move.name for move in term.moves} == {"pad"}
    if not is_padded:
        return term
    shape, spans = term.shapes()[-1], term.factors[0].spans | term.factors[1].spans
    if any(length != 1 and axis not in spans for axis, length in enumerate(shape)):
        return term

    def padded(factor: Factor, move: Move) -> Factor:
        own = tuple(move.argument[axis] if axis >= 0 else (0, 0, 0) for axis in factor.axes)
        return Factor(Move("pad", own)(factor.array), factor.axes)

    factors = tuple(functools.reduce(padded, term.moves, factor) for factor in term.factors)
    return term._replace(factors=factors, shape=shape, moves=())


def _product(op: Op, place: int, term: Term, weights: WeightValues) -> Term | None:
    """Multiplies one factor by the other operand, as for LoRA, and never forms the matrix."""
    term = _with_padded_factors(term)  # that of a slice, such as the queries of a fused weight
    if term.form is not Form.OUTER or term.moves:
        return _as_layer(op, place, term, weights)
    shape = op.input_shape(place)
    # The other operand's free axes are summed away. They get labels past this operand's axes.
    other, output = layers.product_labels(op, place, itertools.count(len(shape)))
    factors = [factor.relabelled(dict(enumerate(output))) for factor in term.factors]
    touched = [n for n, f in enumerate(factors) if max(f.spans, default=0) >= len(shape)]
    if len(touched) > 1:
        return None
    number = touched[0] if touched else 1
    operand = Factor.of(weights[op.inputs[1 - place]], other)
    kept = {EXAMPLE, POSITION, *range(len(shape))}
    factors[number] = contract([factors[number], operand], kept, term.precision)
    return term._replace(factors=tuple(factors), shape=shape)


_RULES: dict[str, Rule] = {
    # The sum stays in float32, so casts are not retraced.
    **dict.fromkeys(
        ("convert_element_type", "copy", "name", "sharding_constraint"),
        lambda op, place, term, weights: term,
    ),
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("slice", "dynamic_slice"), _slice),
    **dict.fromkeys(("concatenate", "stack"), _to_part),
    **dict.fromkeys(("gather", "conv_general_dilated"), _as_layer),
    "transpose": _transposed,
    "rev": lambda op, place, term, weights: _with_move(term, "rev", op.params["dimensions"]),
    "broadcast_in_dim": _broadcast,
    "reduce_sum": _reduce_sum,
    "dot_general": _product,
}

"""The layers whose per-example gradient follows from their input and their output's gradient."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from dpshift.privacy.clipping import patches, terms
from dpshift.privacy.clipping.graph import Op
from dpshift.privacy.clipping.terms import POSITION, Factor, Form, Move, Term


class LayerBatch(NamedTuple):
    """What a layer's per-example gradients are made from, for all examples of a batch.

    Attributes:
      inputs: what the layer kept of its inputs.
      cotangents: the gradients of its output.
      leading: the labels of the axes before the op's own: the example's, then one for each scan.
        A scan's steps are positions if they share a weight, and else axes of a stack of weights.
    """

    inputs: jax.Array
    cotangents: jax.Array
    leading: tuple[int, ...]

    @property
    def stack(self) -> tuple[int, ...]:
        """The lengths of the axes along which a scan's weights are stacked."""
        return tuple(n for a, n in zip(self.leading, self.inputs.shape, strict=False) if a >= 0)

    def factor(self, array: jax.Array, axes: Sequence[int]) -> Factor:
        """Makes a factor, given labels for the op's own axes: positions, or axes of one weight."""
        own = [axis + len(self.stack) if axis >= 0 else axis for axis in axes]
        return Factor.over_positions(array, (*self.leading, *own))

    def shaped(self, array: jax.Array, *shape: int) -> jax.Array:
        """Reshapes the op's own axes, and keeps the leading ones."""
        return array.reshape(*array.shape[: len(self.leading)], *shape)


def _with_other_operand(op: Op, place: int, operands: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    return op(*operands)[0], jnp.asarray(operands[1 - place])


class Layer(NamedTuple):
    """The rules for one kind of layer. Each takes the op and which operand is the weight.

    Attributes:
      term: gives the weight's per-example gradient.
      held: estimates how many values that needs for one example, beside its activations.
      forward: gives the op's output, and what `term` needs of its input.
    """

    term: Callable[[Op, int, LayerBatch], Term]
    held: Callable[[Op, int], int]
    forward: Callable[[Op, int, Sequence[Any]], tuple[jax.Array, jax.Array]] = _with_other_operand


def product_labels(op: Op, place: int, free: Iterator[int]) -> tuple[list[int], list[int]]:
    """Labels the axes of a product's other operand, and of its output, with one operand's axes.

    The axes that the other operand alone gives to the output take their labels from `free`.
    """
    contracted, batched = op.params["dimension_numbers"]
    paired = [(*batched[side], *contracted[side]) for side in (0, 1)]
    partners = dict(zip(paired[1 - place], paired[place], strict=True))
    ranks = [len(op.input_shape(side)) for side in (0, 1)]
    other = [partners[axis] if axis in partners else next(free) for axis in range(ranks[1 - place])]
    labels = {place: list(range(ranks[place])), 1 - place: other}
    # A product's axes are the batched ones, then the left operand's free ones, then the right's.
    rest = [labels[side][a] for side in (0, 1) for a in range(ranks[side]) if a not in paired[side]]
    return other, [*batched[place], *rest]


def _dense(op: Op, place: int, batch: LayerBatch) -> Term:
    other, output = product_labels(op, place, itertools.repeat(POSITION))
    factors = batch.factor(batch.inputs, other), batch.factor(batch.cotangents, output)
    shape = (*batch.stack, *op.input_shape(place))
    return Term(Form.OUTER, factors, shape, route="dense", precision=op.params["precision"])


def _held_by_outer(op: Op, fan_in: int, fan_out: int) -> int:
    positions = math.prod(op.output_shape) // fan_out
    is_gram = terms.prefers_gram(positions, fan_in, fan_out)
    return positions * fan_in + (2 * positions**2 if is_gram else fan_in * fan_out)


def _held_by_dense(op: Op, place: int) -> int:
    shape = op.input_shape(place)
    fan_in = math.prod(shape[axis] for axis in op.params["dimension_numbers"][0][place])
    return _held_by_outer(op, fan_in, math.prod(shape) // fan_in)


def _convolution(op: Op, place: int, batch: LayerBatch) -> Term:
    _, (outputs, inputs, *window), _ = op.params["dimension_numbers"]
    kernel, groups = op.input_shape(place), op.params["feature_group_count"]
    taps = dict(zip(window, patches.taps(op), strict=True))
    live = [len(taps[axis]) if axis in taps else length for axis, length in enumerate(kernel)]
    shifted, seen = (window[:1], window[1:]) if patches.shifts_cotangents(op) else ([], window)

    def in_groups(x: jax.Array, axes: Sequence[int], channels: int) -> Factor:
        """With several groups the kernel's output axis is two: the group, then the channel."""
        width = kernel[outputs] // groups if channels == outputs else kernel[inputs]
        x = batch.shaped(x, -1, *(live[axis] for axis in axes), groups, width)
        if groups == 1:
            return batch.factor(x, [POSITION, *axes, outputs, channels])
        *own, last = (axis + (axis >= outputs) for axis in (*axes, channels))
        return batch.factor(x, [POSITION, *own, outputs, last])

    cotangents = patches.beside_patches(op, batch.cotangents)
    factors = in_groups(batch.inputs, seen, inputs), in_groups(cotangents, shifted, outputs)
    shape, moves = (*batch.stack, *live), []
    if groups > 1:
        moves.append(Move("reshape", shape))
        split = len(batch.stack) + outputs
        shape = (*shape[:split], groups, shape[split] // groups, *shape[split + 1 :])
    if tuple(live) != kernel:
        spans = [taps.get(axis, range(length)) for axis, length in enumerate(kernel)]
        idle = [(span.start, n - span.stop, 0) for span, n in zip(spans, kernel, strict=True)]
        moves.append(Move("pad", (*[(0, 0, 0)] * len(batch.stack), *idle)))
    return Term(Form.OUTER, factors, shape, tuple(moves), "convolution", op.params["precision"])


def _held_by_convolution(op: Op, place: int) -> int:
    fan_out, channels = (op.input_shape(place)[a] for a in op.params["dimension_numbers"][1][:2])
    return _held_by_outer(op, channels * math.prod(map(len, patches.taps(op))), fan_out)


def _is_row_lookup(op: Op) -> bool:
    table = op.input_shape(0)
    if not table or table[0] == 1 or tuple(op.params["slice_sizes"]) != (1, *table[1:]):
        return False
    if op.name == "dynamic_slice":
        return True
    numbers, first_offset = op.params["dimension_numbers"], len(op.input_shape(1)) - 1
    return (
        numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and not numbers.operand_batching_dims
        and numbers.offset_dims == tuple(range(first_offset, first_offset + len(table) - 1))
    )


def _embedding(op: Op, place: int, batch: LayerBatch) -> Term:
    shape = op.input_shape(place)
    rows = batch.shaped(batch.inputs, -1).astype(int)
    if op.name == "dynamic_slice" or op.params["mode"] == lax.GatherScatterMode.CLIP:
        rows = jnp.clip(rows, 0, shape[0] - 1)
    numbers = batch.factor(rows, [POSITION])
    values = batch.shaped(batch.cotangents, -1, *shape[1:])
    factors = (
        Factor(numbers.array[..., None], (*numbers.axes, 0)),
        batch.factor(values, [POSITION, *range(1, len(shape))]),
    )
    return Term(Form.LOOKUP, factors, shape, route="embedding")


_DENSE = Layer(_dense, _held_by_dense)
_CONVOLUTION = Layer(_convolution, _held_by_convolution, lambda op, _, x: patches.convolve(op, *x))
_EMBEDDING = Layer(_embedding, lambda op, place: math.prod(op.output_shape))


def layer_of(op: Op, place: int, *, is_stacked: bool) -> Layer | None:
    """Returns the kind of layer whose weight is operand `place` of `op`, or None if it is none.

    `is_stacked` says that the weight changes from step to step of a scan.
    """
    output: Any = op.eqn.outvars[0].aval
    if op.name not in ("dot_general", "conv_general_dilated", "gather", "dynamic_slice"):
        return None
    shapes = [output.shape, *map(op.input_shape, range(len(op.inputs)))]
    if not jnp.issubdtype(output.dtype, jnp.floating) or any(0 in shape for shape in shapes):
        return None
    if op.name == "dot_general":
        return _DENSE
    if op.name == "conv_general_dilated":
        return _CONVOLUTION if place == 1 and op.params["batch_group_count"] == 1 else None
    return _EMBEDDING if place == 0 and not is_stacked and _is_row_lookup(op) else None

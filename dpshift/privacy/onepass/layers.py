"""The layers whose per-example gradient follows from their input and their output's gradient.

A rule takes the op, the parameter's place among its two operands, and a batch of inputs (what
`forward` kept) and of output gradients. It gives gradients in the shape of the parameter's operand.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpshift.privacy.onepass import graph as graphs
from dpshift.privacy.onepass import norms, patches
from dpshift.privacy.onepass.graph import Op
from dpshift.privacy.onepass.norms import ExampleGrads


def _with_other_operand(op: Op, place: int, operands: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    return graphs.apply(op, *operands)[0], operands[1 - place]


class Layer(NamedTuple):
    name: str
    accepts: Callable[[Op, int], bool]
    grads: Callable[[Op, int, jax.Array, jax.Array], ExampleGrads]
    forward: Callable[[Op, int, Sequence[Any]], tuple[jax.Array, jax.Array]] = _with_other_operand


def _merge_axes(x: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """Turns each group of an example's axes into one axis."""
    order = [0, *(axis + 1 for group in groups for axis in group)]
    sizes = [math.prod(x.shape[axis + 1] for axis in group) for group in groups]
    return x.transpose(order).reshape(len(x), *sizes)


def _laid_out(grads: ExampleGrads, shape: Sequence[int], axes: Sequence[int]) -> ExampleGrads:
    """Restores `shape` to gradients whose entries run over `axes` in that order."""

    def weighted_sum(weights: jax.Array) -> jax.Array:
        total = grads.weighted_sum(weights).reshape([shape[axis] for axis in axes])
        return total.transpose(np.argsort(axes).tolist())

    return grads._replace(weighted_sum=weighted_sum)


def _dense(op: Op, place: int, inputs: jax.Array, cotangents: jax.Array) -> ExampleGrads:
    contracted, batched = op.eqn.params["dimension_numbers"]
    free = [
        [a for a in range(len(op.input_shape(i))) if a not in (*contracted[i], *batched[i])]
        for i in (0, 1)
    ]
    # A product's axes are the batched ones, then the left operand's free ones, then the right's.
    left, right = len(batched[0]), len(batched[0]) + len(free[0])
    output_axes = range(left, right), range(right, right + len(free[1]))
    other = 1 - place
    grads = norms.outer_products(
        _merge_axes(inputs, batched[other], free[other], contracted[other]),
        _merge_axes(cotangents, range(left), output_axes[other], output_axes[place]),
    )
    axes = [*batched[place], *contracted[place], *free[place]]
    return _laid_out(grads, op.input_shape(place), axes)


def _convolve(op: Op, place: int, operands: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    return patches.convolve(op, *operands)


def _convolution(op: Op, place: int, inputs: jax.Array, cotangents: jax.Array) -> ExampleGrads:
    _, kernel_spec, output_spec = op.eqn.params["dimension_numbers"]
    groups, size = op.eqn.params["feature_group_count"], len(inputs)
    shape = op.input_shape(place)
    fan_out, channels, *window = (shape[axis] for axis in kernel_spec)
    taps = patches.taps(op)
    a = inputs.reshape(size, -1, math.prod(map(len, taps)), groups, channels)
    g = _merge_axes(cotangents, patches.channels_last(output_spec))
    g = g.reshape(size, -1, groups, fan_out // groups)
    grads = norms.outer_products(_merge_axes(a, [2], [0], [1, 3]), _merge_axes(g, [1], [0], [2]))

    def weighted_sum(weights: jax.Array) -> jax.Array:
        # A kernel's output axis runs over the groups first.
        total = grads.weighted_sum(weights).swapaxes(0, 1).reshape(*map(len, taps), -1)
        idle = [(span.start, side - span.stop) for span, side in zip(taps, window, strict=True)]
        return jnp.pad(total, [*idle, (0, 0)])

    whole = grads._replace(weighted_sum=weighted_sum)
    return _laid_out(whole, shape, patches.kernel_order(kernel_spec))


def _is_kernel(op: Op, place: int) -> bool:
    return place == 1 and op.eqn.params["batch_group_count"] == 1


def _is_row_lookup(op: Op, place: int) -> bool:
    numbers, table = op.eqn.params["dimension_numbers"], op.input_shape(0)
    first_offset = len(op.input_shape(1)) - 1
    return (
        place == 0
        and numbers.start_index_map == numbers.collapsed_slice_dims == (0,)
        and not numbers.operand_batching_dims
        and numbers.offset_dims == tuple(range(first_offset, first_offset + len(table) - 1))
        and tuple(op.eqn.params["slice_sizes"]) == (1, *table[1:])
    )


def _embedding(op: Op, place: int, rows: jax.Array, cotangents: jax.Array) -> ExampleGrads:
    shape = op.input_shape(place)
    rows = rows.reshape(len(rows), -1).astype(int)
    if op.eqn.params["mode"] == lax.GatherScatterMode.CLIP:
        rows = jnp.clip(rows, 0, shape[0] - 1)
    grads = norms.table_rows(rows, cotangents.reshape(*rows.shape, -1), shape[0])
    return _laid_out(grads, shape, range(len(shape)))


def held_values(op: Op, place: int) -> int:
    """About how many values a layer's rule keeps for one example, beside its activations."""
    shape, outputs = op.input_shape(place), math.prod(op.output_shape)
    if op.name == "gather":
        return outputs
    numbers = op.eqn.params["dimension_numbers"]
    if op.name == "dot_general":
        fan_in = math.prod(shape[axis] for axis in numbers[0][place])
        fan_out = math.prod(shape) // fan_in
    else:
        fan_out, channels = (shape[axis] for axis in numbers[1][:2])
        fan_in = channels * math.prod(map(len, patches.taps(op)))
    positions = outputs // fan_out
    is_gram = norms.prefers_gram(positions, fan_in, fan_out)
    return positions * fan_in + (2 * positions**2 if is_gram else fan_in * fan_out)


LAYERS = {
    "dot_general": Layer("dense", lambda op, place: True, _dense),
    "conv_general_dilated": Layer("convolution", _is_kernel, _convolution, _convolve),
    "gather": Layer("embedding", _is_row_lookup, _embedding),
}

"""Decides, for each parameter, whether a layer rule gives its whole gradient."""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from dpshift.privacy.onepass import graph as graphs
from dpshift.privacy.onepass.graph import Graph, Op
from dpshift.privacy.onepass.layers import LAYERS, Layer

_CAST = "convert_element_type"
_REARRANGEMENTS = ("reshape", "transpose", "squeeze", "broadcast_in_dim", "rev", "copy")


class Route(NamedTuple):
    """A parameter goes through `rearrangements` to be operand `place` of `op`, and nowhere else."""

    layer: Layer
    op: Op
    place: int
    rearrangements: tuple[Op, ...]

    def restore(self, grad: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Takes a gradient in the operand's layout back to the parameter's."""

        def rearrange(x: jax.Array) -> jax.Array:
            for op in self.rearrangements:
                (x,) = graphs.apply(op, x)
            return x

        return jax.linear_transpose(rearrange, jax.ShapeDtypeStruct(shape, grad.dtype))(grad)[0]


def _is_real_array(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating) and aval.size > 0


def _keeps_norms(op: Op) -> bool:
    if op.name not in (_CAST, *_REARRANGEMENTS) or len(op.inputs) != 1:
        return False
    before: Any = op.eqn.invars[0].aval
    after: Any = op.eqn.outvars[0].aval
    return _is_real_array(after) and before.size == after.size


def find_routes(graph: Graph, num_params: int) -> list[Route | None]:
    """A route for each of the graph's first inputs; None where only `vmap` is sure to be right."""
    uses: dict[int, list[tuple[Op, int]]] = collections.defaultdict(list)
    for op in graphs.all_ops(graph.steps):
        for place, value in enumerate(op.inputs):
            uses[value].append((op, place))

    def follow(value: int, passed: tuple[Op, ...]) -> Route | None:
        if len(uses[value]) != 1 or value in graph.outputs:
            return None
        ((op, place),) = uses[value]
        if _keeps_norms(op):
            # The sum stays in float32, so casts are not retraced.
            return follow(op.outputs[0], passed if op.name == _CAST else (*passed, op))
        layer = LAYERS.get(op.name)
        if layer and layer.accepts(op, place) and _is_ordinary(op):
            return Route(layer, op, place, passed)
        return None

    return [follow(value, ()) for value in graph.inputs[:num_params]]


def _is_ordinary(op: Op) -> bool:
    operands: list[Any] = [var.aval for var in op.eqn.invars]
    return _is_real_array(op.eqn.outvars[0].aval) and all(aval.size > 0 for aval in operands)

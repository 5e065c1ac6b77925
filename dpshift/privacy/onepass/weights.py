"""How a graph's weights are made from its parameters, with every step of a scan side by side."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from dpshift.privacy.onepass.factors import Factor, widen
from dpshift.privacy.onepass.graph import Graph, Op


class Weights:
    """Computes values that no example affects, outside all loops and only when asked.

    The loss itself still makes its weights where the user's code does.
    """

    def __init__(self, graph: Graph, inputs: Mapping[int, Any]) -> None:
        self.graph = graph
        self._values = dict(inputs)
        self._stacks: dict[int, int] = {}
        self._factors: dict[int, Factor] = {}

    def stacked(self, value: int) -> int:
        """The value with one more leading axis for each scan in which it changes."""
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
        """For `stack[i]` with a loop's counter, where mapping over `i` would make a gather."""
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
        """Where a `dynamic_slice` begins, if that is known before the program runs."""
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
        """The very same array each time, so that terms with one pattern can be joined."""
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

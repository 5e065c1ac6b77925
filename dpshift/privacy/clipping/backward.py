"""The backward pass, which gives each parameter's per-example gradient as terms.

`in_one_pass` finds each place where a weight meets an example, and runs the loss with a *probe*
there. A probe is a zero that is added to a value, so that its gradient is that value's. It goes on
the output of a known layer, and for any other op on the weight itself.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from dpshift.privacy.clipping import graph as graphs
from dpshift.privacy.clipping import layers, norms, pullbacks
from dpshift.privacy.clipping.graph import Graph, Loop, Op, Remat, Scan, Step
from dpshift.privacy.clipping.pullbacks import WeightValues
from dpshift.privacy.clipping.terms import EXAMPLE, POSITION, Term

# (parameter leaves, one example) -> (loss, aux)
LeafLoss = Callable[[list[jax.Array], Any], tuple[jax.Array, Any]]


class Backward(NamedTuple):
    """The result of a backward pass over a batch.

    Attributes:
      regions: for each parameter, the terms of its gradient, grouped by `split_into_regions`.
      losses: each example's loss.
      aux: each example's auxiliary output.
    """

    regions: list[list[list[Term]]]
    losses: jax.Array
    aux: Any


def one_example(batch: Any) -> Any:
    """Returns the shapes and dtypes of one row of a batch, to trace with."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batch)


def by_vmap(loss: LeafLoss, leaves: list[jax.Array], batch: Any) -> Backward:
    """Writes out every example's gradient by `vmap(grad)`, as a reference for `in_one_pass`."""
    differentiate = jax.vmap(jax.value_and_grad(loss, has_aux=True), (None, 0))
    (losses, aux), grads = differentiate(leaves, batch)
    return Backward([[[Term.explicit(g)]] if g.size else [] for g in grads], losses, aux)


class WeightUse(NamedTuple):
    """One place where a weight meets an example.

    Attributes:
      op: the op that reads both.
      place: the weight's position among its operands.
      layer: the rule for the weight's gradient, or None if that must be written out.
      loops: the scans for each of which the probe has a leading axis.
    """

    op: Op
    place: int
    layer: layers.Layer | None
    loops: tuple[Loop, ...]

    @property
    def weight(self) -> int:
        """The weight's number in the graph."""
        return self.op.inputs[self.place]

    @property
    def input_name(self) -> tuple[int, ...]:
        """A key for the layer's input. Dense layers on one input share it, so it is kept once."""
        is_dense = self.op.name == "dot_general"
        source = (self.op.inputs[1 - self.place], -1) if is_dense else (self.op.outputs[0], -2)
        return (*source, *(loop.number for loop in self.loops))

    def probe(self, graph: Graph) -> jax.ShapeDtypeStruct:
        """Returns the shape and dtype of this use's probe."""
        probed = graph.types[self.op.outputs[0] if self.layer else self.weight]
        lengths = [loop.length for loop in self.loops]
        return jax.ShapeDtypeStruct((*lengths, *probed.shape), probed.dtype)


def in_one_pass(loss: LeafLoss, leaves: list[jax.Array], batch: Any) -> Backward:
    """Gives the gradients of `by_vmap` in factors, without differentiating by a layer's weights."""
    closed, outputs = jax.make_jaxpr(loss, return_shape=True)(leaves, one_example(batch))
    graph = Graph(closed, len(leaves), len(jax.tree.leaves(batch)))
    uses = find_uses(graph)

    def probed_loss(zeros: list[jax.Array], example: Any) -> tuple[jax.Array, Any]:
        flat, kept = evaluate_with_probes(graph, uses, zeros, leaves + jax.tree.leaves(example))
        value, aux = jax.tree.unflatten(jax.tree.structure(outputs), flat)
        return value, (aux, kept)

    differentiate = jax.vmap(jax.value_and_grad(probed_loss, has_aux=True), (None, 0))
    (losses, (aux, kept)), cotangents = differentiate(zero_probes(graph, uses), batch)
    found = [
        (use.weight, _term(graph, use, kept.get(use.input_name), cotangent))
        for use, cotangent in zip(uses, cotangents, strict=True)
    ]
    params = dict(zip(graph.inputs, leaves, strict=False))
    terms = pullbacks.to_parameters(WeightValues(graph, params), found)
    return Backward(
        [norms.split_into_regions(terms.get(value, [])) for value in params], losses, aux
    )


def find_uses(graph: Graph) -> list[WeightUse]:
    """Returns every use of a weight that the gradient of the loss reaches."""
    reached, uses = _reached(graph), []
    for op, around in graphs.all_steps(graph.steps):
        if not isinstance(op, Op) or not reached.intersection(op.outputs) & graph.varying:
            continue
        for place, value in enumerate(op.inputs):
            if graph.is_weight(value) and graph.types[value].size:
                layer = layers.layer_of(op, place, is_stacked=bool(graph.loops[value]))
                uses.append(WeightUse(op, place, layer, around if layer else graph.loops[value]))
    return uses


def _reached(graph: Graph) -> set[int]:
    sources: dict[int, Sequence[int]] = {}
    for step, _ in graphs.all_steps(graph.steps):
        if isinstance(step, Op):
            sources |= dict.fromkeys(step.outputs, step.inputs)
        else:
            sources |= zip(step.carry, zip(step.init, step.next_carry, strict=True), strict=True)
            sources |= zip(step.x, zip(step.xs), strict=True)
            sources |= zip(step.outputs, zip(step.next_carry + step.y), strict=True)
    reached, waiting = set(), [graph.outputs[0]]
    while waiting:
        if (value := waiting.pop()) not in reached and value in graph.learned:
            reached.add(value)
            waiting += sources.get(value, ())
    return reached


def zero_probes(graph: Graph, uses: Sequence[WeightUse]) -> list[jax.Array]:
    """Returns a probe of zeros for each use."""
    return [jnp.zeros_like(use.probe(graph)) for use in uses]


def evaluate_with_probes(
    graph: Graph, uses: Sequence[WeightUse], probes: Sequence[jax.Array], inputs: Sequence[Any]
) -> tuple[list[Any], dict[tuple[int, ...], jax.Array]]:
    """Runs the graph on `inputs`, with each use's probe added.

    Returns its outputs, and what each layer keeps of its input, by `WeightUse.input_name`.
    """
    numbers = collections.defaultdict(list)
    for number, use in enumerate(uses):
        numbers[use.op.outputs].append(number)

    def run(
        steps: Sequence[Step], outputs: Sequence[int], values: Mapping, probes: Mapping
    ) -> tuple[list, dict]:
        values, kept = dict(values), {}
        for step in steps:
            if isinstance(step, Remat):
                body = functools.partial(run, step.steps, step.outputs, values, probes)
                remat = jax.checkpoint(body, policy=step.policy, prevent_cse=step.prevent_cse)
                results, inner = remat()
            elif isinstance(step, Scan):
                results, inner = run_scan(step, values, probes)
            else:
                results, inner = run_op(step, [values[i] for i in step.inputs], probes)
            values.update(zip(step.outputs, results, strict=True))
            kept.update(inner)
        return [values[i] for i in outputs], kept

    def run_op(op: Op, operands: list, probes: Mapping) -> tuple[list, dict]:
        for number in numbers[op.outputs]:
            _, place, layer, _ = uses[number]
            if layer:
                output, kept = layer.forward(op, place, operands)
                return [output + probes[number]], {uses[number].input_name: kept}
            operands[place] = probes[number] + operands[place]
        return op(*operands), {}

    def run_scan(scan: Scan, values: Mapping, probes: Mapping) -> tuple[list, dict]:
        def body(carry: list, sliced: tuple[list, dict]) -> tuple[list, Any]:
            given = dict(zip(scan.carry + scan.x, carry + sliced[0], strict=True))
            results, kept = run(
                scan.steps, scan.next_carry + scan.y, {**values, **given}, {**probes, **sliced[1]}
            )
            return results[: len(carry)], (results[len(carry) :], kept)

        loop, init, xs = scan.loop, [values[i] for i in scan.init], [values[i] for i in scan.xs]
        scanned = {number: probe for number, probe in probes.items() if loop in uses[number].loops}
        carry, (ys, kept) = jax.lax.scan(
            body, init, (xs, scanned), loop.length, loop.reverse, loop.unroll
        )
        return carry + ys, kept

    given = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
    return run(graph.steps, graph.outputs, given, dict(enumerate(probes)))


def _term(graph: Graph, use: WeightUse, inputs: Any, cotangents: jax.Array) -> Term:
    op, stacked_over = use.op, graph.loops[use.weight]
    if use.layer:
        steps = [stacked_over.index(s) if s in stacked_over else POSITION for s in use.loops]
        return use.layer.term(
            op, use.place, layers.LayerBatch(inputs, cotangents, (EXAMPLE, *steps))
        )
    if any(True for _ in core.jaxprs_in_params(op.params)):
        return Term.explicit(cotangents, reason=f"it is used inside `{op.name}`")
    # The gradient of a bias, a scale or a table of positions is no larger than an activation.
    is_small = math.prod(op.input_shape(use.place)) <= math.prod(op.output_shape)
    return Term.explicit(cotangents, reason=None if is_small else f"it is read by `{op.name}`")

"""A traced loss as one dataflow graph, so that a parameter's uses can be counted."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core


class Op(NamedTuple):
    """One primitive. Values are numbered across the whole graph."""

    eqn: core.JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.eqn.outvars[0].aval.shape  # type: ignore[attr-defined]

    def input_shape(self, place: int) -> tuple[int, ...]:
        return self.eqn.invars[place].aval.shape  # type: ignore[attr-defined]


class Remat(NamedTuple):
    """Steps that the user asked to recompute in the backward pass."""

    steps: tuple["Op | Remat", ...]
    outputs: tuple[int, ...]
    policy: Callable[..., bool] | None


class Graph(NamedTuple):
    steps: tuple[Op | Remat, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    constants: dict[int, Any]


class Probe(NamedTuple):
    """Adds `offset` to an op's output. `forward` gives that output, and a value to report."""

    offset: jax.Array
    place: int
    forward: Callable[[Op, int, Sequence[Any]], tuple[Any, Any]]


def build(closed: core.ClosedJaxpr) -> Graph:
    """Inlines jit and opens remat.

    Custom derivatives and control flow stay closed: their gradient is not that of their insides,
    or their insides run more than once.
    """
    fresh = itertools.count()
    constants: dict[int, Any] = {}

    def constant(value: Any) -> int:
        name = next(fresh)
        constants[name] = value
        return name

    def walk(jaxpr: Any, consts: Sequence[Any], args: Sequence[int]) -> tuple[list, list[int]]:
        names = dict(zip(jaxpr.constvars, map(constant, consts), strict=True))
        names.update(zip(jaxpr.invars, args, strict=True))

        def read(atoms: Sequence[Any]) -> list[int]:
            return [constant(a.val) if isinstance(a, core.Literal) else names[a] for a in atoms]

        steps: list[Op | Remat] = []
        for eqn in jaxpr.eqns:
            inputs = read(eqn.invars)
            if eqn.primitive is core.primitives.jit_p:
                callee = eqn.params["jaxpr"]
                inner, outputs = walk(callee.jaxpr, callee.consts, inputs)
                steps += inner
            elif eqn.primitive is core.primitives.remat_p:
                callee = eqn.params["jaxpr"]
                inner, outputs = walk(callee, getattr(callee, "consts", ()), inputs)
                made = tuple(o for o in outputs if o not in inputs and o not in constants)
                steps.append(Remat(tuple(inner), made, eqn.params["policy"]))
            else:
                outputs = [next(fresh) for _ in eqn.outvars]
                steps.append(Op(eqn, tuple(inputs), tuple(outputs)))
            names.update(zip(eqn.outvars, outputs, strict=True))
        return steps, read(jaxpr.outvars)

    inputs = tuple(next(fresh) for _ in closed.jaxpr.invars)
    steps, outputs = walk(closed.jaxpr, closed.consts, inputs)
    return Graph(tuple(steps), inputs, tuple(outputs), constants)


def all_ops(steps: Sequence[Op | Remat]) -> Iterator[Op]:
    for step in steps:
        if isinstance(step, Remat):
            yield from all_ops(step.steps)
        else:
            yield step


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Those inside control flow and custom derivatives too."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from all_equations(inner)


def apply(op: Op, *args: Any) -> list[Any]:
    primitive = op.eqn.primitive
    with op.eqn.ctx.manager:
        result = primitive.bind(*args, **primitive.get_bind_params(op.eqn.params))
    return result if primitive.multiple_results else [result]


def evaluate(
    graph: Graph, args: Sequence[Any], probes: Mapping[int, Sequence[Probe]]
) -> tuple[list[Any], dict[tuple[int, int], Any]]:
    """Runs the graph; `probes` is keyed by an op's output.

    Returns the graph's outputs, and the probes' reports keyed by (output, place).
    """

    def run(steps: Sequence[Op | Remat], outputs: Sequence[int], values: dict) -> tuple[list, dict]:
        values, seen = dict(values), {}
        for step in steps:
            if isinstance(step, Remat):
                body = functools.partial(run, step.steps, step.outputs, values)
                results, inner = jax.checkpoint(body, policy=step.policy)()
                seen.update(inner)
            elif step.outputs and step.outputs[0] in probes:
                operands, attached = [values[i] for i in step.inputs], probes[step.outputs[0]]
                for _, place, forward in attached:
                    output, seen[step.outputs[0], place] = forward(step, place, operands)
                results = [sum((probe.offset for probe in attached), start=output)]
            else:
                results = apply(step, *(values[i] for i in step.inputs))
            values.update(zip(step.outputs, results, strict=True))
        return [values[i] for i in outputs], seen

    given = graph.constants | dict(zip(graph.inputs, args, strict=True))
    return run(graph.steps, graph.outputs, given)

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
    """Adds `offset` to an op's output, and reports the op's input number `operand`."""

    offset: jax.Array
    operand: int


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


def apply(op: Op, *args: Any) -> list[Any]:
    primitive = op.eqn.primitive
    with op.eqn.ctx.manager:
        result = primitive.bind(*args, **primitive.get_bind_params(op.eqn.params))
    return result if primitive.multiple_results else [result]


def evaluate(
    graph: Graph, args: Sequence[Any], probes: Mapping[int, Sequence[Probe]]
) -> tuple[list[Any], dict[tuple[int, int], Any]]:
    """Runs the graph; `probes` is keyed by an op's output.

    Returns the graph's outputs, and the probed inputs keyed by (output, operand).
    """

    def run(steps: Sequence[Op | Remat], outputs: Sequence[int], values: dict) -> tuple[list, dict]:
        values, seen = dict(values), {}
        for step in steps:
            if isinstance(step, Remat):
                body = functools.partial(run, step.steps, step.outputs, values)
                results, inner = jax.checkpoint(body, policy=step.policy)()
                seen.update(inner)
            else:
                operands = [values[i] for i in step.inputs]
                results = apply(step, *operands)
                for probe in probes.get(step.outputs[0], ()) if step.outputs else ():
                    seen[step.outputs[0], probe.operand] = operands[probe.operand]
                    results = [results[0] + probe.offset]
            values.update(zip(step.outputs, results, strict=True))
        return [values[i] for i in outputs], seen

    given = graph.constants | dict(zip(graph.inputs, args, strict=True))
    return run(graph.steps, graph.outputs, given)

"""A traced loss as one dataflow graph, which tells its weights from its activations.

A value is *varying* if it may differ between examples, and *learned* if it has a gradient to pass
to a parameter. A *weight* is learned and not varying: a parameter, or something computed from
parameters alone.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core


class Op(NamedTuple):
    """One primitive of the traced loss. Calling it applies the primitive to arrays.

    `inputs` and `outputs` are the numbers of values. Values are numbered across the whole graph,
    each after those that it is made from.
    """

    eqn: core.JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        """The primitive's name, such as "dot_general"."""
        return self.eqn.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        """The primitive's static parameters."""
        return self.eqn.params

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of its first output."""
        return self.eqn.outvars[0].aval.shape  # type: ignore[attr-defined]

    def input_shape(self, place: int) -> tuple[int, ...]:
        """Returns the shape of operand number `place`."""
        return self.eqn.invars[place].aval.shape  # type: ignore[attr-defined]

    def __call__(self, *operands: Any) -> list[Any]:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return result if primitive.multiple_results else [result]


class Remat(NamedTuple):
    """Steps that the user asked to recompute in the backward pass."""

    steps: tuple["Step", ...]
    outputs: tuple[int, ...]
    policy: Callable[..., bool] | None
    prevent_cse: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Identifies one `scan` of the graph. An inner one has a higher number than those around it."""

    number: int
    length: int
    reverse: bool
    unroll: int


class Scan(NamedTuple):
    """A `lax.scan`, whose `steps` make `next_carry` and `y` from `carry` and `x`.

    The carry starts at `init`, and `x` is a slice of `xs`. `outputs` are the last carry and then
    the stacked `y`.
    """

    loop: Loop
    steps: tuple["Step", ...]
    init: tuple[int, ...]
    carry: tuple[int, ...]
    next_carry: tuple[int, ...]
    xs: tuple[int, ...]
    x: tuple[int, ...]
    y: tuple[int, ...]
    outputs: tuple[int, ...]


Step = Op | Remat | Scan


class Graph:
    """A traced loss with `jit` inlined, and with the insides of `remat` and `scan` visible.

    Custom derivatives, `cond` and `while` stay single ops: their gradient is not that of their
    insides, or their insides do not run a fixed number of times.

    Args:
      closed: a function of the parameters, then anything else, then an example's arrays. Its first
        output is the loss.
      num_params: how many of its inputs are parameters.
      num_varying: how many of its inputs belong to the example.

    Attributes:
      steps: the program, from the values `inputs` to the values `outputs`.
      types: each value's shape and dtype.
      constants: the array of each value that is a constant.
      makers: the op that makes each value that is not varying.
      loops: for such a value, the scans in which it changes at every step, outermost first.
      sliced: for such a value that a scan slices from a stacked array, that array.
    """

    def __init__(self, closed: core.ClosedJaxpr, num_params: int, num_varying: int) -> None:
        self.types: list[Any] = []
        self.constants: dict[int, Any] = {}
        self.makers: dict[int, Op] = {}
        self.loops: dict[int, tuple[Loop, ...]] = {}
        self.sliced: dict[int, int] = {}
        self.inputs = [self._fresh(var.aval) for var in closed.jaxpr.invars]
        self.learned = set(self.inputs[:num_params])
        self.varying = set(self.inputs[len(self.inputs) - num_varying :])
        self.steps, self.outputs = self._walk(closed, self.inputs)
        self.outputs[0] = self._as_activation(self.outputs[0], self.steps)

    def is_weight(self, value: int) -> bool:
        """Whether a value depends on the parameters, and is the same for all examples."""
        return value in self.learned and value not in self.varying

    def trace(self, function: Callable[..., Any], *inputs: int) -> tuple[list[Step], list[int]]:
        """Adds to the graph what `function` makes from `inputs`; returns its steps and outputs."""
        shapes = [jax.ShapeDtypeStruct(self.types[i].shape, self.types[i].dtype) for i in inputs]
        return self._walk(jax.make_jaxpr(function)(*shapes), inputs)

    def _fresh(self, aval: Any) -> int:
        self.types.append(aval)
        self.loops[len(self.types) - 1] = ()
        return len(self.types) - 1

    def _constant(self, aval: Any, value: Any) -> int:
        self.constants[name := self._fresh(aval)] = value
        return name

    def _walk(self, callee: Any, arguments: Sequence[int]) -> tuple[list[Step], list[int]]:
        jaxpr, consts = getattr(callee, "jaxpr", callee), getattr(callee, "consts", ())
        names = {v: self._constant(v.aval, c) for v, c in zip(jaxpr.constvars, consts, strict=True)}
        names.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> int:
            is_literal = isinstance(atom, core.Literal)
            return self._constant(atom.aval, atom.val) if is_literal else names[atom]

        steps: list[Step] = []
        for eqn in jaxpr.eqns:
            outputs = self._add(eqn, [read(atom) for atom in eqn.invars], steps)
            names.update(zip(eqn.outvars, outputs, strict=True))
        return steps, [read(atom) for atom in jaxpr.outvars]

    def _add(self, eqn: core.JaxprEqn, inputs: list[int], steps: list[Step]) -> list[int]:
        if eqn.primitive is core.primitives.jit_p:
            inner, outputs = self._walk(eqn.params["jaxpr"], inputs)
            steps += inner
        elif eqn.primitive is core.primitives.remat_p:
            inner, outputs = self._walk(eqn.params["jaxpr"], inputs)
            made = tuple(o for o in outputs if o not in inputs and o not in self.constants)
            prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
            steps.append(Remat(tuple(inner), made, eqn.params["policy"], prevent_cse))
        elif (
            eqn.primitive is core.primitives.scan_p
            and eqn.params["length"] > 0
            and any(map(self.is_weight, inputs))
            and self.varying.intersection(inputs)
        ):
            outputs = self._add_scan(eqn, inputs, steps)
        else:
            outputs = [self._fresh(var.aval) for var in eqn.outvars]
            steps.append(op := Op(eqn, tuple(inputs), tuple(outputs)))
            self._classify(op)
        return outputs

    def _classify(self, op: Op) -> None:
        def of_kind(kind: Any) -> list[int]:
            dtypes = {o: getattr(self.types[o], "dtype", bool) for o in op.outputs}
            return [o for o, dtype in dtypes.items() if jnp.issubdtype(dtype, kind)]

        if self.learned.intersection(op.inputs) and op.name != "stop_gradient":
            self.learned.update(of_kind(jnp.inexact))
        if (
            self.varying.intersection(op.inputs)
            or op.eqn.effects
            or of_kind(jnp.complexfloating)
            or _has_custom_vjp(op.eqn)  # which need not be linear, so must see each use apart
        ):
            self.varying.update(op.outputs)
            return
        loops = {loop for value in op.inputs for loop in self.loops[value]}
        for value in op.outputs:
            self.makers[value] = op
            self.loops[value] = tuple(sorted(loops, key=lambda loop: loop.number))

    def _as_activation(self, value: int, steps: list[Step]) -> int:
        """Copies a weight that is carried or returned unchanged, so that an op shows its use."""
        if not self.is_weight(value):
            return value
        copying, (copy,) = self.trace(jnp.copy, value)
        steps += copying
        self.varying.add(copy)
        return copy

    def _activation(self, aval: Any) -> int:
        self.varying.add(value := self._fresh(aval))
        self.learned.add(value)
        return value

    def _step_of(self, stack: int, aval: Any, loop: Loop) -> int:
        if stack in self.varying:
            return self._activation(aval)
        self.sliced[value := self._fresh(aval)] = stack
        self.loops[value] = (*self.loops[stack], loop)
        if stack in self.learned:
            self.learned.add(value)
        return value

    def _add_scan(self, eqn: Any, inputs: list[int], steps: list[Step]) -> list[int]:
        body = eqn.params["jaxpr"]
        jaxpr = getattr(body, "jaxpr", body)
        loop = Loop(len(self.types), *(eqn.params[n] for n in ("length", "reverse", "unroll")))
        # Operands are constants, carries, then stacks, which alone gain an axis outside.
        first_x = _count_alike(eqn.invars, jaxpr.invars)
        num_carries = _count_alike(eqn.outvars, jaxpr.outvars)
        first_carry = first_x - num_carries
        passed_on = _passed_on(jaxpr)
        changing = [i for i in range(num_carries) if passed_on[i] != first_carry + i]

        arguments = list(inputs)
        for i in changing:
            start, var = inputs[first_carry + i], jaxpr.invars[first_carry + i]
            if start not in self.varying and _is_counter(jaxpr, var, jaxpr.outvars[i]):
                counts = np.arange(loop.length, dtype=var.aval.dtype)[:: -1 if loop.reverse else 1]
                _, (stack,) = self.trace(functools.partial(jnp.add, counts), start)
                arguments[first_carry + i] = self._step_of(stack, var.aval, loop)
            else:
                arguments[first_carry + i] = self._activation(var.aval)
        for i in range(first_x, len(inputs)):
            arguments[i] = self._step_of(inputs[i], jaxpr.invars[i].aval, loop)
        inner, results = self._walk(body, arguments)

        # What a scan hands back unchanged, as NNX's does with its parameters, is still a weight.
        outputs = dict(enumerate(inputs[first_carry:first_x]))
        stacks = dict(zip(arguments[first_x:], inputs[first_x:], strict=True))
        outputs |= {i: stacks[y] for i, y in enumerate(results) if i >= num_carries and y in stacks}
        collected = [i for i in range(len(results)) if i not in outputs]
        outputs |= {i: self._activation(eqn.outvars[i].aval) for i in changing + collected}
        init = tuple(self._as_activation(inputs[first_carry + i], steps) for i in changing)
        next_carry = tuple(self._as_activation(results[i], inner) for i in changing)
        y = tuple(self._as_activation(results[i], inner) for i in collected)
        scan = Scan(
            loop,
            tuple(inner),
            init,
            tuple(arguments[first_carry + i] for i in changing),
            next_carry,
            tuple(inputs[first_x:]),
            tuple(arguments[first_x:]),
            y,
            tuple(outputs[i] for i in changing + collected),
        )
        steps.append(scan)
        return [outputs[i] for i in range(len(results))]


def _count_alike(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))


def _passed_on(callee: Any) -> list[int | None]:
    """For each output, the position of the input that it returns unchanged, if any."""
    jaxpr = getattr(callee, "jaxpr", callee)
    places: dict[Any, int | None] = {var: place for place, var in enumerate(jaxpr.invars)}

    def place_of(atom: Any) -> int | None:
        return None if isinstance(atom, core.Literal) else places.get(atom)

    for eqn in jaxpr.eqns:
        if eqn.primitive in (core.primitives.jit_p, core.primitives.remat_p):
            for var, inner in zip(eqn.outvars, _passed_on(eqn.params["jaxpr"]), strict=True):
                places[var] = None if inner is None else place_of(eqn.invars[inner])
    return [place_of(atom) for atom in jaxpr.outvars]


def _is_counter(jaxpr: Any, before: Any, after: Any) -> bool:
    """Whether a carry is an integer that goes up by one, as that of `fori_loop` does."""
    if before.aval.shape or not jnp.issubdtype(before.aval.dtype, jnp.integer):
        return False
    return any(
        eqn.primitive.name == "add"
        and eqn.outvars[0] is after
        and eqn.invars[0] is before
        and getattr(eqn.invars[1], "val", None) == 1
        for eqn in jaxpr.eqns
    )


def _has_custom_vjp(eqn: core.JaxprEqn) -> bool:
    inside = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in all_equations(jaxpr))
    return any(e.primitive.name.startswith("custom_vjp") for e in (eqn, *inside))


def all_steps(
    steps: Sequence[Step], around: tuple[Loop, ...] = ()
) -> Iterator[tuple[Op | Scan, tuple[Loop, ...]]]:
    """Yields every op and scan, however deeply nested, with the scans that it is inside."""
    for step in steps:
        if not isinstance(step, Remat):
            yield step, around
        if not isinstance(step, Op):
            yield from all_steps(
                step.steps, (*around, step.loop) if isinstance(step, Scan) else around
            )


def all_equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Yields every equation, including those inside control flow and custom derivatives."""
    yield from jaxpr.eqns
    for inner in core.subjaxprs(jaxpr):
        yield from all_equations(inner)

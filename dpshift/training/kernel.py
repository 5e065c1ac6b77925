"""Compiles the step of `dp_sgd`, and calls it in the way that is fastest for a model and its data.

Mostly a whole step, or many, is one compiled program. Where `sizing.needs_python_loop` says so, or
rows stream from disk, Python calls the same three parts of the step, chunk by chunk.
"""

import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dpshift import hardware
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.privacy.clipping import count_rows, summation
from dpshift.privacy.keys import is_key
from dpshift.privacy.plan import Plan
from dpshift.training import batches, devices, dp_sgd, sizing
from dpshift.training.batches import Population
from dpshift.training.devices import SPLIT, WHOLE
from dpshift.training.dp_sgd import StepConfig, StepDraw, Sums
from dpshift.training.objective import Objective
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.state import Hyperparameters, StepInfo, TrainState

_MAX_THREADS = 8
_Read = Callable[[], Any]
_join = jax.jit(dp_sgd.join, static_argnums=2, donate_argnums=0)


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """The functions of `dp_sgd` under `jit`, with their `config` bound. It holds no run's state.

    Attributes:
      fingerprint: a digest of what the loss and the optimiser compute.
      has_python_loop: whether Python launches each chunk.
      steps: many whole steps in one call. The others are named as in `dp_sgd`.
    """

    config: StepConfig
    fingerprint: str
    has_python_loop: bool
    step: Callable[..., tuple[TrainState, StepInfo]]
    steps: Callable[..., TrainState]
    draw: Callable[..., tuple[StepDraw, jax.Array, jax.Array]]
    chunk_rows: Callable[..., jax.Array]
    zero_sums: Callable[..., Sums]
    add_chunk: Callable[..., Sums]
    update: Callable[..., tuple[TrainState, StepInfo]]

    @property
    def layout(self) -> str:
        """What all processes must share, or they would clip some rows twice."""
        config, objective = self.config, self.config.objective
        return repr((config.chunk_size, self.has_python_loop, objective.frozen, objective.method))


def build(
    objective: Objective,
    optimizer_of: OptimizerOf,
    plan: Plan,
    params: Any,
    rows: Any,
    *,
    settings: Mapping[str, Any] | None = None,
    chunk_size: int | None = None,
    width: int = 1,
    averaging: float = 0.0,
    mesh: Mesh | None = None,
    donate: bool = True,
) -> Kernel:
    """Chooses the layout of a step. Equal choices give the same kernel, and so compile once.

    Args:
      objective: what is differentiated and clipped.
      optimizer_of: makes the optimiser from `settings`.
      plan: only its sizes matter here; its other numbers are hyperparameters.
      params: one run's, or their shapes.
      rows: the training data, as the loss takes one row of it.
      settings: one run's.
      chunk_size: by default what suits the device.
      width: the number of runs in the stack.
      averaging: the decay of the parameters' moving average.
      mesh: the devices over which each batch is split.
      donate: whether a step reuses the memory of the state that it is given.
    """
    example = batches.example(rows)
    cost = sizing.footprint(objective, params, example)
    units = plan.batch_size if objective.method else 0  # ordinary SGD has no bound to keep
    size = count_rows(rows)
    batch = plan.batch_size * (size / plan.num_examples)
    if summation.cell_count(units, summation.BLOCK_ROWS) > 1:
        # Cells stay in place only if the layout follows from public numbers, as rows may not be.
        batch, size = plan.batch_size, plan.num_examples
    chunk_size = chunk_size or sizing.chunk_size(
        cost, batch, size, units=units, width=width, devices=mesh.size if mesh else 1
    )
    block = summation.block_rows(chunk_size)
    is_short = plan.num_examples <= summation.BLOCK_ROWS or summation.is_one_sum(units)
    is_one_sum = not units or (is_short and not plan.unit)
    config = StepConfig(
        objective,
        optimizer_of,
        plan.num_examples,
        chunk_size=chunk_size // block * block,
        cells=summation.cell_count(units, block),
        plain_chunks=0 if is_one_sum else summation.plain_chunks(units),
        averaging=averaging,
        is_stacked=width > 1,
        mesh=mesh,
        num_groups=plan.num_groups,
    )
    fingerprint = _fingerprint(config, params, example, dict(settings or {}))
    has_python_loop = sizing.needs_python_loop(cost, batch) or batches.is_streamed(rows)
    return _compiled(config, fingerprint, has_python_loop, donate)


def take_step(
    kernel: Kernel, key: jax.Array, state: TrainState, data: Population, hyper: Hyperparameters
) -> tuple[TrainState, StepInfo]:
    """One step, which the caller may put under `jit`, `vmap` or `grad`."""
    # A loop over chunks can be differentiated only if Python runs it.
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, data.rows)))
    if kernel.has_python_loop or is_traced:
        drawn, chunks, _ = kernel.draw(key, state.step, data.membership, hyper)
        if not isinstance(chunks, jax.core.Tracer):
            reads = _reads(kernel, data.rows, drawn, int(chunks))
            sums = _sum_from_python(kernel, state.params, data.rows, drawn, reads, hyper)
            return kernel.update(state, sums, drawn, hyper)
        if batches.is_streamed(data.rows):
            raise DpshiftError("streamed data cannot be read under jit; call the step as it is")
    return kernel.step(key, state, data, hyper)


def take_steps(
    kernel: Kernel,
    key: jax.Array,
    state: TrainState,
    data: Population,
    hyper: Hyperparameters,
    count: int,
    on_step: Callable[[int], None],
) -> TrainState:
    """`count` steps. `on_step` is called with 1, 2, ... `count` as they are taken."""
    if not kernel.has_python_loop:
        state = kernel.steps(key, state, data, hyper, count)
        state.step.block_until_ready()
        for taken in range(1, count + 1):
            on_step(taken)
        return state
    with ThreadPoolExecutor(1) as reader:

        def prepared(number: jax.Array) -> tuple[StepDraw, list[_Read], jax.Array]:
            """Draws a step early, so that its first rows are read while the device works."""
            drawn, chunks, following = kernel.draw(key, number, data.membership, hyper)
            reads = _reads(kernel, data.rows, drawn, int(chunks))
            if reads and batches.is_streamed(data.rows):
                reads[0] = reader.submit(devices.with_jax_settings(reads[0])).result
            return drawn, reads, following

        ahead = prepared(state.step)
        for taken in range(1, count + 1):
            drawn, reads, following = ahead
            ahead = prepared(following) if taken < count else ahead
            sums = _sum_from_python(kernel, state.params, data.rows, drawn, reads, hyper)
            state, _ = kernel.update(state, sums, drawn, hyper)
            on_step(taken)
    return state


@functools.lru_cache(maxsize=64)
def _compiled(config: StepConfig, fingerprint: str, has_python_loop: bool, donate: bool) -> Kernel:
    mesh = config.mesh

    def jit(f: Any, inputs: Any = WHOLE, outputs: Any = WHOLE, donated: Any = ()) -> Any:
        return jax.jit(devices.on_each(mesh, f, inputs, outputs), donate_argnums=donated)

    # Between calls, what each device has to itself is split along an extra leading axis.
    def local(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[0], tree) if mesh else tree

    def split(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[None], tree) if mesh else tree

    def step(key: jax.Array, state: TrainState, data: Any, hyper: Any) -> Any:
        return dp_sgd.step(key, state, data, hyper, config)

    def steps(key: jax.Array, state: TrainState, data: Any, hyper: Any, count: Any) -> TrainState:
        return jax.lax.fori_loop(0, count, lambda _, now: step(key, now, data, hyper)[0], state)

    def draw(key: jax.Array, number: jax.Array, membership: Any, hyper: Any) -> Any:
        drawn = dp_sgd.draw(key, number, membership, hyper, config)
        return drawn, dp_sgd.count_chunks(drawn, config), number + 1

    def chunk_rows(number: Any, drawn: StepDraw) -> jax.Array:
        return split(dp_sgd.chunk_rows(number, drawn, config)[0])

    @functools.cache
    def zeros_for(structure: Any, *shapes: Any) -> Any:
        example = jax.tree.unflatten(structure, shapes)
        return jit(lambda params: split(dp_sgd.zero_sums(params, example, config)), WHOLE, SPLIT)

    def zero_sums(params: Any, example: Any) -> Sums:
        shapes, structure = jax.tree.flatten(example)
        return zeros_for(structure, *shapes)(params)

    def add_chunk(sums: Sums, fetched: Any, rest: tuple[Any, ...]) -> Sums:
        number, params, resident, drawn, hyper = rest
        sums, fetched = local((sums, fetched))
        return split(
            dp_sgd.add_chunk(sums, number, params, resident, fetched, drawn, hyper, config)
        )

    def update(state: TrainState, sums: Sums, drawn: StepDraw, hyper: Any) -> Any:
        return dp_sgd.update(state, local(sums), drawn, hyper, config)

    return Kernel(
        config,
        fingerprint,
        has_python_loop,
        step=jit(step, donated=1 if donate else ()),
        steps=jit(steps, donated=1 if donate else ()),
        draw=jit(draw),
        chunk_rows=jit(chunk_rows, outputs=SPLIT),
        zero_sums=zero_sums,
        add_chunk=jit(add_chunk, (SPLIT, SPLIT, WHOLE), SPLIT, donated=0),
        update=jit(update, (WHOLE, SPLIT, WHOLE, WHOLE), donated=0 if donate else ()),
    )


def _fingerprint(config: StepConfig, params: Any, example: Any, settings: Any) -> str:
    """Keeps a stale kernel from serving a loss that reads a global value which has changed."""
    objective = config.objective

    def parts(params: Any, example: Any, settings: Any, key: jax.Array) -> Any:
        optimizer, trainable = config.optimizer_of(**settings), objective.frozen.trainable(params)
        update = optimizer.update(trainable, optimizer.init(trainable), trainable)
        return objective.loss(params, example, key), update

    traced = jax.make_jaxpr(parts)(params, example, settings, jax.eval_shape(jax.random.key, 0))
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", str(traced)).encode())
    for value in traced.consts:
        if not isinstance(value, jax.core.Tracer):
            numbers = jax.random.key_data(value) if is_key(value) else value
            digest.update(np.asarray(numbers).tobytes())
    return digest.hexdigest()


def _reads(kernel: Kernel, rows: Any, drawn: StepDraw, chunks: int) -> list[_Read]:
    """For each chunk of a batch, a function that reads its rows of the arrays that stream."""
    mesh, streams = kernel.config.mesh, batches.split(rows)[1]
    if not jax.tree.leaves(streams):
        return [lambda: streams] * chunks

    def read(numbers: jax.Array) -> Any:
        if mesh:
            return devices.read_locally(mesh, numbers, functools.partial(lazy.read, streams))
        return lazy.read(streams, np.asarray(numbers))

    # Listed before any chunk is launched, or each list would wait behind the chunk before it.
    return [functools.partial(read, kernel.chunk_rows(n, drawn)) for n in range(chunks)]


def _sum_from_python(
    kernel: Kernel,
    params: Any,
    rows: Any,
    drawn: StepDraw,
    reads: list[_Read],
    hyper: Hyperparameters,
) -> Sums:
    """The sums of a batch, with one call for each chunk. Streamed rows are read on the way."""
    config, resident, chunks = kernel.config, batches.split(rows)[0], len(reads)

    def add(number: int, sums: Sums) -> Sums:
        if jax.tree.leaves(fetched := reads[number]()):
            jax.block_until_ready(sums)  # one chunk is read ahead, and no more pile up
        return kernel.add_chunk(sums, fetched, (number, params, resident, drawn, hyper))

    zeros = functools.partial(kernel.zero_sums, params, batches.example(rows))
    longest = config.plain_chunks or chunks
    parts = partial_sums(add, zeros, chunks, longest, is_serial=bool(config.mesh))
    return functools.reduce(lambda a, b: _join(a, b, bool(config.plain_chunks)), parts)


def partial_sums(
    add: Callable[[int, Any], Any],
    zeros: Callable[[], Any],
    count: int,
    longest: int,
    *,
    is_serial: bool = False,
) -> Iterator[Any]:
    """Adds `count` chunks with `add(number, sums)`, as one or more sums of at most `longest`.

    A chunk that fits a CPU's cache is too small to fill its cores, so threads take a sum each.
    """
    threads = min(hardware.cores(), _MAX_THREADS, count // 2) if hardware.is_cpu() else 1
    threads = 1 if is_serial else max(threads, 1)
    parts = threads * max(math.ceil(count / (threads * max(longest, 1))), 1)
    spans = [range(count * n // parts, count * (n + 1) // parts) for n in range(parts)]

    def sum_of(numbers: range) -> Any:
        sums = functools.reduce(lambda sums, number: add(number, sums), numbers, zeros())
        return jax.block_until_ready(sums) if threads > 1 else sums

    if threads == 1:
        yield from map(sum_of, spans)
        return
    with ThreadPoolExecutor(threads - 1) as pool:
        threaded = devices.with_jax_settings(sum_of)
        for first in range(0, parts, threads):
            others = [pool.submit(threaded, span) for span in spans[first + 1 : first + threads]]
            yield sum_of(spans[first])
            yield from (other.result() for other in others)

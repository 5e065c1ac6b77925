"""The parts of a step as compiled programs: for one run or a stack, on one device or many."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dpshift import hardware
from dpshift.checks import DpshiftError
from dpshift.privacy.clipping import count_rows, summation
from dpshift.privacy.keys import is_key
from dpshift.privacy.plan import Plan
from dpshift.training import batches, devices, dp_sgd, optimizers, sizing
from dpshift.training.batches import Membership
from dpshift.training.devices import AXIS, SPLIT, WHOLE
from dpshift.training.dp_sgd import StepDraw, Sums
from dpshift.training.objective import Objective
from dpshift.training.state import Hyperparameters, StepInfo, TrainState

_MAX_LANES = 8


def in_this_context(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` for another thread, under the settings that JAX keeps for this one."""
    names = ("enable_x64", "default_matmul_precision", "default_device", "threefry_partitionable")
    settings = [(getattr(jax, name), getattr(jax, name).value) for name in names]

    def call(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return f(*arguments)

    return call


def sum_chunks(
    add_chunk: Callable[[int, Any], Any],
    zeros: Callable[[], Any],
    count: int,
    longest: int,
    *,
    is_serial: bool = False,
) -> Iterator[Any]:
    """One or more sums, each of `add_chunk(number, sums)` over at most `longest` of the chunks.

    A chunk that fits a CPU's cache is too small to fill its cores, so several run side by side.
    """
    lanes = min(hardware.cores(), _MAX_LANES, count // 2) if hardware.is_cpu() else 1
    lanes = 1 if is_serial else max(lanes, 1)
    runs = lanes * max(math.ceil(count / (lanes * max(longest, 1))), 1)
    spans = [range(count * n // runs, count * (n + 1) // runs) for n in range(runs)]

    def lane(numbers: range) -> Any:
        sums = functools.reduce(lambda sums, number: add_chunk(number, sums), numbers, zeros())
        return jax.block_until_ready(sums) if lanes > 1 else sums

    if lanes == 1:
        yield from map(lane, spans)
        return
    with ThreadPoolExecutor(lanes - 1) as pool:
        threaded = in_this_context(lane)
        for first in range(0, runs, lanes):
            others = [pool.submit(threaded, span) for span in spans[first + 1 : first + lanes]]
            yield lane(spans[first])
            yield from (other.result() for other in others)


class Progress(NamedTuple):
    """A run's state, its moving average, and its sums of losses, drawn rows and `noisy_dropped`."""

    state: TrainState
    average: Any
    tally: jax.Array


@dataclasses.dataclass(frozen=True)
class Design:
    """All that compilation depends on. With `is_stacked`, a run's values have a leading axis.

    Attributes:
      fingerprint: of what the loss and the optimiser compute, which their identity does not fix.
      plain_chunks: as in `summation`, like `cells`; 0 where the whole batch is one plain sum.
    """

    objective: Objective
    optimizer_of: optimizers.OptimizerOf
    num_examples: int
    chunk_size: int
    is_hosted: bool
    is_stacked: bool
    averaging: float
    mesh: Mesh | None
    fingerprint: str
    plain_chunks: int
    cells: int

    @property
    def layout(self) -> str:
        """Processes that differed in this would clip some rows twice."""
        return repr((self.chunk_size, self.is_hosted, self.objective.frozen, self.objective.method))


def footprint(objective: Objective, params: Any, data: Any) -> sizing.Footprint:
    leaves, structure = jax.tree.flatten((params, batches.example(data)))
    return _footprint(objective, structure, tuple((x.shape, x.dtype) for x in leaves))


@functools.lru_cache(maxsize=32)
def _footprint(objective: Objective, structure: Any, types: tuple[Any, ...]) -> sizing.Footprint:
    shapes = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*t) for t in types])
    return sizing.footprint(objective, *shapes)


def _fingerprint(objective: Objective, optimizer_of: optimizers.OptimizerOf, *values: Any) -> str:
    """A function that reads a global value is the same function after that value has changed."""

    def parts(params: Any, example: Any, settings: Any, key: jax.Array) -> Any:
        optimizer, trainable = optimizer_of(**settings), objective.frozen.trainable(params)
        update = optimizer.update(trainable, optimizer.init(trainable), trainable)
        return objective.loss(params, example, key), update

    traced = jax.make_jaxpr(parts)(*values, jax.eval_shape(jax.random.key, 0))
    digest = hashlib.sha256(re.sub(r" at 0x\w+", "", str(traced)).encode())
    for value in traced.consts:
        if not isinstance(value, jax.core.Tracer):
            digest.update(
                np.asarray(jax.random.key_data(value) if is_key(value) else value).tobytes()
            )
    return digest.hexdigest()


def build(
    objective: Objective,
    optimizer_of: optimizers.OptimizerOf,
    plan: Plan,
    params: Any,
    data: Any,
    *,
    chunk_size: int | None = None,
    width: int = 1,
    averaging: float = 0.0,
    mesh: Mesh | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Engine":
    """`params` and `settings` are one run's. Equal designs share an engine, and so compile once."""
    cost, count = footprint(objective, params, data), mesh.size if mesh else 1
    n, rows = plan.num_examples, count_rows(data)
    batch = plan.batch_size * (rows / n)
    units = plan.batch_size if objective.method else 0  # ordinary SGD has no bound to keep
    if summation.cell_count(units, summation.BLOCK_ROWS) > 1:
        # Cells stay in place only if the layout follows from public numbers, as rows may not be.
        batch, rows = plan.batch_size, n
    chunk_size = chunk_size or sizing.chunk_size(
        cost, batch, rows, units=units, width=width, devices=count
    )
    is_hosted = sizing.is_hosted(cost, batch) or bool(jax.tree.leaves(batches.split(data)[1]))
    block = summation.block_rows(chunk_size)
    cells = summation.cell_count(units, block)
    is_short = not plan.unit and (n <= summation.BLOCK_ROWS or summation.is_one_sum(units))
    layout = (chunk_size // block * block, is_hosted, width > 1, averaging, mesh)
    shapes = (params, batches.example(data))
    fingerprint = _fingerprint(objective, optimizer_of, *shapes, dict(settings or {}))
    plain_chunks = summation.plain_chunks(units) if units and not is_short else 0
    return _engine(Design(objective, optimizer_of, n, *layout, fingerprint, plain_chunks, cells))


def placed(mesh: Mesh | None, data: Any) -> Any:
    """`data` with its resident arrays on every device."""
    return jax.tree.map(lambda x: devices.spread(mesh, x) if isinstance(x, jax.Array) else x, data)


class Engine:
    """Runs steps whole, many to a call; or, if the design is hosted, chunk by chunk from Python.

    In round k of a batch, device d of D takes chunk k D + d. The devices' sums are added up before
    the noise, which every device then draws alike from the one key.
    """

    def __init__(self, design: Design) -> None:
        self.design, mesh = design, design.mesh

        def compiled(f: Any, inputs: Any = WHOLE, outputs: Any = WHOLE, **options: Any) -> Any:
            return jax.jit(devices.on_each(mesh, f, inputs, outputs), **options)

        # Between calls, what each device has to itself is split along an extra leading axis.
        def own(tree: Any) -> Any:
            return jax.tree.map(lambda x: x[0], tree) if mesh else tree

        def split(tree: Any) -> Any:
            return jax.tree.map(lambda x: x[None], tree) if mesh else tree

        @functools.cache
        def zeros(structure: Any, *shapes: Any) -> Any:
            example = jax.tree.unflatten(structure, shapes)
            return compiled(lambda params: split(self._zeros(example, params)), outputs=SPLIT)

        # These two are indexed by whether they donate the state.
        self._whole_step = [compiled(self._step, donate_argnums=given) for given in ((), 0)]
        self._updating = [
            compiled(
                lambda sums, state, rest: self._update(own(sums), state, *rest),
                (SPLIT, WHOLE, WHOLE),
                donate_argnums=given,
            )
            for given in ((), 1)
        ]
        self._whole_steps = compiled(self._steps, donate_argnums=0)
        self._drawing = compiled(self._draw)
        self._zeroing = zeros
        self._listing = compiled(lambda *rest: split(self._rows(*rest)), outputs=SPLIT)
        self._adding = compiled(
            lambda sums, fetched, rest: split(self._add(own(sums), own(fetched), *rest)),
            (SPLIT, SPLIT, WHOLE),
            SPLIT,
            donate_argnums=0,
        )
        self._advancing = compiled(
            lambda sums, progress, rest: self._advance(own(sums), progress, *rest),
            (SPLIT, WHOLE, WHOLE),
            donate_argnums=1,
        )

    def step(
        self,
        state: TrainState,
        dials: Hyperparameters,
        data: Any,
        roster: Membership,
        *,
        donate: bool,
    ) -> tuple[TrainState, StepInfo]:
        # A loop over chunks can be differentiated only if Python runs it.
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, data)))
        if self.design.is_hosted or is_traced:
            drawn, rounds, _ = self._drawing(dials, state.step, roster)
            if not isinstance(rounds, jax.core.Tracer):
                sums = self._hosted_sums(state.params, drawn, int(rounds), dials, data)
                return self._updating[donate](sums, state, (drawn, dials))
            if jax.tree.leaves(batches.split(data)[1]):
                raise DpshiftError("streamed data cannot be read under jit; call the step as it is")
        return self._whole_step[donate](state, dials, data, roster)

    def steps(
        self,
        progress: Progress,
        dials: Hyperparameters,
        data: Any,
        roster: Membership,
        count: int,
        on_step: Callable[[], None],
    ) -> Progress:
        """`count` steps, which reuse the memory of `progress`."""
        if not self.design.is_hosted:
            progress = self._whole_steps(progress, dials, data, roster, count)
            progress.tally.block_until_ready()
            for _ in range(count):
                on_step()
            return progress
        ahead = self._drawing(dials, progress.state.step, roster)
        for left in reversed(range(count)):
            drawn, rounds, next_step = ahead
            # Drawn a step early, so that its rows are read while the device is still at work.
            ahead = left and self._drawing(dials, next_step, roster)
            sums = self._hosted_sums(progress.state.params, drawn, int(rounds), dials, data)
            progress = self._advancing(sums, progress, (drawn, dials))
            on_step()
        return progress

    def _hosted_sums(
        self, params: Any, drawn: StepDraw, rounds: int, dials: Hyperparameters, data: Any
    ) -> Any:
        mesh, (resident, streams) = self.design.mesh, batches.split(data)
        shapes, structure = jax.tree.flatten(batches.example(data))
        # Listed before any chunk is launched, or each list would wait behind the chunk before it.
        listed = [self._listing(k, drawn) for k in range(rounds) if jax.tree.leaves(streams)]

        def read(number: int, stream: Any) -> Any:
            if mesh:
                return devices.dealt(mesh, listed[number], stream.__getitem__)
            return stream[np.asarray(listed[number])]

        def add_chunk(number: int, sums: Any) -> Any:
            fetched = jax.tree.map(functools.partial(read, number), streams)
            if listed:
                jax.block_until_ready(sums)  # one chunk is read ahead, and no more pile up
            return self._adding(sums, fetched, (number, resident, params, drawn, dials))

        zeros = functools.partial(self._zeroing(structure, *shapes), params)
        longest = self.design.plain_chunks or rounds
        blocks = sum_chunks(add_chunk, zeros, rounds, longest, is_serial=bool(mesh))
        return functools.reduce(functools.partial(_joined, bool(self.design.plain_chunks)), blocks)

    def _each(self, f: Callable[..., Any], *shared: Any) -> Callable[..., Any]:
        part = functools.partial(f, *shared)
        return jax.vmap(part) if self.design.is_stacked else part

    def _chunk_number(self, round_number: Any) -> Any:
        mesh = self.design.mesh
        return round_number * mesh.size + jax.lax.axis_index(AXIS) if mesh else round_number

    def _draw(
        self, dials: Hyperparameters, step: jax.Array, roster: Membership
    ) -> tuple[StepDraw, Any, jax.Array]:
        design = self.design
        drawn = self._each(dp_sgd.draw, design.num_examples, roster)(dials, step)
        if design.cells > 1:
            layout = (design.num_examples, design.cells, summation.block_rows(design.chunk_size))
            drawn = self._each(dp_sgd.in_cells, *layout, roster)(drawn)
        in_a_round = design.chunk_size * (design.mesh.size if design.mesh else 1)
        return drawn, -(-drawn.marks.ends[..., -1].max() // in_a_round), step + 1

    def _zeros(self, example: Any, params: Any) -> Sums:
        shared = (self.design.objective, self.design.chunk_size, example)
        return self._each(dp_sgd.zero_sums, *shared)(params)

    def _rows(self, round_number: Any, drawn: StepDraw) -> jax.Array:
        number = self._chunk_number(round_number)
        return self._each(dp_sgd.chunk_rows, self.design.chunk_size, number)(drawn)[0]

    def _add(self, sums: Sums, fetched: Any, round_number: Any, data: Any, *run: Any) -> Sums:
        shared = (self.design.objective, self.design.chunk_size, self._chunk_number(round_number))
        return self._each(dp_sgd.add_chunk, *shared, data)(fetched, sums, *run)

    def _update(self, sums: Sums, state: TrainState, *run: Any) -> tuple[TrainState, StepInfo]:
        design = self.design
        sums = dp_sgd.over_devices(design.objective, sums, AXIS) if design.mesh else sums
        update = self._each(dp_sgd.update, design.objective, design.optimizer_of)
        return update(state, sums, *run)

    def _advance(self, sums: Sums, before: Progress, *run: Any) -> Progress:
        stepped = self._update(sums, before.state, *run)
        return self._each(_recorded, self.design.averaging)(before, *stepped)

    def _sums(
        self, state: TrainState, dials: Hyperparameters, data: Any, roster: Membership
    ) -> tuple[Sums, StepDraw]:
        drawn, rounds, _ = self._draw(dials, state.step, roster)
        resident, nothing = batches.split(data)

        def add_chunk(number: jax.Array, sums: Sums) -> Sums:
            return self._add(sums, nothing, number, resident, state.params, drawn, dials)

        zeros = self._zeros(batches.example(data), state.params)
        if not (chunks := self.design.plain_chunks):
            return jax.lax.fori_loop(0, rounds, add_chunk, zeros), drawn

        def add_block(number: jax.Array, total: Sums) -> Sums:
            span = (number * chunks, jnp.minimum((number + 1) * chunks, rounds))
            return dp_sgd.joined(True, total, jax.lax.fori_loop(*span, add_chunk, zeros))

        blocks = -(-rounds // chunks)
        return jax.lax.fori_loop(0, blocks, add_block, dp_sgd.with_low_part(zeros)), drawn

    def _step(
        self, state: TrainState, dials: Hyperparameters, data: Any, roster: Membership
    ) -> Any:
        sums, drawn = self._sums(state, dials, data, roster)
        return self._update(sums, state, drawn, dials)

    def _steps(
        self, start: Progress, dials: Hyperparameters, data: Any, roster: Membership, count: Any
    ) -> Progress:
        def step(_: Any, progress: Progress) -> Progress:
            sums, drawn = self._sums(progress.state, dials, data, roster)
            return self._advance(sums, progress, drawn, dials)

        return jax.lax.fori_loop(0, count, step, start)


_engine = functools.lru_cache(maxsize=64)(Engine)
_joined = jax.jit(dp_sgd.joined, static_argnums=0, donate_argnums=1)


def _recorded(decay: float, before: Progress, state: TrainState, info: StepInfo) -> Progress:
    average = before.average
    if decay:
        moved = dp_sgd.updated(average, state.params["params"], decay, state.step)
        average = dp_sgd.where(state.step > before.state.step, moved, average)
    dropped = jnp.where(state.step > before.state.step, info.noisy_dropped, 0)
    counts = jnp.array([info.loss * info.batch_size, info.batch_size, dropped], jnp.float32)
    return Progress(state, average, before.tally + counts)

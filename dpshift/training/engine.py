"""The parts of a step as compiled programs: for one run or a stack, on one device or many."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from dpshift.checks import DpshiftError
from dpshift.privacy import summation
from dpshift.privacy.clipping import count_rows
from dpshift.privacy.keys import is_key
from dpshift.privacy.plan import Plan
from dpshift.training import averaging, devices, lanes, mechanism, sizing, streaming
from dpshift.training.devices import AXIS, SPLIT, WHOLE
from dpshift.training.mechanism import Dials, Drawn, Objective, StepInfo, Sums, TrainState
from dpshift.training.roster import Roster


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
    optimizer_of: mechanism.OptimizerOf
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
    leaves, structure = jax.tree.flatten((params, streaming.example(data)))
    return _footprint(objective, structure, tuple((x.shape, x.dtype) for x in leaves))


@functools.lru_cache(maxsize=32)
def _footprint(objective: Objective, structure: Any, types: tuple[Any, ...]) -> sizing.Footprint:
    shapes = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*t) for t in types])
    return sizing.footprint(objective, *shapes)


def _fingerprint(objective: Objective, optimizer_of: mechanism.OptimizerOf, *values: Any) -> str:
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
    optimizer_of: mechanism.OptimizerOf,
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
    is_hosted = sizing.is_hosted(cost, batch) or bool(jax.tree.leaves(streaming.split(data)[1]))
    block = summation.block_rows(chunk_size)
    cells = summation.cell_count(units, block)
    is_short = not plan.unit and (n <= summation.BLOCK_ROWS or summation.is_one_sum(units))
    layout = (chunk_size // block * block, is_hosted, width > 1, averaging, mesh)
    shapes = (params, streaming.example(data))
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
        self, state: TrainState, dials: Dials, data: Any, roster: Roster, *, donate: bool
    ) -> tuple[TrainState, StepInfo]:
        # A loop over chunks can be differentiated only if Python runs it.
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, data)))
        if self.design.is_hosted or is_traced:
            drawn, rounds, _ = self._drawing(dials, state.step, roster)
            if not isinstance(rounds, jax.core.Tracer):
                sums = self._hosted_sums(state.params, drawn, int(rounds), dials, data)
                return self._updating[donate](sums, state, (drawn, dials))
            if jax.tree.leaves(streaming.split(data)[1]):
                raise DpshiftError("streamed data cannot be read under jit; call the step as it is")
        return self._whole_step[donate](state, dials, data, roster)

    def steps(
        self,
        progress: Progress,
        dials: Dials,
        data: Any,
        roster: Roster,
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

    def _hosted_sums(self, params: Any, drawn: Drawn, rounds: int, dials: Dials, data: Any) -> Any:
        mesh, (resident, streams) = self.design.mesh, streaming.split(data)
        shapes, structure = jax.tree.flatten(streaming.example(data))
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
        blocks = lanes.sum_chunks(add_chunk, zeros, rounds, longest, is_serial=bool(mesh))
        return functools.reduce(functools.partial(_joined, bool(self.design.plain_chunks)), blocks)

    def _each(self, f: Callable[..., Any], *shared: Any) -> Callable[..., Any]:
        part = functools.partial(f, *shared)
        return jax.vmap(part) if self.design.is_stacked else part

    def _chunk_number(self, round_number: Any) -> Any:
        mesh = self.design.mesh
        return round_number * mesh.size + jax.lax.axis_index(AXIS) if mesh else round_number

    def _draw(self, dials: Dials, step: jax.Array, roster: Roster) -> tuple[Drawn, Any, jax.Array]:
        design = self.design
        drawn = self._each(mechanism.draw, design.num_examples, roster)(dials, step)
        if design.cells > 1:
            layout = (design.num_examples, design.cells, summation.block_rows(design.chunk_size))
            drawn = self._each(mechanism.in_cells, *layout, roster)(drawn)
        in_a_round = design.chunk_size * (design.mesh.size if design.mesh else 1)
        return drawn, -(-drawn.marks.ends[..., -1].max() // in_a_round), step + 1

    def _zeros(self, example: Any, params: Any) -> Sums:
        shared = (self.design.objective, self.design.chunk_size, example)
        return self._each(mechanism.zero_sums, *shared)(params)

    def _rows(self, round_number: Any, drawn: Drawn) -> jax.Array:
        number = self._chunk_number(round_number)
        return self._each(mechanism.chunk_rows, self.design.chunk_size, number)(drawn)[0]

    def _add(self, sums: Sums, fetched: Any, round_number: Any, data: Any, *run: Any) -> Sums:
        shared = (self.design.objective, self.design.chunk_size, self._chunk_number(round_number))
        return self._each(mechanism.add_chunk, *shared, data)(fetched, sums, *run)

    def _update(self, sums: Sums, state: TrainState, *run: Any) -> tuple[TrainState, StepInfo]:
        design = self.design
        sums = mechanism.over_devices(design.objective, sums, AXIS) if design.mesh else sums
        update = self._each(mechanism.update, design.objective, design.optimizer_of)
        return update(state, sums, *run)

    def _advance(self, sums: Sums, before: Progress, *run: Any) -> Progress:
        stepped = self._update(sums, before.state, *run)
        return self._each(_recorded, self.design.averaging)(before, *stepped)

    def _sums(
        self, state: TrainState, dials: Dials, data: Any, roster: Roster
    ) -> tuple[Sums, Drawn]:
        drawn, rounds, _ = self._draw(dials, state.step, roster)
        resident, nothing = streaming.split(data)

        def add_chunk(number: jax.Array, sums: Sums) -> Sums:
            return self._add(sums, nothing, number, resident, state.params, drawn, dials)

        zeros = self._zeros(streaming.example(data), state.params)
        if not (chunks := self.design.plain_chunks):
            return jax.lax.fori_loop(0, rounds, add_chunk, zeros), drawn

        def add_block(number: jax.Array, total: Sums) -> Sums:
            span = (number * chunks, jnp.minimum((number + 1) * chunks, rounds))
            return mechanism.joined(True, total, jax.lax.fori_loop(*span, add_chunk, zeros))

        blocks = -(-rounds // chunks)
        return jax.lax.fori_loop(0, blocks, add_block, mechanism.with_low_part(zeros)), drawn

    def _step(self, state: TrainState, dials: Dials, data: Any, roster: Roster) -> Any:
        sums, drawn = self._sums(state, dials, data, roster)
        return self._update(sums, state, drawn, dials)

    def _steps(
        self, start: Progress, dials: Dials, data: Any, roster: Roster, count: Any
    ) -> Progress:
        def step(_: Any, progress: Progress) -> Progress:
            sums, drawn = self._sums(progress.state, dials, data, roster)
            return self._advance(sums, progress, drawn, dials)

        return jax.lax.fori_loop(0, count, step, start)


_engine = functools.lru_cache(maxsize=64)(Engine)
_joined = jax.jit(mechanism.joined, static_argnums=0, donate_argnums=1)


def _recorded(decay: float, before: Progress, state: TrainState, info: StepInfo) -> Progress:
    average = before.average
    if decay:
        moved = averaging.updated(average, state.params["params"], decay, state.step)
        average = mechanism.where(state.step > before.state.step, moved, average)
    dropped = jnp.where(state.step > before.state.step, info.noisy_dropped, 0)
    counts = jnp.array([info.loss * info.batch_size, info.batch_size, dropped], jnp.float32)
    return Progress(state, average, before.tally + counts)

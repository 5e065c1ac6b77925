"""The values of several runs side by side on the device, each in a seat of its own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.privacy.onepass.factors import widen
from dpshift.training import averaging, devices, engine, group_dro, mechanism, sizing, streaming
from dpshift.training.engine import Progress
from dpshift.training.job import Job, StackedRun
from dpshift.training.losses import Loss
from dpshift.training.mechanism import Dials, OptimizerOf
from dpshift.training.network import Network
from dpshift.training.trained import batched_outputs


class Stack:
    """For runs of the same kind as `like`. A stack of one has no leading axis, and no `vmap`."""

    def __init__(self, job: Job, optimizer_of: OptimizerOf, like: StackedRun) -> None:
        self._job, self._optimizer_of, self._plan = job, job.optimizer(optimizer_of), like.plan
        self._shapes = jax.eval_shape(lambda: job.begin(like)[1])
        self._objective = job.objective(like.plan, self._shapes)
        self._cost = engine.footprint(self._objective, self._shapes, job.rows)
        self._settings = like.settings
        self._batch_rows = job.batch_rows(like.plan)
        self._progress: Any = None
        self._dials: Any = None
        self._best: Any = None
        self.width = 0

    def width_for(self, runs: int) -> int:
        count = self._job.mesh.size if self._job.mesh else 1
        return sizing.stack_width(self._cost, self._batch_rows, runs, devices=count)

    @property
    def burst(self) -> int:
        return sizing.burst_steps(self._cost, self._batch_rows, self.width)

    def open(self, width: int) -> None:
        """Sets the number of seats, which is part of the compiled program."""
        job, self.width = self._job, width
        parts = (self._objective, self._optimizer_of, self._plan, self._shapes, job.rows)
        self._engine = engine.build(
            *parts, width=width, averaging=job.averaging, mesh=job.mesh, settings=self._settings
        )

    @property
    def network(self) -> Network:
        """One whose compiled predictions serve no model that computes something else."""
        return dataclasses.replace(self._job.network, fingerprint=self._engine.design.fingerprint)

    def keep_only(self, seats: list[int]) -> None:
        kept = np.array(seats) if len(seats) > 1 else seats[0]
        held = _taken((self._progress, self._dials, self._best), kept)
        self._progress, self._dials, self._best = held
        self.open(len(seats))

    def seat(self, seat: int, run: StackedRun) -> None:
        job, frozen = self._job, self._objective.frozen
        key, start = job.begin(run)
        dials = Dials.of(key, run.plan, frozen, **run.settings)
        layout = f"{run.plan} {self.width} {self._engine.design.layout}"
        devices.check_same(job.mesh, "their plans or chunks", layout)
        start, dials = devices.agreed(job.mesh, (start, dials))
        one = _begun(frozen, self._optimizer_of, bool(job.averaging), start, dials)
        self._progress, self._dials = self._put((self._progress, self._dials), seat, one)

    def _put(self, stacked: Any, seat: int, one: Any) -> Any:
        if self.width == 1:
            return one
        is_first = not jax.tree.leaves(stacked)
        return _repeated(one, self.width) if is_first else _seated(stacked, seat, one)

    def _own(self, stacked: Any, seat: int) -> Any:
        return _taken(stacked, seat) if self.width > 1 else stacked

    def progress(self, seat: int) -> Progress:
        return self._own(self._progress, seat)

    def restore(self, seat: int, progress: Progress, best: dict[str, Any] | None) -> None:
        """Puts a seated run back to where it was."""
        self._progress = self._put(self._progress, seat, progress)
        if best is not None:
            self._best = self._put(self._best, seat, best)

    @functools.cached_property
    def _data(self) -> tuple[Any, Any]:
        job = self._job
        roster = jax.tree.map(jnp.asarray, job.roster.indexed())
        if job.mesh and job.mesh.is_multi_process:
            arrays = jax.tree.leaves((job.data, roster))
            devices.check_same(job.mesh, "their data", *map(streaming.sample, arrays))
        return engine.placed(job.mesh, (job.rows, roster))

    def advance(self, until: np.ndarray, count: int, on_step: Callable[[], None]) -> None:
        """`count` steps, in which a seat stands still once it has reached its `until`."""
        mesh, dials = self._job.mesh, self._dials._replace(until=self._by_seat(until))
        progress, dials = devices.spread(mesh, (self._progress, dials))
        progress = self._engine.steps(progress, dials, *self._data, count, on_step)
        self._progress = devices.gathered(mesh, progress)

    def tallies(self) -> np.ndarray:
        """Each seat's sums of losses, drawn rows and `noisy_dropped` since the last call."""
        tally = np.array(self._progress.tally)
        self._progress = self._progress._replace(tally=jnp.asarray(np.zeros_like(tally)))
        return tally.reshape(self.width, -1).astype(float)

    def validation_losses(self) -> np.ndarray:
        job, network = self._job, self.network
        assert job.validation
        x, y = job.validation
        network = Network(_Abreast(network)) if self.width > 1 else network
        outputs = batched_outputs(network, _variables(self._progress), x, models=self.width)
        outputs = outputs if self.width > 1 else jax.tree.map(lambda x: x[:, None], outputs)
        losses = _mean_losses(job.loss, self.network, outputs, y)
        # Processes that disagreed in the last digit could stop apart, and wait for ever.
        return np.asarray(devices.agreed(job.mesh, losses), float)

    def remember(self, is_best: np.ndarray) -> None:
        """Keeps those seats' present variables as their best."""
        if is_best.any():
            now = _variables(self._progress)
            is_whole = self._best is None or self.width == 1
            self._best = now if is_whole else _chosen(is_best, now, self._best)

    def variables(self, seat: int, *, best: bool = False) -> dict[str, Any]:
        return self._own(self._best if best else _variables(self._progress), seat)

    def has_diverged(self, seat: int) -> bool:
        leaves = jax.tree.leaves(self.variables(seat)["params"])
        return not all(np.isfinite(np.asarray(leaf, np.float64)).all() for leaf in leaves)

    def _by_seat(self, numbers: np.ndarray) -> np.ndarray:
        return numbers.astype(np.int32).reshape(-1 if self.width > 1 else ())


@dataclasses.dataclass(frozen=True)
class _Abreast:
    """Gives each row one output for each seat."""

    network: Network

    def __call__(self, variables: Any, x: jax.Array, key: jax.Array | None) -> Any:
        return jax.vmap(self.network.of_each, (0, None), 1)(variables, x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _begun(
    frozen: Any, optimizer_of: OptimizerOf, is_averaged: bool, start: Any, dials: Dials
) -> tuple[Progress, Dials]:
    dials = jax.tree.map(mechanism.strongly_typed, dials)
    mechanism.check_optimizer(optimizer := optimizer_of(**dials.settings))
    state = mechanism.start(frozen, optimizer, start)
    # A compiled loop needs the optimiser's state in the types that its updates will give it.
    params = frozen.trainable(state.params)
    _, later = jax.eval_shape(
        optimizer.update, jax.tree.map(widen, params), state.opt_state, params
    )
    promoted = jax.tree.map(
        lambda x, y: jnp.where(True, x, jnp.zeros_like(y)), state.opt_state, later
    )
    state = state._replace(opt_state=promoted)
    average = jax.tree.map(widen, state.params["params"]) if is_averaged else None
    # Copied, since steps reuse this memory and the caller may still hold `start`.
    return jax.tree.map(jnp.copy, Progress(state, average, jnp.zeros(3, jnp.float32))), dials


@jax.jit
def _variables(progress: Progress) -> dict[str, Any]:
    kept = {name: x for name, x in progress.state.params.items() if name != group_dro.WEIGHTS}
    if progress.average is not None:
        kept["params"] = averaging.like(progress.average, kept["params"])
    return jax.tree.map(jnp.copy, kept)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mean_losses(loss: Loss, _: Network, outputs: Any, y: jax.Array) -> jax.Array:
    """The network's fingerprint covers the loss too."""
    losses = jax.vmap(jax.vmap(loss), (1, None))(outputs, y)
    return losses.reshape(len(losses), -1).mean(axis=1)


@functools.partial(jax.jit, static_argnums=1)
def _repeated(one: Any, width: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (width, *x.shape)), one)


@functools.partial(jax.jit, donate_argnums=0)
def _seated(stacked: Any, seat: int, one: Any) -> Any:
    return jax.tree.map(
        lambda x, new: jax.lax.dynamic_update_index_in_dim(x, new, seat, 0),
        stacked,
        one,
    )


@jax.jit
def _taken(stacked: Any, seats: Any) -> Any:
    return jax.tree.map(lambda x: x[seats], stacked)


_chosen = jax.jit(jax.vmap(mechanism.where))

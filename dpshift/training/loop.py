"""Leads runs of one kind through their epochs on a stack. A finished run frees its seat."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.privacy.clipping.terms import widen
from dpshift.privacy.keys import is_secret
from dpshift.privacy.plan import steps_for
from dpshift.storage.archive import Archive
from dpshift.training import batches, devices, dp_sgd, group_dro, kernel, optimizers, sizing
from dpshift.training.checkpoint import Checkpoint, Clock
from dpshift.training.kernel import Progress
from dpshift.training.network import Network
from dpshift.training.objective import Loss
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.state import Hyperparameters
from dpshift.training.trained import Epoch, Keys, Trained, batched_outputs, dropped_share


class Stack:
    """For runs of the same kind as `like`. A stack of one has no leading axis, and no `vmap`."""

    def __init__(self, job: Problem, optimizer_of: OptimizerOf, like: StackedRun) -> None:
        self._job, self._optimizer_of, self._plan = job, job.optimizer(optimizer_of), like.plan
        self._shapes = jax.eval_shape(lambda: job.begin(like)[1])
        self._objective = job.objective(like.plan, self._shapes)
        self._cost = kernel.footprint(self._objective, self._shapes, job.rows)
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
        self._engine = kernel.build(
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
        dials = Hyperparameters.of(key, run.plan, frozen, **run.settings)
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
            devices.check_same(job.mesh, "their data", *map(batches.sample, arrays))
        return kernel.placed(job.mesh, (job.rows, roster))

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
    frozen: Any, optimizer_of: OptimizerOf, is_averaged: bool, start: Any, dials: Hyperparameters
) -> tuple[Progress, Hyperparameters]:
    dials = jax.tree.map(dp_sgd.strongly_typed, dials)
    optimizers.check_optimizer(optimizer := optimizer_of(**dials.settings))
    state = dp_sgd.start(frozen, optimizer, start)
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
        kept["params"] = dp_sgd.like(progress.average, kept["params"])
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


_chosen = jax.jit(jax.vmap(dp_sgd.where))


@dataclasses.dataclass
class Seated:
    """`kept` holds the variables after each of the run's `checkpoint_steps`."""

    number: int
    run: StackedRun
    checkpoint: Checkpoint | None
    done: int = 0
    history: list[Epoch] = dataclasses.field(default_factory=list)
    kept: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    best_loss: float = math.inf
    best_epochs: int = 1
    keys: Keys = Keys.SECRET

    @property
    def epoch_end(self) -> int:
        plan = self.run.plan
        return min(steps_for(len(self.history) + 1, plan.num_examples, plan.batch_size), plan.steps)

    @property
    def has_best(self) -> bool:
        return self.best_loss < math.inf

    def is_finished(self, patience: int | None) -> bool:
        is_through = bool(self.history) and self.history[-1].step == self.run.plan.steps
        return is_through or len(self.history) - self.best_epochs >= (patience or math.inf)

    def take(self, stack: Stack, seat: int, job: Problem) -> None:
        stack.seat(seat, self.run)
        if stored := self.checkpoint and self.checkpoint.load(job.mesh):
            self._restore(stored, stack, seat)
        if not is_secret(self.run.key) and not self.is_finished(job.patience):
            self.keys = Keys.SEEDED

    def _restore(self, stored: Archive, stack: Stack, seat: int) -> None:
        record, self.keys = stored.header, Keys[stored.header["keys"]]
        self.done, self.history = record["steps_taken"], [Epoch(*e) for e in record["history"]]
        self.best_loss, self.best_epochs = float(record["best_loss"]), record["best_epochs"]
        start = stack.variables(seat)
        like = self._tree(stack, seat, start, dict.fromkeys(record["kept"], start).items())
        tree = stored.like(like)
        stack.restore(seat, tree["progress"], tree["best"])
        self.kept = {step: tree["kept"][str(step)] for step in record["kept"]}

    def _tree(
        self, stack: Stack, seat: int, best: Any, kept: Iterable[tuple[int, Any]]
    ) -> dict[str, Any]:
        return {
            "progress": stack.progress(seat),
            "best": best if self.has_best else None,
            "kept": {str(step): variables for step, variables in kept},
        }

    def save(self, stack: Stack, seat: int, *, is_finished: bool = False) -> None:
        if self.checkpoint:
            record = {
                "steps_taken": self.done,
                "is_finished": is_finished,
                "keys": self.keys.name,
                "history": self.history,
                "best_loss": repr(self.best_loss),
                "best_epochs": self.best_epochs,
                "kept": list(self.kept),
            }
            best = stack.variables(seat, best=self.has_best)
            self.checkpoint.save(record, self._tree(stack, seat, best, self.kept.items()))

    def leave(self, stack: Stack, seat: int, job: Problem) -> Trained:
        if self.checkpoint and self.checkpoint.is_final:
            self.save(stack, seat, is_finished=True)
        variables = stack.variables(seat, best=self.has_best)
        plan, history = self.run.plan, tuple(self.history)
        record = (plan, history, self.kept, stack.has_diverged(seat), dropped_share(plan, history))
        return Trained(stack.network, variables, *record, self.keys, bool(job.validation))


# (a run's place in the list, the steps that it has taken)
OnStep = Callable[[int, int], None]
_BURSTS_A_COMPILATION = 32  # with less work left, a narrower stack is not worth compiling


def width_for(job: Problem, optimizer_of: OptimizerOf, runs: Sequence[StackedRun]) -> int:
    """How many of these runs train at once by default."""
    return Stack(job, optimizer_of, runs[0]).width_for(len(runs))


def finishing(
    job: Problem,
    optimizer_of: OptimizerOf,
    runs: Sequence[StackedRun],
    width: int | None = None,
    on_step: OnStep | None = None,
    checkpoints: Sequence[Checkpoint | None] = (),
) -> Iterator[tuple[int, Trained]]:
    """Each run's place in `runs` and its model, as it finishes. `checkpoints` go with `runs`."""
    for run in runs:
        job.check(run.plan)
    stack, clock = Stack(job, optimizer_of, runs[0]), Clock()
    waiting = collections.deque(
        map(Seated, itertools.count(), runs, checkpoints or [None] * len(runs))
    )
    if "rbg" in str(jax.random.key_impl(runs[0].key)):
        width = 1  # under `vmap` these generators read the first key alone
    stack.open(width or stack.width_for(len(runs)))
    seats: dict[int, Seated] = {}

    def save_if_due() -> None:
        if checkpoints and clock.is_due():
            for seat, seated in seats.items():
                seated.save(stack, seat)
            clock.saved()

    while seats or waiting:
        for seat in range(stack.width):
            if seat not in seats and waiting:
                seats[seat] = waiting.popleft()
                seats[seat].take(stack, seat, job)
        if not any(seated.is_finished(job.patience) for seated in seats.values()):
            steps_left = max(seated.run.plan.steps - seated.done for seated in seats.values())
            if 2 * len(seats) <= stack.width and steps_left > _BURSTS_A_COMPILATION * stack.burst:
                stack.keep_only(list(seats))
                seats = dict(enumerate(seats.values()))
            _train_an_epoch(stack, seats, on_step, save_if_due)
            _close_the_epoch(job, stack, seats)
        for seat, seated in list(seats.items()):
            if seated.is_finished(job.patience):
                del seats[seat]
                yield seated.number, seated.leave(stack, seat, job)


def _train_an_epoch(
    stack: Stack, seats: dict[int, Seated], on_step: OnStep | None, after_burst: Callable[[], None]
) -> None:
    ends = {seat: seated.epoch_end for seat, seated in seats.items()}
    until = np.array([ends.get(seat, 0) for seat in range(stack.width)])

    def count_a_step() -> None:
        for seat, seated in seats.items():
            if seated.done < ends[seat]:
                seated.done += 1
                if on_step:
                    on_step(seated.number, seated.done)

    while True:
        count = min(max(ends[seat] - seated.done for seat, seated in seats.items()), stack.burst)
        for seat, seated in seats.items():
            wanted, done = seated.run.checkpoint_steps, seated.done
            if done in wanted and done not in seated.kept:
                seated.kept[done] = stack.variables(seat)
            count = min([count, *(int(s) - done for s in wanted if done < int(s) <= ends[seat])])
        if not count:
            return
        stack.advance(until, count, count_a_step)
        after_burst()


def _close_the_epoch(job: Problem, stack: Stack, seats: dict[int, Seated]) -> None:
    tallies = stack.tallies()
    scores: Any = stack.validation_losses().tolist() if job.validation else [None] * stack.width
    is_best = np.zeros(stack.width, bool)
    for seat, seated in seats.items():
        (loss, drawn, dropped), score = tallies[seat], scores[seat]
        seated.history.append(
            Epoch(seated.done, float(loss / max(drawn, 1)), score, float(dropped))
        )
        if job.patience and score < seated.best_loss:
            is_best[seat], seated.best_loss, seated.best_epochs = True, score, len(seated.history)
    stack.remember(is_best)

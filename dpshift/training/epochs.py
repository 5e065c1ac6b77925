"""Leads runs of one kind through their epochs on a stack. A finished run frees its seat."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from dpshift.training.job import Job, StackedRun
from dpshift.training.mechanism import OptimizerOf
from dpshift.training.stack import Stack
from dpshift.training.trained import Epoch, Trained

# (a run's place in the list, the steps that it has taken)
OnStep = Callable[[int, int], None]
_DROPPED = "some examples had NaN or infinite gradients and were left out; check inputs and loss"
_BURSTS_A_COMPILATION = 32  # with less work left, a narrower stack is not worth compiling


def steps_for(epochs: float, num_examples: int, batch_size: float) -> int:
    return math.ceil(epochs * num_examples / batch_size)


@dataclasses.dataclass
class _Seated:
    number: int
    run: StackedRun
    done: int = 0
    history: list[Epoch] = dataclasses.field(default_factory=list)
    checkpoints: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    best_loss: float = math.inf
    best_epochs: int = 1

    @property
    def epoch_end(self) -> int:
        plan = self.run.plan
        return min(steps_for(len(self.history) + 1, plan.num_examples, plan.batch_size), plan.steps)


def width_for(job: Job, optimizer_of: OptimizerOf, runs: Sequence[StackedRun]) -> int:
    """How many of these runs train at once by default."""
    return Stack(job, optimizer_of, runs[0]).width_for(len(runs))


def finishing(
    job: Job,
    optimizer_of: OptimizerOf,
    runs: Sequence[StackedRun],
    stack_size: int | None = None,
    on_step: OnStep | None = None,
) -> Iterator[tuple[int, Trained]]:
    """Each run's place in `runs` and its model, as it finishes."""
    for run in runs:
        job.check(run.plan)
    stack, waiting = Stack(job, optimizer_of, runs[0]), collections.deque(enumerate(runs))
    if "rbg" in str(jax.random.key_impl(runs[0].key)):
        stack_size = 1  # under `vmap` these generators read the first key alone
    stack.open(min(stack_size or stack.width_for(len(runs)), len(runs)))
    seats: dict[int, _Seated] = {}
    while seats or waiting:
        for seat in range(stack.width):
            if seat not in seats and waiting:
                seats[seat] = _Seated(*waiting.popleft())
                stack.seat(seat, seats[seat].run)
        steps_left = max(seated.run.plan.steps - seated.done for seated in seats.values())
        if 2 * len(seats) <= stack.width and steps_left > _BURSTS_A_COMPILATION * stack.burst:
            stack.keep_only(list(seats))
            seats = dict(enumerate(seats.values()))
        _train_an_epoch(stack, seats, on_step)
        _close_the_epoch(job, stack, seats)
        for seat, seated in list(seats.items()):
            stale = len(seated.history) - seated.best_epochs
            if seated.done == seated.run.plan.steps or stale >= (job.patience or math.inf):
                del seats[seat]
                variables = stack.variables(seat, best=seated.best_loss < math.inf)
                record = (seated.run.plan, tuple(seated.history), seated.checkpoints)
                yield seated.number, Trained(job.network, variables, *record)


def _train_an_epoch(stack: Stack, seats: dict[int, _Seated], on_step: OnStep | None) -> None:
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
            if done in wanted and done not in seated.checkpoints:
                seated.checkpoints[done] = stack.variables(seat)
            count = min([count, *(int(s) - done for s in wanted if done < int(s) <= ends[seat])])
        if not count:
            return
        stack.advance(until, count, count_a_step)


def _close_the_epoch(job: Job, stack: Stack, seats: dict[int, _Seated]) -> None:
    tallies = stack.tallies()
    scores: Any = stack.validation_losses().tolist() if job.validation else [None] * stack.width
    is_best = np.zeros(stack.width, bool)
    for seat, seated in seats.items():
        (loss, drawn, dropped), score = tallies[seat], scores[seat]
        if dropped:
            warnings.warn(_DROPPED, stacklevel=4)
        seated.history.append(Epoch(seated.done, float(loss / max(drawn, 1)), score))
        if job.patience and score < seated.best_loss:
            is_best[seat], seated.best_loss, seated.best_epochs = True, score, len(seated.history)
    stack.remember(is_best)

"""Leads runs of one kind through their epochs on a stack. A finished run frees its seat."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from dpshift.training.checkpoint import Checkpoint, Clock
from dpshift.training.job import Job, StackedRun
from dpshift.training.mechanism import OptimizerOf
from dpshift.training.seated import Seated
from dpshift.training.stack import Stack
from dpshift.training.trained import Epoch, Trained

# (a run's place in the list, the steps that it has taken)
OnStep = Callable[[int, int], None]
_BURSTS_A_COMPILATION = 32  # with less work left, a narrower stack is not worth compiling


def width_for(job: Job, optimizer_of: OptimizerOf, runs: Sequence[StackedRun]) -> int:
    """How many of these runs train at once by default."""
    return Stack(job, optimizer_of, runs[0]).width_for(len(runs))


def finishing(
    job: Job,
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


def _close_the_epoch(job: Job, stack: Stack, seats: dict[int, Seated]) -> None:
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

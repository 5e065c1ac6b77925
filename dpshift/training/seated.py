"""One run on a stack: how far it has come, from its start or its checkpoint to its model."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from dpshift.archive import Archive
from dpshift.privacy.keys import is_secret
from dpshift.privacy.plan import steps_for
from dpshift.training.checkpoint import Checkpoint
from dpshift.training.job import Job, StackedRun
from dpshift.training.stack import Stack
from dpshift.training.trained import Epoch, Keys, Trained, dropped_share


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

    def take(self, stack: Stack, seat: int, job: Job) -> None:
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

    def leave(self, stack: Stack, seat: int, job: Job) -> Trained:
        if self.checkpoint and self.checkpoint.is_final:
            self.save(stack, seat, is_finished=True)
        variables = stack.variables(seat, best=self.has_best)
        plan, history = self.run.plan, tuple(self.history)
        record = (plan, history, self.kept, stack.has_diverged(seat), dropped_share(plan, history))
        return Trained(stack.network, variables, *record, self.keys, bool(job.validation))

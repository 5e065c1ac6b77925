"""How far a run has come. The driver keeps this record on the host, beside the device's state."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from dpshift.privacy.balancing import GroupWeights
from dpshift.privacy.plan import steps_for
from dpshift.training.problem import StackedRun
from dpshift.training.trained import Epoch, Keys


class Progress(NamedTuple):
    """One run's record.

    Attributes:
      number: the run's place in the list that the driver was given.
      steps: how many it has taken.
      history: its finished epochs.
      snapshots: its variables after each of its `checkpoint_steps` so far.
      best_loss: its lowest validation loss, which it had after `best_epoch` epochs.
      keys: whether every step so far had a secret key.
      weights: of its groups, in Balanced DP-SGD.
    """

    number: int
    run: StackedRun
    steps: int = 0
    history: tuple[Epoch, ...] = ()
    snapshots: Mapping[int, dict[str, Any]] = MappingProxyType({})
    best_loss: float = math.inf
    best_epoch: int = 1
    keys: Keys = Keys.SECRET
    weights: GroupWeights | None = None

    @property
    def epoch_end(self) -> int:
        """The number of steps after which the present epoch ends."""
        plan = self.run.plan
        return min(steps_for(len(self.history) + 1, plan.num_examples, plan.batch_size), plan.steps)

    @property
    def next_snapshot(self) -> float:
        """The next of the run's `checkpoint_steps` in this epoch; infinite if there is none."""
        due = (int(step) for step in self.run.checkpoint_steps)
        return min((s for s in due if self.steps < s <= self.epoch_end), default=math.inf)

    @property
    def has_best(self) -> bool:
        """Whether early stopping has an epoch to go back to."""
        return self.best_loss < math.inf

    def is_finished(self, patience: int | None) -> bool:
        """Whether the plan's steps are spent, or `patience` epochs brought no better model."""
        is_through = bool(self.history) and self.history[-1].step == self.run.plan.steps
        return is_through or len(self.history) - self.best_epoch >= (patience or math.inf)

    def after_steps(self, count: int) -> Self:
        """The record `count` steps later. A run waits at its epoch's end for the others."""
        return self._replace(steps=min(self.steps + count, self.epoch_end))

    def after_epoch(self, epoch: Epoch, is_best: bool, errors: Any) -> Self:
        """The record with one more finished epoch. `errors` are its groups' noisy sums of those."""
        later, plan = self._replace(history=(*self.history, epoch)), self.run.plan
        if self.weights and epoch.step < plan.steps:
            steps = epoch.step - (self.history[-1].step if self.history else 0)
            later = later._replace(weights=plan.reweighted(self.weights, errors, steps))
        if is_best and epoch.validation_loss is not None:
            return later._replace(best_loss=epoch.validation_loss, best_epoch=len(later.history))
        return later

"""The numbers that a run hands to a logger. Their names mark those that are not private."""

import dataclasses
import math
from collections.abc import Callable

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.training.progress import Progress
from dpshift.training.trained import Keys

# (a run's place in the list, the steps that it has taken, numbers by name)
OnMetrics = Callable[[int, int, dict[str, float]], None]


@dataclasses.dataclass(eq=False)
class MetricsLog:
    """Calls `on_metrics` after each epoch, and every `every` steps if that is set."""

    on_metrics: OnMetrics
    every: int | None = None
    # For each run: its steps, and the epoch's sums of losses and rows, when it last reported.
    _last: dict[int, tuple[int, float, float]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, on_metrics: OnMetrics | None, every: int | None) -> "MetricsLog | None":
        """Checks these arguments of `train`."""
        if every is not None and on_metrics is None:
            raise DpshiftError("log_every says how often on_metrics is called; pass that too")
        if on_metrics is None:
            return None
        return cls(
            on_metrics, None if every is None else checks.integer("log_every", every, at_least=1)
        )

    def steps_to_next(self, progress: Progress) -> float:
        """How many steps a run may take before it has to report."""
        is_waiting = progress.steps == progress.epoch_end
        return (
            math.inf if is_waiting or not self.every else self.every - progress.steps % self.every
        )

    def after_steps(self, progress: Progress, loss: float, rows: float) -> None:
        """Reports the mean loss since the last report, from the epoch's sums so far."""
        steps, loss_before, rows_before = self._last.get(progress.number, (-1, 0, 0))
        if self.every and progress.steps % self.every == 0 and progress.steps > steps:
            mean = (loss - loss_before) / max(rows - rows_before, 1)
            self.on_metrics(progress.number, progress.steps, {"not_private/step_loss": mean})
            self._last[progress.number] = progress.steps, loss, rows

    def after_epoch(self, progress: Progress, *, stops_early: bool) -> None:
        """Reports the last epoch. A run that may stop early is charged for its whole plan."""
        epoch, plan = progress.history[-1], progress.run.plan
        metrics = {"not_private/train_loss": epoch.train_loss}
        if epoch.validation_loss is not None:
            metrics["not_private/validation_loss"] = epoch.validation_loss
        spent = math.inf
        if progress.keys is Keys.SECRET:
            spent = plan.guarantee(None if stops_early else epoch.step).epsilon
        self.on_metrics(progress.number, epoch.step, metrics | {"privacy/epsilon": spent})
        self._last[progress.number] = epoch.step, 0, 0

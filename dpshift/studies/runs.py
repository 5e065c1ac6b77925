"""A planned run: checked, costed and ready to execute."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optax

from dpshift.studies.metrics import Row
from dpshift.studies.scenario import Scenario, Shift
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss


class Run(NamedTuple):
    """`execute` reports the share of its work done, from 0 to 1, and returns its measurements.

    A run that may join a stack has a `source` to train in its place. `settings` tell it from
    others of the same label.
    """

    label: str
    work: float
    execute: Callable[[Callable[[float], None]], list[Row]] | None
    source: Any = None
    settings: tuple[float, ...] = ()


class PlannedStudy(NamedTuple):
    """`source` is the name and fingerprint of the data, where the study brings its own.

    `verdict_metric` selects among settings and judges them; `metric` is the first one stored.
    `scenarios` are as the shift made them, before any features, whose digest is `weights`.
    """

    runs: list[Run]
    model: str
    task: str
    train_examples: int
    about: str
    source: tuple[str, str] | None = None
    metric: str = "accuracy"
    verdict_metric: str = "accuracy"
    scenarios: Sequence[Scenario] = ()
    weights: str = ""


@dataclasses.dataclass(frozen=True)
class OwnParts:
    """Values that replace what the config names; see `run_study`."""

    model: Model | Callable[[int], Model] | None = None
    shift: Shift | None = None
    loss: Loss | None = None
    optimizer: Callable[[float], optax.GradientTransformation] | None = None
    augment: Augment | None = None

    def given(self) -> dict[str, str]:
        parts = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            name: getattr(part, "__name__", type(part).__name__)
            for name, part in parts.items()
            if part is not None
        }

"""A planned run: checked, costed and ready to execute."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from dpshift.data.dataset import Dataset, ShiftedSet
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    """A model is trained once on `dataset.train` and scored on every one of `tests`.

    Attributes:
      dataset: the training and validation rows, and the class names.
      tests: the shifted sets.
      name: tells a study's scenarios apart.
      group_names: a name for each number in the splits' `groups`; by default the dataset's.
      about: how the shift was made, for the report.
    """

    dataset: Dataset
    tests: Sequence[ShiftedSet]
    name: str = "original"
    group_names: Sequence[str] = ()
    about: str = "The shift was supplied from Python."

    def __post_init__(self) -> None:
        object.__setattr__(self, "group_names", self.group_names or self.dataset.group_names)


Shift = Callable[[Dataset, ConfigDict], Sequence[Scenario]]


def unshifted(dataset: Dataset) -> ShiftedSet:
    return ShiftedSet("none", 0, lambda: dataset.test, origin="held out")


class PlannedRun(NamedTuple):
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

    runs: list[PlannedRun]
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
class CustomParts:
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


def _words(*names: object) -> np.ndarray:
    return np.frombuffer(hashlib.sha256("\0".join(map(str, names)).encode()).digest(), "<u4")


def key_for(*names: object) -> jax.Array:
    return jax.random.wrap_key_data(jnp.asarray(_words(*names)[:2]), impl="threefry2x32")


def rng_for(*names: object) -> np.random.Generator:
    return np.random.default_rng(_words(*names))


# Names of settings, and why nothing reads them. A name that ends in a dot stands for its section.
Unused = Iterator[tuple[list[str], str]]

"""What the stages of every study share: scenarios, planned runs, and named random streams."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from dpshift.data.dataset import Dataset, ShiftedSet
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss

# One measurement: a row of the results table, by column name.
Row = dict[str, Any]
# A user's metric: one number from a model's outputs, a row for each example, and the labels.
OwnMetric = Callable[[np.ndarray, np.ndarray], float]
# Names of settings, and why nothing reads them. A name that ends in a dot stands for its section.
Unused = Iterator[tuple[list[str], str]]


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    """One training set, and the test sets on which its models are scored.

    A shift is a function from a dataset and the study's config to a list of scenarios. Each run
    trains once on `dataset.train`, and is scored on every one of `tests`.

    Attributes:
      dataset: the training and validation rows, and the class names.
      tests: the test sets. Include one of severity 0, which stands for no shift.
      name: tells a study's scenarios apart.
      group_names: a name for each number in the splits' `groups`; by default the dataset's.
      about: how the shift was made, in a sentence for the report.

    Example:
      >>> import dpshift
      >>> def dimmed(dataset, config):
      ...     dim = dataset.test.with_inputs(dataset.test.x // 2)
      ...     clean = dpshift.ShiftedSet("none", 0, lambda: dataset.test)
      ...     return [dpshift.Scenario(dataset, [clean, dpshift.ShiftedSet("dim", 1, lambda: dim)])]
      >>> (scenario,) = dimmed(dpshift.load_dataset("digits"), None)
      >>> [test.name for test in scenario.tests]
      ['none', 'dim']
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
    """The dataset's ordinary test split, as the test set of severity 0."""
    return ShiftedSet("none", 0, lambda: dataset.test, origin="held out")


# The parts that one method can have for itself, and those that a whole study can be given.
METHOD_PARTS = ("model", "loss", "optimizer", "augment", "frozen")
PARTS = (*METHOD_PARTS, "shift", "variables")


@dataclasses.dataclass(frozen=True)
class CustomParts:
    """Python objects that replace what the config names. `run_study` describes each.

    Attributes:
      by_method: for a method's name, the parts that it has in place of the study's.
      metrics: the user's metrics, by name.
    """

    model: Model | Callable[[int], Model] | None = None
    shift: Shift | None = None
    loss: Loss | None = None
    optimizer: Callable[[float], optax.GradientTransformation] | None = None
    augment: Augment | None = None
    variables: Any = None
    frozen: Callable[[str], bool] | None = None
    by_method: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    metrics: Mapping[str, OwnMetric] = dataclasses.field(default_factory=dict)

    def given(self) -> dict[str, str]:
        """The name of the function or class, for each part that was given, such as "sl.loss"."""
        parts = {name: getattr(self, name) for name in PARTS}
        for section, own in (*self.by_method.items(), ("metrics", self.metrics)):
            parts |= {f"{section}.{name}": part for name, part in own.items()}
        return {
            name: _name_of(part[0] if isinstance(part, tuple) else part)
            for name, part in parts.items()
            if part is not None
        }

    def for_method(self, method: str) -> "CustomParts":
        """The parts with which one method trains."""
        return dataclasses.replace(self, **self.by_method.get(method, {}))


def _name_of(part: Any) -> str:
    return getattr(part, "__name__", type(part).__name__)


class RunKey(NamedTuple):
    """What tells a run from all others in a table of results; -1 stands for a missing value."""

    scenario: str = ""
    method: str = ""
    target_epsilon: float = -1
    sigma: float = -1
    seed: int = -1
    draw: int = -1
    trial: int = -1
    learning_rate: float = -1
    batch_size: float = -1
    clip_norm: float = -1
    weight_decay: float = -1


class PlannedRun(NamedTuple):
    """One run of a study, checked and ready to be made. It has either `execute` or `source`.

    Attributes:
      label: names it in the progress bar and in the journal.
      work: its rough cost, by which runs are shared among workers and progress is weighed.
      execute: makes the run and returns its measurements. It calls its argument with the share of
        its work that is done, from 0 to 1.
      source: the `ShiftRun`, if it trains a network. Similar ones are trained together in a stack.
      settings: the hyperparameters that tell it from other runs of the same label.
      key: finds it among the stored runs of a shift study.
      is_reserve: whether it is outside the first grid, and made only if a later round asks for it.
    """

    label: str
    work: float
    execute: Callable[[Callable[[float], None]], list[Row]] | None
    source: Any = None
    settings: tuple[float, ...] = ()
    key: RunKey = RunKey()
    is_reserve: bool = False


# Takes a function that gives the `Results` so far, and yields the numbers of each round's runs.
Rounds = Callable[[Callable[[], Any]], Iterator[list[int]]]


class PlannedStudy(NamedTuple):
    """The runs of a study, and what its record says about them.

    Attributes:
      runs: all that it may make, in the order in which they are stored.
      model: the model's name.
      task: the two classes that are told apart, in words, or "".
      train_examples: the size of the largest training set.
      about: how the data and the shift were made, for the report.
      source: the name and the fingerprint of the data, if the study brings its own.
      metric: the first metric that is stored.
      verdict_metric: the score that selects among settings and judges robustness.
      scenarios: as the shift made them, before any pretrained features.
      weights: the digest of the pretrained feature extractor's weights, or "".
      rounds: chooses among the runs as their results come in; by default all are made.
      seeds: the most seeds that it may run.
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
    rounds: Rounds | None = None
    seeds: Sequence[int] = ()


def key_for(*names: object) -> jax.Array:
    """A JAX key that depends only on `names`, and so not on which runs came before.

    It is seeded, not secret: a study is a repeatable measurement, and releases no model.
    """
    return jax.random.wrap_key_data(jnp.asarray(_words(*names)[:2]), impl="threefry2x32")


def rng_for(*names: object) -> np.random.Generator:
    """A NumPy generator that depends only on `names`."""
    return np.random.default_rng(_words(*names))


def _words(*names: object) -> np.ndarray:
    return np.frombuffer(hashlib.sha256("\0".join(map(str, names)).encode()).digest(), "<u4")

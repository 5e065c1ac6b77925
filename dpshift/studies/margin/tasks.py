"""The two-class tasks of the margin study, as rows of unit length."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import load_dataset
from dpshift.data.benchmarks import uci
from dpshift.data.dataset import Dataset, Split
from dpshift.data.lazy import Inputs
from dpshift.studies.base import rng_for
from dpshift.training.network import as_inputs


def unit_rows(x: Inputs, *, constant: bool = True) -> np.ndarray:
    """Flattens each row and scales it to length 1, without reading any other row.

    A uint8 image first loses its own mean. `constant` adds a column that stands in for an
    intercept.
    """
    flat = np.asarray(as_inputs(np.asarray(x)), np.float32).reshape(len(x), -1)
    if x.dtype == np.uint8:
        flat = flat - flat.mean(axis=1, keepdims=True)
    if constant:
        flat = np.hstack([flat, np.ones((len(flat), 1), np.float32)])
    return flat / np.linalg.norm(flat, axis=1, keepdims=True)


def two_classes(dataset: Dataset, classes: tuple[int, ...], setting: str) -> Dataset:
    """Returns the task of two `classes`, or with none given the lower half against the upper.

    `setting` names the config's entry in errors.
    """
    if dataset.is_regression:
        raise DpshiftError(f"{dataset} has no classes to separate; use another study")
    if len(classes) not in (0, 2):
        raise DpshiftError(f"{setting} takes two class numbers, such as 3,8, not {classes}")
    for number in classes:
        checks.integer(setting, number, at_least=0, at_most=len(dataset.class_names) - 1)
    return _require_both_classes(
        dataset.two_classes(classes[:1], classes[1:]) if classes else dataset.halves()
    )


def _require_both_classes(task: Dataset) -> Dataset:
    if len(np.unique(task.train.y)) < 2:
        raise DpshiftError("the training rows hold only one of the two classes; use more of them")
    return task


def _fashion_mnist(folder: Path | None, rng: np.random.Generator) -> Dataset:
    # One folder serves all six tasks, and need not hold what Debian has installed.
    is_there = folder is not None and any(folder.glob("**/t10k-labels*"))
    return load_dataset("fashion_mnist", folder if is_there else None).two_classes([7], [9])


TASKS: dict[str, Callable[[Path | None, np.random.Generator], Dataset]] = {
    "adult": lambda folder, rng: uci.adult_features(folder),
    "diabetes": uci.diabetes_features,
    "sentiment": uci.sentiment_features,
    "fashion_mnist": _fashion_mnist,
    "cifar10": lambda folder, rng: load_dataset("cifar10", folder).two_classes([0], [1]),
    "digits": lambda folder, rng: load_dataset("digits").halves(),
}
# Their one-hot columns add up to a constant already.
_TABLES = ("adult", "diabetes")


def load_task(name: str, data: ConfigDict) -> Dataset:
    """Loads one of `TASKS` as unit rows. They do not depend on which other tasks are run."""
    folder = Path(data.dir).expanduser() if data.dir else None
    task = TASKS[name](folder, rng_for(data.seed, name, "split"))

    def prepared(split: Split, role: str, size: int) -> Split:
        split = split.sample(rng_for(data.seed, name, role), size)
        return Split(unit_rows(split.x, constant=name not in _TABLES), split.y)

    train = prepared(task.train, "training rows", data.train_examples)
    test = prepared(task.test, "test rows", data.test_examples)
    return _require_both_classes(dataclasses.replace(task, train=train, test=test))

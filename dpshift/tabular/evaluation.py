"""A model's figures on a test table. They are exact, so the guarantee does not cover them."""

import dataclasses
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from sklearn import metrics

from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.totals import refuse_totals
from dpshift.tabular.fit import TrainingSet
from dpshift.tabular.labels import person_ids
from dpshift.tabular.model import checked_columns, read_like
from dpshift.tabular.profile import Profile


class Figures(NamedTuple):
    """Balanced accuracy and AUC are None unless the test table has rows of every class."""

    accuracy: float
    balanced_accuracy: float | None
    auc: float | None


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOut:
    """A test table that passed every check."""

    columns: list[Column]
    labels: np.ndarray

    @classmethod
    def read(
        cls, path: Path, training: TrainingSet, given: Dialect, accepted: Collection[str] = ()
    ) -> Self:
        target, featurizer = training.roles.target, training.featurizer
        # This file may have a header, and be in Unicode.
        given = dataclasses.replace(given, columns=None, encoding=None)
        table = read_like(path, [target.column, *featurizer.names], given, training.dialect)
        refuse_totals(table)
        labels = target.class_numbers(table)
        if training.person_ids & person_ids(table, training.roles.unit):
            warnings.warn(
                f"{path} shares persons with the training file, so its figures are not those for "
                "new persons; split the rows by person to get these",
                stacklevel=2,
            )
        profile = Profile.exact(featurizer, training.columns, training.units)
        return cls(checked_columns(table, featurizer, profile, accepted), labels)


def majority_figures(labels: np.ndarray, classes: int) -> Figures:
    """For always naming the commonest class among `labels`."""
    predicted = np.full_like(labels, np.bincount(labels).argmax())
    return figures(labels, predicted, np.eye(classes)[predicted])


def figures(labels: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> Figures:
    """AUC is the mean over classes, each against the rest."""
    accuracy, classes = float(np.mean(labels == predicted)), probabilities.shape[1]
    if len(np.unique(labels)) < classes:
        return Figures(accuracy, None, None)
    ranked = range(classes) if classes > 2 else [1]
    auc = np.mean([metrics.roc_auc_score(labels == k, probabilities[:, k]) for k in ranked])
    return Figures(accuracy, float(metrics.balanced_accuracy_score(labels, predicted)), float(auc))

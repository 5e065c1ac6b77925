"""A model's figures on a test table. They are exact, so the guarantee does not cover them."""

from typing import NamedTuple

import numpy as np
from sklearn import metrics


class HeldOutScores(NamedTuple):
    """Balanced accuracy and AUC are None unless the test table has rows of every class."""

    accuracy: float
    balanced_accuracy: float | None
    auc: float | None


def majority_scores(labels: np.ndarray, classes: int) -> HeldOutScores:
    """For always naming the commonest class among `labels`."""
    predicted = np.full_like(labels, np.bincount(labels).argmax())
    return held_out_scores(labels, predicted, np.eye(classes)[predicted])


def held_out_scores(
    labels: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray
) -> HeldOutScores:
    """AUC is the mean over classes, each against the rest."""
    accuracy, classes = float(np.mean(labels == predicted)), probabilities.shape[1]
    if len(np.unique(labels)) < classes:
        return HeldOutScores(accuracy, None, None)
    ranked = range(classes) if classes > 2 else [1]
    auc = np.mean([metrics.roc_auc_score(labels == k, probabilities[:, k]) for k in ranked])
    return HeldOutScores(
        accuracy, float(metrics.balanced_accuracy_score(labels, predicted)), float(auc)
    )

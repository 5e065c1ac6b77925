"""A fitted linear classifier, and the one way in which linear models here predict."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from scipy import special

from dpshift.margin.rows import Matrix
from dpshift.privacy.ledger import Charge


@dataclasses.dataclass(frozen=True, eq=False)
class LinearModel:
    """A linear classifier. From `fit_linear`, all of its fields are covered by the guarantee.

    With two classes a row gets one score, for class 1. With more it gets a score for each class.

    Attributes:
      weights: (features, scores), in the units of the input.
      intercept: (scores,). With the weights it gives calibrated log-odds.
      cut: (scores,), subtracted from the log-odds before a class is chosen. Zero picks the
        likeliest class.
      margin: the chosen margin, relative to the length of a row.
      charges: every use of the data, for the ledger.
      searches: with `method="paper"`, the `MarginFit` behind each column of `weights`.
    """

    weights: np.ndarray
    intercept: np.ndarray
    cut: np.ndarray
    margin: float = math.nan
    charges: tuple[Charge, ...] = ()
    searches: tuple[Any, ...] = ()

    @classmethod
    def of_hyperplanes(cls, weights: Any, intercepts: Any = 0.0) -> Self:
        """Makes a model with a score for each row of `weights`, and no cut."""
        weights = np.atleast_2d(weights)
        zero = np.zeros(len(weights))
        return cls(weights.T, zero + intercepts, zero)

    def log_odds(self, x: Matrix) -> np.ndarray:
        """Returns the (rows, scores) log-odds."""
        return np.asarray(x @ self.weights) + self.intercept

    def scores(self, x: Matrix) -> np.ndarray:
        """Returns the (rows, scores) values that decide the class: the log-odds less the cut."""
        return self.log_odds(x) - self.cut

    def probabilities(self, x: Matrix) -> np.ndarray:
        """Returns the (rows, classes) probabilities, which do not depend on the cut."""
        return class_probabilities(self.log_odds(x))

    def predict(self, x: Matrix) -> np.ndarray:
        """Returns each row's class number."""
        return best_class(self.scores(x))


def class_probabilities(scores: np.ndarray) -> np.ndarray:
    """Turns (rows, scores) log-odds into (rows, classes) probabilities."""
    if scores.shape[1] == 1:
        return special.expit(scores * [-1, 1])
    return special.softmax(scores, axis=1)


def best_class(scores: np.ndarray) -> np.ndarray:
    """Returns the number of each row's best class. A lone score picks class 1 if it is positive."""
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)

"""A fitted linear classifier. The guarantee covers all of it."""

import dataclasses
from typing import Any

import numpy as np
from scipy import special

from dpshift.margin.rows import Matrix
from dpshift.privacy.ledger import Charge


@dataclasses.dataclass(frozen=True, eq=False)
class LinearModel:
    """Two classes have one column of scores, for class 1; more classes have a column each.

    Attributes:
      weights: (features, columns), in the units of the input.
      intercept: (columns,). With the weights it gives calibrated log-odds.
      cut: (columns,), taken off the log-odds before a class is chosen; zero favours accuracy.
      margin: the chosen margin, relative to the length of a row.
      charges: every use of the data.
      searches: the poster's result for each column, with `method="paper"`.
    """

    weights: np.ndarray
    intercept: np.ndarray
    cut: np.ndarray
    margin: float
    charges: tuple[Charge, ...]
    searches: tuple[Any, ...] = ()

    def log_odds(self, x: Matrix) -> np.ndarray:
        return np.asarray(x @ self.weights) + self.intercept

    def probabilities(self, x: Matrix) -> np.ndarray:
        """(rows, classes)."""
        return class_probabilities(self.log_odds(x))

    def predict(self, x: Matrix) -> np.ndarray:
        """Class numbers."""
        return best_class(self.log_odds(x) - self.cut)


def class_probabilities(scores: np.ndarray) -> np.ndarray:
    if scores.shape[1] == 1:
        return special.expit(scores * [-1, 1])
    return special.softmax(scores, axis=1)


def best_class(scores: np.ndarray) -> np.ndarray:
    return (scores[:, 0] > 0).astype(np.intp) if scores.shape[1] == 1 else scores.argmax(axis=1)

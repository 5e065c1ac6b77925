"""What a fit should be good at: class weights, a selection score and a threshold."""

import dataclasses
from typing import Any, Self

import numpy as np
from scipy import special

from dpshift import checks
from dpshift.checks import DpshiftError

SELECTIONS = ("auto", "accuracy", "balanced_accuracy", "brier")
RARE = 0.2  # a class with a smaller share than this is rare
_VERY_RARE = 0.15
_FEW_FLAGGED = 0.25


@dataclasses.dataclass(frozen=True, eq=False)
class Goal:
    """See `fit_linear`. The methods take `shares`, each class's noisy share of the rows."""

    class_weight: np.ndarray | str | None
    selection: str
    threshold: float | str | None

    @classmethod
    def checked(cls, classes: int, class_weight: Any, selection: Any, threshold: Any) -> Self:
        if isinstance(class_weight, str):
            checks.one_of("class_weight", class_weight, ["balanced"])
        elif class_weight is not None:
            if np.shape(class_weight) != (classes,):
                raise DpshiftError(f"class_weight needs a weight for each of the {classes} classes")
            class_weight = np.array(
                [checks.number("a class weight", w, above=0) for w in class_weight]
            )
        if isinstance(threshold, str):
            checks.one_of("threshold", threshold, ["auto", "balanced"])
        elif threshold is not None:
            threshold = checks.number("threshold", threshold, above=0, below=1)
            if classes > 2:
                raise DpshiftError(
                    'a threshold that is a number needs two classes; use "balanced" or class_weight'
                )
        return cls(class_weight, checks.one_of("selection", selection, SELECTIONS), threshold)

    def weights(self, shares: np.ndarray) -> np.ndarray:
        """What an error on each class costs; the largest is 1."""
        weights = 1 / shares if isinstance(self.class_weight, str) else self.class_weight
        return np.ones(len(shares)) if weights is None else weights / weights.max()

    def training_weights(self, shares: np.ndarray) -> np.ndarray:
        """Balanced for a very rare label, which ranks it better; calibration then undoes that."""
        if self.class_weight is None and len(shares) == 2 and shares.min() < _VERY_RARE:
            return shares.min() / shares
        return self.weights(shares)

    def cut(self, shares: np.ndarray, rarest: float = 1.0, recall: float = 1.0) -> np.ndarray:
        """`rarest` is that class's share, and `recall` its own were the likeliest predicted."""
        if isinstance(self.threshold, float):
            return special.logit([self.threshold])
        is_missed = self.class_weight is None and rarest < RARE and recall < _FEW_FLAGGED
        if self.threshold == "balanced" or (self.threshold == "auto" and is_missed):
            return as_log_odds(shares)
        return as_log_odds(1 / self.weights(shares))


def as_log_odds(amounts: np.ndarray) -> np.ndarray:
    """One amount for each class, in the columns of a model's scores."""
    logs = np.log(amounts)
    return np.diff(logs) if len(logs) == 2 else logs - logs.mean()

"""What a fit should be good at: class weights, a selection score and a threshold."""

import dataclasses
from typing import Any, Self

import numpy as np
from scipy import special

from dpshift import checks
from dpshift.checks import DpshiftError

SELECTIONS = ("auto", "accuracy", "balanced_accuracy", "brier")
RARE = 0.2  # a class with a smaller share than this is rare
_VERY_RARE = 0.15  # and below this, a binary label is trained balanced
_LOW_RECALL = 0.25  # below this recall of a rare class, "auto" moves the threshold


@dataclasses.dataclass(frozen=True, eq=False)
class Goal:
    """The user's `class_weight`, `selection` and `threshold`, as `fit_linear` describes them.

    The methods take `shares`, each class's noisy share of the rows, and never see the rows.
    """

    class_weight: np.ndarray | str | None
    selection: str
    threshold: float | str | None

    @classmethod
    def checked(cls, classes: int, class_weight: Any, selection: Any, threshold: Any) -> Self:
        """Checks the three settings for a problem with this many `classes`."""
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
        """Returns what an error on each class costs. The largest cost is 1."""
        weights = 1 / shares if isinstance(self.class_weight, str) else self.class_weight
        return np.ones(len(shares)) if weights is None else weights / weights.max()

    def training_weights(self, shares: np.ndarray) -> np.ndarray:
        """Returns each class's weight in the training loss.

        A very rare binary label is trained balanced even without `class_weight`, since that ranks
        its rows better. Calibration then undoes the effect on the probabilities.
        """
        if self.class_weight is None and len(shares) == 2 and shares.min() < _VERY_RARE:
            return shares.min() / shares
        return self.weights(shares)

    def cut(self, shares: np.ndarray, rarest: float = 1.0, recall: float = 1.0) -> np.ndarray:
        """Returns what to subtract from calibrated log-odds before a class is chosen.

        `threshold="auto"` reads `rarest`, the rarest class's share of the rows, and `recall`, how
        much of that class would be found by predicting the likeliest class.
        """
        if isinstance(self.threshold, float):
            return special.logit([self.threshold])
        is_missed = self.class_weight is None and rarest < RARE and recall < _LOW_RECALL
        if self.threshold == "balanced" or (self.threshold == "auto" and is_missed):
            return as_log_odds(shares)
        return as_log_odds(1 / self.weights(shares))


def as_log_odds(amounts: np.ndarray) -> np.ndarray:
    """Turns an amount for each class into log-odds, shaped like one row's scores."""
    logs = np.log(amounts)
    return np.diff(logs) if len(logs) == 2 else logs - logs.mean()

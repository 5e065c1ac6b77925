"""The private choice among calibrated candidates."""

import math
from collections.abc import Sequence

import numpy as np

from dpshift.margin.budget import Part
from dpshift.margin.goal import RARE, Goal, as_log_odds
from dpshift.margin.model import best_class, class_probabilities


def choose(
    part: Part,
    log_odds: Sequence[np.ndarray],
    y: np.ndarray,
    weights: np.ndarray,
    goal: Goal,
    shares: np.ndarray,
) -> int:
    """The number of the best candidate. `weights` add up to at most 1 for each unit."""
    sensitivity = math.sqrt(len(log_odds))
    totals = np.array([weights @ _losses(scores, y, goal, shares) for scores in log_odds])
    noisy = part.release(totals, sensitivity)
    # The first is usually best, so another must beat it by more than the noise.
    noisy[0] -= math.sqrt(2) * sensitivity / part.mu
    return int(noisy.argmin())


def _losses(log_odds: np.ndarray, y: np.ndarray, goal: Goal, shares: np.ndarray) -> np.ndarray:
    """Each row's, from 0 to 1."""
    if goal.selection == "brier":
        errors = class_probabilities(log_odds) - np.eye(len(shares))[y]
        return (errors**2).sum(axis=1) / 2
    costs = np.ones(len(shares))
    # Accuracy cannot tell candidates apart when none of them flags the rare class.
    wants_balance = goal.threshold == "balanced" or 1 - shares.max() < RARE
    if goal.selection == "auto" and goal.class_weight is not None:
        costs = goal.weights(shares)
    elif goal.selection == "balanced_accuracy" or (goal.selection == "auto" and wants_balance):
        costs = shares.min() / shares
    return (best_class(log_odds + as_log_odds(costs)) != y) * costs[y]

"""Private class shares, and private calibration of a model's scores into log-odds.

Each scaling spends one `BudgetPart`, and takes row `weights` that add up to at most 1 a unit.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from dpshift.margin.budget import BudgetPart
from dpshift.margin.goal import as_log_odds
from dpshift.margin.model import best_class, class_probabilities

# Bins are even in asinh(score / _KNEE): fine near zero, and reaching log-odds of +-12.
_KNEE, _REACH = 0.3, 4.4
# The prior on (log slope, shift). Noise in training makes the scores somewhat too large.
_PRIOR_MEAN = np.array([-0.3, 0.0])
_LEEWAY = 0.3  # how far the implied class shares may be from the counted ones, in log-odds


class Calibration(NamedTuple):
    """A map from scores to log-odds, `slope * score + shift`, and what it implies of the classes.

    Attributes:
      slope, shift: the map.
      shares: each class's share of the rows, by the calibrated probabilities.
      recall: the share of the rarer class that is found by predicting the likelier class.
    """

    slope: float
    shift: np.ndarray
    shares: np.ndarray
    recall: float = 1.0


def class_shares(part: BudgetPart, y: np.ndarray, counted: np.ndarray, classes: int) -> np.ndarray:
    """Returns each class's noisy share of the rows."""
    noisy = part.release(np.bincount(y, counted, classes))
    # No class is taken to be rarer than the noise can show, and equal counts stay nearly equal.
    counts = np.maximum(noisy, max(2 / part.mu, 1e-3))
    chance = (classes - 1) / part.mu**2 / max(np.sum((counts - counts.mean()) ** 2), 1e-300)
    counts += min(chance, 1) * (counts.mean() - counts)
    return counts / counts.sum()


def calibrate(
    part: BudgetPart,
    scores: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    shares: np.ndarray,
    count: float,
) -> Calibration:
    """Calibrates (rows, scores) `scores` that are on top of the log-odds of the class `shares`."""
    prior = as_log_odds(shares)
    if len(shares) == 2:
        return platt_scaling(part, scores[:, 0], y, weights, prior[0], count)
    slope = temperature_scaling(part, scores + prior, y, weights, octaves=3)
    return Calibration(slope, slope * prior, shares)


def platt_scaling(
    part: BudgetPart,
    scores: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    prior: float,
    count: float,
) -> Calibration:
    """Calibrates two classes, by a logistic fit to a noisy histogram of each one's scores.

    Args:
      part: the budget.
      scores, y, weights: (rows,) each.
      prior: about the log-odds that a score of 0 should mean.
      count: a public guess at the total weight, which sets the number of bins.
    """
    size = int(np.clip(2 * math.sqrt(count * part.mu), 15, 65))
    places = (np.arcsinh(scores / _KNEE) / _REACH + 1) * (size - 1) / 2
    counts = np.stack([interpolated_counts(places, weights * (y == c), size) for c in (0, 1)])
    negative, positive = part.release(counts)
    centres = _KNEE * np.sinh(np.linspace(-_REACH, _REACH, size))
    totals = np.maximum(negative + positive - 2 / part.mu, 0)
    # With even classes the descent, on its far larger budget, has already placed the boundary.
    deviations = np.array([0.8, min(0.08 + 0.3 * abs(prior), 0.4)])

    def log_odds(guess: np.ndarray) -> np.ndarray:
        return np.exp(guess[0]) * centres + guess[1] + prior

    def misfit(guess: np.ndarray, spread: np.ndarray) -> np.ndarray:
        p = special.expit(log_odds(guess))
        excess = (positive * (1 - p) - negative * p) / np.sqrt(spread)
        # The end bins hold scores of any size, and a few wild rows there would flatten the line.
        return np.append(excess[1:-1], (guess - _PRIOR_MEAN) / deviations)

    # Reweighted least squares. Where noise is small, it solves the likelihood equations.
    guess = _PRIOR_MEAN
    for _ in range(4):
        p = special.expit(log_odds(guess))
        spread = (p**2 + (1 - p) ** 2) / part.mu**2 + totals * np.maximum(p * (1 - p), 1e-3)
        guess = optimize.least_squares(misfit, guess, bounds=(-12, 12), args=(spread,)).x
    p = class_probabilities(log_odds(guess)[:, None])
    # Only bins that stand clear of the noise count here; failing any, the one at score 0.
    clear = np.where(totals > 1.5 / part.mu, totals, 0) + 1e-9 * (np.arange(size) == size // 2)
    expected, rarer = clear[:, None] * p + 1e-30, int(prior < 0)
    recall = expected[p[:, rarer] > 0.5, rarer].sum() / expected[:, rarer].sum()
    # A threshold at the implied shares cancels any error in the shift. They leave out the bins
    # that noise hides, though, so they are kept near the counted shares.
    implied = np.diff(np.log(expected.sum(axis=0))).clip(prior - _LEEWAY, prior + _LEEWAY)
    shares = class_probabilities(implied[None])[0]
    return Calibration(math.exp(guess[0]), np.array([guess[1] + prior]), shares, recall)


def temperature_scaling(
    part: BudgetPart, scores: np.ndarray, y: np.ndarray, weights: np.ndarray, octaves: float
) -> float:
    """Returns the factor on (rows, scores) `scores` at which mean confidence equals accuracy.

    It is found by noisy bisection, between 2^-octaves and 2^octaves.
    """
    correct, guess, step = best_class(scores) == y, 0.0, octaves / 2
    for one_step in part.split(math.ceil(math.log2(octaves)) + 4):
        confidence = class_probabilities(scores * 2**guess).max(axis=1)
        excess = one_step.release(np.array([weights @ (confidence - correct)]))[0]
        guess, step = guess - math.copysign(step, excess), step / 2
    return 2**guess


def interpolated_counts(places: np.ndarray, amounts: np.ndarray, size: int) -> np.ndarray:
    """Returns a histogram of `size` bins that changes smoothly with the values.

    `places` are in units of bins. Each amount is split between the two bins beside its place.
    """
    places = np.clip(places, 0, size - 1)
    lower = np.minimum(places.astype(np.intp), size - 2)
    above = amounts * (places - lower)
    return np.bincount(lower, amounts - above, size) + np.bincount(lower + 1, above, size)

"""Private calibration of scores into log-odds.

Each function takes row `weights` that add up to at most 1 for each unit.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from dpshift.margin.budget import Part
from dpshift.margin.model import best_class, class_probabilities


def interpolated_counts(places: np.ndarray, amounts: np.ndarray, size: int) -> np.ndarray:
    """A histogram that splits each amount between the two bins beside its place."""
    places = np.clip(places, 0, size - 1)
    lower = np.minimum(places.astype(np.intp), size - 2)
    above = amounts * (places - lower)
    return np.bincount(lower, amounts - above, size) + np.bincount(lower + 1, above, size)


# Bins are even in asinh(score / _KNEE): fine near zero, and reaching log-odds of +-12.
_KNEE, _REACH = 0.3, 4.4
# What is believed before the histogram is seen: noise has made the scores somewhat too large.
_PRIOR_MEAN = np.array([-0.3, 0.0])
_LEEWAY = 0.3  # in log-odds, between the class shares that a line implies and the counted ones


class Calibration(NamedTuple):
    """The log-odds are `slope * score + shift`.

    `shares` of the classes and the rarer one's `recall`, at log-odds 0, are what those imply.
    """

    slope: float
    shift: np.ndarray
    shares: np.ndarray
    recall: float = 1.0


def platt_scaling(
    part: Part, scores: np.ndarray, y: np.ndarray, weights: np.ndarray, prior: float, count: float
) -> Calibration:
    """Fits a line to noisy histograms of the two classes' `scores`.

    A score of 0 should mean about the log-odds `prior`. `count` is about the total weight.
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
    # A threshold at these shares cancels the shift's error; but thin bins are missing from them.
    implied = np.diff(np.log(expected.sum(axis=0))).clip(prior - _LEEWAY, prior + _LEEWAY)
    shares = class_probabilities(implied[None])[0]
    return Calibration(math.exp(guess[0]), np.array([guess[1] + prior]), shares, recall)


def temperature_scaling(
    part: Part, scores: np.ndarray, y: np.ndarray, weights: np.ndarray, octaves: float
) -> float:
    """The factor, within 2^+-octaves, at which mean confidence equals accuracy. By bisection."""
    correct, guess, step = best_class(scores) == y, 0.0, octaves / 2
    for one_step in part.split(math.ceil(math.log2(octaves)) + 4):
        confidence = class_probabilities(scores * 2**guess).max(axis=1)
        excess = one_step.release(np.array([weights @ (confidence - correct)]))[0]
        guess, step = guess - math.copysign(step, excess), step / 2
    return 2**guess

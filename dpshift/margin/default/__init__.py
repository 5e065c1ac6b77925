"""The default method: private preprocessing, descent on a smooth loss, calibration and choice.

`design` sets the hyperparameters, `preprocessing` scales and whitens the rows, and `descent` trains
the candidates. `docs/margin-privacy.md` bounds each use of the data.
"""

import math
from collections.abc import Sequence

import jax
import numpy as np

from dpshift.margin import calibration
from dpshift.margin.budget import Budget, BudgetPart, Purpose
from dpshift.margin.default import descent
from dpshift.margin.default.design import design_fit
from dpshift.margin.default.preprocessing import Preprocessor, fit_preprocessor
from dpshift.margin.goal import RARE, Goal, as_log_odds
from dpshift.margin.model import LinearModel, best_class, class_probabilities
from dpshift.margin.rows import Matrix
from dpshift.privacy.units import Units


def fit_default(
    key: jax.Array,
    x: Matrix,
    y: np.ndarray,
    *,
    classes: int,
    mu: float,
    units: Units,
    goal: Goal,
    rescale_columns: bool,
) -> LinearModel:
    """Runs the default method, on arguments that `fit_linear` describes and has checked."""
    columns, persons = 1 if classes == 2 else classes, units.index is not None
    design = design_fit(
        mu, units.count, x.shape[1], columns, persons=persons, rescale_columns=rescale_columns
    )
    budget_key, sample_key, held_out_key = jax.random.split(key, 3)
    budget, counted = Budget(budget_key, mu, design.shares), units.counted(design.rows_per_person)
    shares = calibration.class_shares(budget[Purpose.CLASSES], y, counted, classes)
    preprocessor = _fit_preprocessor_on_sample(sample_key, budget, x, units, design.sample_rate)
    rows = preprocessor(x)

    held_out = units.drawn(held_out_key, design.held_out_rate)
    class_weights = goal.training_weights(shares)
    labels = descent.TrainingLabels(
        y,
        class_weights[y] * ~held_out,
        start=as_log_odds(shares * class_weights),
        noise_scale=min(2 * math.sqrt(1 - shares.max()), 1),
    )
    candidates = descent.train_candidates(
        budget[Purpose.DESCENT], rows, labels, units, design, preprocessor.variance
    )
    candidates = candidates if Purpose.SELECTION in budget else candidates[:1]

    scored = counted * held_out if design.held_out_rate else counted
    count = units.count * (design.held_out_rate or 1) / design.rows_per_person
    calibrations, log_odds = [], []
    for part, candidate in zip(
        budget[Purpose.CALIBRATION].split(len(candidates)), candidates, strict=True
    ):
        scores = rows.scores(candidate.weights) + candidate.intercept
        calibrations.append(calibration.calibrate(part, scores, y, scored, shares, count))
        log_odds.append(calibrations[-1].slope * scores + calibrations[-1].shift)
    best = 0
    if Purpose.SELECTION in budget:
        best = _choose_candidate(budget[Purpose.SELECTION], log_odds, y, scored, goal, shares)

    chosen, (slope, shift, implied, recall) = candidates[best], calibrations[best]
    weights, intercept = preprocessor.to_input_space(slope * chosen.weights)
    intercept = intercept + slope * chosen.intercept + shift
    # Noise alone should not make a class look rare.
    rarest = shares.min() + design.rows_per_person / (budget[Purpose.CLASSES].mu * units.count)
    cut = goal.cut(implied, rarest, recall)
    return LinearModel(weights, intercept, cut, chosen.margin, budget.charges)


def _fit_preprocessor_on_sample(
    key: jax.Array, budget: Budget, x: Matrix, units: Units, rate: float
) -> Preprocessor:
    if rate == 1:
        return fit_preprocessor(budget, x, units, units.count)
    drawn = np.flatnonzero(units.drawn(key, rate))
    # The sample's count is its expected size, which is public.
    sample = Units(round(rate * units.count), None if units.index is None else units.index[drawn])
    return fit_preprocessor(budget, x[drawn], sample, units.count)


def _choose_candidate(
    part: BudgetPart,
    log_odds: Sequence[np.ndarray],
    y: np.ndarray,
    weights: np.ndarray,
    goal: Goal,
    shares: np.ndarray,
) -> int:
    """Returns the number of the best candidate. `weights` add up to at most 1 for each unit."""
    sensitivity = math.sqrt(len(log_odds))
    totals = np.array([weights @ _losses(scores, y, goal, shares) for scores in log_odds])
    noisy = part.release(totals, sensitivity)
    # The first is usually best, so another must beat it by more than the noise.
    noisy[0] -= math.sqrt(2) * sensitivity / part.mu
    return int(noisy.argmin())


def _losses(log_odds: np.ndarray, y: np.ndarray, goal: Goal, shares: np.ndarray) -> np.ndarray:
    """Returns each row's loss under the goal's selection score, from 0 to 1."""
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

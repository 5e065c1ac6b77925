"""The default method from rows to model. `docs/margin-privacy.md` follows it step by step."""

import math

import jax
import numpy as np

from dpshift.margin import calibration
from dpshift.margin.budget import Budget, Part, Use
from dpshift.margin.calibration import Line
from dpshift.margin.default import choice, design, path, preparation
from dpshift.margin.default.frame import Frame
from dpshift.margin.goal import Goal, as_log_odds
from dpshift.margin.model import LinearModel, Matrix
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
    columns, persons = 1 if classes == 2 else classes, units.index is not None
    plan = design.design(
        mu, units.count, x.shape[1], columns, persons=persons, rescale_columns=rescale_columns
    )
    budget_key, sample_key, held_out_key = jax.random.split(key, 3)
    budget, counted = Budget(budget_key, mu, plan.shares), units.counted(plan.rows_counted)
    shares = _class_shares(budget[Use.CLASSES], y, counted, classes)
    frame = _frame(sample_key, budget, x, units, plan.prepared)
    rows = frame(x)

    held_out, class_weights = (
        units.drawn(held_out_key, plan.held_out),
        goal.training_weights(shares),
    )
    labels = path.Labels(
        y,
        class_weights[y] * ~held_out,
        start=as_log_odds(shares * class_weights),
        caution=min(2 * math.sqrt(1 - shares.max()), 1),
    )
    candidates = path.descend(budget[Use.DESCENT], rows, labels, units, plan, frame.variance)
    candidates = candidates if Use.SELECTION in budget else candidates[:1]

    judged = counted * held_out if plan.held_out else counted
    count = units.count * (plan.held_out or 1) / plan.rows_counted
    lines, log_odds = [], []
    for part, candidate in zip(
        budget[Use.CALIBRATION].split(len(candidates)), candidates, strict=True
    ):
        scores = rows.times(candidate.weights) + candidate.intercept
        lines.append(_calibrate(part, scores, y, judged, shares, count))
        log_odds.append(lines[-1].slope * scores + lines[-1].shift)
    best = 0
    if Use.SELECTION in budget:
        best = choice.choose(budget[Use.SELECTION], log_odds, y, judged, goal, shares)

    chosen, (slope, shift, implied, recall) = candidates[best], lines[best]
    weights, intercept = frame.pull_back(slope * chosen.weights)
    intercept = intercept + slope * chosen.intercept + shift
    # Noise alone should not make a class look rare.
    rarest = shares.min() + plan.rows_counted / (budget[Use.CLASSES].mu * units.count)
    cut = goal.cut(implied, rarest, recall)
    return LinearModel(weights, intercept, cut, chosen.margin, budget.charges)


def _class_shares(part: Part, y: np.ndarray, counted: np.ndarray, classes: int) -> np.ndarray:
    noisy = part.release(np.bincount(y, counted, classes))
    # No class is taken to be rarer than the noise can show, and equal counts stay nearly equal.
    counts = np.maximum(noisy, max(2 / part.mu, 1e-3))
    chance = (classes - 1) / part.mu**2 / max(np.sum((counts - counts.mean()) ** 2), 1e-300)
    counts += min(chance, 1) * (counts.mean() - counts)
    return counts / counts.sum()


def _frame(key: jax.Array, budget: Budget, x: Matrix, units: Units, rate: float) -> Frame:
    if rate == 1:
        return preparation.private_frame(budget, x, units, units.count)
    drawn = np.flatnonzero(units.drawn(key, rate))
    # The sample's count is its expected size, which is public.
    sample = Units(round(rate * units.count), None if units.index is None else units.index[drawn])
    return preparation.private_frame(budget, x[drawn], sample, units.count)


def _calibrate(
    part: Part,
    scores: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    shares: np.ndarray,
    count: float,
) -> Line:
    prior = as_log_odds(shares)
    if len(shares) == 2:
        return calibration.platt_line(part, scores[:, 0], y, weights, prior[0], count)
    slope = calibration.temperature(part, scores + prior, y, weights, octaves=3)
    return Line(slope, slope * prior, shares)

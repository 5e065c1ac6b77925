"""The poster's method as a `LinearModel`: one search for each class, and probabilities."""

import jax
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.margin import calibration
from dpshift.margin.budget import Budget, Use
from dpshift.margin.goal import Goal
from dpshift.margin.model import LinearModel, Matrix
from dpshift.margin.search import search_at
from dpshift.privacy.units import Units

# The poster gives no probabilities. They cost 1% more noise, and change no prediction.
_SHARES = {Use.SEARCH: 0.98, Use.CALIBRATION: 0.02}


def fit_paper(
    key: jax.Array, x: Matrix, y: np.ndarray, *, classes: int, mu: float, units: Units, goal: Goal
) -> LinearModel:
    if goal.class_weight is not None or goal.threshold == "balanced":
        raise DpshiftError("class weights and a balanced threshold need the default method")
    if goal.selection not in ("auto", "accuracy"):
        raise DpshiftError(f"selection by {goal.selection} needs the default method")
    budget, counted = Budget(key, mu, _SHARES), units.counted(1)
    shares = None if units.index is None and units.rows is None else counted
    positives = [1] if classes == 2 else range(classes)
    searches = tuple(
        jax.device_get(
            search_at(part.key, x, y == c, mu=part.mu, row_weights=shares, count=units.count)
        )
        for c, part in zip(positives, budget[Use.SEARCH].split(len(positives)), strict=True)
    )
    weights = np.stack([search.weights for search in searches], axis=1, dtype=np.float64)
    # Each search's length follows the margin it chose. Distances to the separators are comparable.
    weights /= np.maximum(np.linalg.norm(weights, axis=0), 1e-30)
    with np.errstate(over="ignore", invalid="ignore"):
        scores = np.clip(np.nan_to_num(x @ weights), -1e30, 1e30)
    slope = calibration.temperature(budget[Use.CALIBRATION], scores, y, counted, octaves=16)
    return LinearModel(
        slope * weights,
        np.zeros(len(positives)),
        goal.cut(np.full(classes, 1 / classes)),
        min(float(search.margin) for search in searches),
        budget.charges,
        searches,
    )

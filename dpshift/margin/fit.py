"""The classifier as a pure function, which the estimator, `dpshift fit` and the studies call."""

from collections.abc import Sequence

import jax
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.margin import calibration
from dpshift.margin.budget import Budget, Purpose
from dpshift.margin.default import fit_default
from dpshift.margin.goal import Goal
from dpshift.margin.model import LinearModel
from dpshift.margin.rows import Matrix, as_matrix
from dpshift.margin.search import margin_search_at_mu
from dpshift.privacy import guarantee, keys
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.units import Units

METHODS = ("default", "paper")
_LEAST_STRENGTH = 20  # units times mu, below which even the length of a row is lost in noise
# The paper gives no probabilities. Adding them costs 1% more noise, and changes no prediction.
_PAPER_SHARES = {Purpose.SEARCH: 0.98, Purpose.CALIBRATION: 0.02}


def fit_linear(
    key: jax.Array,
    x: Matrix,
    y: np.ndarray,
    *,
    classes: int,
    mu: float,
    units: Units,
    method: str = "default",
    class_weight: str | Sequence[float] | np.ndarray | None = None,
    selection: str = "auto",
    threshold: float | str | None = None,
    rescale_columns: bool = True,
) -> LinearModel:
    """Fits a linear classifier that is mu-GDP. The same arguments give the same model.

    Args:
      key: draws the noise. For a guarantee it must stay secret and serve no other fit.
      x: (rows, features) finite numbers of any scale, dense or sparse.
      y: (rows,) class numbers, below `classes`.
      classes: the public number of classes, whether or not `y` holds them all.
      mu: the whole budget.
      units: the unit of privacy that each row belongs to.
      method: one of `METHODS`.
      class_weight: None, "balanced", or a weight for each class.
      selection: the score that chooses the margin, one of `goal.SELECTIONS`.
      threshold: None for the likeliest class after class weights; "balanced" for the best balanced
        accuracy; "auto" for the latter only where the former would miss most of a rare class; or
        the probability from which class 1 is predicted.
      rescale_columns: False keeps the columns' relative sizes.

    Returns:
      The model, whose `charges` compose to `mu`.
    """
    keys.check_key(key)
    checks.one_of("method", method, METHODS)
    checks.number("mu", mu, above=0)
    goal = Goal.checked(
        checks.integer("classes", classes, at_least=2), class_weight, selection, threshold
    )
    x, y = as_matrix(x), np.asarray(y).astype(np.intp)
    if y.shape != x.shape[:1] or len(y) != len(units.counted(1)):
        raise DpshiftError(f"x has {x.shape[0]} rows; y and the units need one entry for each")
    if y.min() < 0 or y.max() >= classes:
        raise DpshiftError(f"y must hold class numbers from 0 to {classes - 1}")
    if method == "paper":
        return fit_paper(key, x, y, classes, mu, units, goal)
    return fit_default(
        key, x, y, classes=classes, mu=mu, units=units, goal=goal, rescale_columns=rescale_columns
    )


def check_paper_goal(goal: Goal) -> None:
    """Refuses what the paper's method cannot do."""
    if goal.class_weight is not None or goal.threshold == "balanced":
        raise DpshiftError("class weights and a balanced threshold need the default method")
    if goal.selection not in ("auto", "accuracy"):
        raise DpshiftError(f"selection by {goal.selection} needs the default method")


def fit_paper(
    key: jax.Array, x: Matrix, y: np.ndarray, classes: int, mu: float, units: Units, goal: Goal
) -> LinearModel:
    """Runs the paper's search for each class against the rest, and calibrates the scores."""
    check_paper_goal(goal)
    budget, counted = Budget(key, mu, _PAPER_SHARES), units.counted(1)
    # Plain rows need no weights, which lets the whole search compile.
    row_weights = None if units.index is None and units.rows is None else counted
    positives = [1] if classes == 2 else range(classes)
    searches = tuple(
        jax.device_get(
            margin_search_at_mu(
                part.key, x, y == c, mu=part.mu, row_weights=row_weights, count=units.count
            )
        )
        for c, part in zip(positives, budget[Purpose.SEARCH].split(len(positives)), strict=True)
    )
    weights = np.stack([search.weights for search in searches], axis=1, dtype=np.float64)
    # A search's weights grow with the margin it chose. At unit length the classes' scores compare.
    weights /= np.maximum(np.linalg.norm(weights, axis=0), 1e-30)
    with np.errstate(over="ignore", invalid="ignore"):
        scores = np.clip(np.nan_to_num(x @ weights), -1e30, 1e30)
    slope = calibration.temperature_scaling(
        budget[Purpose.CALIBRATION], scores, y, counted, octaves=16
    )
    return LinearModel(
        slope * weights,
        np.zeros(len(positives)),
        goal.cut(np.full(classes, 1 / classes)),
        min(float(search.margin) for search in searches),
        budget.charges,
        searches,
    )


def cautions(epsilon: float, delta: float, units: Units) -> list[str]:
    """Returns the warnings that this budget deserves. It reads only public numbers."""
    found = {
        f"epsilon {epsilon:g} promises almost no privacy": epsilon >= guarantee.WEAK_EPSILON,
        f"delta {delta:g} is too large for {units}: it allows for some being published outright; "
        f"choose one well below {1 / units.count:.1g}": delta * units.count >= 1,
        f"{units} are too few for epsilon {epsilon:g}: the model will be mostly noise": (
            units.count * gaussian_mu(epsilon, delta) < _LEAST_STRENGTH
        ),
    }
    return [caution for caution, applies in found.items() if applies]

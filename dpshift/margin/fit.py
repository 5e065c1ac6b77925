"""The functional form of the classifier, under the estimator, `dpshift fit` and the studies."""

from collections.abc import Sequence

import jax
import numpy as np
from scipy import sparse

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.margin.default.learner import fit_default
from dpshift.margin.default.rows import row_blocks
from dpshift.margin.goal import Goal
from dpshift.margin.model import LinearModel, Matrix
from dpshift.margin.paper import fit_paper
from dpshift.privacy import guarantee, keys
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.units import Units

METHODS = ("default", "paper")
_LEAST_STRENGTH = 20  # units times mu, below which even the length of a row is lost in noise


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
    """A mu-GDP linear classifier. The same arguments give the same model.

    Args:
      key: must stay secret, and serve no other fit.
      x: (rows, features) finite numbers of any scale, dense or sparse.
      y: class numbers, below `classes`.
      classes: how many there are, whether or not `y` holds them all.
      mu: the whole budget.
      units: whose each row is.
      method: one of `METHODS`.
      class_weight: None, "balanced", or a weight for each class.
      selection: the score that chooses the margin, one of `goal.SELECTIONS`.
      threshold: None for the likeliest class after class weights; "balanced" for the best balanced
        accuracy; "auto" for the latter only where the former would miss most of a rare class; or
        the probability from which class 1 is predicted.
      rescale_columns: False where the columns' relative sizes are meant.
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
        return fit_paper(key, x, y, classes=classes, mu=mu, units=units, goal=goal)
    return fit_default(
        key, x, y, classes=classes, mu=mu, units=units, goal=goal, rescale_columns=rescale_columns
    )


def cautions(epsilon: float, delta: float, units: Units) -> list[str]:
    """What a user should hear about this budget. It reads only public numbers."""
    found = {
        f"epsilon {epsilon:g} promises almost no privacy": epsilon >= guarantee.WEAK_EPSILON,
        f"delta {delta:g} is too large for {units}: it allows for some being published outright; "
        f"choose one well below {1 / units.count:.1g}": delta * units.count >= 1,
        f"{units} are too few for epsilon {epsilon:g}: the model will be mostly noise": (
            units.count * gaussian_mu(epsilon, delta) < _LEAST_STRENGTH
        ),
    }
    return [caution for caution, applies in found.items() if applies]


def as_matrix(x: Matrix) -> Matrix:
    """Finite float rows. A sparse matrix gets one entry for each cell, or norms would be wrong."""
    x = sparse.csr_array(x) if sparse.issparse(x) else np.asarray(x)
    if x.ndim != 2 or 0 in x.shape:
        raise DpshiftError(f"x must be (rows, features), with at least one of each, not {x.shape}")
    if x.dtype not in (np.float32, np.float64):
        x = x.astype(np.float32 if x.dtype.itemsize <= 2 else np.float64)
    if sparse.issparse(x) and not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    parts = [x.data] if sparse.issparse(x) else (x[rows] for rows in row_blocks(x))
    if not all(np.isfinite(part).all() for part in parts):
        raise DpshiftError("x holds NaN or infinity; fill those cells with a constant")
    return x

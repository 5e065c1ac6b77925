"""Fits an additive model to a table's columns, on one budget in Gaussian DP.

Sizes follow the *strength* of the budget, the number of units times mu.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.readers.columns import Column
from dpshift.margin import calibration
from dpshift.margin.additive import basis as bases
from dpshift.margin.additive import descent, pairs, survey
from dpshift.margin.additive.descent import AdditiveTask
from dpshift.margin.additive.model import AdditiveModel
from dpshift.margin.additive.survey import BinShares, Declared
from dpshift.margin.additive.terms import ColumnTerm, Term, encode, with_pairs
from dpshift.margin.budget import Purpose, RunningBudget
from dpshift.margin.fit import METHODS, check_paper_goal, fit_paper
from dpshift.margin.goal import Goal, as_log_odds
from dpshift.margin.model import LinearModel
from dpshift.privacy.units import Units

LABELLED, ERRORS = "how many units have a label", "size of the errors"
NAMES_DELTA = 0.002  # the part of a fit's delta that the threshold on names gets
_FARTHEST = 1e6  # deviations of the target; a row beyond is clipped anyway
# More units, or more strength, than this would only take longer.
_ENOUGH_UNITS, _ENOUGH_STRENGTH = 10**6, 50_000
# Each stage's share of the descent's mu squared. Words alone leave a first stage little to find.
_STAGES, _TEXT_STAGES, _PAIR_STAGES = (0.25, 0.75), (0.04, 0.96), (0.1, 0.2, 0.7)
# Below this strength, for a number and for classes, the search for pairs costs more than it finds.
_PAIR_STRENGTHS, _PAIR_SHARE = (600, 1500), 0.08
# Below this strength for each term, a first stage would mostly pick noise, and a few noisy weights
# can swamp the rest. So there is one stage, and noise pulls the weights in harder.
_WEAK, _WEAK_PULL = 30, 4.0


class LabelledRows(NamedTuple):
    """The private rows: parsed `columns`, class numbers or finite numbers `y`, and `units`."""

    columns: Sequence[Column]
    y: np.ndarray
    units: Units

    def keeping(self, rows: np.ndarray, units: Units) -> "LabelledRows":
        """Returns the marked rows, which belong to `units`."""
        return LabelledRows([column.keeping(rows) for column in self.columns], self.y[rows], units)

    def split(
        self, key: jax.Array, count: int
    ) -> tuple[np.ndarray, "LabelledRows", "LabelledRows"]:
        """Draws `count` units. Returns a mask of their rows, those rows, and the others."""
        mask, drawn, others = self.units.split(key, count)
        return mask, self.keeping(mask, drawn), self.keeping(~mask, others)


def check_method(method: str, goal: Goal | None) -> None:
    """Refuses a method that cannot serve the `goal`, which is None for a regression."""
    if checks.one_of("method", method, METHODS) == "paper":
        if goal is None:
            raise DpshiftError("the paper's method only classifies; leave the method out")
        check_paper_goal(goal)


def check_size(units: Units, classes: int, mu: float) -> None:
    """Refuses a job that is over the limit. It reads only public numbers."""
    limits.SCORES.check("the fit", min(units.count, _enough(mu)) * _scores(classes), "needs")


def _enough(mu: float) -> int:
    return round(max(_ENOUGH_UNITS, _ENOUGH_STRENGTH / mu))


def _scores(classes: int) -> int:
    return classes if classes > 2 else 1


def counted_sample(budget: RunningBudget, rows: LabelledRows) -> LabelledRows:
    """Returns the rows to fit on, with a noisy count of their units if clearly many are blank."""
    if rows.units.count > _enough(budget.mu):
        mask, units, _ = rows.units.split(budget.key(), _enough(budget.mu))
        rows = rows.keeping(mask, units)
    units = rows.units
    part = budget.take(LABELLED, budget.share_for(0.01 * units.count, 0.005))
    noisy = part.release(units.counted(1).sum(keepdims=True))[0]
    if noisy > units.count - 3.5 / part.mu:
        return rows
    return rows._replace(units=units.counting(math.ceil(max(noisy, 1 / part.mu))))


def fit_additive(
    budget: RunningBudget,
    rows: LabelledRows,
    *,
    declared: Mapping[str, Declared],
    classes: int,
    threshold_delta: float,
    goal: Goal | None = None,
    method: str = "default",
) -> AdditiveModel:
    """Fits the model, and spends all that is left of the budget.

    Args:
      budget: pays for every use of the rows, and draws the noise.
      rows: from `counted_sample`.
      declared: what the user said of each column, by its name, in the order of the columns.
      classes: their public number; 0 for a regression.
      threshold_delta: the chance, at most, that a name shows which only one unit has.
      goal: the class weights and the threshold, if there are any.
      method: "default", or "paper" to learn the bins' weights by the paper's margin search.

    Raises:
      DpshiftError: if the model is over a limit, or noise hides the size of a regression's target.
    """
    (columns, y, units), scores = rows, _scores(classes)
    said, goal = list(declared.values()), goal or Goal(None, "auto", None)
    found = survey.survey(budget, columns, said, units, delta=threshold_delta, scores=scores)
    limits.WEIGHTS.check("the model", sum(term.size for term in found.terms) * scores, "needs")
    x = encode(found.terms, columns)
    shares = survey.bin_shares(budget, found, x, units)
    terms: Sequence[Term] = found.terms
    far = 0.0
    if not classes:
        terms, linear, far = _regress(budget, x, y, units, found.terms, shares)
    elif method == "default":
        terms, linear = _classify(budget, x, y, units, found.terms, shares, classes, goal)
    else:
        part, length = budget.take(Purpose.SEARCH.value, budget.left), math.sqrt(len(terms))
        linear = fit_paper(part.key, x / length, y, classes, part.mu, units, goal)
        linear = LinearModel(linear.weights / length, linear.intercept, linear.cut)
    linear = dataclasses.replace(linear, charges=budget.charges)
    shown = [own.shown(term) for term, own in zip(found.terms, shares, strict=True)]
    return AdditiveModel(tuple(declared), tuple(terms), linear, np.concatenate(shown), far)


def _classify(
    budget: RunningBudget,
    x: sparse.csr_array,
    y: np.ndarray,
    units: Units,
    columns: Sequence[ColumnTerm],
    bins: Sequence[BinShares],
    classes: int,
    goal: Goal,
) -> tuple[list[Term], LinearModel]:
    """Descends on the logistic loss, and calibrates the scores."""
    rows_each = 1 if units.index is None else min(max(units.count * budget.mu / 1500, 1), 16)
    counted, count = units.counted(rows_each), units.count / rows_each
    counting = budget.take(Purpose.CLASSES.value, budget.share_for(0.01 * count, 0.015))
    shares = calibration.class_shares(counting, y, counted, classes)
    # With little noise and a weight for every word, scores on training rows are overconfident.
    held_out_rate = 0.1 * (budget.mu > 0.5 and any(term.kind == "text" for term in columns))
    held_out = units.drawn(budget.key(), held_out_rate)
    if held_out_rate:
        counted, count = counted * held_out, count * held_out_rate
    last = budget.take(Purpose.CALIBRATION.value, budget.share_for(count / 600, 0.03))

    costs = goal.training_weights(shares)
    mass = shares @ costs
    objective = AdditiveTask(
        x,
        y,
        units,
        count=units.count * mass * (1 - held_out_rate),
        shares=shares * costs / mass,
        weights=costs[y] * ~held_out,
    )
    start = as_log_odds(shares * costs)
    terms, x, weights, intercept = _descend(budget, objective, columns, bins, start)
    intercept = intercept - start
    slope, shift, implied, recall = calibration.calibrate(
        last, x @ weights + intercept, y, counted, shares, count
    )
    # Noise alone should not make a class look rare.
    cut = goal.cut(implied, shares.min() + rows_each / (counting.mu * units.count), recall)
    return terms, LinearModel(slope * weights, slope * intercept + shift, cut)


def _regress(
    budget: RunningBudget,
    x: sparse.csr_array,
    y: np.ndarray,
    units: Units,
    columns: Sequence[ColumnTerm],
    bins: Sequence[BinShares],
) -> tuple[list[Term], LinearModel, float]:
    """Brings the target to about unit size, and descends on the squared error."""
    centre, scale, far = survey.target_size(budget, y, units)
    with np.errstate(over="ignore"):
        y = np.clip((y - centre) / scale, -_FARTHEST, _FARTHEST)
    objective = AdditiveTask(x, y, units, units.count, least_clip=far / scale)
    terms, _, weights, intercept = _descend(budget, objective, columns, bins, np.zeros(1))
    return terms, LinearModel(weights * scale, intercept * scale + centre, np.zeros(1)), far


def _descend(
    budget: RunningBudget,
    objective: AdditiveTask,
    columns: Sequence[ColumnTerm],
    bins: Sequence[BinShares],
    start: np.ndarray,
) -> tuple[list[Term], sparse.csr_array, np.ndarray, np.ndarray]:
    """Spends the rest of the budget on stages of descent, with a search for pairs before the last.

    Returns all the terms, the rows' bins in them, the bins' weights and the intercept.
    """
    count, is_regression = objective.units.count, objective.shares is None
    strength, shares = count * budget.mu, [own.mean for own in bins]
    terms: list[Term] = list(columns)
    basis = bases.joined(
        [
            bases.of_column(*own, is_regression=is_regression)
            for own in zip(columns, bins, strict=True)
        ]
    )
    is_text = all(term.kind == "text" for term in columns)
    plan: Sequence[float] = _TEXT_STAGES if is_text else _STAGES
    pair_part, is_weak = None, not is_regression and strength < _WEAK * math.sqrt(len(columns))
    plan = (1.0,) if is_weak else plan
    least = _PAIR_STRENGTHS[not is_regression] * math.sqrt(objective.scores)
    if objective.count * budget.mu > least and len(columns) > 1 and not is_text:
        plan, pair_part = _PAIR_STAGES, budget.take(pairs.PURPOSE, _PAIR_SHARE)
    size_parts: Sequence = [None] * len(plan)
    if is_regression:
        size_parts = budget.take(ERRORS, budget.share_for(0.002 * count, 0.04)).split(len(plan))
    whole = budget.take(Purpose.DESCENT.value, budget.left)
    steps = 120 if strength > 1000 else 60

    def stage(number: int, fitted: descent.Fitted, steps: int) -> descent.Fitted:
        part = whole._replace(key=budget.key(), mu=whole.mu * math.sqrt(plan[number]))
        given = part, size_parts[number], objective, basis, fitted
        pull = _WEAK_PULL if is_weak else 1.0
        return descent.stage(*given, steps=steps, terms=len(terms), final_mu=whole.mu, pull=pull)

    early = descent.start(objective, basis, start)
    for number in range(len(plan) - 1):
        early = stage(number, early, steps // 2)
    chosen = (
        pairs.find_pairs(pair_part, objective, basis, early, columns, shares) if pair_part else []
    )
    if chosen:
        terms += [pair for pair, _ in chosen]
        basis = bases.joined([basis, *(own for _, own in chosen)])
        objective = dataclasses.replace(objective, x=with_pairs(objective.x, terms))
        early = early.extended(np.concatenate([own.prior for _, own in chosen]))
    late = stage(len(plan) - 1, early, steps)
    # The stage before had noise of its own, so a little of it lowers the error.
    mix = 0 if chosen or len(plan) == 1 else 0.6 * plan[-2]
    weights, intercept = (
        (1 - mix) * last + mix * earlier
        for last, earlier in zip(late.on_bins(basis), early.on_bins(basis), strict=True)
    )
    return terms, objective.x, weights, intercept

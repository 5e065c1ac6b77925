"""A model's scores on held-out units, with noise, so that they may be handed over.

Each set of figures is read off one noisy histogram, to which a row adds amounts that sum to 1, and
a person's rows share the weight of one. Intervals cover that noise and the draw of the units.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from dpshift.margin.additive.descent import noisy_quantile
from dpshift.margin.additive.model import AdditiveModel
from dpshift.margin.budget import BudgetPart, RunningBudget
from dpshift.privacy.units import Units

OVERALL, BY_GROUP, CAP = "figures", "figures by group", "size of the figures' errors"
_DRAWS = 2000
_CAPPED = 0.5  # a mean error above this much of the cap shows that the cap is too low
_VISIBLE = 3  # a total under this many deviations of its noise may well be zero


class PaidScore(NamedTuple):
    """One figure and its 95% interval. All three are None where noise hides it.

    `group` is None for all the held-out units.
    """

    group: str | None
    measure: str
    value: float | None
    low: float | None
    high: float | None


class PaidFigures(NamedTuple):
    """The figures that a model stores. `str` gives a table of them.

    Attributes:
      held_out: the public number of units that they are from, as in "200 rows".
      scores: those of all these units, and then each declared group's.
      error_cap: of a regression: a larger error counts as this much.
    """

    held_out: str
    scores: tuple[PaidScore, ...]
    error_cap: float | None = None

    @property
    def title(self) -> str:
        """What the figures are, in a sentence."""
        return (
            f"Figures on {self.held_out} that were held out, with 95% intervals. The guarantee "
            "covers them."
        ) + (f" An error counts as at most {self.error_cap:.4g}." if self.error_cap else "")

    def cells(self) -> list[list[str]]:
        """Returns a header, and a row of text for each group."""
        rows: dict[str | None, list[str]] = {}
        for group, _, value, low, high in self.scores:
            form = ".4g" if self.error_cap else ".3f"
            cell = "too few" if value is None else f"{value:{form}} ({low:{form}} to {high:{form}})"
            rows.setdefault(group, ["all" if group is None else group]).append(cell)
        return [["", *dict.fromkeys(score.measure for score in self.scores)], *rows.values()]

    def __str__(self) -> str:
        cells = self.cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ("  " + "   ".join(map(str.ljust, row, widths)) for row in cells)
        return "\n".join([self.title, *map(str.rstrip, lines)])


# A measure's value, and draws from its uncertainty; None where noise hides it.
_Estimates = dict[str, tuple[float, np.ndarray] | None]


class _Histogram(NamedTuple):
    """Each row's (rows, k) `bins` and `amounts`, and what to make of their noisy totals and mu."""

    size: int
    bins: np.ndarray
    amounts: np.ndarray
    estimates: Callable[[np.ndarray, float], _Estimates]


def paid_figures(
    budget: RunningBudget,
    model: AdditiveModel,
    x: sparse.csr_array,
    y: np.ndarray,
    units: Units,
    *,
    is_regression: bool,
    groups: np.ndarray | None = None,
    group_names: Sequence[str] = (),
) -> PaidFigures:
    """Scores a model, and spends all of `budget` on that.

    Args:
      budget: of the held-out units.
      model: one that was fitted without them.
      x, y, units: their rows' bins, their labels, and whose each row is.
      is_regression: whether `y` holds numbers, and not class numbers.
      groups: each row's position in `group_names`, or -1 if it is in none of them.
      group_names: the declared groups.
    """
    scores, cap = model.linear.scores(x), None
    if is_regression:
        with np.errstate(over="ignore"):
            errors = np.abs(y - scores[:, 0])
        cap = _error_cap(budget, model, errors, units)

    def scored(part: BudgetPart, places: np.ndarray, names: Sequence) -> list[PaidScore]:
        if cap:
            histogram = _of_errors(errors, cap)
        elif scores.shape[1] == 1:
            histogram = _of_scores(model, scores[:, 0], y, units.count * part.mu / len(names))
        else:
            histogram = _of_hits(model.linear.predict(x) == y)
        bins = histogram.bins + histogram.size * np.maximum(places, 0)[:, None]
        amounts = histogram.amounts * (units.counted(1) * (places >= 0))[:, None]
        totals = np.bincount(bins.ravel(), amounts.ravel(), histogram.size * len(names))
        noisy = part.release(totals.astype(float)).reshape(len(names), -1)
        return [
            PaidScore(name, measure, *_with_interval(estimate, cap or 1))
            for name, own in zip(names, noisy, strict=True)
            for measure, estimate in histogram.estimates(own, part.mu).items()
        ]

    share = budget.left if groups is None else budget.left / 4
    found = scored(budget.take(OVERALL, share), np.zeros(len(y), int), [None])
    if groups is not None:
        found += scored(budget.take(BY_GROUP, budget.left), groups, group_names)
    return PaidFigures(str(units), tuple(found), cap)


def _with_interval(estimate: tuple[float, np.ndarray] | None, most: float) -> list[float | None]:
    if estimate is None:
        return [None] * 3
    value, draws = estimate
    return np.clip([value, *np.quantile(draws, [0.025, 0.975])], 0, most).tolist()


def _drawn(noisy: np.ndarray, mu: float) -> np.ndarray:
    """Returns the noisy counts, and then counts that other noise and other units could give."""
    normals = np.random.default_rng(0).normal(size=(_DRAWS, *noisy.shape))
    normals[0] = 0
    return noisy + normals * np.sqrt(mu**-2 + np.maximum(noisy, 1 / noisy.size))


def _shows(noisy: np.ndarray, mu: float) -> bool:
    return bool(noisy.sum() > _VISIBLE * math.sqrt(noisy.size) / mu + 2)


def _of_hits(hits: np.ndarray) -> _Histogram:
    def estimates(noisy: np.ndarray, mu: float) -> _Estimates:
        counts = _drawn(noisy, mu)
        accuracy = counts[:, 1] / counts.sum(axis=1)
        return {"accuracy": (accuracy[0], accuracy) if _shows(noisy, mu) else None}

    return _Histogram(2, hits.astype(int)[:, None], np.ones((len(hits), 1)), estimates)


def _of_scores(
    model: AdditiveModel, scores: np.ndarray, y: np.ndarray, strength: float
) -> _Histogram:
    """Counts each class's scores, in bins that the model alone places. One edge is the cut."""
    means, variances = model.moments()
    centre = (means.sum(axis=0) + model.linear.intercept - model.linear.cut)[0]
    spread = 1.3 * math.sqrt(variances.sum())  # columns mostly move together
    count = int(np.clip(math.sqrt(strength) / 2, 4, 32))
    edges = np.union1d(centre + spread * special.ndtri(np.arange(1, count) / count), [0])
    size, is_flagged = len(edges) + 1, np.append(False, edges >= 0)
    # Within a bin that is w wide in log-odds, a positive row outranks a negative by about w / 12.
    leads = np.minimum(np.concatenate([[1.5 * spread], np.diff(edges), [1.5 * spread]]) / 12, 0.25)

    def estimates(noisy: np.ndarray, mu: float) -> _Estimates:
        negative, positive = _drawn(noisy.reshape(2, size), mu).transpose(1, 0, 2)
        totals = negative.sum(axis=1), positive.sum(axis=1)
        right = negative @ ~is_flagged, positive @ is_flagged
        doubt = np.append(1, np.linspace(0, 2, _DRAWS - 1))[:, None]
        below = np.cumsum(negative, axis=1) - negative * (0.5 - leads * doubt)
        found = {
            "accuracy": (right[0] + right[1]) / (totals[0] + totals[1]),
            "balanced accuracy": (right[0] / totals[0] + right[1] / totals[1]) / 2,
            "AUC": (positive * below).sum(axis=1) / (totals[0] * totals[1]),
        }
        has_both = all(_shows(own, mu) for own in noisy.reshape(2, size))
        return {
            name: (draws[0], draws)
            if has_both or (name == "accuracy" and _shows(noisy, mu))
            else None
            for name, draws in found.items()
        }

    bins = np.searchsorted(edges, scores) + size * y
    return _Histogram(2 * size, bins[:, None], np.ones((len(y), 1)), estimates)


def _error_cap(
    budget: RunningBudget, model: AdditiveModel, errors: np.ndarray, units: Units
) -> float:
    """Returns a round size that few errors pass: the fewer, the stronger the budget."""
    scale = math.sqrt(model.moments()[1].sum()) or 1.0
    part = budget.take(CAP, budget.share_for(0.002 * units.count, 0.2))
    above = float(np.clip(3 / (units.count * budget.mu), 0.002, 0.2))
    top = scale * noisy_quantile(part, errors / scale, units, above)[0]
    return float(f"{max(2 * top, 1.5 * model.rare_error):.2g}")


def _of_errors(errors: np.ndarray, cap: float) -> _Histogram:
    """Three totals give the number of units, and the sums of their errors and of the squares."""
    sizes = np.minimum(errors, cap) / cap
    amounts = np.column_stack([1 - sizes, sizes - sizes**2, sizes**2])

    def estimates(noisy: np.ndarray, mu: float) -> _Estimates:
        names = "mean absolute error", "root mean squared error"
        if not _shows(noisy, mu) or noisy[1:].sum() > _CAPPED * noisy.sum():
            return dict.fromkeys(names)
        *normals, sampling = np.random.default_rng(0).normal(size=(4, _DRAWS))
        totals = noisy[:, None] + np.array(normals) / mu
        mean, square = noisy[1:].sum() / noisy.sum(), noisy[2] / noisy.sum()
        # A size is at most 1, so the mean square bounds the variance of the squares too.
        spreads = np.sqrt(np.maximum([square - mean**2, square], mean**2 / 4) / noisy.sum())
        means = totals[1:].sum(axis=0) / totals.sum(axis=0) + spreads[0] * sampling
        squares = totals[2] / totals.sum(axis=0) + spreads[1] * sampling
        roots = np.sqrt(np.maximum(np.append(square, squares), np.append(mean, means).clip(0) ** 2))
        return {names[0]: (cap * mean, cap * means), names[1]: (cap * roots[0], cap * roots[1:])}

    return _Histogram(3, np.broadcast_to(np.arange(3), amounts.shape), amounts, estimates)

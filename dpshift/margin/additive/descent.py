"""Noisy full-batch descent on an additive model's features, in stages.

A row's features share one clip norm, so a feature that is made longer is measured better at the
others' cost. Each stage gives length to the features whose effects should show above its noise, and
shrinks the rest. Its result then tells the next stage which columns matter.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from dpshift.margin.additive import densities
from dpshift.margin.additive.basis import Basis
from dpshift.margin.budget import BudgetPart
from dpshift.margin.rows import row_blocks
from dpshift.privacy.units import Units

_MOMENTUM = 0.85
_FACTORS = np.exp(np.linspace(-7, 5, 37))  # on a group's prior variance
_SIZE_EDGES = 2.0 ** np.arange(-16, 12.1, 0.5)
_SIGNAL, _REGRESSION_SIGNAL = 1.4, 0.6  # the variance that is expected of a score
_CURVATURE = 0.6  # of the logistic loss near its minimum, against that at the start
_CLIP = 0.35  # of a classifier's errors, where the budget is weak
_PRIOR_SPREAD = 1.2  # of the logarithm of a group's factor
# For words, and for other features: no rarer feature is made longer than one of this variance.
_LEAST_VARIANCES = 0.003, 0.1
_WORD_PULL = 3.5  # see `pull` in `stage`


@dataclasses.dataclass(frozen=True, eq=False)
class AdditiveTask:
    """What the descent is to learn.

    Attributes:
      x: (rows, bins).
      y: class numbers, or for regression numbers of about unit size.
      units: whose each row is.
      count: about the total weight of the units.
      shares: each class's noisy share of that weight; None for regression.
      weights: of each row in the loss, at most 1.
      least_clip: for regression, the size of errors that are rare and must not be clipped.
    """

    x: sparse.csr_array
    y: np.ndarray
    units: Units
    count: float
    shares: np.ndarray | None = None
    weights: np.ndarray | float = 1.0
    least_clip: float = 0.0

    @property
    def scores(self) -> int:
        """How many scores a row gets."""
        return 1 if self.shares is None or len(self.shares) == 2 else len(self.shares)

    @property
    def label_variance(self) -> float:
        """That of one score's target, which is the loss's curvature while nothing is learnt."""
        return 1.0 if self.shares is None else float(np.mean(self.shares * (1 - self.shares)))

    @property
    def curvature(self) -> float:
        """That of the loss in one score, near its minimum."""
        return 0.8 if self.shares is None else _CURVATURE * self.label_variance

    def errors(self, scores: np.ndarray) -> np.ndarray:
        """Returns minus the (rows, scores) gradient of each row's loss in its scores."""
        if self.shares is None:
            return self.y[:, None] - scores
        if self.scores == 1:
            return self.y[:, None] - special.expit(scores)
        errors = -special.softmax(scores, axis=1)
        errors[np.arange(len(errors)), self.y] += 1
        return errors

    def clipped(self, errors: np.ndarray, lengths: np.ndarray | float, clip: float) -> np.ndarray:
        """Scales errors so that a unit moves a sum of rows of such `lengths` by 1 at most."""
        sizes = np.sqrt(np.einsum("ic,ic->i", errors, errors)) * lengths
        factors = self.weights / np.maximum(sizes, clip)
        if self.units.index is not None:
            factors *= self.units.weights(sizes * factors)
        return errors * factors[:, None]


class Fitted(NamedTuple):
    """The state between stages.

    Attributes:
      weights: (features, scores).
      intercept: (scores,).
      prior: the variance that is expected of each feature's weight.
      error: the typical size of a row's error.
    """

    weights: np.ndarray
    intercept: np.ndarray
    prior: np.ndarray
    error: float

    def on_bins(self, basis: Basis) -> tuple[np.ndarray, np.ndarray]:
        """Returns the same model as (bins, scores) weights and an intercept."""
        return basis.matrix @ self.weights, self.intercept - basis.mean @ self.weights

    def extended(self, prior: np.ndarray) -> "Fitted":
        """Returns the same model with further features, whose weights have this prior variance."""
        weights = np.pad(self.weights, ((0, len(prior)), (0, 0)))
        return self._replace(weights=weights, prior=np.append(self.prior, prior))

    def scores(self, x: sparse.csr_array, basis: Basis) -> np.ndarray:
        """Returns the (rows, scores) log-odds or predictions."""
        weights, intercept = self.on_bins(basis)
        return x @ weights + intercept


def start(objective: AdditiveTask, basis: Basis, intercept: np.ndarray) -> Fitted:
    """Returns the model that knows only the `intercept`."""
    signal = _REGRESSION_SIGNAL if objective.shares is None else _SIGNAL
    prior = basis.prior * signal / (basis.prior @ basis.variance) * np.where(basis.is_word, 3, 1)
    error = math.sqrt(objective.label_variance * objective.scores)
    return Fitted(np.zeros((len(prior), objective.scores)), intercept, prior, error)


def _squared_lengths(x: sparse.csr_array, basis: Basis, squares: np.ndarray) -> np.ndarray:
    """Returns each row's squared norm when its features' squares are weighted by `squares`."""
    offset, lengths = basis.mean**2 @ squares, np.empty(x.shape[0])
    for rows in row_blocks(x, 2**16):
        features = x[rows] @ basis.matrix
        own = features.power(2) @ squares + offset
        # The first factor covers whatever rounding the difference can lose.
        lengths[rows] = (1 + 1e-9) * own - 2 * (features @ (basis.mean * squares))
    return lengths


def noisy_quantile(
    part: BudgetPart, sizes: np.ndarray, units: Units, above: float
) -> tuple[float, float]:
    """Returns the size that a share `above` of the units exceed, and their root mean square."""
    bins = densities.bins_of(sizes, _SIZE_EDGES)
    heights = part.release(np.bincount(bins, units.counted(1), len(_SIZE_EDGES) - 1)) * part.mu
    masses = densities.visible(heights, 4.0)
    if not masses.any():
        return 1.0, 1.0
    density = densities.Density(_SIZE_EDGES, masses / masses.sum())
    top = float(density.quantiles(np.array([1 - above]))[0])
    return top, math.sqrt(np.mean(np.minimum(density.sample(), top) ** 2))


def _water_filling(basis: Basis, prior: np.ndarray, noise: float) -> tuple[np.ndarray, float]:
    """Returns each feature's squared length, and about how many features will be well measured.

    A length grows with the feature's expected effect, until that stands clear of the noise. `noise`
    is what a weight would get if its feature had a row's whole length.
    """
    signals, level = prior * basis.variance, noise**2
    for _ in range(20):
        level = noise**2 * (1 + np.sum(signals / (prior * basis.most_variance + level)))
    variance = np.maximum(basis.most_variance, np.where(basis.is_word, *_LEAST_VARIANCES))
    return prior / (prior * variance + level), float(np.sum(signals / (signals + level)))


def stage(
    part: BudgetPart,
    size_part: BudgetPart | None,
    objective: AdditiveTask,
    basis: Basis,
    fitted: Fitted,
    *,
    steps: int,
    terms: int,
    final_mu: float,
    pull: float,
) -> Fitted:
    """Descends from `fitted`, and returns the average of the steps with a new prior.

    Args:
      part: the budget of the gradients.
      size_part: for regression, the budget to find a clip norm with.
      objective, basis, fitted: the data, its features and the model so far.
      steps: how many to take.
      terms: their number, which bounds how strongly the features can move together.
      final_mu: the budget of all stages, which says what is worth measuring.
      pull: how strongly its noise pulls a weight towards zero, unless it is a word's.
    """
    x, count, prior = objective.x, objective.count, fitted.prior
    is_regression = objective.shares is None
    curvature = objective.curvature
    error_clip = 1.5 * fitted.error if is_regression else _CLIP
    squares, measured = _water_filling(basis, prior, error_clip / (curvature * count * final_mu))
    usual = squares @ basis.variance
    constant = 0.5 * usual / min(1 + measured, 20)  # the square of the intercept's feature
    lengths = np.sqrt(_squared_lengths(x, basis, squares) + constant)
    usual, error = math.sqrt(usual + constant), fitted.error
    if size_part:
        sizes = np.abs(objective.errors(fitted.scores(x, basis))[:, 0]) * lengths / usual
        above = min(3 * math.sqrt(measured + 1) / (count * part.mu), 0.4)
        error_clip, error = noisy_quantile(size_part, sizes, objective.units, above)
        if objective.least_clip > error_clip:  # noise hid the errors that matter most
            error_clip, error = objective.least_clip, 1.0
    elif not is_regression:
        error_clip = min(error_clip * (1 + 0.25 * max(math.log10(count * part.mu / 300), 0)), 1)
        error_clip *= math.sqrt(2) if objective.scores > 1 else 1
    clip = error_clip * usual

    # The variances, in a mean gradient, of the privacy noise and of the draw of the rows.
    noise = (clip / (count * part.mu)) ** 2 / squares
    sampling = error**2 / objective.scores * (1 if is_regression else _CURVATURE) / count
    bends = curvature * basis.most_variance
    ridge = (sampling / curvature + noise / bends) / prior
    ridge += np.where(basis.is_word, _WORD_PULL, pull) * np.sqrt(noise / prior)

    # Steps must be stable, and short enough that their noise does not shake the scores about.
    shaking = np.sum(basis.variance * noise / (bends + ridge) ** 2) / error**2 * curvature
    folds = max(8.0, 0.3 / shaking)
    most = 1.0 if is_regression else min(1.5 * objective.label_variance, 0.25)
    together = 0.35 + 50 / (count * final_mu)  # a weak budget centres the features poorly

    def step_size(variance: np.ndarray | float, ridge: np.ndarray | float) -> np.ndarray:
        stable = 1 / (most * variance * (1 + together * terms) + ridge)
        return np.minimum(stable, folds * (1 - _MOMENTUM) / steps / (curvature * variance + ridge))

    sizes = np.append(step_size(basis.most_variance, ridge), step_size(1.0, 0.0))[:, None]
    scales, ridges = np.sqrt(np.append(squares, constant))[:, None], np.append(ridge, 0)[:, None]
    backward = sparse.csr_array(basis.matrix.T)
    w = np.vstack([fitted.weights, fitted.intercept])
    velocity, average, skipped = np.zeros_like(w), np.zeros_like(w), int(0.1 * steps)
    mean_gradient, mean_w = np.zeros((2, *w.shape))
    for step, step_part in enumerate(part.split(steps)):
        scores = fitted._replace(weights=w[:-1], intercept=w[-1]).scores(x, basis)
        errors = objective.clipped(objective.errors(scores), lengths, clip)
        total = errors.sum(axis=0)
        sums = np.vstack([backward @ (x.T @ errors) - np.outer(basis.mean, total), total])
        gradient = step_part.release(sums * scales) / scales * (clip / count)
        mean_gradient, mean_w = mean_gradient + gradient / steps, mean_w + w / steps
        velocity = _MOMENTUM * velocity + sizes * (gradient - ridges * w)
        w = w + velocity
        if step >= skipped:
            average += w / (steps - skipped)

    # Each feature's gradient as it would be without its own weight, and the variance of its error.
    evidence = mean_gradient[:-1] + (curvature * basis.variance)[:, None] * mean_w[:-1]
    doubt, gains = noise + sampling * basis.variance, curvature * basis.variance * bends
    # Most words are noise, so those that do not stand out of it are shrunk further.
    stands_out = special.expit(((evidence**2).mean(axis=1) / doubt - 7) / 2)
    kept = np.where(basis.is_word, 0.4 + 0.6 * stands_out, 1)
    return Fitted(
        average[:-1] * kept[:, None],
        average[-1],
        _prior_after(basis, evidence, doubt, gains, prior),
        error,
    )


def _prior_after(
    basis: Basis, evidence: np.ndarray, doubt: np.ndarray, gains: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Empirical Bayes: the variance of each group's weights.

    The variance of a feature's `evidence` is `doubt` plus `gains` times that of its weight.
    """
    base = basis.prior * (prior @ basis.variance) / (basis.prior @ basis.variance)
    spreads = np.outer(base * gains, _FACTORS) + doubt[:, None]
    each = -((evidence**2).sum(axis=1)[:, None] / spreads + evidence.shape[1] * np.log(spreads)) / 2
    members = sparse.csr_array((np.ones(len(base)), (basis.groups, np.arange(len(base)))))
    likelihood, logs, centre = members @ each, np.log(_FACTORS), -0.5
    for _ in range(5):
        chances = special.softmax(
            likelihood - (logs - centre) ** 2 / (2 * _PRIOR_SPREAD**2), axis=1
        )
        centre = np.sum(chances @ logs) / (len(chances) + 2)
    return base * (chances @ _FACTORS)[basis.groups]

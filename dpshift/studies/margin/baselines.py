"""The classifiers that the adaptive-margin methods are compared with.

Each trains a whole grid of settings, from which the comparison picks the best on the test rows.
NUZ20 is Nguyen, Ullman and Zakynthinou (2020), and BMS22 is Bassily, Mohri and Suresh (2022).
"""

import functools
import itertools
import math
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from dpshift.data.dataset import Split
from dpshift.margin import descent, projection
from dpshift.margin.model import LinearModel
from dpshift.margin.rows import clip_rows
from dpshift.privacy import accounting
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.plan import Plan
from dpshift.studies.base import Row

_MARGINS = 2.0 ** -np.arange(12)
_FAILURE_PROBABILITY = 0.05
_CLIP_NORMS = (1.0, 0.3, 0.03, 0.003)
# Learning rates, as the deviation of the noise that a whole run leaves in each weight. One grid
# in these units suits every size of data and every epsilon.
_WEIGHT_NOISES = 2.0 ** np.arange(-6, 6)
_SVM_CS = (0.1, 1.0, 10.0, 100.0)


class BaselineSetting(NamedTuple):
    """One point of a baseline's grid.

    Attributes:
      text: the setting in words, for the report.
      guarantee: its privacy, as columns of the results.
      is_edge: whether the grid could have gone further in some direction from here.
    """

    text: str
    guarantee: Row
    is_edge: bool = False


class TrainedGrid(NamedTuple):
    """A grid's settings, and their models side by side: a column of scores for each setting."""

    settings: list[BaselineSetting]
    models: LinearModel


def dp_sgd(key: jax.Array, train: Split, epsilon: float, config: ConfigDict) -> TrainedGrid:
    """Logistic regression by DP-SGD, over run lengths, clip norms and learning rates."""
    z, schedules = _signed(train), config.margin.comparison.sgd_steps
    clips, noises = np.array(list(itertools.product(_CLIP_NORMS, _WEIGHT_NOISES)), np.float32).T
    # A clip norm above 1 would clip nothing more, and only add noise.
    at_edge = (clips == clips.min()) | np.isin(noises, (noises.min(), noises.max()))
    settings: list[BaselineSetting] = []
    weights: list[jax.Array] = []
    for steps in schedules:
        plan, guarantee = poisson_plan(len(train), steps, epsilon, config.delta)
        noise_per_rate = plan.noise_multiplier * math.sqrt(steps) / plan.batch_size
        rates = noises * (1 - descent.MOMENTUM) / (clips * noise_per_rate)
        weights += descent.logistic_sgd(jax.random.fold_in(key, steps), z, plan, rates, clips)
        settings += [
            BaselineSetting(
                f"{steps} steps, batch {plan.batch_size:.0f}, clip {clip:.2g}, "
                f"learning rate {rate:.3g}, {iterate}",
                guarantee,
                bool(is_edge) or steps in (min(schedules), max(schedules)),
            )
            for iterate in ("last iterate", "averaged")
            for clip, rate, is_edge in zip(clips, rates, at_edge, strict=True)
        ]
    return TrainedGrid(settings, LinearModel.of_hyperplanes(np.concatenate(weights)))


def known_margin(key: jax.Array, train: Split, epsilon: float, config: ConfigDict) -> TrainedGrid:
    """In the manner of NUZ20: the margin sets the dimension, so that a third of it survives."""
    dims = [projection.projection_dim(m, len(train), _FAILURE_PROBABILITY) for m in _MARGINS]
    return _projected_hinge(key, train, epsilon, config, dims, 1 / 3)


def surrogate_loss(key: jax.Array, train: Split, epsilon: float, config: ConfigDict) -> TrainedGrid:
    """In the manner of BMS22's Theorem 3.2: the budget sets the dimension, whatever the margin.

    k = n mu balances the projection's error, 1 / sqrt(k), against the noise's, sqrt(k) / (n mu),
    which gives that theorem's rate.
    """
    dim = math.ceil(len(train) * gaussian_mu(epsilon, config.delta))
    return _projected_hinge(key, train, epsilon, config, [dim] * len(_MARGINS), 1)


def _projected_hinge(
    key: jax.Array, train: Split, epsilon: float, config: ConfigDict, dims: list[int], share: float
) -> TrainedGrid:
    """Trains at each of `_MARGINS` with the whole budget, projected to that margin's dimension.

    The hinge loss reaches zero at `share` times the margin.
    """
    z, (n, features) = _signed(train), train.x.shape
    plan, guarantee = poisson_plan(n, config.margin.max_steps, epsilon, config.delta)
    dims, weights = [min(dim, features) for dim in dims], []
    for dim, group in itertools.groupby(range(len(dims)), dims.__getitem__):
        matrix_key, training_key = jax.random.split(jax.random.fold_in(key, dim))
        rows = clip_rows(projection.jl_project(matrix_key, z, dim)) if dim < features else z
        hinges = jnp.asarray(share * _MARGINS[list(group)], jnp.float32)
        trained = np.asarray(descent.hinge_sgd(training_key, rows, plan, hinges))
        padded = np.pad(trained, ((0, 0), (0, features - dim)))
        weights += [projection.back_project(matrix_key, w, dim) for w in padded]
    settings = [
        BaselineSetting(
            f"margin 1/{1 / margin:g}, {dim} dimensions", guarantee, margin == _MARGINS[-1]
        )
        for margin, dim in zip(_MARGINS, dims, strict=True)
    ]
    return TrainedGrid(settings, LinearModel.of_hyperplanes(np.stack(weights)))


def svm(train: Split) -> TrainedGrid:
    """scikit-learn's linear SVM at each value of C. It is not private."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.svm import LinearSVC

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fits = [LinearSVC(C=c, random_state=0).fit(train.x, train.y) for c in _SVM_CS]
    settings = [
        BaselineSetting(f"C {c:g}", {"epsilon": np.inf}, c in (_SVM_CS[0], _SVM_CS[-1]))
        for c in _SVM_CS
    ]
    weights, intercepts = (
        np.vstack([f.coef_ for f in fits]),
        np.hstack([f.intercept_ for f in fits]),
    )
    return TrainedGrid(settings, LinearModel.of_hyperplanes(weights, intercepts))


def majority(train: Split) -> TrainedGrid:
    """Always predicts the commoner training class. It is not private."""
    side = 2.0 * np.bincount(train.y).argmax() - 1
    constant = LinearModel.of_hyperplanes(np.zeros(train.x.shape[1]), side)
    return TrainedGrid([BaselineSetting("", {"epsilon": np.inf})], constant)


def poisson_plan(n: int, steps: int, epsilon: float, delta: float) -> tuple[Plan, Row]:
    """Returns a plan for `n` rows that meets `epsilon`, and its guarantee as result columns.

    At the rate 2 / sqrt(steps), sigma is about 2 / mu however long the run. Up to epsilon 8 that
    is above 1, where sampling costs little beside full batches.
    """
    rate = min(1.0, 2 / math.sqrt(steps))
    sigma = _calibrated(epsilon, delta, rate, steps)
    plan = Plan(
        num_examples=n, batch_size=rate * n, steps=steps, noise_multiplier=sigma, delta=delta
    )
    # The plan's own epsilon is at most the target, under which the table lists it.
    return plan, plan.guarantee().as_record() | {
        "epsilon": epsilon,
        "noise_multiplier": sigma,
    }


@functools.lru_cache(maxsize=256)
def _calibrated(epsilon: float, delta: float, rate: float, steps: int) -> float:
    return accounting.calibrate_noise(epsilon=epsilon, delta=delta, sampling_rate=rate, steps=steps)


def _signed(train: Split) -> jax.Array:
    """Returns the clipped rows times their labels of +-1."""
    return clip_rows(train.x) * (2.0 * train.y - 1).astype(np.float32)[:, None]

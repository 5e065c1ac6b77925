"""Noisy descent with momentum on the logistic loss, with each unit's gradient clipped.

Clipping makes the loss linear for rows far on the wrong side, as the hinge loss is. How long the
descent runs plays the part of the margin: a longer run makes larger weights and a narrower margin.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from dpshift.margin.budget import Part
from dpshift.margin.default.design import FitDesign
from dpshift.margin.default.preprocessing import PreprocessedRows
from dpshift.privacy.units import Units

_MOMENTUM = 0.9
_FEWEST_STEPS = 48
_LONGEST = 16.0  # beyond this, a fit without noise only overfits


class TrainingLabels(NamedTuple):
    """What the descent is to learn.

    Attributes:
      y: class numbers.
      weights: of each row in the loss, at most 1.
      start: (columns,) the log-odds of a model that knows only the weighted class counts.
      caution: at most 1, and lower where few rows are outside the commonest class.
    """

    y: np.ndarray
    weights: np.ndarray
    start: np.ndarray
    caution: float


class MarginCandidate(NamedTuple):
    """`intercept` is on top of the labels' `start`."""

    weights: np.ndarray
    intercept: np.ndarray
    margin: float


def train_candidates(
    part: Part,
    rows: PreprocessedRows,
    labels: TrainingLabels,
    units: Units,
    plan: FitDesign,
    variance: float,
) -> list[MarginCandidate]:
    """Each path's average over its last half, and then each path's over its second eighth.

    `variance`, the largest of any direction, limits the step size.
    """
    columns, paths = len(labels.start), len(plan.paths)
    mu = part.mu / math.sqrt(paths)
    noise_levels, clips = np.array(plan.paths).T[..., None]
    reach = noise_levels * labels.caution * mu
    clips = np.clip(reach / _LONGEST, clips, 1.5) * (1 if columns == 1 else math.sqrt(2))
    durations = np.minimum(reach / clips, _LONGEST) * (1 - _MOMENTUM)
    # The loss curves by at most a quarter of the variance, and by less once rows are clipped.
    largest_step = 6 / (units.count * variance)
    steps = int(np.clip(durations.max() / largest_step, _FEWEST_STEPS, plan.most_steps))
    step_sizes = np.minimum(durations / steps, largest_step)

    constant = min(0.4, math.sqrt(variance))  # a column that stands in for the intercept
    lengths = np.hypot(rows.lengths(), constant)[:, None, None]
    targets = (labels.y[:, None] == (np.arange(columns) if columns > 1 else [1]))[:, None, :]

    def pull(w: np.ndarray) -> np.ndarray:
        """The sum of the units' gradients over their clip norm: at most 1 a unit on each path."""
        scores = rows.times(w[:-1].reshape(rows.width, -1)).reshape(-1, paths, columns)
        scores += constant * w[-1] + labels.start
        errors = targets - (special.expit(scores) if columns == 1 else special.softmax(scores, 2))
        sizes = np.sqrt(np.einsum("ipc,ipc->ip", errors, errors, dtype=np.float64))[..., None]
        sizes *= lengths
        factors = labels.weights[:, None, None] / np.maximum(sizes, clips)
        if units.index is not None:
            for path in range(paths):
                factors[:, path, 0] *= units.weights((sizes * factors)[:, path, 0])
        pulls = (errors * factors).reshape(len(errors), paths * columns)
        return np.vstack([rows.weighted_sum(pulls), constant * pulls.sum(axis=0)]).reshape(w.shape)

    w, velocity = np.zeros((2, rows.width + 1, paths, columns))
    windows = [range(steps // 2, steps), range(steps // 8, steps // 4)]
    averages = np.zeros((len(windows), *w.shape))
    for step, step_part in enumerate(part.split(steps)):
        noisy = step_part.release(pull(w + _MOMENTUM * velocity), sensitivity=math.sqrt(paths))
        velocity = _MOMENTUM * velocity + step_sizes * clips * noisy
        w = w + velocity
        for average, window in zip(averages, windows, strict=True):
            if step in window:
                average += w / len(window)
    # One unit's whole pull would move its own log-odds by this much: the weights' scale.
    scale = (step_sizes * clips)[:, 0] / (1 - _MOMENTUM) / mu
    return [
        MarginCandidate(
            average[:-1, path], constant * average[-1, path], 1 / (scale[path] * window.stop)
        )
        for average, window in zip(averages, windows, strict=True)
        for path in range(paths)
    ]

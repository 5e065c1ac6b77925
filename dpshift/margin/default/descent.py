"""The default method's descent: Nesterov momentum on the logistic loss, with clipped gradients.

Clipping makes the loss linear for rows far on the wrong side, as the hinge loss is. How long the
descent runs plays the part of the margin: a longer run makes larger weights and a narrower margin.

Unlike `margin.descent`, this loop runs in NumPy. It keeps sums and noise in float64, bounds each
person's gradient anew at every step, and needs no compilation for a new shape.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from dpshift.margin.budget import BudgetPart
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
      noise_scale: a factor of at most 1 on the noise that the descent may leave in a score. It is
        lower where few rows are outside the commonest class.
    """

    y: np.ndarray
    weights: np.ndarray
    start: np.ndarray
    noise_scale: float


class MarginCandidate(NamedTuple):
    """A model on the preprocessed rows. Its `intercept` is on top of the labels' `start`."""

    weights: np.ndarray
    intercept: np.ndarray
    margin: float


def train_candidates(
    part: BudgetPart,
    rows: PreprocessedRows,
    labels: TrainingLabels,
    units: Units,
    design: FitDesign,
    variance: float,
) -> list[MarginCandidate]:
    """Runs the design's descents side by side, and takes two candidates from each.

    `variance` is the rows' largest in any direction, and limits the step size.

    Returns:
      Each descent's average over its last half, and then each one's over its second eighth.
    """
    columns, descents = len(labels.start), len(design.descents)
    mu = part.mu / math.sqrt(descents)
    noise_levels, clips = np.array(design.descents).T[..., None]
    reach = noise_levels * labels.noise_scale * mu
    clips = np.clip(reach / _LONGEST, clips, 1.5) * (1 if columns == 1 else math.sqrt(2))
    durations = np.minimum(reach / clips, _LONGEST) * (1 - _MOMENTUM)
    # The loss curves by at most a quarter of the variance, and by less once rows are clipped.
    largest_step = 6 / (units.count * variance)
    steps = int(np.clip(durations.max() / largest_step, _FEWEST_STEPS, design.max_steps))
    step_sizes = np.minimum(durations / steps, largest_step)

    constant = min(0.4, math.sqrt(variance))  # a column that stands in for the intercept
    lengths = np.hypot(rows.lengths(), constant)[:, None, None]
    targets = (labels.y[:, None] == (np.arange(columns) if columns > 1 else [1]))[:, None, :]

    def gradient_sum(w: np.ndarray) -> np.ndarray:
        """Minus the sum of clipped gradients over the clip norm: at most 1 a unit and descent."""
        scores = rows.scores(w[:-1].reshape(rows.width, -1)).reshape(-1, descents, columns)
        scores += constant * w[-1] + labels.start
        errors = targets - (special.expit(scores) if columns == 1 else special.softmax(scores, 2))
        sizes = np.sqrt(np.einsum("ipc,ipc->ip", errors, errors, dtype=np.float64))[..., None]
        sizes *= lengths
        factors = labels.weights[:, None, None] / np.maximum(sizes, clips)
        if units.index is not None:
            for d in range(descents):
                factors[:, d, 0] *= units.weights((sizes * factors)[:, d, 0])
        coefficients = (errors * factors).reshape(len(errors), descents * columns)
        sums = [rows.weighted_sum(coefficients), constant * coefficients.sum(axis=0)]
        return np.vstack(sums).reshape(w.shape)

    w, velocity = np.zeros((2, rows.width + 1, descents, columns))
    windows = [range(steps // 2, steps), range(steps // 8, steps // 4)]
    averages = np.zeros((len(windows), *w.shape))
    for step, step_part in enumerate(part.split(steps)):
        total = gradient_sum(w + _MOMENTUM * velocity)
        noisy = step_part.release(total, sensitivity=math.sqrt(descents))
        velocity = _MOMENTUM * velocity + step_sizes * clips * noisy
        w = w + velocity
        for average, window in zip(averages, windows, strict=True):
            if step in window:
                average += w / len(window)
    # A candidate's margin is the inverse of its weights' scale, which grows by this at each step.
    scale = (step_sizes * clips)[:, 0] / (1 - _MOMENTUM) / mu
    return [
        MarginCandidate(average[:-1, d], constant * average[-1, d], 1 / (scale[d] * window.stop))
        for average, window in zip(averages, windows, strict=True)
        for d in range(descents)
    ]

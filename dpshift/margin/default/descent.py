"""The default method's descents: how long they run, and the candidates that they give.

Clipping makes the loss linear for rows far on the wrong side, as the hinge loss is. How long the
descent runs plays the part of the margin: a longer run makes larger weights and a narrower margin.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from dpshift.margin.budget import BudgetPart
from dpshift.margin.default.design import FitDesign
from dpshift.margin.default.preprocessing import PreprocessedRows
from dpshift.margin.default.steps import (
    MOMENTUM,
    MomentumState,
    RowBlocks,
    RowLabels,
    StepSettings,
    descend,
    sparse_sum,
)
from dpshift.privacy import noise
from dpshift.privacy.units import Units

_FEWEST_STEPS = 48
_LONGEST = 16.0  # beyond this, a fit without noise only overfits
_MOST_NORMALS = 2**22  # that are drawn ahead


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
    durations = np.minimum(reach / clips, _LONGEST) * (1 - MOMENTUM)
    # The loss curves by at most a quarter of the variance, and by less once rows are clipped.
    largest_step = 6 / (units.count * variance)
    steps = int(np.clip(durations.max() / largest_step, _FEWEST_STEPS, design.max_steps))
    step_sizes = np.minimum(durations / steps, largest_step)

    constant = min(0.4, math.sqrt(variance))  # a column that stands in for the intercept
    row_labels = RowLabels(labels.y, labels.weights, np.hypot(rows.lengths(), constant))
    parts = part.split(steps)
    grid = noise.release_grid(parts[0].mu)
    settings = StepSettings(clips, step_sizes, labels.start, constant, parts[0].mu, grid)
    windows = [range(steps // 2, steps), range(steps // 8, steps // 4)]
    in_averages = np.array([[(step in w) / len(w) for w in windows] for step in range(steps)])
    zeros = np.zeros((rows.width + 1, descents, columns))
    state = MomentumState(zeros, zeros, np.stack([zeros] * len(windows)))
    if sparse.issparse(rows.tail):
        for step_part, shares in zip(parts, in_averages, strict=True):
            total = sparse_sum(state.ahead, rows, row_labels, units, settings)
            state = state.updated(step_part.release(total), shares, settings)
    else:
        with jax.enable_x64(True):
            blocks = RowBlocks.of(rows, row_labels, units)
        state = _descended(parts, state, blocks, settings, in_averages, design.max_steps)
    # A candidate's margin is the inverse of its weights' scale, which grows by this at each step.
    scale = (step_sizes * clips)[:, 0] / (1 - MOMENTUM) / mu
    return [
        MarginCandidate(average[:-1, d], constant * average[-1, d], 1 / (scale[d] * window.stop))
        for average, window in zip(state.averages, windows, strict=True)
        for d in range(descents)
    ]


def _descended(
    parts: Sequence[BudgetPart],
    state: MomentumState,
    blocks: RowBlocks,
    settings: StepSettings,
    in_averages: np.ndarray,
    max_steps: int,
) -> MomentumState:
    """Draws the noise for `descend`, and runs it. An audit sees and replaces each noisy sum."""
    listen = noise.listener()
    size = 1 if listen else int(np.clip(_MOST_NORMALS // state.w.size, 1, max_steps))
    for first in range(0, len(parts), size):
        own = parts[first : first + size]
        normals, shares = np.zeros((size, *state.w.shape)), np.zeros((size, in_averages.shape[1]))
        normals[: len(own)] = [noise.host_normals(part.key, state.w.shape) for part in own]
        shares[: len(own)] = in_averages[first : first + size]
        with jax.enable_x64(True):
            found = descend(normals, state, blocks, settings, shares, len(own))
            after, total, noisy = jax.device_get(found)
        if listen:
            heard = listen(lambda *_, drawn=noisy: drawn, own[0].key, total, own[0].mu)
            after = state.updated(heard, shares[0], settings)
        state = after
    return state

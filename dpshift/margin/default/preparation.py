"""Learns a `Frame` from the private rows, one paid measurement after another."""

import math
from dataclasses import replace

import numpy as np
from scipy import sparse

from dpshift.margin.budget import Budget, Use
from dpshift.margin.default import moments, scales
from dpshift.margin.default.frame import Frame
from dpshift.margin.default.rows import row_blocks
from dpshift.margin.model import Matrix
from dpshift.privacy.units import Units

_FREQUENT = 0.01  # no direction among columns rarer than this has a larger variance
_DENSE_CELLS = 2**26  # the most that a sparse matrix's frequent columns may take


def private_frame(budget: Budget, x: Matrix, units: Units, all_units: int) -> Frame:
    """`x` and `units` may be a sample of the `all_units` that the frame will serve."""
    most = _DENSE_CELLS // all_units if sparse.issparse(x) else x.shape[1]
    head, factors = _frequent_columns(budget, x, units, most), np.ones(x.shape[1])
    if Use.COLUMNS in budget:
        factors = scales.column_factors(budget[Use.COLUMNS], x, units, head)

    def length(use: Use, lengths: np.ndarray) -> float:
        return scales.typical_length(budget[use], lengths, units) or 1.0

    frame = Frame(factors, head, np.zeros(len(head)))
    frame = frame.divided_by(length(Use.LENGTH, _lengths(x, factors)))
    if not len(head):
        return replace(frame, variance=_FREQUENT)
    if Use.MEAN in budget:
        frame = replace(frame, mean=moments.private_mean(budget[Use.MEAN], frame(x).head, units))
        if Use.NARROW in budget:
            widening = scales.widening_factors(budget[Use.NARROW], frame(x).head, units, frame.mean)
            frame = frame.widened(widening)
            rest = moments.private_mean(budget[Use.SECOND_MEAN], frame(x).head, units)
            frame = replace(frame, mean=frame.mean + rest)
        frame = frame.divided_by(length(Use.CENTRED_LENGTH, frame(x).lengths()))
    if Use.WHITENING in budget:
        # Whitening speeds the descent but adds noise to weak directions, so it follows the budget.
        aim = 1.5 / math.sqrt(budget.mu * all_units)
        whitening, floor = moments.private_whitening(
            budget[Use.WHITENING], frame(x).head, units, aim
        )
        frame = replace(frame, whitening=whitening)
        shorter = length(Use.WHITENED_LENGTH, frame(x).lengths())
        frame = replace(frame.divided_by(shorter), variance=min(floor / shorter**2, 1))
    return frame


def _frequent_columns(budget: Budget, x: Matrix, units: Units, most: int) -> np.ndarray:
    """The columns that are non-zero in 1% of rows, as far as the noise lets that be seen."""
    if Use.FREQUENT not in budget:
        return np.arange(x.shape[1])
    part = budget[Use.FREQUENT]
    counts = moments.denoised(scales.column_counts(part, x, units), part.mu) / units.count
    # Each of a row's m cells counted 1/sqrt(m), so the counts add up to about sqrt(m).
    frequent = np.flatnonzero(counts * max(counts.sum(), 1) >= _FREQUENT)
    return np.sort(frequent[np.argsort(-counts[frequent], kind="stable")[:most]])


def _lengths(x: Matrix, factors: np.ndarray) -> np.ndarray:
    """Of the rows times `factors`, whose scale is still unknown: infinite where they overflow."""
    with np.errstate(over="ignore"):
        squares = [x[rows].astype(np.float64) ** 2 @ factors**2 for rows in row_blocks(x)]
    return np.sqrt(np.concatenate(squares))

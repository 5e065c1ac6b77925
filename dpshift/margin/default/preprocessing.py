"""The default method's preprocessing: an affine map that is fitted privately.

It gives rows a length near 1, no mean and no dominant direction. Only the frequent columns, the
*head*, are centred and whitened. The other columns, the *tail*, are only scaled, so that sparse
rows stay sparse.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from dpshift.margin.budget import Budget, Purpose
from dpshift.margin.default import moments, scales
from dpshift.margin.default.moments import Whitening
from dpshift.margin.rows import Matrix, row_blocks, squared_lengths, sum_rows
from dpshift.privacy.units import Units

_LARGEST_CELL = 1e6  # in row lengths; it keeps float32 from overflowing
_FREQUENT = 0.01  # no direction among columns rarer than this has a larger variance
_DENSE_CELLS = 2**26  # the most that a sparse matrix's frequent columns may take


@dataclass(frozen=True, eq=False)
class PreprocessedRows:
    """Rows after the map, in their two parts.

    Attributes:
      head: (rows, frequent columns), dense float32.
      tail: (rows, other columns), dense float32 or float64 CSR.
    """

    head: np.ndarray
    tail: Matrix

    def lengths(self) -> np.ndarray:
        """Returns each row's L2 norm, measured on the very values that are summed."""
        return np.sqrt(squared_lengths(self.head) + squared_lengths(self.tail))

    @property
    def width(self) -> int:
        """The number of columns in both parts."""
        return self.head.shape[1] + self.tail.shape[1]

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """Returns the rows times (width, columns) weights."""
        head, tail = np.split(weights.astype(np.float32), [self.head.shape[1]])
        return self.head @ head + self.tail @ tail if len(tail) else self.head @ head

    def weighted_sum(self, coefficients: np.ndarray) -> np.ndarray:
        """Returns the (width, columns) sums of the rows under (rows, columns) coefficients."""
        return np.vstack([sum_rows(part, coefficients) for part in (self.head, self.tail)])


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Multiplies each column by its factor, then centres and whitens the head.

    Attributes:
      factors: one for each column.
      head: the numbers of the frequent columns.
      mean: of the head, after the factors.
      whitening: of the centred head, if the budget allowed for it.
      variance: an estimate of the largest variance that any direction has afterwards.
    """

    factors: np.ndarray
    head: np.ndarray
    mean: np.ndarray
    whitening: Whitening | None = None
    variance: float = 1.0

    @property
    def tail(self) -> np.ndarray:
        """The numbers of the columns outside the head."""
        return np.setdiff1d(np.arange(len(self.factors)), self.head, assume_unique=True)

    def divided_by(self, length: float) -> Self:
        """Returns the map whose rows are `length` times shorter."""
        return replace(self, factors=self.factors / length, mean=self.mean / length)

    def widened(self, head_factors: np.ndarray) -> Self:
        """Returns the map whose head columns are larger by these factors."""
        factors = self.factors.copy()
        factors[self.head] *= head_factors
        return replace(self, factors=factors, mean=self.mean * head_factors)

    def __call__(self, x: Matrix) -> PreprocessedRows:
        """Applies the map. Each row's result depends on that row alone."""
        tail_columns, mean = self.tail, self.mean.astype(np.float32)
        head, tails = np.zeros((x.shape[0], len(self.head)), np.float32), []
        for rows in row_blocks(x):
            block = _scaled(x[rows], self.factors)
            if sparse.issparse(block):
                cells = block[:, self.head].tocoo()
                head[rows][cells.row, cells.col] = cells.data
            else:
                head[rows] = block.take(self.head, axis=1) if len(tail_columns) else block
            tails.append(block[:, tail_columns])
        for rows in row_blocks(head):
            head[rows] -= mean
            if self.whitening:
                head[rows] = self.whitening(head[rows])
        tail = sparse.vstack(tails, "csr") if sparse.issparse(x) else np.vstack(tails)
        return PreprocessedRows(head, tail)

    def to_input_space(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weights and intercept that score raw rows as `weights` score mapped ones."""
        head, tail = np.split(weights, [len(self.head)])
        head = self.whitening(head.T).T if self.whitening else head
        joined = np.empty(weights.shape)
        joined[self.head], joined[self.tail] = head, tail
        return joined * self.factors[:, None], -self.mean @ head


def _scaled(block: Matrix, factors: np.ndarray) -> Matrix:
    with np.errstate(over="ignore"):
        factors = np.minimum(factors, np.finfo(block.dtype).max).astype(block.dtype)
        cells = block.data * factors[block.indices] if sparse.issparse(block) else block * factors
        cells = cells.astype(np.float32, copy=False)
    np.clip(cells, -_LARGEST_CELL, _LARGEST_CELL, out=cells)
    if sparse.issparse(block):
        # SciPy would otherwise convert the whole matrix for every float64 sum.
        return sparse.csr_array((cells, block.indices, block.indptr), block.shape, np.float64)
    return cells


def fit_preprocessor(budget: Budget, x: Matrix, units: Units, all_units: int) -> Preprocessor:
    """Fits the map, with each of the noisy measurements that `budget` has a share for.

    `x` and `units` may be a sample of the `all_units` that the map will be applied to.
    """
    most = _DENSE_CELLS // all_units if sparse.issparse(x) else x.shape[1]
    head, factors = _frequent_columns(budget, x, units, most), np.ones(x.shape[1])
    if Purpose.COLUMNS in budget:
        factors = scales.column_factors(budget[Purpose.COLUMNS], x, units, head)
    elif Purpose.OUTSIZED in budget:
        factors = scales.outsized_factors(budget[Purpose.OUTSIZED], x, units, head)

    def length(use: Purpose, lengths: np.ndarray) -> float:
        return scales.typical_length(budget[use], lengths, units) or 1.0

    fitted = Preprocessor(factors, head, np.zeros(len(head)))
    fitted = fitted.divided_by(length(Purpose.LENGTH, _lengths(x, factors)))
    if not len(head):
        return replace(fitted, variance=_FREQUENT)
    if Purpose.MEAN in budget:
        fitted = replace(
            fitted, mean=moments.private_mean(budget[Purpose.MEAN], fitted(x).head, units)
        )
        if Purpose.NARROW in budget:
            widening = scales.widening_factors(
                budget[Purpose.NARROW], fitted(x).head, units, fitted.mean
            )
            fitted = fitted.widened(widening)
            rest = moments.private_mean(budget[Purpose.SECOND_MEAN], fitted(x).head, units)
            fitted = replace(fitted, mean=fitted.mean + rest)
        fitted = fitted.divided_by(length(Purpose.CENTRED_LENGTH, fitted(x).lengths()))
    if Purpose.WHITENING in budget:
        # Whitening speeds the descent but adds noise to weak directions, so it follows the budget.
        aim = 1.5 / math.sqrt(budget.mu * all_units)
        whitening, floor = moments.private_whitening(
            budget[Purpose.WHITENING], fitted(x).head, units, aim
        )
        fitted = replace(fitted, whitening=whitening)
        shorter = length(Purpose.WHITENED_LENGTH, fitted(x).lengths())
        fitted = replace(fitted.divided_by(shorter), variance=min(floor / shorter**2, 1))
    return fitted


def _frequent_columns(budget: Budget, x: Matrix, units: Units, most: int) -> np.ndarray:
    """Returns up to `most` columns that seem to be non-zero in at least 1% of the rows."""
    if Purpose.FREQUENT not in budget:
        return np.arange(x.shape[1])
    part = budget[Purpose.FREQUENT]
    counts = moments.denoised(scales.column_counts(part, x, units), part.mu) / units.count
    # Each of a row's m cells counted 1/sqrt(m), so the counts add up to about sqrt(m).
    frequent = np.flatnonzero(counts * max(counts.sum(), 1) >= _FREQUENT)
    return np.sort(frequent[np.argsort(-counts[frequent], kind="stable")[:most]])


def _lengths(x: Matrix, factors: np.ndarray) -> np.ndarray:
    """Returns the norms of the rows times `factors`; infinite where they overflow."""
    with np.errstate(over="ignore"):
        squares = [x[rows].astype(np.float64) ** 2 @ factors**2 for rows in row_blocks(x)]
    return np.sqrt(np.concatenate(squares))

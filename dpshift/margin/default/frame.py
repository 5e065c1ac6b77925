"""An affine map that gives rows a length near 1, no mean and no dominant direction."""

import dataclasses
from typing import Self

import numpy as np
from scipy import sparse

from dpshift.margin.default.moments import Whitening
from dpshift.margin.default.rows import Rows, row_blocks
from dpshift.margin.model import Matrix

_LARGEST_CELL = 1e6  # in row lengths; it keeps float32 from overflowing


@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    """Multiplies each column by its factor, then takes `mean` off the `head` and whitens it.

    `variance` is a guess at the largest variance that any direction then has.
    """

    factors: np.ndarray
    head: np.ndarray
    mean: np.ndarray
    whitening: Whitening | None = None
    variance: float = 1.0

    @property
    def tail(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.factors)), self.head, assume_unique=True)

    def divided_by(self, length: float) -> Self:
        return dataclasses.replace(self, factors=self.factors / length, mean=self.mean / length)

    def widened(self, head_factors: np.ndarray) -> Self:
        factors = self.factors.copy()
        factors[self.head] *= head_factors
        return dataclasses.replace(self, factors=factors, mean=self.mean * head_factors)

    def __call__(self, x: Matrix) -> Rows:
        """Each row's result depends on that row alone."""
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
        return Rows(head, tail)

    def pull_back(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights and intercept that give the input the scores that `weights` give its rows."""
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

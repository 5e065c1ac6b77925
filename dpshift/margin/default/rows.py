"""Rows as the default method reads them: frequent columns dense, and the rest as they came."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from dpshift.margin.model import Matrix

_BLOCK_CELLS, _SUM_CELLS = 2**20, 2**16


def row_blocks(x: Matrix, cells: int = _BLOCK_CELLS) -> Iterator[slice]:
    """Runs of rows that fit a processor's cache, so that no temporary is as large as the data."""
    rows = max(x.shape[0], 1)
    size = max(cells // max(x.nnz // rows if sparse.issparse(x) else x.shape[1], 1), 1)
    return (slice(start, min(start + size, x.shape[0])) for start in range(0, rows, size))


def squared_lengths(x: Matrix) -> np.ndarray:
    """In float64, where a float32 can neither overflow nor vanish."""
    squares = np.empty(x.shape[0])
    for rows in row_blocks(x):
        block = x[rows].astype(np.float64)
        if sparse.issparse(block):
            squares[rows] = block.power(2) @ np.ones(x.shape[1])
        else:
            squares[rows] = np.einsum("ij,ij->i", block, block)
    return squares


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Rows in two parts. Only the head is centred and whitened, so the tail stays sparse.

    Attributes:
      head: (rows, frequent columns), dense float32.
      tail: (rows, other columns), the same or float64 CSR.
    """

    head: np.ndarray
    tail: Matrix

    def lengths(self) -> np.ndarray:
        """Each row's L2 norm, measured on the very values that are summed."""
        return np.sqrt(squared_lengths(self.head) + squared_lengths(self.tail))

    @property
    def width(self) -> int:
        return self.head.shape[1] + self.tail.shape[1]

    def times(self, weights: np.ndarray) -> np.ndarray:
        """(rows, columns) scores of (width, columns) weights."""
        head, tail = np.split(weights.astype(np.float32), [self.head.shape[1]])
        return self.head @ head + self.tail @ tail if len(tail) else self.head @ head

    def weighted_sum(self, coefficients: np.ndarray) -> np.ndarray:
        """(width, columns) sums of the rows under (rows, columns) coefficients."""
        return np.vstack([sum_rows(part, coefficients) for part in (self.head, self.tail)])


def sum_rows(x: Matrix, coefficients: np.ndarray) -> np.ndarray:
    """`x.T @ coefficients` in float64. Float32 rounds a long sum by more than a whole row."""
    coefficients = coefficients.astype(np.float64, copy=False)
    if sparse.issparse(x):
        return x.T @ coefficients
    total = np.zeros((coefficients.shape[1], x.shape[1]))
    for rows in row_blocks(x, _SUM_CELLS):
        total += coefficients[rows].T @ x[rows].astype(np.float64)
    return total.T

"""Dense or sparse matrices of rows: checks, clipping, and norms and sums in float64.

Both methods' guarantees rest on these, since each bounds a row's norm and then adds rows up.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from dpshift.checks import DpshiftError

Matrix = Any  # a NumPy array or a SciPy sparse matrix, shaped (rows, features)

_BLOCK_CELLS, _SUM_CELLS = 2**20, 2**16
_NORM_BLOCK = 1024  # a long row's norm is taken in blocks of this many entries


def as_matrix(x: Matrix) -> Matrix:
    """Returns `x` as a float array or CSR matrix, and refuses NaN and infinity.

    Repeated entries of a sparse cell are added up, or the row's norm would be measured wrongly.
    """
    x = sparse.csr_array(x) if sparse.issparse(x) else np.asarray(x)
    if x.ndim != 2 or 0 in x.shape:
        raise DpshiftError(f"x must be (rows, features), with at least one of each, not {x.shape}")
    if x.dtype not in (np.float32, np.float64):
        x = x.astype(np.float32 if x.dtype.itemsize <= 2 else np.float64)
    if sparse.issparse(x) and not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    parts = [x.data] if sparse.issparse(x) else (x[rows] for rows in row_blocks(x))
    if not all(np.isfinite(part).all() for part in parts):
        raise DpshiftError("x holds NaN or infinity; fill those cells with a constant")
    return x


def row_blocks(x: Matrix, cells: int = _BLOCK_CELLS) -> Iterator[slice]:
    """Cuts `x` into slices of about `cells` cells, so that no temporary is as large as the data."""
    rows = max(x.shape[0], 1)
    size = max(cells // max(x.nnz // rows if sparse.issparse(x) else x.shape[1], 1), 1)
    return (slice(start, min(start + size, x.shape[0])) for start in range(0, rows, size))


def squared_lengths(x: Matrix) -> np.ndarray:
    """Returns each row's squared norm in float64, where no float32 overflows or vanishes."""
    squares = np.empty(x.shape[0])
    for rows in row_blocks(x):
        block = x[rows].astype(np.float64)
        if sparse.issparse(block):
            squares[rows] = block.power(2) @ np.ones(x.shape[1])
        else:
            squares[rows] = np.einsum("ij,ij->i", block, block)
    return squares


def sum_rows(x: Matrix, coefficients: np.ndarray) -> np.ndarray:
    """Returns `x.T @ coefficients` in float64. Float32 can round a long sum by over a whole row."""
    coefficients = coefficients.astype(np.float64, copy=False)
    if sparse.issparse(x):
        return x.T @ coefficients
    total = np.zeros((coefficients.shape[1], x.shape[1]))
    for rows in row_blocks(x, _SUM_CELLS):
        total += coefficients[rows].T @ x[rows].astype(np.float64)
    return total.T


@jax.jit
def clip_rows(x: jax.Array) -> jax.Array:
    """Scales each row down to a norm of at most 1, even allowing for rounding and overflow.

    A row that is not finite becomes zero.
    """
    rows, dim = x.shape
    # The squares of a huge row would overflow; a power of two scales it exactly.
    scale = jnp.where(jnp.abs(x).max(axis=1, keepdims=True) > 2.0**40, 2.0**-80, 1).astype(x.dtype)
    x = blocks = x * scale
    if dim > _NORM_BLOCK:
        padded = jnp.pad(x, ((0, 0), (0, -dim % _NORM_BLOCK)))
        blocks = jnp.linalg.norm(padded.reshape(rows, -1, _NORM_BLOCK), axis=2)
    norms = jnp.linalg.norm(blocks, axis=1, keepdims=True) * _allowance(dim)
    return jnp.where(jnp.isfinite(norms), x / jnp.maximum(norms, scale), 0)


def clip_sparse_rows(x: sparse.csr_array) -> sparse.csr_array:
    """`clip_rows` for SciPy rows, as a float32 copy that stores no zero."""
    with np.errstate(over="ignore", invalid="ignore"):
        x = sparse.csr_array(x.astype(np.float32, copy=True))
        x.sum_duplicates()  # products add up repeated entries, so the norm must too
        row = np.repeat(np.arange(x.shape[0]), np.diff(x.indptr))
        norms = np.sqrt(np.bincount(row, np.square(x.data, dtype=np.float64)))
        norms = norms[row] * _allowance(x.shape[1])
        x.data = np.where(np.isfinite(norms), x.data / np.maximum(norms, 1), 0).astype(np.float32)
    x.eliminate_zeros()
    return x


def _allowance(dim: int) -> float:
    """Returns the factor on a computed norm that covers float32 rounding in any order.

    The norm is that of the blocks' norms. A sum of k squares is off by at most k units of 2^-24,
    and its root by half that. The 16 more cover the roots, the division and a row's weight.
    """
    return 1 + ((min(dim, _NORM_BLOCK) + dim / _NORM_BLOCK) / 2 + 16) * 2.0**-24

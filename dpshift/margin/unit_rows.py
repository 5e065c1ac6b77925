"""Rows of norm at most 1, whatever rounding or overflow does. The poster's privacy rests on it."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

_BLOCK = 1024


def _allowance(dim: int) -> float:
    """Covers float32 rounding in a norm of blocks' norms, in any order of summation.

    A sum of k squares is off by at most k units of 2^-24, and its root by half that. The 16 more
    cover the roots, the division and a row's weight.
    """
    return 1 + ((min(dim, _BLOCK) + dim / _BLOCK) / 2 + 16) * 2.0**-24


@jax.jit
def clip_rows(x: jax.Array) -> jax.Array:
    """Scales each row down to a norm of at most 1. A row that is not finite becomes zero."""
    rows, dim = x.shape
    # The squares of a huge row would overflow; a power of two scales it exactly.
    scale = jnp.where(jnp.abs(x).max(axis=1, keepdims=True) > 2.0**40, 2.0**-80, 1).astype(x.dtype)
    x = blocks = x * scale
    if dim > _BLOCK:
        padded = jnp.pad(x, ((0, 0), (0, -dim % _BLOCK)))
        blocks = jnp.linalg.norm(padded.reshape(rows, -1, _BLOCK), axis=2)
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

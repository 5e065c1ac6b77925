"""Training data whose rows stay on disk until a step draws them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.data import lazy
from dpshift.data.lazy import LazyRows

_RESIDENT_BYTES = 4 * 2**30


class Fetched(NamedTuple):
    """One chunk's rows of a streamed array, which stand in for the whole of it."""

    rows: Any


def placed(x: Any) -> jax.Array | LazyRows:
    """On the device, unless it is lazy or memory-mapped."""
    x = lazy.as_rows(x) if isinstance(x, np.memmap) else x
    if isinstance(x, LazyRows):
        return jnp.asarray(x[:]) if x.is_kept else x
    return jnp.asarray(x)


def placed_for_a_run(x: Any) -> jax.Array | LazyRows:
    """An accelerator also gets the streamed rows that it has room for."""
    x = placed(x if isinstance(x, jax.Array) else lazy.as_rows(x))
    fits = math.prod(x.shape) * x.dtype.itemsize <= _RESIDENT_BYTES
    return jnp.asarray(x[:]) if fits and jax.default_backend() != "cpu" else x


def is_streamed(data: Any) -> bool:
    return any(isinstance(leaf, LazyRows) for leaf in jax.tree.leaves(data))


def fetch(data: Any, rows: np.ndarray) -> Any:
    """`data` with those rows in place of each streamed array."""
    return jax.tree.map(lambda x: Fetched(x[rows]) if isinstance(x, LazyRows) else x, data)


def batch(data: Any, rows: jax.Array) -> Any:
    """Those rows of what `fetch` returned for them."""

    def is_fetched(x: Any) -> bool:
        return isinstance(x, Fetched)

    return jax.tree.map(lambda x: x.rows if is_fetched(x) else x[rows], data, is_leaf=is_fetched)


def blank(data: Any) -> Any:
    """`data` with one row of zeros in place of each streamed array, to trace with."""

    def one_row(x: Any) -> Any:
        return np.zeros((1, *x.row_shape), x.dtype) if isinstance(x, LazyRows) else x

    return jax.tree.map(one_row, data)

"""Training data whose rows stay on disk until a step draws them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import hardware
from dpshift.data import lazy
from dpshift.data.lazy import LazyRows

_RESIDENT_BYTES = 4 * 2**30


def placed(x: Any) -> jax.Array | LazyRows:
    """On the device, unless it is lazy or memory-mapped."""
    if isinstance(x, jax.Array):
        return x
    x = lazy.as_rows(x) if isinstance(x, np.memmap) else x
    if isinstance(x, LazyRows):
        return jnp.asarray(x[:]) if x.is_kept else x
    return jnp.asarray(x)


def placed_for_a_run(x: Any) -> jax.Array | LazyRows:
    """An accelerator also gets the streamed rows that it has room for."""
    x = placed(x if isinstance(x, jax.Array) else lazy.as_rows(x))
    fits = math.prod(x.shape) * x.dtype.itemsize <= _RESIDENT_BYTES
    return jnp.asarray(x[:]) if fits and not hardware.is_cpu() else x


def split(data: Any) -> tuple[Any, Any]:
    """The arrays that are on the device, and those that stream; each has None for the others."""
    resident = jax.tree.map(lambda x: None if isinstance(x, LazyRows) else x, data)
    return resident, jax.tree.map(lambda x: x if isinstance(x, LazyRows) else None, data)


def batch(resident: Any, fetched: Any, rows: jax.Array) -> Any:
    """Those rows of the resident arrays, with the fetched ones in their places."""

    def either(whole: Any, part: Any) -> Any:
        return part if whole is None else whole[rows]

    return jax.tree.map(either, resident, fetched, is_leaf=lambda x: x is None)


def example(data: Any) -> Any:
    """The shapes and types of one row, to trace with."""

    def row(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(x.shape[1:], dtype)

    return jax.tree.map(row, data)


def sample(x: jax.Array | LazyRows) -> np.ndarray:
    """Enough of an array to tell it from another, without reading a whole stream."""
    if isinstance(x, LazyRows):
        return x[:: max(len(x) // 64, 1)]
    return np.asarray(x)

"""Inputs that are read or made a few rows at a time, so that they need not fit in memory.

A model's inputs may be a pytree of such arrays, such as token numbers with their mask. `count`,
`take`, `read`, `blank`, `blocks` and `update_digest` take one array or a pytree of them.
"""

import dataclasses
import functools
import hashlib
import math
import mmap
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np

from dpshift.checks import DpshiftError

_BLOCK_BYTES = 4 * 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class LazyRows:
    """An array whose rows are read or computed only when they are indexed.

    `x[rows]` gives a NumPy array of those rows, and `np.asarray(x)` one of them all.

    Attributes:
      read: from row numbers of the source to those rows.
      numbers: which of the source's rows this array holds, in order.
      source_digest: a hash of the source's content, if one is known without reading it.
      is_kept: whether the first use reads every row and keeps it in memory.
      is_indexed: whether the source is a user's, which gives a row by its index. It is never read
        whole again, since its size is no guide to what that costs.
    """

    read: Callable[[np.ndarray], np.ndarray]
    numbers: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype
    source_digest: str | None = None
    is_kept: bool = False
    is_indexed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> np.ndarray:
        if self.is_kept:
            return self._all[rows]
        if isinstance(rows, tuple):
            raise TypeError("streamed inputs are indexed by row alone; write x[rows][:, ...]")
        numbers = self.numbers[rows]
        found = self.read(numbers.ravel()) if numbers.size else np.empty(0, self.dtype)
        return found.reshape(*numbers.shape, *self.row_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[:], dtype, copy=True if copy else None)

    @functools.cached_property
    def _all(self) -> np.ndarray:
        return self.read(self.numbers)

    def subset(self, rows: np.ndarray) -> Self:
        """Selects rows without reading them."""
        return dataclasses.replace(self, numbers=self.numbers[rows])


Inputs = np.ndarray | LazyRows


def is_single(x: Any) -> bool:
    """Says whether `x` is one array, and no pytree of several."""
    return jax.tree_util.treedef_is_leaf(jax.tree.structure(x))


def count(x: Any) -> int:
    """Returns the number of rows."""
    return len(jax.tree.leaves(x)[0])


def take(x: Any, rows: np.ndarray) -> Any:
    """Selects rows. `LazyRows` stay lazy."""
    return jax.tree.map(lambda a: a.subset(rows) if isinstance(a, LazyRows) else a[rows], x)


def read(x: Any, rows: np.ndarray | slice) -> Any:
    """Returns those rows as NumPy arrays."""
    return jax.tree.map(lambda array: np.asarray(array[rows]), x)


def blank(x: Any) -> Any:
    """Returns a batch of one row of zeros, in the shapes and types in which JAX would hold `x`."""
    return jax.tree.map(
        lambda a: np.zeros((1, *a.shape[1:]), jax.dtypes.canonicalize_dtype(a.dtype)), x
    )


def transformed(x: Inputs, change: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Inputs:
    """Applies `change(rows, their numbers)` to `x`: at once, or on each read if `x` is lazy.

    `change` must treat each row on its own, and keep its shape and type.
    """
    numbers = np.arange(len(x))
    if isinstance(x, LazyRows):
        return LazyRows(lambda rows: change(x[rows], rows), numbers, x.row_shape, x.dtype)
    return change(x, numbers)


def block_rows(row_shape: tuple[int, ...], dtype: Any) -> int:
    """Returns how many such rows fill a block of a few megabytes; at least one."""
    return max(_BLOCK_BYTES // max(math.prod(row_shape) * np.dtype(dtype).itemsize, 1), 1)


def blocks(x: Any) -> Iterator[Any]:
    """Yields consecutive rows of anything that can be sliced, a few megabytes at a time."""
    size = min(block_rows(array.shape[1:], array.dtype) for array in jax.tree.leaves(x))
    for start in range(0, count(x), size):
        yield jax.tree.map(operator.itemgetter(slice(start, start + size)), x)


def padded(rows: np.ndarray, size: int) -> np.ndarray:
    """Pads a last batch with zeros to `size` rows, so that it needs no compilation of its own."""
    return np.concatenate([rows, np.zeros((size - len(rows), *rows.shape[1:]), rows.dtype)])


def mapped(array: np.ndarray, digest: str | None = None) -> LazyRows:
    """Wraps a memory-mapped array, so that pages leave memory once their rows are copied out."""
    mapping: Any = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    # A private mapping would forget its edits.
    can_release = hasattr(mmap, "MADV_DONTNEED") and getattr(array, "mode", "c") != "c"

    def read(rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *array.shape[1:]), array.dtype)
        # The system may map megabytes around each scattered row.
        is_scattered = len(rows) > 1 and np.ptp(rows) > 2 * len(rows)
        size = 8 if is_scattered else block_rows(array.shape[1:], array.dtype)
        for start in range(0, len(rows), size):
            found[start : start + size] = array[rows[start : start + size]]
            if can_release:
                mapping.madvise(mmap.MADV_DONTNEED)
        return found

    return LazyRows(read, np.arange(len(array)), array.shape[1:], array.dtype, digest)


def as_rows(x: Any) -> Inputs:
    """Returns `LazyRows` if `x` is lazy or memory-mapped, and otherwise a NumPy array."""
    if isinstance(x, np.memmap) and x.filename and x.ndim:
        return mapped(x)
    return x if isinstance(x, LazyRows) else np.asarray(x)


def check_finite(source: object, rows: np.ndarray) -> None:
    """Refuses NaN and inf, in a message that starts with `source`."""
    if rows.dtype.kind == "f" and not np.isfinite(rows).all():
        raise DpshiftError(f"{source} inputs hold NaN or inf; fill or drop them")


def update_digest(digest: "hashlib._Hash", source: str, x: Any) -> None:
    """Adds `x` to a hash. Unless its source has a digest, this reads and checks every row."""
    for array in jax.tree.leaves(x):
        if isinstance(array, LazyRows) and array.source_digest:
            digest.update(array.source_digest.encode() + array.numbers.astype("<i8").tobytes())
            continue
        for block in blocks(array):
            check_finite(source, block)
            digest.update(np.ascontiguousarray(block).data)

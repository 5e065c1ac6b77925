"""A user's data as pytrees of rows: from arrays, or from any source that gives a row by its index.

A source, such as Grain's, an HDF5 dataset or a user's class, is read through once, to check and
hash it. After that its rows are read only when they are asked for.
"""

import functools
import hashlib
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.lazy import LazyRows
from dpshift.privacy.clipping import leaf_paths

LABEL_NAMES = ("label", "labels", "y", "target")
_MOST_ROWS = 2**31 - 1
_MOST_IN_A_BLOCK = 1024  # until they are stacked, rows may be Python lists of many times the size


def as_pair(name: str, data: Any) -> tuple[Any, Any]:
    """Returns the inputs and the labels of `data`, which is that pair or a source of whole rows.

    Such a row is `(input, label)`, or a dict in which the label has one of the `LABEL_NAMES`.
    """
    if isinstance(data, tuple | list) and len(data) == 2:
        parts = zip(("inputs", "labels"), data, strict=True)
        inputs, labels = (as_tree(f"the {part} of {name}", x) for part, x in parts)
    elif isinstance(data, tuple | Mapping | str | None) or _is_in_memory(data):
        raise DpshiftError(f"{name} must be a pair (inputs, labels), or a source of such rows")
    else:
        inputs, labels = _Source(name, data, is_whole=True).rows()
    shapes = [leaf.shape for leaf in jax.tree.leaves((inputs, labels))]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        is_list = isinstance(data, tuple | list) and isinstance(data[0], list)
        raise DpshiftError(
            f"every array in {name} needs the same leading axis, not {shapes}; give each row a "
            f"label{', and several inputs as a tuple or dict, not a list' * is_list}"
        )
    return inputs, labels


def as_tree(name: str, x: Any) -> Any:
    """Returns `x` with an array or `LazyRows` for each array and source in it. Lists are rows."""

    def rows(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            return leaf
        if sparse.issparse(leaf):
            return _densified(sparse.csr_matrix(leaf))
        is_listed = isinstance(leaf, list | tuple | range) and not (leaf and _is_node(leaf[0]))
        if not (is_listed or _is_in_memory(leaf)):
            return _Source(name, leaf).rows()
        try:
            return lazy.as_rows(leaf)
        except (TypeError, ValueError):  # NumPy's own message could quote a cell
            raise DpshiftError(
                f"{name} must be numbers, in rows of one shape; pad or cut them to one"
            ) from None

    return _map(rows, x)


def check_rows(name: str, rows: Any) -> None:
    """Refuses a pytree of rows that are not all finite numbers."""
    for path, array in zip(leaf_paths(rows), jax.tree.leaves(rows), strict=True):
        # Rows with a digest were checked when it was taken.
        if array.dtype.kind in "iub" or getattr(array, "source_digest", None):
            continue
        start = 0
        for block in lazy.blocks(lazy.as_rows(array)):
            _check_numbers(_subject(name, path), block, start)
            start += len(block)


def _subject(name: str, path: str) -> str:
    return f"{name} ({path})" if path else name


def _check_numbers(subject: str, rows: np.ndarray, start: int) -> None:
    """Refuses rows that a model cannot compute with. The first of them has the number `start`."""
    if rows.dtype.kind not in "fiubcV":  # bfloat16 is of kind V
        raise DpshiftError(f"{subject} hold text or objects; encode them as numbers, or drop them")
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return
    dtype = jax.dtypes.canonicalize_dtype(rows.dtype)
    with np.errstate(over="ignore"):
        is_finite = np.isfinite(rows.astype(dtype, copy=False))
    if not is_finite.all():
        row = start + is_finite.reshape(len(rows), -1).all(axis=1).argmin()
        raise DpshiftError(
            f"{subject} hold NaN, inf or a number too large for {dtype}, first in row {row}; "
            "fill those cells, or drop their rows"
        )


def _is_in_memory(x: Any) -> bool:
    """NumPy converts HDF5's and Zarr's arrays too, but only by reading them whole."""
    is_on_disk = hasattr(x, "chunks") and hasattr(x, "dtype")
    return isinstance(x, LazyRows) or np.isscalar(x) or (hasattr(x, "__array__") and not is_on_disk)


def _is_node(x: Any) -> bool:
    """Whether `x` holds several arrays. A list, or a tuple of plain numbers, is one array."""
    if type(x) is tuple:
        plain = (np.isscalar(item) or type(item) in (list, tuple) for item in x)
        return not all(plain) or any(map(_is_node, x))
    is_pytree = x is not None and not jax.tree_util.all_leaves([x])
    return isinstance(x, Mapping) or (is_pytree and not isinstance(x, list))


def _holds_lists(x: Any) -> bool:
    return type(x) is tuple and all(isinstance(item, list) for item in x)


def _map(f: Any, x: Any) -> Any:
    """`jax.tree.map` over the arrays in `x`. A mapping that JAX does not know becomes a dict."""
    if type(x) in (list, np.ndarray) or not _is_node(x):
        return f(x)
    x = dict(x) if isinstance(x, Mapping) else x
    return jax.tree.map(functools.partial(_map, f), x, is_leaf=lambda item: item is not x)


def _densified(matrix: sparse.csr_matrix) -> LazyRows:
    matrix, digest = matrix.astype(np.float32, copy=False), hashlib.sha256()
    for part in (matrix.indptr, matrix.indices, matrix.data):
        digest.update(np.ascontiguousarray(part).data)
    return LazyRows(
        lambda rows: matrix[rows].toarray(),
        np.arange(matrix.shape[0]),
        matrix.shape[1:],
        matrix.dtype,
        digest.hexdigest() if np.isfinite(matrix.data).all() else None,
    )


class _Source:
    """Reads rows from a source, whose `__getitem__` need not be safe to call from two threads."""

    def __init__(self, name: str, source: Any, *, is_whole: bool = False) -> None:
        self._name, self._source, self._is_whole = name, source, is_whole
        self._count, self._lock = _length(name, source), threading.Lock()
        self._last = threading.local()
        first = self._converted(0, source[0])
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(first)
        self._shapes, self._paths = [leaf.shape for leaf in leaves], leaf_paths(first)
        size = sum(leaf.nbytes for leaf in leaves)
        self._block = min(lazy.block_rows((size,), np.uint8), _MOST_IN_A_BLOCK)

    def rows(self) -> Any:
        """Checks and hashes every row, and returns a pytree like a row's, of all the rows.

        A part that is one value a row, such as a class label, is kept in memory.
        """
        digests = [hashlib.sha256(repr(shape).encode()) for shape in self._shapes]
        dtypes: list[set[np.dtype]] = [set() for _ in self._shapes]
        kept: list[list[np.ndarray]] = [[] for _ in self._shapes]
        for start, block in self._blocks():
            for part, values in enumerate(block):
                if not self._shapes[part]:
                    kept[part].append(values)
                    continue
                _check_numbers(self._name_of(part), values, start)
                digests[part].update(values.tobytes())
                dtypes[part].add(values.dtype)
        self._kept = {part: np.concatenate(own) for part, own in enumerate(kept) if own}
        numbers = np.arange(self._count, dtype=np.int32)

        def leaf(part: int) -> np.ndarray | LazyRows:
            if kept[part]:
                return self._kept[part]
            self._check_types(part, dtypes[part])
            dtype = jax.dtypes.canonicalize_dtype(np.result_type(*dtypes[part]))
            read, digest = functools.partial(self._part, part, dtype), digests[part].hexdigest()
            return LazyRows(read, numbers, self._shapes[part], dtype, digest, is_indexed=True)

        return jax.tree.unflatten(self._structure, map(leaf, range(len(kept))))

    def _check_unchanged(self, numbers: np.ndarray, parts: dict[int, np.ndarray]) -> None:
        """Refuses a source that draws its rows anew, which shows in the labels that were kept."""
        for part, kept in self._kept.items():
            if not np.array_equal(kept[numbers], parts[part], equal_nan=kept.dtype.kind == "f"):
                raise DpshiftError(
                    f"{self._name} gave other rows when it was read again; make each index give "
                    "one fixed example"
                )

    def _blocks(self) -> Iterator[tuple[int, list[np.ndarray]]]:
        for start in range(0, self._count, self._block):
            yield start, self._read(range(start, min(start + self._block, self._count)))

    def _part(self, part: int, dtype: np.dtype, numbers: np.ndarray) -> np.ndarray:
        """One part of some rows. The parts are asked for in turn, and share one read."""
        distinct, places = np.unique(numbers, return_inverse=True)
        wanted, unread = getattr(self._last, "read", ((), {}))
        if part not in unread or not np.array_equal(wanted, distinct):
            unread = dict(enumerate(self._read(distinct.tolist())))
            self._check_unchanged(distinct, unread)
            self._last.read = distinct, unread
        return unread.pop(part).astype(dtype, copy=False)[places]

    def _read(self, numbers: Any) -> list[np.ndarray]:
        """Each part of these rows, stacked."""
        rows = []
        with self._lock:
            for number, row in zip(numbers, self._fetched(numbers), strict=True):
                leaves, structure = jax.tree.flatten(self._converted(number, row))
                if self._structure != structure or [x.shape for x in leaves] != self._shapes:
                    raise DpshiftError(
                        f"row {number} of {self._name} differs from row 0 in its fields or their "
                        "shapes; pad or cut every row to one size that you fix beforehand"
                    )
                rows.append(leaves)
        for part, column in enumerate(zip(*rows, strict=True)):
            self._check_types(part, {value.dtype for value in column})
        return [np.stack(column) for column in zip(*rows, strict=True)]

    def _fetched(self, numbers: Any) -> Any:
        # PyTorch's protocol for several rows at once, which Hugging Face's datasets follow.
        if several := getattr(self._source, "__getitems__", None):
            return several(list(numbers))
        return (self._source[number] for number in numbers)

    def _converted(self, number: int, row: Any) -> Any:
        """A row as a pytree of arrays. They are copies, since a source may reuse its buffer."""
        if row is None:
            raise DpshiftError(
                f"row {number} of {self._name} is None, as after Grain's filter; select the rows "
                "first, so that every index has one"
            )
        try:
            parts = _input_and_label(self._name, row) if self._is_whole else [row]
            # Within one row, a tuple of lists is several arrays.
            trees = (tuple(map(np.asarray, p)) if _holds_lists(p) else p for p in parts)
            found = tuple(_map(lambda x: np.asarray(x).copy(), tree) for tree in trees)
        except DpshiftError:
            raise
        except (TypeError, ValueError):
            raise DpshiftError(
                f"row {number} of {self._name} is not arrays of numbers; convert it"
            ) from None
        return found if self._is_whole else found[0]

    def _check_types(self, part: int, dtypes: set[np.dtype]) -> None:
        if len(dtypes) > 1 and np.dtype(np.uint8) in dtypes:
            raise DpshiftError(
                f"{self._name_of(part)} are uint8 in some rows only, and that alone is read as "
                "pixels; give every row one type"
            )
        # Or one row would choose the type that a released model states.
        if self._shapes[part] and len({dtype.kind == "f" for dtype in dtypes}) > 1:
            raise DpshiftError(
                f"{self._name_of(part)} are floats in some rows only; give every row one type"
            )

    def _name_of(self, part: int) -> str:
        half, _, path = self._paths[part].partition("/")
        if self._is_whole:
            return _subject(f"the {('inputs', 'labels')[int(half)]} of {self._name}", path)
        return _subject(self._name, self._paths[part])


def _length(name: str, source: Any) -> int:
    kind = type(source)
    if missing := [way for way in ("__len__", "__getitem__") if not hasattr(kind, way)]:
        raise DpshiftError(
            f"{name} cannot be indexed, since a {kind.__name__} has no {' or '.join(missing)}. "
            "The guarantee needs Poisson batches, which may hold any row at any step; pass the "
            "dataset behind the loader or stream, or save the rows first"
        )
    if not (count := len(source)):
        raise DpshiftError(f"{name} has no rows")
    if count > _MOST_ROWS or _repeats(source):
        raise DpshiftError(
            f"{name} has more rows than records, as after repeat(), so epsilon would not hold for "
            "a record; pass each one once, and set the epochs in the plan"
        )
    return count


def _repeats(source: Any) -> bool:
    """Whether a stage of a Grain pipeline has more rows than the stages that feed it."""
    grain = sys.modules.get("grain.python") or sys.modules.get("grain")
    if not (grain and isinstance(source, grain.MapDataset) and source.parents):
        return False
    return len(source) > sum(map(len, source.parents)) or any(map(_repeats, source.parents))


def _input_and_label(name: str, row: Any) -> tuple[Any, Any]:
    if isinstance(row, tuple | list) and len(row) == 2:
        return row[0], row[1]
    labels = [key for key in LABEL_NAMES if key in row] if isinstance(row, Mapping) else []
    if len(labels) != 1 or len(row) < 2:
        raise DpshiftError(
            f"each row of {name} must be (input, label), or a dict of inputs and one of "
            f"{', '.join(LABEL_NAMES)}; or pass a pair (inputs, labels)"
        )
    inputs = {key: value for key, value in row.items() if key != labels[0]}
    return inputs if len(inputs) > 1 else inputs.popitem()[1], row[labels[0]]

"""The private rows of a release, checked before any budget is spent."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.lazy import Inputs, LazyRows
from dpshift.data.persons import person_numbers
from dpshift.margin.classes import class_numbers
from dpshift.privacy.units import Units
from dpshift.release.groups import Groups

Label = str | int | float


@dataclasses.dataclass(frozen=True, eq=False)
class PrivateRows:
    """Inputs, labels, and the unit that each row belongs to. Classes are stored as indices.

    `groups` are those that training balances, if it does.
    """

    x: Inputs
    y: np.ndarray
    units: Units
    groups: Groups | None = None

    @classmethod
    def checked(cls, data: Any, ids: Any, classes: Sequence[Label] | None) -> Self:
        """Checks `data`, `units` (here `ids`) and the declared classes of `release_model`."""
        if not isinstance(data, tuple | list) or len(data) != 2:
            raise DpshiftError("data must be a pair (inputs, labels)")
        x, y = as_inputs(data[0]), np.asarray(data[1])
        owners = None if ids is None else person_numbers(ids, "units")
        if not len(x) or y.shape[:1] != x.shape[:1]:
            raise DpshiftError(
                f"inputs have shape {x.shape} and labels {y.shape}; give one or more rows, each "
                "with a label"
            )
        if owners is not None and len(owners) != len(x):
            raise DpshiftError(f"units has {len(owners)} ids; give one for each of {len(x)} rows")
        if classes is not None:
            if y.ndim != 1:
                raise DpshiftError(
                    f"labels have shape {y.shape}; with classes, give one for each row"
                )
            y = class_numbers(y, classes)
        if y.dtype.kind not in "fiub" or not np.isfinite(y).all():
            raise DpshiftError(
                "labels hold text, NaN or inf; declare named labels in classes, and drop rows "
                "that have none"
            )
        units = Units(len(y)) if owners is None else Units.of_persons(owners)
        return cls(x, y.astype(np.int32) if y.dtype == bool else y, units)

    def of_units(self, chosen: np.ndarray) -> "PrivateRows":
        """Returns all rows of the units that the mask `chosen` marks."""
        rows, index = np.flatnonzero(self.units.per_row(chosen)), self.units.index
        units = Units(len(rows)) if index is None else Units.of_persons(index[rows])
        groups = self.groups and self.groups._replace(numbers=self.groups.numbers[rows])
        return PrivateRows(lazy.take(self.x, rows), self.y[rows], units, groups)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the rows. It tells neighbours apart, so only a checkpoint may hold it."""
        digest = hashlib.sha256(repr((self.x.shape, self.y.shape)).encode())
        for part in (self.x, self.y, self.units.index, self.groups and self.groups.numbers):
            if part is not None:
                lazy.update_digest(digest, "the", part)
        return digest.hexdigest()


def as_inputs(x: Any) -> Inputs:
    """Checks that `x` is rows of finite numbers. A sparse matrix is made dense as rows are read."""
    try:
        rows = _densified(sparse.csr_matrix(x)) if sparse.issparse(x) else lazy.as_rows(x)
    except (TypeError, ValueError) as error:
        raise DpshiftError("inputs must be numbers, in rows of one shape") from error
    if rows.ndim == 0 or rows.dtype.kind not in "fiubV":  # bfloat16 is of kind V
        raise DpshiftError(
            f"inputs are {rows.dtype} of shape {rows.shape}; give numbers shaped (rows, ...)"
        )
    if not getattr(rows, "source_digest", None):
        for block in lazy.blocks(rows):
            lazy.check_finite("the", block)
    return rows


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


def declared_classes(classes: Any) -> tuple[Label, ...]:
    """Checks the user's list of classes, and returns them as plain values that JSON can hold."""
    listed = list(classes) if np.iterable(classes) and not isinstance(classes, str | set) else []
    names = tuple(name.item() if isinstance(name, np.generic) else name for name in listed)
    kinds = {isinstance(name, str) if isinstance(name, Label) else None for name in names}
    if kinds not in ({True}, {False}) or not 2 <= len(set(names)) == len(names):
        raise DpshiftError(
            'classes must list two or more different labels of one type, as in ["no", "yes"]'
        )
    return names

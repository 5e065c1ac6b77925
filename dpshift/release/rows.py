"""The private rows of a release, checked before any budget is spent."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import indexed, lazy
from dpshift.data.persons import person_numbers
from dpshift.margin.classes import class_numbers
from dpshift.privacy.clipping import count_rows
from dpshift.privacy.units import Units
from dpshift.release.groups import Groups

Label = str | int | float


@dataclasses.dataclass(frozen=True, eq=False)
class PrivateRows:
    """Inputs, labels, and the unit that each row belongs to. Classes are stored as indices.

    Inputs and labels may be pytrees. `groups` are those that training balances, if it does.
    """

    x: Any
    y: Any
    units: Units
    groups: Groups | None = None

    @classmethod
    def checked(cls, data: Any, ids: Any, classes: Sequence[Label] | None) -> Self:
        """Checks `data`, `units` (here `ids`) and the declared classes of `release_model`."""
        x, y = jax.tree.map(lazy.as_rows, indexed.as_pair("data", data))
        x, count = as_inputs(x), lazy.count(y)
        owners = None if ids is None else person_numbers(ids, "units")
        if not count:
            raise DpshiftError("data has no rows; give one or more rows, each with a label")
        if owners is not None and len(owners) != count:
            raise DpshiftError(f"units has {len(owners)} ids; give one for each of {count} rows")
        if lazy.is_single(y) and y.ndim == 1:
            y = _checked_labels(np.asarray(y), classes)
        elif classes is not None:
            shapes = jax.tree.map(np.shape, y)
            raise DpshiftError(f"labels have shape {shapes}; with classes, give one for each row")
        indexed.check_rows("the labels of data", y)
        return cls(x, y, Units(count) if owners is None else Units.of_persons(owners))

    def of_units(self, chosen: np.ndarray) -> "PrivateRows":
        """Returns all rows of the units that the mask `chosen` marks."""
        rows, index = np.flatnonzero(self.units.per_row(chosen)), self.units.index
        units = Units(len(rows)) if index is None else Units.of_persons(index[rows])
        groups = self.groups and self.groups._replace(numbers=self.groups.numbers[rows])
        return PrivateRows(lazy.take(self.x, rows), lazy.take(self.y, rows), units, groups)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the rows. It tells neighbours apart, so only a checkpoint may hold it."""
        digest = hashlib.sha256(repr(jax.tree.map(np.shape, (self.x, self.y))).encode())
        parts = (self.x, self.y, self.units.index, self.groups and self.groups.numbers)
        lazy.update_digest(digest, "the", parts)
        return digest.hexdigest()


def _checked_labels(y: np.ndarray, classes: Sequence[Label] | None) -> np.ndarray:
    y = y if classes is None else class_numbers(y, classes)
    if y.dtype.kind not in "fiub" or not np.isfinite(y).all():
        raise DpshiftError(
            "labels hold text, NaN or inf; declare named labels in classes, and drop rows that "
            "have none"
        )
    return y.astype(np.int32) if y.dtype == bool else y


def as_inputs(x: Any) -> Any:
    """Checks that `x` is rows of finite numbers. A sparse matrix is made dense as rows are read."""
    rows = jax.tree.map(lazy.as_rows, indexed.as_tree("inputs", x))
    count_rows(rows, "the inputs")
    indexed.check_rows("the inputs", rows)
    return rows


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

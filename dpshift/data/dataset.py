"""The record that every source of data fills."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.lazy import Inputs
from dpshift.data.persons import lasting_numbers

NO_GROUP = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Rows of one role.

    Attributes:
      x: inputs along the first axis; photographs are uint8 NHWC. A `np.memmap` is streamed.
      y: class numbers from 0, or floats to regress on.
      groups: each row's subpopulation number, or -1 for none. With a column for each way of
        grouping, such as by sex and by age, no two columns share a number.
      units: the id of each row's person, kept as a number. No person's rows go to two splits.
    """

    x: Any
    y: np.ndarray
    groups: np.ndarray | None = None
    units: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "x", lazy.as_rows(self.x))
        if self.x.ndim < 2 or self.x.dtype.kind not in "fiub":
            raise DpshiftError(
                f"x must be numbers shaped (rows, ...), not {self.x.dtype} of shape "
                f"{self.x.shape}; convert it, as with .to_numpy('float32'), or give load_dataset "
                "the DataFrame"
            )
        self._convert(
            "y", "iubf", 1, np.float32 if np.asarray(self.y).dtype.kind == "f" else np.int32
        )
        if self.groups is not None:
            self._convert("groups", "iub", 2, np.int32)
        if self.units is not None:
            if np.asarray(self.units).dtype.kind not in "iu":
                object.__setattr__(self, "units", lasting_numbers(self.units, "units"))
            self._convert("units", "iu", 1, np.int64)

    def _convert(self, name: str, kinds: str, most_axes: int, dtype: type) -> None:
        numbers = np.asarray(getattr(self, name))
        fits = numbers.shape[:1] == (len(self.x),) and numbers.ndim <= most_axes
        if not fits or numbers.dtype.kind not in kinds:
            raise DpshiftError(
                f"{name} must be {len(self.x)} integers, one for each row of x, not "
                f"{numbers.dtype} of shape {numbers.shape}"
            )
        object.__setattr__(self, name, numbers.astype(dtype))

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> Self:
        groups, units = (None if a is None else a[rows] for a in (self.groups, self.units))
        return type(self)(lazy.take(self.x, rows), self.y[rows], groups, units)

    def sample(self, rng: np.random.Generator, size: int) -> Self:
        """At most `size` random rows in their original order; 0 means all."""
        if not 0 < size < len(self):
            return self
        return self.take(np.sort(rng.choice(len(self), size, replace=False)))

    def with_inputs(self, x: Inputs) -> Self:
        return dataclasses.replace(self, x=x)

    def in_group(self, group: int) -> np.ndarray:
        """Whether each row belongs to it."""
        if self.groups is None:
            return np.zeros(len(self), bool)
        return (self.groups == group).any(axis=tuple(range(1, self.groups.ndim)))


@dataclasses.dataclass(frozen=True, eq=False)
class ShiftedSet:
    """A named test set.

    Attributes:
      name: the kind of shift. Sets of one severity are averaged in the report.
      severity: 0 for no shift. Natural shifts are merely numbered from 1.
      load: makes the rows when they are needed, the same ones each time.
      rows: a subset of them. Consecutive sets with one `load` share one pass of the model.
      origin: how it came about, such as "natural", "released" or "generated".
      examples: how many rows `load` makes, if that is known and fewer than the test set's.
    """

    name: str
    severity: int
    load: Callable[[], Split]
    rows: np.ndarray | None = None
    origin: str = ""
    examples: int = 0


def natural_sets(splits: dict[str, Split]) -> tuple[ShiftedSet, ...]:
    return tuple(
        ShiftedSet(name, number, functools.partial(splits.__getitem__, name), origin="natural")
        for number, name in enumerate(splits, start=1)
    )


def changed_sets(
    sets: Sequence[ShiftedSet], change: Callable[[Split], Split]
) -> tuple[ShiftedSet, ...]:
    """Each `load` runs once, and sets that shared one still do."""

    def after(load: Callable[[], Split]) -> Callable[[], Split]:
        return functools.cache(lambda: change(load()))

    loads = {test.load: after(test.load) for test in sets}
    return tuple(dataclasses.replace(test, load=loads[test.load]) for test in sets)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Rows to learn from and to score.

    Attributes:
      test: from the same distribution as `train`.
      class_names: empty for regression.
      validation: from that distribution too. A study cuts it from `train` unless it is given.
      group_names: a name for each number in the splits' `groups`.
      shifted: the dataset's own shifted test sets. A dict of `Split`s by name will do.
      about: what a reader of the results must know of how the rows were prepared.
      fold: which of the dataset's official divisions this is.
      source: the file that errors name.
    """

    name: str
    train: Split
    test: Split
    class_names: Sequence[str] = ()
    validation: Split | None = None
    _: dataclasses.KW_ONLY
    group_names: Sequence[str] = ()
    shifted: Sequence[ShiftedSet] = ()
    about: str = ""
    fold: str = ""
    source: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.shifted, dict):
            object.__setattr__(self, "shifted", natural_sets(self.shifted))
        is_float = self.train.y.dtype.kind == "f"
        if len(self.class_names) < 2 and not (self.is_regression and is_float):
            raise DpshiftError(
                f"{self}: name at least two classes in class_names, or give floats as y to regress"
            )
        for role, split in self._splits().items():
            self.check(role, split)

    def __str__(self) -> str:
        return self.source or self.name

    @property
    def is_regression(self) -> bool:
        return len(self.class_names) == 0

    def check(self, role: str, split: Split) -> None:
        """Refuses rows that do not go with the training rows."""
        classes, y = len(self.class_names), split.y
        if len(split) == 0:
            raise DpshiftError(f"{self}: the {role} split has no rows; add some")
        if self.is_regression and not np.isfinite(y).all():
            raise DpshiftError(f"{self}: {role} targets hold NaN or inf; drop those rows")
        if classes and y.dtype.kind == "f":
            raise DpshiftError(
                f"{self}: {role} labels must be integers; convert them, or leave class_names empty "
                "to regress"
            )
        if classes and (y.min() < 0 or y.max() >= classes):
            raise DpshiftError(
                f"{self}: {role} labels run from {y.min()} to {y.max()}, but "
                f"{classes} classes need labels from 0 to {classes - 1}"
            )
        if (split.x.shape[1:], split.x.dtype) != (self.train.x.shape[1:], self.train.x.dtype):
            raise DpshiftError(f"{self}: {role} and train inputs differ in shape or type")
        named = len(self.group_names)
        if (
            named
            and split.groups is not None
            and not np.isin(split.groups, range(NO_GROUP, named)).all()
        ):
            raise DpshiftError(
                f"{self}: {role} groups run from {split.groups.min()} to {split.groups.max()}, "
                f"but group_names has {named}; name each group from 0 on"
            )
        seen = None if split is self.train else self.train.units
        if seen is not None and split.units is not None and np.isin(split.units, seen).any():
            raise DpshiftError(f"{self}: a person has both train and {role} rows; split by person")
        if isinstance(split.x, np.ndarray):
            lazy.check_finite(f"{self}: {role}", split.x)

    def _splits(self) -> dict[str, Split]:
        splits = {"train": self.train, "test": self.test, "validation": self.validation}
        return {role: split for role, split in splits.items() if split is not None}

    def fingerprint(self) -> str:
        """A hash of the rows, which tells one study's data from another's."""
        digest = hashlib.sha256()
        own = [(test.name, test.load()) for test in self.shifted if test.origin != "released"]
        for role, split in (*self._splits().items(), *own):
            lazy.update_digest(digest, f"{self}: {role}", split.x)
            digest.update(split.y.tobytes())
            if split.groups is not None:
                digest.update(split.groups.tobytes())
        return digest.hexdigest()[:16]

    def changed(self, change: Callable[[Split], Split], **fields: Any) -> Self:
        """With `change` made to every split and shifted set, and with other `fields`."""
        splits: dict[str, Any] = {role: change(split) for role, split in self._splits().items()}
        shifted = changed_sets(self.shifted, change)
        return dataclasses.replace(self, shifted=shifted, **splits, **fields)

    def two_classes(self, negative: Sequence[int], positive: Sequence[int]) -> Self:
        """The task of telling two sets of classes apart. Other classes' rows are dropped."""
        if self.is_regression:
            raise DpshiftError(f"{self} has no classes, which this study needs; use another study")

        def relabel(split: Split) -> Split:
            kept = split.take(np.isin(split.y, [*negative, *positive]))
            return dataclasses.replace(kept, y=np.isin(kept.y, positive))

        names = [", ".join(str(self.class_names[c]) for c in side) for side in (negative, positive)]
        return self.changed(relabel, class_names=tuple(names))

    def halves(self) -> Self:
        """The lower half of the classes against the upper half."""
        middle = len(self.class_names) // 2
        return self.two_classes(range(middle), range(middle, len(self.class_names)))

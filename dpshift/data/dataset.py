"""`Dataset`, `Split` and `ShiftedSet`: the rows that a study learns from and is scored on."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import indexed, lazy
from dpshift.data.persons import lasting_numbers
from dpshift.privacy.clipping import count_rows

NO_GROUP = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """A set of labelled rows, such as the training or the test rows.

    Args:
      x: the inputs, shaped (rows, ...). Images are uint8 and NHWC. A `np.memmap`, or a source
        with `__len__` and `__getitem__`, is read a few rows at a time, so it need not fit in
        memory. For a model with several inputs, give a dict or tuple of these.
      y: class numbers from 0, or floats to regress on.
      groups: each row's subpopulation, as a number, or -1 for none. To group in several ways, such
        as by sex and by age, give a column for each, and use no number in two columns.
      units: the id of each row's person, as a number or text. It is stored as a number. A study
        then keeps each person's rows in one split, and gives epsilon for a person.

    Raises:
      DpshiftError: if the arrays are not numbers or differ in length, or if an id is missing or is
        spelled in two ways.

    Example:
      >>> import numpy as np
      >>> import dpshift
      >>> rows = dpshift.Split(np.zeros((3, 2)), [0, 1, 1], units=["ann", "bo", "ann"])
      >>> len(rows), len(set(rows.units))
      (3, 2)
    """

    x: Any
    y: np.ndarray
    groups: np.ndarray | None = None
    units: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "x", jax.tree.map(lazy.as_rows, indexed.as_tree("x", self.x)))
        for x in jax.tree.leaves(self.x):
            if x.ndim < 1 + lazy.is_single(self.x) or x.dtype.kind not in "fiub":
                raise DpshiftError(
                    f"x must be numbers shaped (rows, ...), not {x.dtype} of shape {x.shape}; "
                    "convert it, as with .to_numpy('float32'), or give load_dataset the DataFrame"
                )
        count_rows(self.x, "x")
        object.__setattr__(self, "y", indexed.as_tree("y", self.y))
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
        fits = numbers.shape[:1] == (lazy.count(self.x),) and numbers.ndim <= most_axes
        if not fits or numbers.dtype.kind not in kinds:
            raise DpshiftError(
                f"{name} must be {lazy.count(self.x)} integers, one for each row of x, not "
                f"{numbers.dtype} of shape {numbers.shape}"
            )
        object.__setattr__(self, name, numbers.astype(dtype))

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> Self:
        """Selects rows. Inputs that stream from disk are not read.

        Args:
          rows: an array of row numbers, or a boolean mask.

        Returns:
          A `Split` of those rows, with their labels, groups and persons.

        Example:
          >>> import numpy as np
          >>> import dpshift
          >>> dpshift.Split(np.eye(3), [0, 1, 2]).take(np.array([2, 0])).y.tolist()
          [2, 0]
        """
        groups, units = (None if a is None else a[rows] for a in (self.groups, self.units))
        return type(self)(lazy.take(self.x, rows), self.y[rows], groups, units)

    def sample(self, rng: np.random.Generator, size: int) -> Self:
        """Draws rows at random, without replacement, and keeps their order.

        Args:
          rng: the source of randomness.
          size: the most rows to keep; 0 keeps all.

        Returns:
          A `Split` of those rows.

        Example:
          >>> import numpy as np
          >>> import dpshift
          >>> len(dpshift.Split(np.eye(3), [0, 1, 2]).sample(np.random.default_rng(0), 2))
          2
        """
        if not 0 < size < len(self):
            return self
        return self.take(np.sort(rng.choice(len(self), size, replace=False)))

    def with_inputs(self, x: Any) -> Self:
        """Replaces the inputs, as a shift does.

        Args:
          x: new inputs, one for each row.

        Returns:
          A `Split` with those inputs and the same labels, groups and persons.

        Example:
          >>> import dpshift
          >>> rows = dpshift.Split([[0.0], [1.0]], [0, 1])
          >>> rows.with_inputs(rows.x + 0.5).x.tolist()
          [[0.5], [1.5]]
        """
        return dataclasses.replace(self, x=x)

    def in_group(self, group: int) -> np.ndarray:
        """Marks the rows of one group.

        Args:
          group: the group's number.

        Returns:
          A boolean for each row. All are False if the rows have no groups.

        Example:
          >>> import dpshift
          >>> dpshift.Split([[0.0], [1.0]], [0, 1], groups=[1, 0]).in_group(1).tolist()
          [True, False]
        """
        if self.groups is None:
            return np.zeros(len(self), bool)
        return (self.groups == group).any(axis=tuple(range(1, self.groups.ndim)))


@dataclasses.dataclass(frozen=True, eq=False)
class ShiftedSet:
    """A named test set from another distribution than the training rows.

    Args:
      name: the kind of shift. Sets of one severity are averaged in the report.
      severity: how strong the shift is; 0 for none. Natural shifts are just numbered from 1.
      load: makes the `Split` when it is needed. It must give the same rows each time.
      rows: the numbers of the loaded rows to score; by default all. Consecutive sets with the same
        `load` share one pass of the model.
      origin: how the shift came about, such as "natural", "released" or "generated".
      examples: how many rows `load` makes, if that is known and fewer than the test set has.

    Example:
      >>> import dpshift
      >>> test = dpshift.Split([[0.0], [1.0]], [0, 1])
      >>> drift = dpshift.ShiftedSet("drift", 1, lambda: test.with_inputs(test.x + 0.5))
      >>> drift.load().x.tolist()
      [[0.5], [1.5]]
    """

    name: str
    severity: int
    load: Callable[[], Split]
    rows: np.ndarray | None = None
    origin: str = ""
    examples: int = 0


def _layout(x: Any) -> Any:
    return jax.tree.structure(x), [(array.shape[1:], array.dtype) for array in jax.tree.leaves(x)]


def natural_sets(splits: dict[str, Split]) -> tuple[ShiftedSet, ...]:
    """Makes a shifted set of each named split, with severities that count from 1."""
    return tuple(
        ShiftedSet(name, number, functools.partial(splits.__getitem__, name), origin="natural")
        for number, name in enumerate(splits, start=1)
    )


def changed_sets(
    sets: Sequence[ShiftedSet], change: Callable[[Split], Split]
) -> tuple[ShiftedSet, ...]:
    """Applies `change` to each set's rows when they are first loaded, and keeps the result.

    Sets that shared a `load` still do.
    """

    def after(load: Callable[[], Split]) -> Callable[[], Split]:
        return functools.cache(lambda: change(load()))

    loads = {test.load: after(test.load) for test in sets}
    return tuple(dataclasses.replace(test, load=loads[test.load]) for test in sets)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The rows that a study trains, validates and tests on.

    Args:
      name: what results and reports call it.
      train: the rows to learn from.
      test: unseen rows from the same distribution as `train`.
      class_names: a name for each class number; empty for regression.
      validation: more rows from that distribution. By default a study cuts them from `train`.
      group_names: a name for each number in the splits' `groups`.
      shifted: the dataset's own shifted test sets: `ShiftedSet`s, or a dict of `Split`s by name.
      about: what a reader of the results must know of how the rows were prepared.
      fold: which of the dataset's official divisions this is.
      source: the file that errors name.

    Raises:
      DpshiftError: if a split is empty, does not match the training rows or the class names, or
        shares a person with the training rows.

    Example:
      >>> import numpy as np
      >>> import dpshift
      >>> x = np.random.default_rng(0).normal(size=(30, 2))
      >>> train, test = (dpshift.Split(part, part[:, 0] > 0) for part in (x[:20], x[20:]))
      >>> drifted = test.with_inputs(test.x + 0.5)
      >>> data = dpshift.Dataset("mine", train, test, ["no", "yes"], shifted={"drift": drifted})
      >>> [(shifted.name, shifted.severity) for shifted in data.shifted]
      [('drift', 1)]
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
        """Whether the labels are numbers to predict, and not classes."""
        return len(self.class_names) == 0

    def check(self, role: str, split: Split) -> None:
        """Checks that more rows, such as a shifted set's, go with the training rows.

        Args:
          role: what an error calls these rows.
          split: the rows.

        Raises:
          DpshiftError: if there are none, if their inputs, labels or groups do not fit the dataset,
            or if one of their persons also has training rows.

        Example:
          >>> import dpshift
          >>> rows = dpshift.Split([[0.0], [1.0]], [0, 1])
          >>> dpshift.Dataset("mine", rows, rows, "ab").check("new", dpshift.Split([[0, 0]], [1]))
          Traceback (most recent call last):
          dpshift.checks.DpshiftError: mine: new and train inputs differ in shape or type
        """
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
        if _layout(split.x) != _layout(self.train.x):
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
        for x in jax.tree.leaves(split.x):
            if isinstance(x, np.ndarray):
                lazy.check_finite(f"{self}: {role}", x)

    def _splits(self) -> dict[str, Split]:
        splits = {"train": self.train, "test": self.test, "validation": self.validation}
        return {role: split for role, split in splits.items() if split is not None}

    def fingerprint(self) -> str:
        """Hashes the inputs, labels and groups, to tell one study's data from another's.

        The hash is not private: it tells apart two datasets that differ in one row.

        Returns:
          Sixteen hexadecimal digits.

        Example:
          >>> import dpshift
          >>> digits = dpshift.load_dataset("digits")
          >>> digits.fingerprint() == digits.halves().fingerprint()
          False
        """
        digest = hashlib.sha256()
        own = [(test.name, test.load()) for test in self.shifted if test.origin != "released"]
        for role, split in (*self._splits().items(), *own):
            lazy.update_digest(digest, f"{self}: {role}", split.x)
            digest.update(split.y.tobytes())
            if split.groups is not None:
                digest.update(split.groups.tobytes())
        return digest.hexdigest()[:16]

    def changed(self, change: Callable[[Split], Split], **fields: Any) -> Self:
        """Applies one change to every split and shifted set.

        Args:
          change: from a `Split` to its replacement.
          **fields: other fields to replace, such as `class_names`.

        Returns:
          A new `Dataset`.

        Example:
          >>> import dpshift
          >>> digits = dpshift.load_dataset("digits")
          >>> digits.changed(lambda rows: rows.with_inputs(rows.x[:, :4])).test.x.shape
          (449, 4, 8, 1)
        """
        splits: dict[str, Any] = {role: change(split) for role, split in self._splits().items()}
        shifted = changed_sets(self.shifted, change)
        return dataclasses.replace(self, shifted=shifted, **splits, **fields)

    def two_classes(self, negative: Sequence[int], positive: Sequence[int]) -> Self:
        """Makes the task of telling two sets of classes apart.

        Args:
          negative: the numbers of the classes that become class 0.
          positive: the numbers of those that become class 1.

        Returns:
          A `Dataset` of two classes, without the rows of any other class.

        Raises:
          DpshiftError: if the dataset is for regression.

        Example:
          >>> import dpshift
          >>> dpshift.load_dataset("digits").two_classes([3, 5], [8]).class_names
          ('3, 5', '8')
        """
        if self.is_regression:
            raise DpshiftError(f"{self} has no classes, which this study needs; use another study")

        def relabel(split: Split) -> Split:
            kept = split.take(np.isin(split.y, [*negative, *positive]))
            return dataclasses.replace(kept, y=np.isin(kept.y, positive))

        names = [", ".join(str(self.class_names[c]) for c in side) for side in (negative, positive)]
        return self.changed(relabel, class_names=tuple(names))

    def halves(self) -> Self:
        """Makes the task of telling the lower half of the classes from the upper half.

        Returns:
          A `Dataset` of two classes, with all the rows.

        Example:
          >>> import dpshift
          >>> dpshift.load_dataset("digits").halves().class_names
          ('0, 1, 2, 3, 4', '5, 6, 7, 8, 9')
        """
        middle = len(self.class_names) // 2
        return self.two_classes(range(middle), range(middle, len(self.class_names)))

"""The record that every source of data fills."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from dpshift.checks import DpshiftError


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Rows of one role.

    Attributes:
      x: inputs along the first axis; images are uint8 NHWC.
      y: class numbers from 0.
      groups: each row's subpopulation number, if known.
    """

    x: np.ndarray
    y: np.ndarray
    groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "x", np.asarray(self.x))
        if self.x.ndim < 2 or self.x.dtype.kind not in "fiub":
            raise DpshiftError(
                f"x must be numbers shaped (rows, ...), not {self.x.dtype} of shape {self.x.shape}"
            )
        for name in ("y",) if self.groups is None else ("y", "groups"):
            numbers = np.asarray(getattr(self, name))
            if numbers.shape != (len(self.x),) or numbers.dtype.kind not in "iub":
                raise DpshiftError(
                    f"{name} must be {len(self.x)} integers, one for each row of x, not "
                    f"{numbers.dtype} of shape {numbers.shape}"
                )
            object.__setattr__(self, name, numbers.astype(np.int32))

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray) -> Self:
        groups = None if self.groups is None else self.groups[rows]
        return type(self)(self.x[rows], self.y[rows], groups)

    def sample(self, rng: np.random.Generator, size: int) -> Self:
        """At most `size` random rows in their original order; 0 means all."""
        if not 0 < size < len(self):
            return self
        return self.take(np.sort(rng.choice(len(self), size, replace=False)))


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A classification dataset. A study cuts `validation` from `train` unless it is given."""

    name: str
    train: Split
    test: Split
    class_names: Sequence[str]
    validation: Split | None = None

    def __post_init__(self) -> None:
        classes = len(self.class_names)
        if classes < 2:
            raise DpshiftError(f"{self.name}: name at least two classes in class_names")
        for role, split in self._splits().items():
            if len(split) == 0:
                raise DpshiftError(f"{self.name}: the {role} split has no rows")
            if split.y.min() < 0 or split.y.max() >= classes:
                raise DpshiftError(
                    f"{self.name}: {role} labels run from {split.y.min()} to {split.y.max()}, but "
                    f"{classes} classes need labels from 0 to {classes - 1}"
                )
            if (split.x.shape[1:], split.x.dtype) != (self.train.x.shape[1:], self.train.x.dtype):
                raise DpshiftError(f"{self.name}: {role} and train inputs differ in shape or type")
            if split.x.dtype.kind == "f" and not np.isfinite(split.x).all():
                raise DpshiftError(f"{self.name}: {role} inputs hold NaN or inf; fill or drop them")

    def _splits(self) -> dict[str, Split]:
        splits = {"train": self.train, "test": self.test, "validation": self.validation}
        return {role: split for role, split in splits.items() if split is not None}

    def fingerprint(self) -> str:
        """A hash of the rows, which tells one study's data from another's."""
        digest = hashlib.sha256()
        for split in self._splits().values():
            digest.update(np.ascontiguousarray(split.x).data)
            digest.update(split.y.tobytes())
        return digest.hexdigest()[:16]

    def two_classes(self, negative: Sequence[int], positive: Sequence[int]) -> Self:
        """The task of telling two sets of classes apart. Other classes' rows are dropped."""

        def relabel(split: Split) -> Split:
            kept = split.take(np.isin(split.y, [*negative, *positive]))
            return dataclasses.replace(kept, y=np.isin(kept.y, positive))

        names = [", ".join(str(self.class_names[c]) for c in side) for side in (negative, positive)]
        splits: dict[str, Any] = {role: relabel(split) for role, split in self._splits().items()}
        return dataclasses.replace(self, class_names=tuple(names), **splits)

    def halves(self) -> Self:
        """The lower half of the classes against the upper half."""
        middle = len(self.class_names) // 2
        return self.two_classes(range(middle), range(middle, len(self.class_names)))

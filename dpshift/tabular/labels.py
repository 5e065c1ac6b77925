"""The columns that are not features: each row's class, and whose row it is."""

import dataclasses
import functools
from collections.abc import Callable, Container

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.persons import person_numbers
from dpshift.data.readers.cells import distinct, fold, identity
from dpshift.data.readers.delimited import Table
from dpshift.privacy.units import Units

# From a row's number to where its cell is, for a message. It never quotes the cell.
Place = Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class Target:
    """The label column and its classes, which the user declares: the data must not reveal them."""

    column: str
    classes: tuple[str, ...]
    positive: str | None = None

    def __post_init__(self) -> None:
        keys = [identity(name) for name in self.classes]
        if len(keys) < 2 or len(set(keys)) < len(keys) or "" in keys:
            raise DpshiftError(
                "--classes must list two or more different labels, as in --classes no,yes, "
                f"not {','.join(self.classes)!r}"
            )
        if self.positive is not None and identity(self.positive) not in keys:
            raise DpshiftError(
                f"--positive {self.positive!r} is not among --classes {','.join(self.classes)}"
            )
        if _as_class(self.column, keys) in keys:  # a private row would pass for the header
            raise DpshiftError(
                f"--label {self.column!r} is also a class; give the name of the label's column, "
                "and name the columns with --columns if the file has no header"
            )

    @property
    def outcomes(self) -> tuple[str, ...]:
        """What the model predicts, by class number. Of two, the second is the positive one."""
        if self.positive is None:
            return self.classes
        others = list(self.classes)
        positive = others.pop([identity(name) for name in others].index(identity(self.positive)))
        return (others[0] if len(others) == 1 else f"not {positive}", positive)

    def class_numbers(self, table: Table) -> np.ndarray:
        return self.numbers_of(*_cells(table, self.column))

    def numbers_of(self, cells: np.ndarray, place: Place) -> np.ndarray:
        known = {identity(name): number for number, name in enumerate(self.classes)}
        if self.positive is not None:
            known = {key: int(key == identity(self.positive)) for key in known}
        codes, labels = distinct(cells)
        numbers = np.array([known.get(_as_class(label, known), -1) for label in labels])[codes]
        if (numbers < 0).any():
            raise DpshiftError(
                f"{place(int(numbers.argmin()))}: the label is not among --classes "
                f"{','.join(self.classes)}; correct or remove the row, or add the class"
            )
        return numbers


def _as_class(label: str, known: Container[str]) -> str:
    """A final dot is ignored, unless a class has one."""
    key = identity(label)
    return key if key in known else identity(key.removesuffix("."))


def _cells(table: Table, column: str) -> tuple[np.ndarray, Place]:
    return table.columns[fold(column)], functools.partial(table.place, column=fold(column))


def read_units(table: Table, column: str | None) -> Units:
    return Units(len(table.line_numbers)) if column is None else persons_of(*_cells(table, column))


def person_ids(table: Table, column: str | None) -> frozenset[str]:
    """To compare two tables' persons by. Empty if the table has no such column."""
    return frozenset(map(identity, set(table.columns.get(fold(column or ""), ()))))


def persons_of(cells: np.ndarray, place: Place) -> Units:
    return Units.of_persons(person_numbers(cells, "--unit", place))

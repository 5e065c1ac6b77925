"""Tables with labels: the roles of their columns, each row's class and unit, and the test table.

Reading spends no budget. A row's cells follow from that row, the header and what the user declared.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.persons import person_numbers
from dpshift.data.readers.cells import MISSING, distinct, fold, identity
from dpshift.data.readers.columns import Column, parse_columns
from dpshift.data.readers.delimited import Dialect, Table
from dpshift.data.readers.sources import read_source
from dpshift.data.readers.totals import refuse_totals
from dpshift.privacy.units import Units
from dpshift.release.tables.encoder import KNOTS, TableEncoder
from dpshift.release.tables.profile import Profile
from dpshift.release.tables.spec import TableSpec, read_like

# Maps a row's index to where its cell is, for an error message. It never quotes the cell.
Place = Callable[[int], str]


@dataclasses.dataclass(frozen=True)
class LabelSpec:
    """The label column and its classes. The user declares them, since the rows must not.

    Attributes:
      column: the name of the label column.
      classes: every label that can occur; none if the label is a number to predict.
      positive: the class to detect against all the others, if any.
    """

    column: str
    classes: tuple[str, ...]
    positive: str | None = None

    def __post_init__(self) -> None:
        keys = [identity(name) for name in self.classes]
        if len(keys) == 1 or len(set(keys)) < len(keys) or "" in keys:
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
    def is_regression(self) -> bool:
        """Whether the label is a number to predict."""
        return not self.classes

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The labels that the model predicts. Of two, the second is the positive one."""
        if self.positive is None:
            return self.classes
        others = list(self.classes)
        positive = others.pop([identity(name) for name in others].index(identity(self.positive)))
        return (others[0] if len(others) == 1 else f"not {positive}", positive)

    def class_numbers(self, table: Table) -> np.ndarray:
        """Returns each row's index in `outcomes`."""
        return self.numbers_of(*_cells(table, self.column))

    def labelled(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        """Returns which rows have a label, and for those its index in `outcomes` or its number."""
        cells, place = _cells(table, self.column)
        if not self.is_regression:
            labels = self.numbers_of(cells, place, allows_blanks=True)
            is_labelled = labels >= 0
        else:
            (column,) = parse_columns(table, [fold(self.column)], ())
            is_labelled = np.array([text not in MISSING for text in column.texts])[column.codes]
            labels = column.numbers[column.codes]
            if (is_wrong := is_labelled & np.isnan(labels)).any():
                raise DpshiftError(
                    f"{place(int(is_wrong.argmax()))}: the label is not a number; correct it or "
                    "leave it blank"
                )
            units = np.array([column.units.get(cell, "") for cell in range(len(column.texts))])
            if len(set(units[~np.isnan(column.numbers)])) > 1:
                raise DpshiftError(
                    f"{table.path}: column {self.column!r} has numbers in several units, which "
                    "are not converted; write them all in one"
                )
        if not is_labelled.any():
            raise DpshiftError(f"{table.path}: column {self.column!r} is blank; fill it in")
        return is_labelled, labels if is_labelled.all() else labels[is_labelled]

    def numbers_of(
        self, cells: np.ndarray, place: Place, *, allows_blanks: bool = False
    ) -> np.ndarray:
        """Returns each cell's index in `outcomes`, and refuses a label that was not declared.

        With `allows_blanks`, a missing label gives -1.
        """
        known = {identity(name): number for number, name in enumerate(self.classes)}
        if self.positive is not None:
            known = {key: int(key == identity(self.positive)) for key in known}
        codes, labels = distinct(cells)
        others = (-1 if allows_blanks and fold(label) in MISSING else -2 for label in labels)
        found = map(known.get, (_as_class(label, known) for label in labels), others)
        numbers = np.array(list(found), np.int32)[codes]
        if (numbers < -1).any():
            raise DpshiftError(
                f"{place(int(numbers.argmin()))}: the label is not among --classes "
                f"{','.join(self.classes)}; correct or remove the row, or add the class"
            )
        return numbers


@dataclasses.dataclass(frozen=True)
class GroupSpec:
    """A column of groups to balance or to score, and the values that are declared for it."""

    column: str
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        keys = [identity(name) for name in self.names]
        if len(keys) < 2 or len(set(keys)) < len(keys) or "" in keys:
            raise DpshiftError(
                f"--group_names must list every value of {self.column!r}, two or more and each "
                "once, as in --group_names north,south"
            )

    def positions_of(self, cells: np.ndarray) -> np.ndarray:
        """Returns each cell's position in `names`, or -1 if it is not there."""
        known = {identity(name): number for number, name in enumerate(self.names)}
        codes, values = distinct(cells)
        return np.array([known.get(identity(value), -1) for value in values])[codes]

    def names_of(self, cells: np.ndarray, place: Place) -> np.ndarray:
        """Returns each cell as it is spelt in `names`, and refuses one that was not declared."""
        if ((numbers := self.positions_of(cells)) < 0).any():
            raise DpshiftError(
                f"{place(int(numbers.argmin()))}: the group is not among --group_names "
                f"{','.join(self.names)}; correct or remove the row, or add the group"
            )
        return np.array(self.names, object)[numbers]


def _as_class(label: str, known: Container[str]) -> str:
    """Normalises a label. A final dot is ignored, unless a class has one."""
    key = identity(label)
    return key if key in known else identity(key.removesuffix("."))


def _cells(table: Table, column: str) -> tuple[np.ndarray, Place]:
    return table.columns[fold(column)], functools.partial(table.place, column=fold(column))


def read_units(table: Table, column: str | None) -> Units:
    """Returns the persons whose ids are in `column`, or without one a unit for each row."""
    return Units(len(table.line_numbers)) if column is None else persons_of(*_cells(table, column))


def person_ids(table: Table, column: str | None) -> frozenset[str]:
    """Returns the normalised ids, to compare two tables by. Empty without such a column."""
    return frozenset(map(identity, set(table.columns.get(fold(column or ""), ()))))


def persons_of(cells: np.ndarray, place: Place) -> Units:
    """Groups rows by their person ids, and refuses an id that is missing or ambiguous."""
    return Units.of_persons(person_numbers(cells, "--unit", place))


@dataclasses.dataclass(frozen=True)
class ColumnRoles:
    """What the user says about the columns. All of it is public.

    Attributes:
      target: the label column and its classes.
      unit: the column of person ids, if there is one.
      text: columns to read only as words.
      categorical: columns whose every cell is one category.
      drop: columns to leave out.
      bounds: a column's name with the lowest and highest value that it is known to take.
      categories: public values of some columns. Unless it is in `text`, such a one is categorical.
    """

    target: LabelSpec
    unit: str | None = None
    text: Sequence[str] = ()
    categorical: Sequence[str] = ()
    drop: Sequence[str] = ()
    bounds: Sequence[tuple[str, float, float]] = ()
    categories: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, low, high in self.bounds:
            low = checks.number(f"the lower bound of {name}", low, at_least=-1e300)
            checks.number(f"the upper bound of {name}", high, above=low, at_most=1e300)

    def by_column(self) -> dict[str, str]:
        """Maps each named column, case-folded, to its role. A column with two roles is refused."""
        named = {
            "label": [self.target.column],
            "unit": [] if self.unit is None else [self.unit],
            "text": self.text,
            "categorical": self.categorical,
            "drop": self.drop,
            "bounds": [name for name, _, _ in self.bounds],
        }
        roles: dict[str, str] = {}
        for role, names in named.items():
            for name in names:
                if not fold(name):
                    raise DpshiftError(f"--{role} has a blank column name; name a column")
                if role == "bounds" and roles.get(fold(name)) == role:
                    raise DpshiftError(f"--bounds names {name!r} twice; keep one range")
                earlier = roles.setdefault(fold(name), role)
                if earlier != role and (earlier, role) != ("unit", "drop"):
                    raise DpshiftError(f"--{earlier} and --{role} both name {name!r}; keep one")
        for name in self.categories:
            if (role := roles.setdefault(fold(name), "categorical")) not in ("text", "categorical"):
                raise DpshiftError(f"--{role} and --categories both name {name!r}; keep one")
        return roles


@dataclasses.dataclass(frozen=True, eq=False)
class TrainingTable:
    """A training table that passed every check. No budget has been spent on it yet.

    Attributes:
      roles: what the user said about the columns.
      dialect: the format of the file.
      encoder: turns `columns` into features. Only columns with public bounds have knots so far.
      columns: the parsed cells of the encoder's columns.
      labels: each row's class number, or for a regression its number.
      units: whose each row is.
      person_ids: to notice persons who are also in a test table.
      groups: the name of each row's group, if a column of them was named; see `read`.
    """

    roles: ColumnRoles
    dialect: Dialect
    encoder: TableEncoder
    columns: list[Column]
    labels: np.ndarray
    units: Units
    person_ids: frozenset[str] = frozenset()
    groups: np.ndarray | None = None

    @classmethod
    def read(
        cls,
        source: Any,
        roles: ColumnRoles,
        dialect: Dialect,
        groups: GroupSpec | None = None,
        *,
        allows_blanks: bool = False,
    ) -> Self:
        """Reads a file or a DataFrame. `dialect` is what the user said of its format.

        The column of `groups` keeps its role: it is a feature too, unless it is dropped. With
        `allows_blanks`, a row without a label is a blank unit, and a row's group is its position
        among the declared ones, or -1.
        """
        role = roles.by_column()
        if groups and role.get(fold(groups.column)) in ("label", "unit"):
            raise DpshiftError(
                f"--groups and --{role[fold(groups.column)]} both name {groups.column!r}; name "
                "another column, or use --balance_by classes"
            )
        needed = dict.fromkeys([*role, *([fold(groups.column)] if groups else [])])
        table = read_source(source, needed, dialect, at_least=2)
        refuse_totals(table)
        names = sorted(n for n in table.columns if role.get(n) not in ("label", "unit", "drop"))
        if not names:
            raise DpshiftError(f"{table.path} has no column left to learn from; keep at least one")
        kinds = [role[n] if role.get(n) in ("text", "categorical") else "auto" for n in names]
        knots = np.zeros((len(names), KNOTS))
        for name, low, high in roles.bounds:
            knots[names.index(fold(name))] = np.linspace(low, high, KNOTS)
        encoder = TableEncoder(tuple(names), tuple(kinds), knots)
        members, ids = None, person_ids(table, roles.unit)
        if not allows_blanks:
            labels, units = roles.target.class_numbers(table), read_units(table, roles.unit)
            members = groups.names_of(*_cells(table, groups.column)) if groups else None
        else:
            is_labelled, labels = roles.target.labelled(table)
            units, table = read_units(table, roles.unit), table.keeping(is_labelled)
            units = units.keeping(is_labelled)
            members = groups.positions_of(table.columns[fold(groups.column)]) if groups else None
        return cls(roles, table.dialect, encoder, encoder.parse(table), labels, units, ids, members)


@dataclasses.dataclass(frozen=True, eq=False)
class HeldOutTable:
    """A test table that passed every check: the parsed columns and labels of its labelled rows."""

    columns: list[Column]
    labels: np.ndarray

    @classmethod
    def read(
        cls, path: Path, training: TrainingTable, given: Dialect, accept: Collection[str] = ()
    ) -> Self:
        """Reads a test file as the model will read new tables, before any budget is spent.

        Args:
          path: a file with the label and the training table's columns.
          training: the table to compare its columns with.
          given: what the user said of the training file's format.
          accept: columns that may have another form than in `training`.
        """
        target, encoder = training.roles.target, training.encoder
        # Unlike the training file, this one may have a header, and may be in Unicode.
        given = dataclasses.replace(given, columns=None, encoding=None, sheet=None)
        table = read_like(path, [target.column, *encoder.names], given, training.dialect)
        refuse_totals(table)
        is_labelled, labels = target.labelled(table)
        table = table.keeping(is_labelled)
        if training.person_ids & person_ids(table, training.roles.unit):
            warnings.warn(
                f"{path} shares persons with the training file, so its figures are not those for "
                "new persons; split the rows by person to get these",
                stacklevel=2,
            )
        units = training.units  # of which some may be blank
        units = units.counting(round(units.counted(1).sum()))
        profile = Profile.exact(encoder, training.columns, units)
        spec = TableSpec(training.dialect, encoder, profile)
        return cls(spec.checked_columns(table, accept), labels)

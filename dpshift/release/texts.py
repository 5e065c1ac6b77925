"""A table's texts as the inputs of a pretrained model. No row has a say in how another is read."""

import dataclasses
import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.readers.cells import fold
from dpshift.data.readers.delimited import Dialect, Table
from dpshift.data.readers.frames import is_frame
from dpshift.data.readers.sources import read_source
from dpshift.data.readers.totals import refuse_totals
from dpshift.privacy.units import Units
from dpshift.release.inputs import InputSpec, NewRows
from dpshift.release.model_files import stored_names
from dpshift.release.tables import labelled
from dpshift.release.tables.labelled import LabelSpec
from dpshift.release.tables.spec import read_like


@dataclasses.dataclass(frozen=True, eq=False)
class TextSpec(InputSpec):
    """Inputs that are texts. `shape` is that of a row of their tokens.

    Attributes:
      table: the `Dialect` of the training file.
      columns: those whose cells, joined, are a row's text.
    """

    table: Any = dataclasses.field(default_factory=Dialect)
    columns: tuple[str, ...] = ("text",)

    def read(
        self,
        path: Path,
        *,
        dialect: Dialect | None = None,
        keep: Sequence[str] = (),
        accept: Collection[str] = (),
    ) -> NewRows:
        """Reads a table's texts. Any cell is a text, so there is nothing to `accept`."""
        table = read_like(path, [*self.columns, *keep], dialect or Dialect(), self.table)
        if table.skipped:
            warnings.warn(
                f"{path}: line {table.skipped[0]} is blank and gets no prediction; match rows by "
                "an id with --keep, not by position",
                stacklevel=2,
            )
        return NewRows(self.texts(table), [(name, table.columns[fold(name)]) for name in keep])

    def rows(self, x: Any, accept: Collection[str] = ()) -> Any:
        if isinstance(x, str) and not os.path.exists(os.path.expanduser(x)):
            raise DpshiftError("there is no such file; name a table, or give a list of texts")
        if is_frame(x):
            return self.texts(read_like(x, self.columns, Dialect(), self.table))
        return self.read(Path(x).expanduser()).x if isinstance(x, str | os.PathLike) else x

    def texts(self, table: Table) -> list[str]:
        """Returns each row's cells, one to a line. Line ends are alike, whoever saved the file."""
        rows = zip(*(table.columns[fold(name)] for name in self.columns), strict=True)
        return ["\n".join("\n".join(map(str.strip, row)).strip().splitlines()) for row in rows]

    def as_record(self) -> dict[str, Any]:
        dialect = self.table.as_record()
        return {"length": self.shape[0], "columns": self.columns, "dialect": dialect}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        header = record["dialect"]["columns"] and stored_names(record["dialect"], "columns")
        dialect = Dialect(**record["dialect"] | {"columns": header})
        columns = stored_names(record, "columns")
        return cls((record["length"],), np.dtype(np.int32), dialect, columns=columns)


class TextTable(NamedTuple):
    """The rows of a table of texts, and those of its test table.

    Attributes:
      spec: how the model will read new tables, but for the number of tokens.
      labels: each row's class number; None for a language model.
      test: the texts and labels of the test table, if there is one.
    """

    spec: TextSpec
    texts: list[str]
    labels: np.ndarray | None
    units: Units
    test: tuple[list[str], np.ndarray | None] | None


def of_table(
    path: Path,
    test: Path | None,
    columns: Sequence[str],
    target: LabelSpec | None,
    unit: str | None,
    dialect: Dialect,
) -> TextTable:
    """Reads the texts in `columns`, with their labels and their persons if these are named."""
    label = [target.column] if target else []
    named = [fold(name) for name in (*columns, *label, *[unit] * (unit is not None)) if name]
    if len({*named} - {""}) < len(columns) + len(label) + (unit is not None):
        raise DpshiftError("--text, --label and --unit must name different columns; correct one")
    table = read_source(path, named, dialect, at_least=min(len(named), 2))
    refuse_totals(table)
    spec, held_out = TextSpec((), np.dtype(np.int32), table.dialect, columns=tuple(columns)), None
    if not any(texts := spec.texts(table)):
        raise DpshiftError(f"{path}: every text is blank; name the column of texts with --text")
    if test is not None:
        given = dataclasses.replace(dialect, columns=None, encoding=None)
        other = read_like(test, [*columns, *label], given, table.dialect)
        if labelled.person_ids(table, unit) & labelled.person_ids(other, unit):
            warnings.warn(
                f"{test} shares persons with the training file; split the rows by person",
                stacklevel=2,
            )
        held_out = spec.texts(other), target.class_numbers(other) if target else None
    labels = target.class_numbers(table) if target else None
    return TextTable(spec, texts, labels, labelled.read_units(table, unit), held_out)

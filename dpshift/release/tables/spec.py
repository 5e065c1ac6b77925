"""What a model remembers of its training table, and how it reads a new table in the same way."""

import dataclasses
import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np
from scipy import sparse

from dpshift import checks
from dpshift.data.readers.cells import fold
from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect, Table
from dpshift.data.readers.sources import read_source
from dpshift.data.readers.totals import total_rows
from dpshift.release.model_files import stored_array, stored_names
from dpshift.release.tables import changes
from dpshift.release.tables.additive import TermEncoder, stored_terms
from dpshift.release.tables.encoder import CELL_RULES, KINDS, KNOTS, TableEncoder
from dpshift.release.tables.profile import SLOTS, Profile

_GARBLED = re.compile("[\xa1-\xff]{4}")  # a word of another script, read as Windows-1252


@dataclasses.dataclass(frozen=True, eq=False)
class TableSpec:
    """All that is needed to turn a new table into a model's features.

    Attributes:
      dialect: the format of the training file.
      encoder: turns cells into features.
      profile: what each column held in training. None if the table was too small for a useful
        one, or the model's file is of version 1.
    """

    dialect: Dialect
    encoder: TableEncoder
    profile: Profile | None = None

    def read_features(
        self, source: Any, given: Dialect, keep: Sequence[str] = (), accept: Collection[str] = ()
    ) -> tuple[sparse.csr_matrix, list[tuple[str, np.ndarray]]]:
        """Reads a table to predict on.

        Args:
          source: a DataFrame or a file's path, with the model's columns.
          given: what the user said of its format.
          keep: columns to return as they are written.
          accept: columns that may have another form than they had in training.

        Returns:
          The features, and the name and cells of each kept column.
        """
        table = read_like(source, [*self.encoder.names, *keep], given, self.dialect)
        if table.skipped:
            warnings.warn(
                f"{table.path}: blank lines get no prediction ({len(table.skipped):,}, the first "
                f"at line {table.skipped[0]}); match rows by an id with --keep, not by position",
                stacklevel=2,
            )
        columns = self.checked_columns(table, accept)
        kept = [(name, table.columns[fold(name)]) for name in keep]
        # A wrong encoding shows against the profile only in the model's own columns.
        if garbled := [name for name, cells in kept if any(map(_GARBLED.search, cells))]:
            warnings.warn(
                f"{table.path}: column {garbled[0]!r} looks garbled; name the file's --encoding",
                stacklevel=2,
            )
        return self.encoder.transform(columns), kept

    def checked_columns(self, table: Table, accept: Collection[str] = ()) -> list[Column]:
        """Parses the model's columns, and refuses or warns of what it would score wrongly.

        That is a column that has changed form, unless `accept` names it, or a row that is no data.
        """

        def warn_of(rows: Sequence[int] | np.ndarray, problem: str) -> None:
            if len(rows):
                warnings.warn(
                    f"{table.path}: {table.line(min(rows))} {problem} (rows like it: "
                    f"{len(rows):,}); remove it if it is not data",
                    stacklevel=3,
                )

        columns = self.encoder.parse(table)
        changes.check(table, self.encoder, columns, self.profile, accept)
        warn_of(total_rows(table), "seems to hold totals")
        doubtful = changes.doubtful_rows(self.encoder, columns, self.profile)
        warn_of(doubtful, "has only missing cells, or words in place of numbers")
        return columns

    def as_record(self) -> dict[str, Any]:
        """Returns the spec as JSON values. Version 1 has neither `cell_rules` nor `profile`."""
        encoder, profile = self.encoder, self.profile
        record = {
            "dialect": self.dialect.as_record(),
            "columns": encoder.names,
            "kinds": encoder.kinds,
            **encoder.as_record(),
        }
        if encoder.cell_rules == 1:
            return record
        stored = profile and {"stddev": profile.stddev, "shares": profile.shares.tolist()}
        return record | {"cell_rules": encoder.cell_rules, "profile": stored}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Reads what `as_record` wrote. Call it within `model_files.reporting_damage`."""
        layout = record["dialect"]
        header = layout["columns"] and stored_names(layout, "columns")
        dialect = Dialect(**layout | {"columns": header})
        names, kinds = stored_names(record, "columns"), stored_names(record, "kinds")
        if len(kinds) != len(names) or not set(kinds) <= set(KINDS):
            raise ValueError("its kinds do not match its columns")
        rules = checks.integer(
            "cell_rules", record.get("cell_rules", 1), at_least=1, at_most=CELL_RULES
        )
        profile = None
        if stored := rules > 1 and record["profile"]:
            stddev = checks.number("the profile's stddev", stored["stddev"], above=0)
            profile = Profile(stored_array(stored, "shares", (len(names), SLOTS)), stddev)
        if "terms" in record:
            terms = stored_terms(record["terms"], len(names))
            return cls(dialect, TermEncoder.of(names, kinds, terms, rules), profile)
        knots = stored_array(record, "knots", (len(names), KNOTS))
        if (knots[:, 1:] < knots[:, :-1]).any():
            raise ValueError("its knots are out of order")
        buckets = checks.integer("buckets", record["buckets"], at_least=1)
        return cls(dialect, TableEncoder(names, kinds, knots, buckets, rules), profile)


def read_like(source: Any, wanted: Collection[str], given: Dialect, training: Dialect) -> Table:
    """Reads a table with the `wanted` columns. What `given` leaves open is as in `training`."""
    table = read_source(source, wanted, given, usual=training)
    # Another delimiter suggests another locale, whose decimal mark and dates may differ too. A
    # single column shows no delimiter, and a workbook or a DataFrame has none.
    delimiter = table.dialect.delimiter
    if delimiter not in (None, training.delimiter) and len(table.columns) > 1:
        return table
    dialect = dataclasses.replace(
        table.dialect,
        delimiter=delimiter and training.delimiter,
        decimal=given.decimal or training.decimal,
        dates=given.dates or training.dates,
    )
    return dataclasses.replace(table, dialect=dialect)

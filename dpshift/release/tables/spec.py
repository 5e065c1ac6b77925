import dataclasses
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpshift import checks
from dpshift.data.lazy import Inputs
from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect, Table, read_table
from dpshift.data.readers.totals import total_rows
from dpshift.release import rows
from dpshift.release.tables import changes
from dpshift.release.tables.encoder import CELL_RULES, KINDS, TableEncoder
from dpshift.release.tables.profile import SLOTS, Profile
from dpshift.release.tables.quantiles import KNOTS


class TableSpec(NamedTuple):
    dialect: Dialect
    featurizer: TableEncoder
    profile: Profile | None = None

    def rows(self, columns: Sequence[Column]) -> Inputs:
        return rows.as_inputs(self.featurizer.transform(columns))


def warn_of_skipped_lines(table: Table) -> None:
    if table.skipped:
        warnings.warn(
            f"{table.path}: blank lines get no prediction ({len(table.skipped):,}, the first at "
            f"line {table.skipped[0]}); match rows by an id with --keep, not by position",
            stacklevel=2,
        )


def checked_columns(
    table: Table, featurizer: TableEncoder, profile: Profile | None, accepted: Collection[str] = ()
) -> list[Column]:
    """A new table's columns for the model. Names what would be scored wrongly."""

    def point_out(lines: Collection[int], problem: str) -> None:
        if len(lines):
            warnings.warn(
                f"{table.path}: line {min(lines)} {problem} (rows like it: {len(lines):,}); "
                "remove it if it is not data",
                stacklevel=3,
            )

    columns = featurizer.parse(table)
    changes.check(table, featurizer, columns, profile, accepted)
    point_out(table.line_numbers[total_rows(table)], "seems to hold totals")
    odd = changes.doubtful_rows(featurizer, columns, profile)
    point_out(table.line_numbers[odd], "has only missing cells, or words in place of numbers")
    return columns


def read_like(path: Path, wanted: Collection[str], given: Dialect, training: Dialect) -> Table:
    """Reads a new table. What `given` leaves open is as it was said to be in training."""
    table = read_table(path, wanted, given, usual=training)
    # Another delimiter is a sign of another locale, and a single column shows no delimiter.
    if table.dialect.delimiter != training.delimiter and len(table.columns) > 1:
        return table
    dialect = dataclasses.replace(
        table.dialect,
        delimiter=training.delimiter,
        decimal=given.decimal or training.decimal,
        dates=given.dates or training.dates,
    )
    return dataclasses.replace(table, dialect=dialect)


def _texts(record: dict[str, Any], field: str) -> tuple[str, ...]:
    texts = record[field]
    if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
        raise ValueError(f"{field} is not a list of names")
    return tuple(texts)


def _array(record: dict[str, Any], field: str, shape: tuple[int, ...]) -> np.ndarray:
    array = np.array(record[field], np.float64)
    if array.shape != shape or not np.isfinite(array).all():
        raise ValueError(f"{field} is not {' x '.join(map(str, shape))} finite numbers")
    return array


def reading_record(
    dialect: Dialect, featurizer: TableEncoder, profile: Profile | None
) -> dict[str, Any]:
    """How a model reads tables. One of version 1 has neither `cell_rules` nor `profile`."""
    record = {
        "dialect": dataclasses.asdict(dialect),
        "columns": featurizer.names,
        "kinds": featurizer.kinds,
        "buckets": featurizer.buckets,
        "knots": featurizer.knots.tolist(),
    }
    if featurizer.cell_rules == 1:
        return record
    stored = profile and {"stddev": profile.stddev, "shares": profile.shares.tolist()}
    return record | {"cell_rules": featurizer.cell_rules, "profile": stored}


def reading_from(record: dict[str, Any]) -> tuple[Dialect, TableEncoder, Profile | None]:
    """How a stored model reads tables. A damaged record raises one of Python's own errors."""
    layout = record["dialect"]
    dialect = Dialect(**layout | {"columns": layout["columns"] and _texts(layout, "columns")})
    names, kinds = _texts(record, "columns"), _texts(record, "kinds")
    if len(kinds) != len(names) or not set(kinds) <= set(KINDS):
        raise ValueError("its kinds do not match its columns")
    knots = _array(record, "knots", (len(names), KNOTS))
    if (knots[:, 1:] < knots[:, :-1]).any():
        raise ValueError("its knots are out of order")
    buckets = checks.integer("buckets", record["buckets"], at_least=1)
    rules = checks.integer(
        "cell_rules", record.get("cell_rules", 1), at_least=1, at_most=CELL_RULES
    )
    profile = None
    if stored := rules > 1 and record["profile"]:
        stddev = checks.number("the profile's stddev", stored["stddev"], above=0)
        profile = Profile(_array(stored, "shares", (len(names), SLOTS)), stddev)
    return dialect, TableEncoder(names, kinds, knots, buckets, rules), profile

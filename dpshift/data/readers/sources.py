"""Reads a private table from wherever it is: a text file, a workbook, Parquet or a DataFrame."""

import dataclasses
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.readers import files, frames, tables
from dpshift.data.readers.cells import fold
from dpshift.data.readers.delimited import Dialect, Table, check_names, read_table

_SAVED_INDEX = re.compile(r"__index_level_\d+__|unnamed: \d+|")


def read_source(
    source: Any,
    wanted: Collection[str],
    dialect: Dialect,
    *,
    usual: Dialect | None = None,
    at_least: int = 1,
) -> Table:
    """Reads a path or a DataFrame as a table of text. See `read_table` for the other arguments."""
    if not (isinstance(source, str | os.PathLike) or frames.is_frame(source)):
        raise DpshiftError(
            f"a table is a pandas or Polars DataFrame or a file's path, not {type(source).__name__}"
        )
    if frames.is_frame(source):
        return _of_frame(Path("DataFrame"), source, wanted, dialect, usual)
    path = Path(source).expanduser()
    if not ((path.is_file() or path.is_dir()) and tables.is_parquet(path)):  # a pipe is text
        return read_table(path, wanted, dialect, usual=usual, at_least=at_least)
    with files.decoding(path):
        return _of_frame(path, tables.read_arrow(path), wanted, dialect, usual)


def _of_frame(
    path: Path, frame: Any, wanted: Collection[str], dialect: Dialect, usual: Dialect | None
) -> Table:
    dialect.refuse(path, "columns", "delimiter", "quoting", "encoding", "sheet")
    rows, width = frame.shape
    if not rows or not width:
        raise DpshiftError(f"{path} has no rows; give a table that has some")
    limits.ROWS.check(path, rows)
    limits.COLUMNS.check(path, width)
    limits.CELLS.check(path, rows * width)
    written = frames.text_columns(frame, dialect.decimal or (usual and usual.decimal) or None)
    columns = [(fold(name), cells) for name, cells in written]
    wanted = [fold(name) for name in wanted]
    names = ["" if _SAVED_INDEX.fullmatch(n) and n not in wanted else n for n, _ in columns]
    try:
        check_names(names, wanted, "the table")
    except DpshiftError as error:
        raise DpshiftError(f"{path}: {error}") from error
    named = {name: cells for name, (_, cells) in zip(names, columns, strict=True) if name}
    return dataclasses.replace(tables.TypedTable.of(path, named, {}), dialect=dialect)

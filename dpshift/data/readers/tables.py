"""Reads CSV files, Parquet files and DataFrames as one table, for a study.

A CSV file is read by `delimited`, as in a release. What is added here is not private: the rows
decide a column's categories and whether its units count, and messages quote cells.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.categories import Categories, likeness, listing
from dpshift.data.persons import Persons
from dpshift.data.readers import files
from dpshift.data.readers.cells import fold
from dpshift.data.readers.columns import Column, parse_columns
from dpshift.data.readers.delimited import Dialect, Table, read_table
from dpshift.data.readers.totals import refuse_totals


@dataclasses.dataclass(frozen=True, eq=False)
class TypedTable(Table):
    """A table whose source says which columns are numbers. Its messages count rows, not lines.

    Attributes:
      numbers: the values of those columns, by name.
    """

    numbers: dict[str, np.ndarray]

    @classmethod
    def of(cls, path: Path, cells: dict[str, np.ndarray], numbers: dict[str, np.ndarray]) -> Self:
        """Makes a table from every column's text and the numeric columns' values."""
        count = len(next(iter(cells.values())))
        return cls(path, Dialect(), cells, np.arange(1, count + 1), [], numbers)

    def keeping(self, is_kept: np.ndarray) -> Self:
        numbers = {name: values[is_kept] for name, values in self.numbers.items()}
        return dataclasses.replace(super().keeping(is_kept), numbers=numbers)

    def line(self, row: int) -> str:
        return f"row {self.line_numbers[row]}"


@dataclasses.dataclass(frozen=True)
class JoinedTables:
    """Tables with the same columns, whose rows are numbered end to end. Names are folded."""

    tables: Sequence[Table]

    @classmethod
    def read(cls, paths: Sequence[Path], wanted: Collection[str], dialect: Dialect) -> Self:
        """Reads CSV or Parquet files, each of which must have the `wanted` columns."""
        tables = [_read(path, wanted, dialect) for path in paths]
        for table in tables:
            if odd := set(table.columns) ^ set(tables[0].columns):
                raise DpshiftError(
                    f"only one of {tables[0].path} and {table.path} has the column {min(odd)!r}; "
                    "give them the same columns"
                )
        return cls(tables)

    @property
    def names(self) -> list[str]:
        """The columns' names, sorted."""
        return sorted(self.tables[0].columns)

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each table."""
        return [len(table.line_numbers) for table in self.tables]

    def require(self, names: Collection[str]) -> None:
        """Refuses the tables if they lack one of these columns."""
        _require(self.tables[0], names)

    def cells(self, name: str) -> np.ndarray:
        """Returns a column as text."""
        return np.concatenate([table.columns[name] for table in self.tables])

    def place(self, row: int, name: str) -> str:
        """Says where a cell is and shows it, for a message."""
        table, row = self._table_of(row)
        return table.quote(row, name)

    def _table_of(self, row: int) -> tuple[Table, int]:
        number = int(np.searchsorted(np.cumsum(self.sizes), row, "right"))
        return self.tables[number], row - sum(self.sizes[:number])

    def persons(self, name: str) -> Persons:
        """Reads a column of person ids. No message shows one."""

        def place(row: int) -> str:
            table, row = self._table_of(row)
            return table.place(row, name)

        return Persons.of(self.cells(name), name, place, likeness)

    def categories(self, name: str, key: Callable[[str], str] = likeness) -> Categories:
        """Reads a column as categories. Cells with the same `key` are one category."""
        return Categories(self.cells(name), lambda row: self.place(row, name), key)

    def subset(self, is_kept: np.ndarray) -> Self:
        """Keeps the rows that are marked."""
        pairs = zip(self.tables, np.split(is_kept, np.cumsum(self.sizes)[:-1]), strict=True)
        return type(self)([table.keeping(kept) for table, kept in pairs if kept.any()])

    def numbers(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """Reads columns as numbers, by name.

        A cell gives NaN if it is no number or date, or if it has a unit in a column of several
        units.
        """
        parts = []
        units: dict[str, set[str]] = {name: set() for name in names}
        for table in self.tables:
            known = table.numbers if isinstance(table, TypedTable) else {}
            written = [name for name in names if name not in known]
            parsed = dict(zip(written, parse_columns(table, written, ()), strict=True))
            parts.append((known, parsed))
            for name, column in parsed.items():
                units[name].update(column.units.values())

        def values(name: str, column: Column) -> np.ndarray:
            numbers = column.numbers.copy()
            if len(units[name]) > 1:  # 3 months is not more than 1 year
                numbers[list(column.units)] = np.nan
            return numbers[column.codes]

        return {
            name: np.concatenate(
                [k[name] if name in k else values(name, p[name]) for k, p in parts]
            )
            for name in names
        }

    def targets(self, name: str) -> np.ndarray:
        """Reads a column in which every cell must be a number."""
        y = self.numbers([name])[name]
        if np.isnan(y).any():
            where = self.place(int(np.isnan(y).argmax()), name)
            raise DpshiftError(f"{where}, which is not a number; correct or remove the row")
        return y

    def one_of(self, name: str, *spellings: Collection[str]) -> np.ndarray:
        """Reads a column of known values. Returns which of the `spellings` each row is among."""
        column = self.categories(name)
        known = {fold(text): number for number, texts in enumerate(spellings) for text in texts}
        for code, key in enumerate(column.keys):
            if key not in known:
                raise DpshiftError(
                    f"{column.place_of(code)}, not one of {listing(list(known))}; correct it, or "
                    "get the file again"
                )
        return np.array([known[key] for key in column.keys])[column.codes]


def is_parquet(path: Path) -> bool:
    """Returns whether this is a Parquet file, or a folder of them as Spark and pandas write."""
    if path.is_dir():
        return any(
            next(path.glob(f"{levels}*.parquet"), None) for levels in ("", "*=*/", "*=*/*=*/")
        )
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15" or path.suffix.lower() in (".parquet", ".pq")


def from_pandas(table: Any) -> JoinedTables:
    """Converts a DataFrame, without its index."""
    import pyarrow as pa  # slow to import

    # Arrow refuses a column that mixes numbers and text.
    mixed = {name: "string" for name, kind in table.dtypes.items() if kind == np.dtype(object)}
    arrow = pa.Table.from_pandas(table.astype(mixed).rename(columns=str), preserve_index=False)
    return JoinedTables([_from_arrow(Path("DataFrame"), arrow)])


def _require(table: Table, names: Collection[str]) -> None:
    if missing := [name for name in map(fold, names) if name not in table.columns]:
        raise DpshiftError(
            f"{table.path} has no column {missing[0]!r} (it has: {listing(list(table.columns))}); "
            "correct the name or add the column"
        )


def _read(path: Path, wanted: Collection[str], dialect: Dialect) -> Table:
    if not is_parquet(path):
        # Of several files, some may be in Unicode.
        given, usual = (
            dataclasses.replace(dialect, encoding=None),
            Dialect(encoding=dialect.encoding),
        )
        refuse_totals(written := read_table(path, wanted, given, usual=usual))
        return written
    table = _read_parquet(path)
    _require(table, wanted)
    return table


def _read_parquet(path: Path) -> TypedTable:
    with files.decoding(path):
        return _from_arrow(path, read_arrow(path))


def read_arrow(path: Path) -> Any:
    """Reads a Parquet file or folder as an Arrow table, after checking its size."""
    from pyarrow import parquet  # slow to import

    parts = parquet.ParquetDataset(path).files if path.is_dir() else [path]
    footers = [parquet.read_metadata(part) for part in parts]
    _check_footers(path, footers)
    # Text is read as a dictionary, since a long cell that repeats is stored only once.
    texts = [field.name for field in footers[0].schema.to_arrow_schema() if _is_text(field.type)]
    if path.is_dir():
        table = parquet.read_table(path, read_dictionary=texts)
    else:
        table = parquet.ParquetFile(path, read_dictionary=texts).read()
    table.validate(full=True)  # Arrow trusts a dictionary's indices
    limits.FILE_BYTES.check(path, sum(map(_text_bytes, table.columns)), "unpacks to")
    return table


def _check_footers(path: Path, footers: Sequence[Any]) -> None:
    columns = max(footer.num_columns for footer in footers)
    limits.COLUMNS.check(path, columns)
    groups = [footer.row_group(i) for footer in footers for i in range(footer.num_row_groups)]
    rows = sum(group.num_rows for group in groups)
    limits.ROWS.check(path, rows)
    limits.CELLS.check(path, rows * columns)
    limits.FILE_BYTES.check(path, sum(group.total_byte_size for group in groups), "unpacks to")


def _is_text(kind: Any) -> bool:
    return str(kind).removeprefix("large_") in ("string", "binary")


def _text_bytes(column: Any) -> int:
    import pyarrow as pa
    from pyarrow import compute

    if not pa.types.is_dictionary(column.type) or not _is_text(column.type.value_type):
        return 0
    lengths = (compute.binary_length(c.dictionary).take(c.indices) for c in column.chunks)
    return sum(compute.sum(part).as_py() or 0 for part in lengths)


def _from_arrow(path: Path, table: Any) -> TypedTable:
    import pyarrow as pa

    cells, numbers = {}, {}
    for written, column in zip(table.column_names, table.columns, strict=True):
        if (name := fold(written)).startswith("__index_level_"):
            continue
        if name in cells:
            raise DpshiftError(f"{path} names two columns {name!r}; rename one")
        try:
            cells[name] = column.cast(pa.large_string()).fill_null("").to_numpy()
        except pa.ArrowException as error:
            raise DpshiftError(
                f"{path}: column {name!r} holds {column.type}, not numbers, dates or text; save "
                "the table without it, or as one column for each value"
            ) from error
        kind = column.type
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            values = column.cast(pa.float64(), safe=False).to_numpy()
            numbers[name] = np.where(np.isfinite(values), values, np.nan)
    if not table.num_rows or not cells:
        raise DpshiftError(f"{path} has no rows; export the table again")
    return TypedTable.of(path, cells, numbers)

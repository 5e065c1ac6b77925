"""Reads CSV files and workbooks as people save them. No row changes how another is read."""

import collections
import dataclasses
import difflib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.readers import records, workbooks
from dpshift.data.readers.cells import DATE_ORDERS, DECIMALS, fold
from dpshift.data.readers.records import RowReader, SplitRows
from dpshift.data.readers.text import check_encoding, read_lines

_MOST_TITLE_LINES, _MOST_HEADER_LINES = 100, 20


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What the user says about a file's layout. None leaves it to the header and each cell.

    Attributes:
      columns: the names, in order, of a file that has no header.
      delimiter: one character, or "tab".
      quoting: "auto", "standard" or "none".
      encoding: needed for any but UTF-8, UTF-16 and Windows-1252.
      decimal: "point" or "comma", for a cell such as `1,234`.
      dates: "day_first" or "month_first", for a cell such as `01/02/2024`.
      sheet: the name of a workbook's sheet.
    """

    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoting: str = "auto"
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        checks.one_of("--quoting", self.quoting, records.QUOTINGS)
        if self.decimal is not None:
            checks.one_of("--decimal", self.decimal, DECIMALS)
        if self.dates is not None:
            checks.one_of("--dates", self.dates, DATE_ORDERS)
        if not isinstance(self.sheet, str | None):
            raise DpshiftError(f"sheet takes the name of a sheet, not {self.sheet!r}")
        if self.encoding is not None:
            check_encoding(self.encoding)
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '" \r\n'):
            raise DpshiftError(
                f"--delimiter must be `tab` or one character such as ';', not {self.delimiter!r}"
            )

    @classmethod
    def of(cls, layout: Mapping[str, Any] | None) -> Self:
        """Checks the `layout` that a user gives in Python."""
        if unknown := set(layout or ()) - set(vars(cls())):
            raise DpshiftError(f"layout has no {min(unknown)!r}; it has {', '.join(vars(cls()))}")
        return cls(**layout or {})

    def as_record(self) -> dict[str, Any]:
        """Returns what a model keeps, as JSON values. A sheet's name holds for one file only."""
        return {name: value for name, value in vars(self).items() if name != "sheet"}

    def refuse(self, path: Path, *fields: str) -> None:
        """Refuses any of these fields that was given, since it does not apply to that file."""
        for field in fields:
            if getattr(self, field) != getattr(Dialect(), field):
                raise DpshiftError(f"--{field} does not apply to {path}; leave it out")


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """The cells of one file, as text.

    Attributes:
      dialect: the one that was given, with the delimiter that was found in a text file.
      columns: each column's cells as written, by its folded name.
      line_numbers: the line of the file on which each row starts.
      skipped: the numbers of blank lines that a reader of the file might count as rows.
    """

    path: Path
    dialect: Dialect
    columns: dict[str, np.ndarray]
    line_numbers: np.ndarray
    skipped: list[int]

    def keeping(self, is_kept: np.ndarray) -> Self:
        """Returns the table of the rows that are marked."""
        if is_kept.all():
            return self
        columns = {name: cells[is_kept] for name, cells in self.columns.items()}
        return dataclasses.replace(self, columns=columns, line_numbers=self.line_numbers[is_kept])

    def line(self, row: int) -> str:
        """Says where a row is in its source, as in `line 7`."""
        return f"line {self.line_numbers[row]}"

    def place(self, row: int, column: str) -> str:
        """Says where a cell is, for a message. It does not show the cell, which may be private."""
        return f"{self.path}: {self.line(row)}, column {column!r}"

    def quote(self, row: int, column: str) -> str:
        """Says where a cell is and shows it. This is for studies, and never for a release."""
        cell = self.columns[column][row].strip()
        shown = cell if len(cell) <= 40 else f"{cell[:40]}..."
        return f"{self.path}: {self.line(row)} has {shown!r} in column {column!r}"


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    start: int
    end: int


def read_table(
    path: Path,
    wanted: Collection[str],
    dialect: Dialect,
    *,
    usual: Dialect | None = None,
    at_least: int = 1,
) -> Table:
    """Reads a CSV file, a TSV file or a workbook. No message quotes a line, as any may be private.

    Args:
      path: the file, which may be gzipped.
      wanted: the columns that it must have. The header is the first line that names them all.
      dialect: what the user says about its layout.
      usual: the layout of a file like it, such as the training file. Its encoding is used if this
        file is not in Unicode, and its columns if no line here has a wanted name.
      at_least: the fewest columns that the header may have.

    Raises:
      DpshiftError: if the file is damaged, lacks a wanted column or can be read in two ways.
    """
    wanted = [fold(name) for name in wanted]
    if not workbooks.is_workbook(path):
        dialect.refuse(path, "sheet")
        lines = read_lines(path, dialect.encoding, usual.encoding if usual else None)
        return _of_lines(path, lines, wanted, dialect, usual, at_least)
    dialect.refuse(path, "delimiter", "quoting", "encoding")
    decimal = dialect.decimal or (usual.decimal if usual else None)
    sheets = workbooks.sheet_lines(path, dialect.sheet, decimal)
    tabbed = dataclasses.replace(dialect, delimiter="\t", quoting="none")
    table = _of_lines(path, _chosen(path, sheets, wanted, tabbed), wanted, tabbed, usual, at_least)
    return dataclasses.replace(table, dialect=dialect)


def _chosen(
    path: Path, sheets: dict[str, list[str]], wanted: Sequence[str], dialect: Dialect
) -> list[str]:
    """Returns the lines of the one sheet whose header names the most wanted columns."""
    matches = {
        name: max(len(set(wanted) & set(h.names)) for h in _possible_headers(lines, dialect))
        for name, lines in sheets.items()
    }
    first, *others = (name for name in sheets if matches[name] == max(matches.values()))
    if others:
        raise DpshiftError(
            f"{path}: the table could be on sheet {first!r} or {others[0]!r}; name one with --sheet"
        )
    return sheets[first]


def _of_lines(
    path: Path,
    lines: list[str],
    wanted: Sequence[str],
    dialect: Dialect,
    usual: Dialect | None,
    at_least: int,
) -> Table:
    """Reads a table from its `lines`, and uses them up."""
    _check_size(path, lines, dialect)
    above = 0
    try:
        given = dialect.columns
        if given is None:
            header = _find_header(lines, wanted, dialect, at_least)
            if usual and set(wanted).isdisjoint(header.names):
                given = usual.columns
        names = header.names if given is None else [fold(name) for name in given]
        if given is None:
            check_names(names, wanted, "the header", header.start + 1)
            delimiter, above = header.delimiter, header.end
            reader = _reader(names, delimiter, dialect)
            _check_titles(lines[: header.start], reader)
            reader.check_header(lines[header.start : header.end], header.start + 1)
            del lines[:above]
            rows = reader.rows(lines, above + 1)
        else:
            check_names(names, wanted, "--columns")
            delimiter, rows = _read_without_header(lines, names, dialect)
            is_assumed = dialect.columns is None and dialect.delimiter is None
            if usual and is_assumed and delimiter == "," != usual.delimiter:
                raise DpshiftError(
                    "its commas may be text, since the training file had another delimiter; name "
                    "its columns with --columns"
                )
        if not len(rows.numbers):
            raise DpshiftError("there are no rows below the header; export the table again")
        _check_no_header(rows, names)
    except DpshiftError as error:
        raise DpshiftError(f"{path}: {error}") from error
    _point_out_unnamed(path, rows, names)
    # A column without a name is a saved index, or the trace of a separator at the end of a line.
    columns = {name: rows.cells[:, position] for position, name in enumerate(names) if name}
    skipped = [n for n in rows.blank if n < rows.numbers[-1] or lines[n - above - 1].strip()]
    dialect = dataclasses.replace(dialect, delimiter=delimiter)
    return Table(path, dialect, columns, rows.numbers, skipped)


def _check_size(path: Path, lines: Sequence[str], dialect: Dialect) -> None:
    """Applies the limits on size by counting delimiters, before any line is split."""
    for delimiter in dialect.delimiter or records.DELIMITERS:
        widths = [line.count(delimiter) + 1 for line in lines[:_MOST_TITLE_LINES]]
        limits.COLUMNS.check(path, max(widths))
        limits.CELLS.check(path, min(widths[-10:]) * len(lines), "has about")


def _width(names: Sequence[str]) -> int:
    """Counts the columns up to the last one that has a name."""
    return max(position for position, name in enumerate(names, start=1) if name)


def _reader(names: Sequence[str], delimiter: str, dialect: Dialect) -> RowReader:
    return RowReader(delimiter, _width(names), len(names), dialect.quoting)


def _check_titles(lines: Sequence[str], reader: RowReader) -> None:
    """Refuses a row above the header, as a careless sort leaves, since those lines are skipped."""
    for number, line in enumerate(lines, start=1):
        cells = reader.cells(line)
        filled = sum(bool(cell.strip()) for cell in cells)
        is_full = filled > reader.width / 2
        if (is_full or filled > 2) if reader.fits(cells) else (is_full and filled > 3):
            raise DpshiftError(
                f"line {number} looks like a row, but the header is on line {len(lines) + 1}; "
                "move the header to the top, or remove the lines above it"
            )


def _check_no_header(rows: SplitRows, names: Sequence[str]) -> None:
    """Refuses a header among the rows, as joining two files leaves."""
    named = set(names) - {""}
    position = _width(names) - 1
    suspects = {cell for cell in set(rows.cells[:, position]) if fold(cell) in named}
    numbered = zip(rows.numbers, rows.cells, strict=True)
    for number, row in numbered if suspects and len(named) > 1 else ():
        if row[position] in suspects and set(map(fold, row)) >= named:
            raise DpshiftError(
                f"line {number} holds the names of the columns, not a row; remove it, or leave "
                "--columns out if it is the only header"
            )


def _point_out_unnamed(path: Path, rows: SplitRows, names: Sequence[str]) -> None:
    """Warns of a filled column with no name, unless it comes first, as a saved index does."""
    first = next(position for position, name in enumerate(names) if name)
    for position in range(first, len(names)):
        if not names[position] and any(map(str.strip, rows.cells[:, position])):
            warnings.warn(
                f"{path}: column {position + 1} has no name and is left out; name it to use it",
                stacklevel=3,
            )
            return


def _possible_headers(lines: Sequence[str], dialect: Dialect) -> Iterator[_Header]:
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        _, length = next(records.between_quotes(lines[start : start + _MOST_HEADER_LINES]))
        joined = "\n".join(lines[start : start + length])
        for delimiter in dialect.delimiter or records.DELIMITERS:
            whole = dialect.quoting != "none" and records.is_well_quoted(joined, delimiter)
            names = records.split(joined if whole else line, delimiter)
            yield _Header(
                list(map(fold, names)), delimiter, start, start + (length if whole else 1)
            )


def _find_header(
    lines: Sequence[str], wanted: Sequence[str], dialect: Dialect, at_least: int
) -> _Header:
    """Returns the first line that names the most wanted columns."""

    def matches(header: _Header) -> int:
        is_wide_enough = sum(map(bool, header.names)) >= at_least
        return len(set(wanted).intersection(header.names)) if is_wide_enough else -1

    best = max(_possible_headers(lines, dialect), key=matches)
    if matches(best) < 0:
        raise DpshiftError(
            f"no line has {at_least} or more columns; pass --delimiter if the cells are not "
            "separated by commas, semicolons, tabs or bars"
        )
    if not matches(best):  # point the user at the likeliest header, not a title
        return max(_possible_headers(lines[:10], dialect), key=lambda header: len(header.names))
    return best


def check_names(
    names: Sequence[str], wanted: Sequence[str], source: str, line: int | None = None
) -> None:
    """Refuses missing and repeated names. They come from `source`, at `line` if it is a header."""
    counts = collections.Counter(names)
    if missing := [name for name in dict.fromkeys(wanted) if name not in counts]:
        found = f"line {line} has {len(names):,} cells" if line else f"it has {len(names):,} names"
        if near := difflib.get_close_matches(missing[0], set(names) - set(wanted), 1, 0.75):
            found += f", and number {names.index(near[0]) + 1} is spelled nearly so"
        fix = "correct the name or add the column"
        if line and set(wanted).isdisjoint(names):
            fix = "correct the name, or name the columns with --columns if there is no header"
        raise DpshiftError(
            f"{source} has no column {', '.join(map(repr, missing))} ({found}); {fix}"
        )
    if repeated := next((name for name in names if name and counts[name] > 1), None):
        first, second, *_ = (place for place, name in enumerate(names, 1) if name == repeated)
        raise DpshiftError(f"{source} gives columns {first} and {second} one name; rename one")


def _read_without_header(
    lines: Sequence[str], names: Sequence[str], dialect: Dialect
) -> tuple[str, SplitRows]:
    """Returns the only delimiter that fits every row, and the rows.

    So one row can get the file refused, but cannot change the delimiter of the others.
    """
    delimiters = dialect.delimiter or "\t,;"  # a bar is as likely to start a comment
    readers = [_reader(names, delimiter, dialect) for delimiter in delimiters]
    if len(names) == 1:
        readers = readers[:1]

    def is_title(line: str, delimiter: str) -> bool:
        could_be_row = any(reader.fits(reader.cells(line)) for reader in readers)
        return not (could_be_row or delimiter in line or '"' in line)

    readings, errors = [], []
    for reader in readers:
        titles = (is_title(line, reader.delimiter) for line in lines)
        start = next((index for index, title in enumerate(titles) if not title), 0)
        try:
            readings.append((reader.delimiter, reader.rows(lines[start:], start + 1)))
        except DpshiftError as error:
            errors.append((sum(reader.delimiter in line for line in lines), error))
    if not readings:
        raise max(errors, key=lambda failure: failure[0])[1]
    delimiter, rows = readings[0]
    for rival in (reader for reader in readers if reader.delimiter != delimiter):
        # If it fails on a few lines only, other rows in their place could make it the delimiter.
        fitting = sum(rival.fits(rival.cells(line)) for line in lines)
        if rival.delimiter in dict(readings) or fitting > 0.9 * len(rows.numbers):
            raise DpshiftError(
                f"both {delimiter!r} and {rival.delimiter!r} could separate the cells; "
                "pass --delimiter"
            )
    width = _width(names)
    if len(rows.cells) and list(map(fold, rows.cells[0, :width])) == list(names[:width]):
        below = [number for number in rows.blank if number > rows.numbers[0]]
        rows = SplitRows(rows.cells[1:], rows.numbers[1:], below)  # it has a header after all
    return delimiter, rows

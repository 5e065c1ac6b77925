"""CSV and TSV files as people save them. No row has a say in how another is read."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data import records
from dpshift.data.cells import DECIMALS, fold
from dpshift.data.dates import DATE_ORDERS
from dpshift.data.lines import check_encoding, read_lines
from dpshift.data.records import Row, RowReader

_DELIMITERS = "\t,;|"
_MOST_TITLE_LINES, _MOST_HEADER_LINES = 100, 20


@dataclasses.dataclass(frozen=True)
class Dialect:
    """What the user says about a file's layout; None leaves it to the header and each cell.

    Attributes:
      columns: the names, in order, of a file that has no header.
      encoding: that of lines which are not UTF-8; Windows-1252 if None.
    """

    columns: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoting: str = "auto"
    encoding: str | None = None
    decimal: str | None = None
    dates: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        checks.one_of("--quoting", self.quoting, records.QUOTINGS)
        if self.decimal is not None:
            checks.one_of("--decimal", self.decimal, DECIMALS)
        if self.dates is not None:
            checks.one_of("--dates", self.dates, DATE_ORDERS)
        if self.encoding is not None:
            check_encoding(self.encoding)
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '" \r\n'):
            raise DpshiftError(
                f"--delimiter must be `tab` or one character such as ';', not {self.delimiter!r}"
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Cells as written, by folded column name. `dialect` holds the delimiter that was found.

    Attributes:
      skipped: the numbers of blank lines that a reader of the file might count as rows.
    """

    path: Path
    dialect: Dialect
    columns: dict[str, np.ndarray]
    line_numbers: np.ndarray
    skipped: list[int]

    def place(self, row: int, column: str) -> str:
        """Points an error message at a cell."""
        cell = self.columns[column][row].strip()
        shown = cell if len(cell) <= 40 else f"{cell[:40]}..."
        return f"{self.path}: line {self.line_numbers[row]} has {shown!r} in column {column!r}"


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
    """Reads a table of `at_least` columns. Its header is the first line with every `wanted` name.

    A file in which no line has any of those names is taken to have the `usual` one's columns.
    """
    lines = read_lines(path, dialect.encoding or "cp1252")
    _check_size(path, lines, dialect)
    wanted = [fold(name) for name in wanted]
    try:
        given = dialect.columns
        if given is None:
            header = _find_header(lines, wanted, dialect, at_least)
            if usual and set(wanted).isdisjoint(header.names):
                given = usual.columns
        names = header.names if given is None else [fold(name) for name in given]
        _check_names(names, wanted, "--columns" if given else "the header")
        if given is None:
            delimiter = header.delimiter
            reader = _reader(names, delimiter, dialect)
            reader.check_header(lines[header.start : header.end], header.start + 1)
            rows = reader.rows(lines[header.end :], header.end + 1)
        else:
            delimiter, rows = _read_without_header(lines, names, dialect)
            is_assumed = dialect.columns is None and dialect.delimiter is None
            if usual and is_assumed and delimiter == "," != usual.delimiter:
                raise DpshiftError(
                    "its commas may be text, since the training file had another delimiter; name "
                    "its columns with --columns"
                )
        blank, rows = [n for n, row in rows if not row], [(n, row) for n, row in rows if row]
        if not rows:
            raise DpshiftError("there are no rows below the header; export the table again")
    except DpshiftError as error:
        raise DpshiftError(f"{path}: {error}") from error
    cells = np.array([row for _, row in rows], dtype=object)
    # A column without a name is a saved index, or the trace of a separator at the end of a line.
    columns = {name: cells[:, position] for position, name in enumerate(names) if name}
    numbers = np.array([number for number, _ in rows])
    skipped = [n for n in blank if n < numbers[-1] or lines[n - 1].strip()]
    return Table(path, dataclasses.replace(dialect, delimiter=delimiter), columns, numbers, skipped)


def _check_size(path: Path, lines: Sequence[str], dialect: Dialect) -> None:
    """By counting delimiters, before any line is split."""
    for delimiter in dialect.delimiter or _DELIMITERS:
        widths = [line.count(delimiter) + 1 for line in lines[:_MOST_TITLE_LINES]]
        limits.COLUMNS.check(path, max(widths))
        limits.CELLS.check(path, min(widths[-10:]) * len(lines), "has about")


def _reader(names: Sequence[str], delimiter: str, dialect: Dialect) -> RowReader:
    width = max(position for position, name in enumerate(names, start=1) if name)
    return RowReader(delimiter, width, len(names), dialect.quoting)


def _possible_headers(lines: Sequence[str], dialect: Dialect) -> Iterator[_Header]:
    for start, line in enumerate(lines[:_MOST_TITLE_LINES]):
        _, length = next(records.between_quotes(lines[start : start + _MOST_HEADER_LINES]))
        joined = "\n".join(lines[start : start + length])
        for delimiter in dialect.delimiter or _DELIMITERS:
            whole = dialect.quoting != "none" and records.is_well_quoted(joined, delimiter)
            names = records.split(joined if whole else line, delimiter)
            yield _Header(
                list(map(fold, names)), delimiter, start, start + (length if whole else 1)
            )


def _find_header(
    lines: Sequence[str], wanted: Sequence[str], dialect: Dialect, at_least: int
) -> _Header:
    """The first line that names most of the wanted columns."""

    def matches(header: _Header) -> int:
        is_wide_enough = sum(map(bool, header.names)) >= at_least
        return len(set(wanted).intersection(header.names)) if is_wide_enough else -1

    best = max(_possible_headers(lines, dialect), key=matches)
    if matches(best) < 0:
        raise DpshiftError(
            f"no line has {at_least} or more columns; pass --delimiter if the cells are not "
            "separated by commas, semicolons, tabs or bars"
        )
    if not matches(best):  # show the user the likeliest header, not a title
        return max(_possible_headers(lines[:10], dialect), key=lambda header: len(header.names))
    return best


def _check_names(names: Sequence[str], wanted: Sequence[str], source: str) -> None:
    counts = collections.Counter(names)
    if missing := [name for name in dict.fromkeys(wanted) if name not in counts]:
        found = ", ".join(name[:30] for name in names[:15]) + (", ..." if names[15:] else "")
        fix = "correct the name or add the column"
        if source != "--columns" and set(wanted).isdisjoint(names):
            fix = "correct the name, or name the columns with --columns if there is no header"
        raise DpshiftError(
            f"{source} has no column {', '.join(map(repr, missing))} (it has: {found}); {fix}"
        )
    if repeated := [name for name in names if name and counts[name] > 1]:
        raise DpshiftError(f"{source} names two columns {repeated[0]!r}; rename one")


def _read_without_header(
    lines: Sequence[str], names: Sequence[str], dialect: Dialect
) -> tuple[str, list[Row]]:
    """Uses the only delimiter that fits every row: another row can rule it out, not replace it."""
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
    filled = [row for row in rows if row[1]]
    for rival in (reader for reader in readers if reader.delimiter != delimiter):
        # If it fails on a few lines only, other rows in their place could make it the delimiter.
        fitting = sum(rival.fits(rival.cells(line)) for line in lines)
        if rival.delimiter in dict(readings) or fitting > 0.9 * len(filled):
            raise DpshiftError(
                f"both {delimiter!r} and {rival.delimiter!r} could separate the cells; "
                "pass --delimiter"
            )
    if filled and list(map(fold, filled[0][1])) == list(names[: len(filled[0][1])]):
        rows = rows[rows.index(filled[0]) + 1 :]  # it has a header after all
    return delimiter, rows

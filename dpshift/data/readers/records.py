"""Splits lines of CSV into rows of cells.

`RowReader` is for files that people saved, and makes sure that a quote in one row never swallows
another. `ExportedCsv` streams a file that a program wrote.
"""

import array
import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.progress import ProgressLog
from dpshift.data.readers import files
from dpshift.data.readers.cells import fold
from dpshift.data.readers.text import decoded_lines, wide_encoding

DELIMITERS = "\t,;|"
QUOTINGS = ("auto", "standard", "none")
_BLOCK = 2**16

csv.field_size_limit(2**31 - 1)  # a clinical note can outgrow the default


def split(record: str, delimiter: str) -> list[str]:
    """Splits one record, which may span lines, into its cells."""
    if '"' not in record:
        return record.split(delimiter)
    return next(csv.reader([record], delimiter=delimiter, skipinitialspace=True))


def between_quotes(lines: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each run of lines that closes the quotes it opens."""
    start = quotes = 0
    for end, line in enumerate(lines, start=1):
        quotes += line.count('"')
        if quotes % 2 == 0 or end == len(lines):
            yield start, end
            start = end


def is_well_quoted(record: str, delimiter: str) -> bool:
    """Returns whether every quote is where RFC 4180 allows one, apart from padding."""
    return '"' not in record or bool(_record_pattern(delimiter).fullmatch(record))


@functools.cache
def _record_pattern(delimiter: str) -> re.Pattern[str]:
    between = re.escape(delimiter)
    cell = f'(?> *+"(?:[^"]++|"")*+" *+|[^"{between}]*+)'
    return re.compile(f"{cell}(?:{between}{cell})*+")


class SplitRows(NamedTuple):
    """A table's rows.

    Attributes:
      cells: (rows, columns) text.
      numbers: of each row's first line, from 1.
      blank: those of the lines that have no filled cell.
    """

    cells: np.ndarray
    numbers: np.ndarray
    blank: list[int]


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Splits the lines of a table whose header is known.

    Attributes:
      width: the number of cells up to the last named column. Each row needs that many.
      width_with_unnamed: the number of cells in the header. Any further cell must be blank.
      quoting: "standard" for RFC 4180, "none" if quotes are plain text, or "auto".
    """

    delimiter: str
    width: int
    width_with_unnamed: int
    quoting: str

    def rows(self, lines: Sequence[str], first_number: int) -> SplitRows:
        """Splits `lines` into rows. `first_number` is the first one's number in the file.

        Cells span lines only in a file that is well quoted throughout. Any other is read line by
        line. The two ways agree on a row of one line, and a file that may have a longer row is
        never read by line. So adding a row leaves the others as they were, or stops with an error.
        """
        has_quotes = self.quoting != "none" and any('"' in line for line in lines)

        def joined() -> Iterator[tuple[int, str]]:
            for start, end in between_quotes(lines if has_quotes else ()):
                yield first_number + start, "\n".join(lines[start:end])

        broken = next((n for n, text in joined() if not is_well_quoted(text, self.delimiter)), None)
        if broken and self.quoting == "standard":
            raise DpshiftError(f"line {broken} has a stray quote; double it and quote its cell")
        numbers, width = array.array("i"), self.width_with_unnamed
        blank: list[int] = []
        shared = functools.lru_cache(2**16)(str)  # so that equal cells share their memory

        @functools.lru_cache(2**10)
        def padded(record: str) -> list[str] | None:
            cells = self.cells(record)
            # In a table of one column, "" is how an empty cell is told from an empty line.
            if not any(map(str.strip, cells)) and (self.width > 1 or record.strip() != '""'):
                return []
            if not self.fits(cells):
                return None
            return [*map(shared, cells[:width]), *[""] * (width - len(cells))]

        def filled() -> Iterator[list[str]]:
            by_line = broken or not has_quotes
            for number, record in enumerate(lines, first_number) if by_line else joined():
                if (cells := padded(record)) is None:
                    raise DpshiftError(self._misfit(number, self.cells(record), broken))
                (numbers if cells else blank).append(number)
                yield cells

        cells = np.fromiter(itertools.chain.from_iterable(filled()), object).reshape(-1, width)
        if self.quoting == "auto" and has_quotes:
            self._check_long_rows(lines, first_number, read_by_line=broken is not None)
        return SplitRows(cells, np.asarray(numbers), blank)

    def cells(self, record: str) -> list[str]:
        """Splits one record. Quotes count as text if they are stray and spoil the row's length."""
        if self.quoting != "none":
            cells = split(record, self.delimiter)
            if self.fits(cells) or is_well_quoted(record, self.delimiter):
                return cells
        return record.split(self.delimiter)

    def fits(self, cells: list[str]) -> bool:
        """Returns whether a row has the right number of cells."""
        surplus = cells[self.width_with_unnamed :]
        return len(cells) >= self.width and not any(map(str.strip, surplus))

    def check_header(self, lines: Sequence[str], first_number: int) -> None:
        """Refuses a header of several lines that could also be a header and rows.

        A stray quote must not carry rows into a column's name, since names are published.
        """
        is_whole = [self.fits(self.cells(line)) for line in lines]
        if self.quoting == "auto" and is_whole[0] and any(is_whole[1:]) and self.width > 1:
            raise DpshiftError(
                f"lines {first_number} to {first_number + len(lines) - 1} are either a header with "
                "line breaks in a quoted name (pass --quoting standard) or a header and rows with "
                "stray quotes (pass --quoting none)"
            )

    def _check_long_rows(
        self, lines: Sequence[str], first_number: int, *, read_by_line: bool
    ) -> None:
        """Refuses lines that make one row together and also several rows apart."""
        unpaired = [index for index, line in enumerate(lines) if line.count('"') % 2]
        pairs = list(itertools.pairwise(unpaired))
        for first, last in pairs if read_by_line else pairs[::2]:
            part = lines[first : last + 1]
            record = "\n".join(part)
            if not (is_well_quoted(record, self.delimiter) and self.fits(self.cells(record))):
                continue
            apart = sum(self.fits(c) and any(map(str.strip, c)) for c in map(self.cells, part))
            if read_by_line or apart > 1:
                raise DpshiftError(
                    f"lines {first_number + first} to {first_number + last} are either one row "
                    "with line breaks in a quoted cell (pass --quoting standard) or rows with "
                    "stray quotes (pass --quoting none)"
                )

    def _misfit(self, number: int, cells: list[str], broken: int | None) -> str:
        fix = f"complete or remove the line, or quote cells that hold {self.delimiter!r}"
        if broken and broken <= number:
            fix = f"look for a stray quote from line {broken} on, or {fix}"
        return f"line {number} has {len(cells)} cells for {self.width} columns; {fix}"


class ExportedCsv:
    """Streams a CSV file that a program wrote, such as a database's table or a study's results.

    Iterating gives a tuple for each row that is not blank. The header must be the first line,
    quotes must follow RFC 4180, and each row must be as long as the header.

    Never read a release's rows this way. One stray quote can join the lines after it to its own
    row, so one person's row could remove others'. `RowReader` rules that out, but has to see the
    whole file first.

    Args:
      path: the file, which may be gzipped.
      *wanted: the columns to give, in this order, by their names in lower case.
      fix: the advice with which an error ends.

    Attributes:
      line: the number of the last line that was read.
    """

    def __init__(self, path: Path, *wanted: str, fix: str = "get the original file again") -> None:
        self.path, self._wanted, self._fix, self.line = path, wanted, fix, 0
        self._unended = 0  # characters that have been read since a row last ended

    def error(self, problem: str) -> DpshiftError:
        """Returns an error about the row that was read last."""
        return DpshiftError(f"{self.path}: line {self.line} {problem}; {self._fix}")

    def __iter__(self) -> Iterator[tuple[str, ...]]:
        progress = ProgressLog(f"reading {self.path}", self.path.stat().st_size)
        with self.path.open("rb") as raw:
            try:
                content = files.unpacked(raw)
                # Latin-1 keeps each byte as it is, and only finds the lines.
                wide = wide_encoding(content.peek(4))
                with io.TextIOWrapper(content, wide or "latin-1", newline="") as text:
                    lines = itertools.chain.from_iterable(self._blocks(text, bool(wide)))
                    for count, cells in enumerate(self._rows(lines)):
                        if count % 4096 == 0:
                            progress.show(raw.tell())
                        yield cells
            except (*files.GZIP_ERRORS, csv.Error, UnicodeError) as error:
                raise DpshiftError(
                    f"{self.path} is damaged after line {self.line} ({error}); {self._fix}"
                ) from error

    def _blocks(self, text: IO[str], is_decoded: bool) -> Iterator[Iterable[str]]:
        """Yields blocks of whole lines. Refuses a line or a quoted cell that does not end."""
        most = limits.LINE_BYTES.most
        while block := text.read(_BLOCK):
            rest = text.readline(most + 1)
            where = f"{self.path}: the row after line {self.line}"
            limits.LINE_BYTES.check(where, max(len(rest), self._unended), "has at least")
            self._unended += len(block) + len(rest)
            if is_decoded or (block + rest).isascii():
                yield io.StringIO(block + rest, "")
            else:
                yield (f"{line}\n" for line in decoded_lines((block + rest).encode("latin-1")))

    def _rows(self, lines: Iterator[str]) -> Iterator[tuple[str, ...]]:
        first = next(lines, "")
        delimiter = max(DELIMITERS, key=first.count)
        limits.COLUMNS.check(self.path, first.count(delimiter) + 1)
        header = [fold(name) for name in split(first.rstrip("\r\n"), delimiter)]
        if missing := [name for name in self._wanted if name not in header]:
            raise DpshiftError(
                f"{self.path}: its first line names no column {missing[0]!r}; {self._fix}"
            )
        positions = [header.index(name) for name in self._wanted]
        # A space that starts a cell is part of it, unless the header is padded too.
        is_padded = f"{delimiter} " in first
        rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_padded)
        for cells in rows:
            self.line, self._unended = rows.line_num + 1, 0
            if any(map(str.strip, cells)):
                if len(cells) != len(header):
                    raise self.error(f"has {len(cells)} cells for {len(header)} columns")
                yield tuple(map(cells.__getitem__, positions))

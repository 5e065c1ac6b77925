"""Lines to rows of cells, such that a quote in one row never swallows another row."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from dpshift.checks import DpshiftError

QUOTINGS = ("auto", "standard", "none")
Row = tuple[int, list[str]]  # the number of its first line, from 1, and its cells; none if blank

csv.field_size_limit(2**31 - 1)  # a clinical note can outgrow the default


def split(record: str, delimiter: str) -> list[str]:
    if '"' not in record:
        return record.split(delimiter)
    return next(csv.reader([record], delimiter=delimiter, skipinitialspace=True))


def between_quotes(lines: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The start and end of each run of lines that closes the quotes it opens."""
    start = quotes = 0
    for end, line in enumerate(lines, start=1):
        quotes += line.count('"')
        if quotes % 2 == 0 or end == len(lines):
            yield start, end
            start = end


def is_well_quoted(record: str, delimiter: str) -> bool:
    """Whether every quote is where RFC 4180 allows one, give or take padding."""
    return '"' not in record or bool(_record_pattern(delimiter).fullmatch(record))


@functools.cache
def _record_pattern(delimiter: str) -> re.Pattern[str]:
    between = re.escape(delimiter)
    cell = f'(?> *+"(?:[^"]++|"")*+" *+|[^"{between}]*+)'
    return re.compile(f"{cell}(?:{between}{cell})*+")


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Reads rows of `width` cells; further cells may only be blank, up to `width_with_unnamed`."""

    delimiter: str
    width: int
    width_with_unnamed: int
    quoting: str

    def rows(self, lines: Sequence[str], first_number: int) -> list[Row]:
        """Cells span lines only in a file that is well quoted throughout.

        Both ways of reading agree on a row of one line, and a file that may have a longer row is
        never read by line. So adding a row leaves the others as they were, or stops with an error.
        """
        spans = [] if self.quoting == "none" else list(between_quotes(lines))
        records = ["\n".join(lines[start:end]) for start, end in spans]
        broken = next(
            (
                first_number + start
                for (start, _), record in zip(spans, records, strict=True)
                if not is_well_quoted(record, self.delimiter)
            ),
            None,
        )
        if broken and self.quoting == "standard":
            raise DpshiftError(f"line {broken} has a stray quote; double it and quote its cell")
        if broken or self.quoting == "none":
            spans, records = [(start, start + 1) for start in range(len(lines))], list(lines)

        rows = []
        for (start, _), record in zip(spans, records, strict=True):
            number, cells = first_number + start, self.cells(record)
            # In a table of one column, "" is how an empty cell is told from an empty line.
            if not any(map(str.strip, cells)) and (self.width > 1 or record.strip() != '""'):
                cells = []
            elif not self.fits(cells):
                raise DpshiftError(self._misfit(number, cells, broken))
            rows.append((number, cells))
        if self.quoting == "auto":
            self._check_long_rows(lines, first_number, read_by_line=broken is not None)
        return rows

    def cells(self, record: str) -> list[str]:
        if self.quoting != "none":
            cells = split(record, self.delimiter)
            if self.fits(cells) or is_well_quoted(record, self.delimiter):
                return cells
        return record.split(self.delimiter)

    def fits(self, cells: list[str]) -> bool:
        surplus = cells[self.width_with_unnamed :]
        return len(cells) >= self.width and not any(map(str.strip, surplus))

    def check_header(self, lines: Sequence[str], first_number: int) -> None:
        """A stray quote must not carry rows into a column's name, since names are published."""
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

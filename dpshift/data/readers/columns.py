"""Finds the numbers and dates in a table's columns. Each distinct cell is read once, and alone."""

import dataclasses
import functools
import math
import re
from collections.abc import Collection, Iterable

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.readers import cells
from dpshift.data.readers.cells import distinct
from dpshift.data.readers.delimited import Table

_YEAR, _DIGIT = re.compile(r"\d{4}"), re.compile(r"\d")
_SERIALS = 0, 100_000  # days from 1900 to 2173
# The commonest cells: short numbers that have one reading.
_PLAIN = re.compile(r"-?(?![1-9]\d{0,2}\.\d{3}$)\d{1,30}(\.\d{1,30})?", re.ASCII)


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A column, stored as its distinct cells.

    Attributes:
      codes: the number of each row's distinct cell, which indexes the other fields.
      texts: each distinct cell, folded.
      numbers: its value, or NaN if it is no number or date.
      units: the word beside its number, such as `kg`, if it has one.
      dates: the cells whose number is a date's.
    """

    codes: np.ndarray
    texts: list[str]
    numbers: np.ndarray
    units: dict[int, str]
    dates: frozenset[int] = frozenset()

    @functools.cached_property
    def hours(self) -> np.ndarray:
        """Each distinct cell's time of day, or NaN if it is neither a date nor a time."""
        hours, dates = np.full(len(self.texts), math.nan), self.dates
        for cell, text in enumerate(self.texts):
            if cell in dates or ":" in text:
                hours[cell] = cells.hour_of_day(text, is_date=cell in dates)
        return hours

    @property
    def weekdays(self) -> np.ndarray:
        """Each distinct cell's day of the week from Monday as 0, or NaN if it is no date."""
        weekdays, dates = np.full(len(self.texts), math.nan), list(self.dates)
        weekdays[dates] = (self.numbers[dates] - 2) % 7  # day 0 was a Saturday
        return weekdays

    def with_serial_dates(self) -> "Column":
        """Returns a column of dates in which a spreadsheet's serial number is its date and time."""
        is_serial = (self.numbers > _SERIALS[0]) & (self.numbers < _SERIALS[1])
        is_serial[[*self.dates, *self.units]] = False
        if not len(serials := np.flatnonzero(is_serial).tolist()):
            return self
        texts, numbers = list(self.texts), self.numbers.copy()
        for cell in serials:
            numbers[cell], seconds = divmod(round(numbers[cell] * 86_400), 86_400)
            hour, minute = divmod(seconds // 60, 60)
            texts[cell] = f"{cells.date_text(numbers[cell])} {hour}:{minute:02}"
        return Column(self.codes, texts, numbers, self.units, self.dates.union(serials))

    def keeping(self, rows: np.ndarray) -> "Column":
        """Returns the column of some rows. It still lists the others' cells, which no row has."""
        return dataclasses.replace(self, codes=self.codes[rows])


def parse_columns(
    table: Table,
    names: Iterable[str],
    as_text: Collection[str],
    *,
    as_written: Collection[str] = (),
    in_utc: bool = False,
) -> list[Column]:
    """Parses some of a table's columns.

    Args:
      table: the cells.
      names: the columns to parse, in the order of the result.
      as_text: those that are not searched for numbers.
      as_written: those in which a number with a unit, or a date without a century, stays text.
      in_utc: whether a time with a zone is read in UTC, and not as its clock showed.
    """
    parser = _NumberParser(table)
    columns = []
    for name in names:
        codes, written = distinct(table.columns[name])
        texts = [cells.fold(cell) for cell in written]
        texts = list(map(cells.in_utc, texts)) if in_utc else texts
        numbers, units, dates = np.full(len(texts), math.nan), {}, []
        # Cells are numbered in order of appearance.
        highest = np.maximum.accumulate(codes[:0] if name in as_text else codes)
        searched = np.arange(highest.max(initial=-1) + 1, dtype=codes.dtype)
        for code, row in enumerate(np.searchsorted(highest, searched).tolist()):
            dates_before = parser.dates_read
            value = parser.value(text := texts[code], row, name)
            if math.isnan(value) and name not in as_written and _DIGIT.search(text):
                value, unit = parser.respelled(text, row, name)
                if unit and not math.isnan(value):
                    units[code] = unit
            numbers[code] = value
            if parser.dates_read > dates_before:
                dates.append(code)
        columns.append(Column(codes, texts, numbers, units, frozenset(dates)))
    parser.check_guesses()
    return columns


class _NumberParser:
    """Reads cells as numbers, and remembers which decimal marks and date orders it met.

    `check_guesses` refuses the file if they disagree. So other cells can get a guess refused, but
    never changed.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.dates_read = 0
        self._used: dict[str, tuple[int, str]] = {}
        self._guessed: dict[str, tuple[int, str]] = {}
        # By column and by decimal mark or order of dates: a row that has no other reading, and
        # one that a flag settled.
        self._certain: dict[tuple[str, str], int] = {}
        self._settled: dict[tuple[str, str], int] = {}

    def value(self, text: str, row: int, column: str) -> float:
        """Returns the cell's number or date, or NaN."""
        if plain := _PLAIN.fullmatch(text):
            if plain[1]:
                self._certain.setdefault((column, "point"), row)
                self._used.setdefault("point", (row, column))
            return float(text) + 0.0
        point = cells.number(text, "point")
        comma = cells.number(text, "comma") if "," in text or "." in text else point
        if point == comma:
            return point
        if math.isnan(point) and math.isnan(comma):
            return self._date(text, row, column) if _YEAR.search(text) else math.nan
        dialect = self._table.dialect
        if math.isnan(point) or math.isnan(comma):
            decimal = "comma" if math.isnan(point) else "point"
            self._certain.setdefault((column, decimal), row)
        elif dialect.decimal:
            decimal = dialect.decimal
            self._settled.setdefault((column, decimal), row)
        else:
            decimal = "comma" if "," in text and dialect.delimiter == ";" else "point"
            self._guessed.setdefault(decimal, (row, column))
        self._used.setdefault(decimal, (row, column))
        return point if decimal == "point" else comma

    def respelled(self, text: str, row: int, column: str) -> tuple[float, str]:
        """Returns the value and unit of a cell that `value` could not read."""
        if not (date := cells.with_century(text)):
            plain, unit = cells.quantity(text)
            return (math.nan if plain == text else self.value(plain, row, column)), unit
        if self._table.dialect.dates:
            return self._date(date, row, column), ""
        if all(math.isnan(cells.day_number(date, order)) for order in cells.DATE_ORDERS):
            return math.nan, ""
        raise DpshiftError(
            f"{self._table.place(row, column)} has a date with a two-digit year; save years with "
            "four digits, or pass --dates day_first or --dates month_first to read them as 1950 "
            "to 2049 (or, to train on it as a code, --categorical)"
        )

    def check_guesses(self) -> None:
        """Refuses a guess or a flag that another cell contradicts."""
        table = self._table
        for guess, other in (cells.DECIMALS, cells.DECIMALS[::-1]):
            if guess in self._guessed and other in self._used:
                row, column = self._used[other]
                raise DpshiftError(
                    f"{table.place(*self._guessed[guess])} can be read two ways, as "
                    f"{table.line(row)} suggests a decimal {other} in column {column!r}; "
                    "pass --decimal point or --decimal comma"
                )
        # Where semicolons separate cells, a point is as likely to group thousands.
        is_borne_out = any(way == "point" for _, way in self._certain)
        if table.dialect.delimiter == ";" and "point" in self._guessed and not is_borne_out:
            raise DpshiftError(
                f"{table.place(*self._guessed['point'])} can be read two ways; pass --decimal "
                "point, or --decimal comma if points group thousands"
            )
        for (column, way), row in self._settled.items():
            flag, ways = ("decimal", cells.DECIMALS)
            if way not in ways:
                flag, ways = ("dates", cells.DATE_ORDERS)
            other = ways[ways[0] == way]
            if (column, other) in self._certain:
                raise DpshiftError(
                    f"{table.place(self._certain[column, other], column)} needs --{flag} {other}, "
                    f"but {table.line(row)} would be read by --{flag} {way}; pass "
                    f"--{flag} {other}, or write the column one way"
                )

    def _date(self, text: str, row: int, column: str) -> float:
        days = {order: cells.day_number(text, order) for order in cells.DATE_ORDERS}
        possible = {order: day for order, day in days.items() if not math.isnan(day)}
        self.dates_read += bool(possible)
        if len(possible) == 1:
            self._certain.setdefault((column, min(possible)), row)
        if len(set(possible.values())) < 2:
            return next(iter(possible.values()), math.nan)
        if order := self._table.dialect.dates:
            self._settled.setdefault((column, order), row)
            return days[order]
        raise DpshiftError(
            f"{self._table.place(row, column)} can be two dates; pass --dates day_first or "
            "--dates month_first"
        )

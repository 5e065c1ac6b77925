"""A table's cells as text and numbers. Each distinct cell is read once, and on its own."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import cells, dates
from dpshift.data.delimited import Table

_YEAR = re.compile(r"\d{4}")


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """Row i holds distinct cell `codes[i]`. A cell that is no number or date has NaN."""

    codes: np.ndarray
    texts: list[str]
    numbers: np.ndarray


def distinct(column: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Each row's code, and the cell of each code."""
    # pandas.factorize compares C strings, so a NUL would merge one row's cell with another's.
    codes: dict[str, int] = {}
    return np.array([codes.setdefault(cell, len(codes)) for cell in column]), list(codes)


def parse_columns(table: Table, names: Iterable[str], as_text: Collection[str]) -> list[Column]:
    """Reads the named columns; those in `as_text` are not searched for numbers."""
    parser = _NumberParser(table)
    columns = []
    for name in names:
        codes, written = distinct(table.columns[name])
        texts = [cells.fold(cell) for cell in written]
        numbers = np.full(len(texts), math.nan)
        if name not in as_text:
            first_rows = np.unique(codes, return_index=True)[1].tolist()
            numbers[:] = [parser.value(*cell, name) for cell in zip(texts, first_rows, strict=True)]
        columns.append(Column(codes, texts, numbers))
    parser.check_guesses()
    return columns


class _NumberParser:
    """Other cells can get a guess at a decimal mark refused, but never changed."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._used: dict[str, tuple[int, str]] = {}
        self._guessed: dict[str, tuple[int, str]] = {}
        self._certain: set[str] = set()

    def value(self, text: str, row: int, column: str) -> float:
        point = cells.number(text, "point")
        comma = cells.number(text, "comma") if "," in text or "." in text else point
        if point == comma:
            return point
        if math.isnan(point) and math.isnan(comma):
            return self._date(text, row, column) if _YEAR.search(text) else math.nan
        dialect = self._table.dialect
        if math.isnan(point) or math.isnan(comma):
            decimal = "comma" if math.isnan(point) else "point"
            self._certain.add(decimal)
        elif dialect.decimal:
            decimal = dialect.decimal
        else:
            decimal = "comma" if "," in text and dialect.delimiter == ";" else "point"
            self._guessed.setdefault(decimal, (row, column))
        self._used.setdefault(decimal, (row, column))
        return point if decimal == "point" else comma

    def check_guesses(self) -> None:
        for guess, other in (cells.DECIMALS, cells.DECIMALS[::-1]):
            if guess in self._guessed and other in self._used:
                row, column = self._used[other]
                raise DpshiftError(
                    f"{self._table.place(*self._guessed[guess])}, which can be read two ways, as "
                    f"line {self._table.line_numbers[row]} suggests a decimal {other} in column "
                    f"{column!r}; pass --decimal point or --decimal comma"
                )
        # Where semicolons separate cells, a point is as likely to group thousands.
        is_doubtful = self._table.dialect.delimiter == ";" and "point" not in self._certain
        if is_doubtful and "point" in self._guessed:
            raise DpshiftError(
                f"{self._table.place(*self._guessed['point'])}, which can be read two ways; "
                "pass --decimal point, or --decimal comma if points group thousands"
            )

    def _date(self, text: str, row: int, column: str) -> float:
        days = {order: dates.day_number(text, order) for order in dates.DATE_ORDERS}
        possible = {day for day in days.values() if not math.isnan(day)}
        if len(possible) < 2:
            return possible.pop() if possible else math.nan
        if order := self._table.dialect.dates:
            return days[order]
        raise DpshiftError(
            f"{self._table.place(row, column)}, which can be two dates; "
            "pass --dates day_first or --dates month_first"
        )

"""Finds the rows of totals that a spreadsheet keeps below its data."""

import collections
import math
import re

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.readers.cells import DECIMALS, MISSING, fold, number
from dpshift.data.readers.delimited import Table

_CAPTION = re.compile(
    r"\s*(?:(?:grand |sub-?)?totals?|sum|summe|gesamt|average|mean)\s*:?\s*", re.IGNORECASE
)
_CAPTION_COLUMNS = 2


def total_rows(table: Table) -> list[int]:
    """Returns the rows of numbers with a caption such as `Total`, and a last row of sums."""
    columns, last = list(table.columns.values()), len(table.line_numbers) - 1
    found = {last} if _is_sum(columns) else set()
    for column in columns[:_CAPTION_COLUMNS]:
        captions = set(filter(_CAPTION.fullmatch, set(column)))
        captioned = [row for row, cell in enumerate(column) if cell in captions] if captions else []
        for row in captioned:
            filled = _filled(columns, row)
            words = sum(not any(map(str.isdigit, cell)) for cell in filled.values())
            # `Total` may also be a category, as of a hip replacement.
            stands_out = 0 < last == captioned[0] or len(filled) < 2 / 3 * len(columns)
            if words == 1 < len(filled) and stands_out:
                found.add(row)
    return sorted(found)


def refuse_totals(table: Table) -> None:
    """Refuses a table with a row of totals, which would be trained on as if it were data."""
    if rows := total_rows(table):
        raise DpshiftError(f"{table.path}: {table.line(rows[0])} holds totals, not data; remove it")


def _filled(columns: list[np.ndarray], row: int) -> dict[int, str]:
    cells = enumerate(fold(column[row]) for column in columns)
    return {position: cell for position, cell in cells if cell not in MISSING}


def _is_sum(columns: list[np.ndarray]) -> bool:
    """Whether the last row has gaps, and each of its numbers is the sum of several above it."""

    def adds_up(column: np.ndarray, decimal: str) -> bool:
        counts = collections.Counter(column[:-1])
        values = np.repeat([number(fold(cell), decimal) for cell in counts], [*counts.values()])
        parts, total = values[np.abs(values) > 0], number(fold(column[-1]), decimal)
        return len(parts) > 2 and math.isclose(sum(parts.tolist()), total, rel_tol=1e-6)

    filled = _filled(columns, -1)
    numeric = [
        columns[position]
        for position, cell in filled.items()
        if not all(math.isnan(number(cell, decimal)) for decimal in DECIMALS)
    ]
    is_bare = len(filled) < len(columns) and len(filled) - 1 <= len(numeric) > 0
    return (
        is_bare
        and len(columns[0]) > 1
        and all(any(adds_up(c, decimal) for decimal in DECIMALS) for c in numeric)
    )

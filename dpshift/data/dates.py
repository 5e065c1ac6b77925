"""A date in a cell, as the number of days that a spreadsheet stores for it."""

import datetime
import math
import re

DATE_ORDERS = ("day_first", "month_first")

_DAY_ZERO = datetime.date(1899, 12, 30)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?"
_DAY, _MONTH, _YEAR = r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", r"(?P<year>\d{4})"
_TIME = r"(?:[t ]\d\d?:\d\d[\d:.+\- ]*(?:z|utc|[ap]m)?)?"
_CERTAIN = (
    f"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    rf"{_DAY}\.{_MONTH}\.{_YEAR}",
    f"{_DAY}[ -]{_NAME}[ -]{_YEAR}",
    f"{_NAME} {_DAY},? {_YEAR}",
)
_PATTERNS = {
    order: [re.compile(form + _TIME, re.ASCII) for form in (*_CERTAIN, f"{start}[-/]{_YEAR}")]
    for order, start in zip(
        DATE_ORDERS, (f"{_DAY}[-/]{_MONTH}", f"{_MONTH}[-/]{_DAY}"), strict=True
    )
}

_SHORT_YEAR = re.compile(
    rf"(?P<start>\d\d?([-/])\d\d?\2|\d\d\.\d\d\.|{_DAY}[ -](?:{'|'.join(_MONTHS)})[a-z]*\.?[ -]"
    rf"|{_NAME} \d\d?,? )(?P<year>\d\d)(?P<time>{_TIME})",
    re.ASCII,
)
_FIRST_OF_1900S = 50  # as Windows has it


def with_century(folded: str) -> str | None:
    """A cell like `8/14/13` as `8/14/2013`; None for any other."""
    if not (match := _SHORT_YEAR.fullmatch(folded)):
        return None
    century = 20 if int(match["year"]) < _FIRST_OF_1900S else 19
    return f"{match['start']}{century}{match['year']}{match['time']}"


def day_number(folded: str, order: str) -> float:
    """NaN if the cell is no date in that order. The time of day is dropped."""
    match = next(filter(None, (pattern.fullmatch(folded) for pattern in _PATTERNS[order])), None)
    if not match:
        return math.nan
    month = int(match["month"]) if match["month"].isdigit() else _MONTHS.index(match["month"]) + 1
    try:
        return (datetime.date(int(match["year"]), month, int(match["day"])) - _DAY_ZERO).days
    except ValueError:
        return math.nan

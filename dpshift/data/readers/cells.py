"""Reads one cell as text, a number or a date, however it is spelled.

Each function looks at that cell alone. Most take it `folded`, as `fold` returns it.
"""

import datetime
import math
import re
import unicodedata

import numpy as np

DECIMALS = ("point", "comma")
MISSING = frozenset(
    {"", "?", "-", "--", ".", "na", "n/a", "n.a.", "<na>", "nan", "nat", "null", "\\n"}
    | {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}
)

# What word processors put in place of quotes and hyphens, and characters that cannot be seen.
_PLAIN = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2010\u2013\u2014\u2212", "''\"\"----", "\0\u00ad\u200b\ufeff"
)


def fold(text: str) -> str:
    """Removes differences of case, padding and typography. Model files depend on the result."""
    if not text.isascii() or "\0" in text:
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN)
    return " ".join(text.casefold().split())


# Unicode's block of currency signs, and the older ones; letters may come first, as in R$.
_CURRENCY = "[a-z]{0,3}[$¢£¥\u058f\u060b\u09f3\u0e3f\u17db\u20a0-\u20cf]"


def _number_pattern(point: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+(?:[{point}]\d+)?"
    plain = rf"(?:\d++[{point}]?\d*+|[{point}]\d++)(?:e[+-]?\d++)?"
    return re.compile(
        rf"(?P<bracket>\()?(?P<sign>[+-])?(?:{_CURRENCY} ?)?(?P<digits>{grouped}|{plain})"
        rf"(?: ?(?P<suffix>%|{_CURRENCY}))?(?P<minus>-)?(?(bracket)\))",
        re.ASCII,
    )


_NUMBERS = {
    "point": (_number_pattern(".", ","), str.maketrans("", "", ", '")),
    "comma": (_number_pattern(",", "."), str.maketrans(",", ".", ". '")),
}


def number(folded: str, decimal: str) -> float:
    """Reads a number with the given decimal mark. Returns NaN if the cell is no finite number."""
    pattern, to_python = _NUMBERS[decimal]
    if not (match := pattern.fullmatch(folded)):
        return math.nan
    value = float(match["digits"].translate(to_python))
    if match["suffix"] == "%":
        value /= 100
    if match["bracket"] or match["minus"] or match["sign"] == "-":
        value = 0.0 - value  # never -0.0, which would be another category than 0.0
    return value if math.isfinite(value) else math.nan


_CODES = "usd|eur|gbp|jpy|cny|chf|cad|aud|nzd|inr|brl|mxn|sek|nok|dkk|pln|zar|kr|rs"
_SHORT_UNITS = "[kmµμ]?g|lbs?|oz|[kcm]?m|ft|mi|[md]?l|m?s|sec|min|h|hrs?|yrs?|°[cf]?|[kmg]b"
_RESPELLINGS = [
    (re.compile(pattern, re.ASCII), plain)
    for pattern, plain in (
        (r"""(?:'|="(?=.*"$))([^"]*)"?""", r"\1"),  # how spreadsheets mark a number as text
        (rf"({_CODES})\.? ?([-+(]?\d.*)", r"\2 \1"),
        (rf"({_CURRENCY}) ?([-+(]) ?(.*)", r"\2\1\3"),
        (r"([-+]) (.*)", r"\1\2"),
        (r"(\D*\d\d?),(\d\d),(\d{3}(?:\.\d+)?)", r"\1\2\3"),  # India's lakhs
        (r"(\D*\d\d?),(\d\d),(\d\d),(\d{3}(?:\.\d+)?)", r"\1\2\3\4"),
    )
]
_WITH_UNIT = re.compile(
    rf"(.*[\d)])(?: ((?:[^\W\d]|°)[^\d ]{{0,11}}[23]?)|({_SHORT_UNITS}|{_CODES}))"
)
_LONGEST_QUANTITY = 48


def quantity(folded: str) -> tuple[str, str]:
    """Respells a cell for `number`, and splits off its unit.

    `$-5` becomes `-$5` with no unit, and `12 kg` becomes `12` with the unit `kg`.
    """
    if len(folded) > _LONGEST_QUANTITY:
        return folded, ""
    for pattern, plain in _RESPELLINGS:
        if match := pattern.fullmatch(folded):
            folded = match.expand(plain)
    match = _WITH_UNIT.fullmatch(folded)
    return (match[1], match[2] or match[3]) if match else (folded, "")


def number_text(value: float) -> str:
    """Spells a number in the shortest way that reads back exactly, so 7.0 is `7`."""
    return repr(float(value) + 0.0).removesuffix(".0")


def identity(text: str) -> str:
    """Returns one key for all spellings of a label or id, such as `1`, `+1`, `01` and `1.0`."""
    folded = fold(text)
    # No floats here: they would merge long ids.
    whole = re.fullmatch(r"(?:\+|(-))?(\d++)(?:[.,]0{1,2})?", folded)
    return f"{whole[1] or ''}{whole[2].lstrip('0') or '0'}" if whole else folded


def distinct(column: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Numbers the distinct cells in order of appearance. Returns each row's, and the cells."""
    # pandas.factorize compares C strings, so a NUL would merge one row's cell with another's.
    codes: dict[str, int] = {}
    numbers = (codes.setdefault(cell, len(codes)) for cell in column)
    return np.fromiter(numbers, np.int32, len(column)), list(codes)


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
    """Respells a date such as `8/14/13` as `8/14/2013`. Returns None for any other cell."""
    if not (match := _SHORT_YEAR.fullmatch(folded)):
        return None
    century = 20 if int(match["year"]) < _FIRST_OF_1900S else 19
    return f"{match['start']}{century}{match['year']}{match['time']}"


def day_number(folded: str, order: str) -> float:
    """Reads a date as the number of days that a spreadsheet stores for it.

    Returns NaN if the cell is no date in that `order`. The time of day is dropped.
    """
    match = next(filter(None, (pattern.fullmatch(folded) for pattern in _PATTERNS[order])), None)
    if not match:
        return math.nan
    month = int(match["month"]) if match["month"].isdigit() else _MONTHS.index(match["month"]) + 1
    try:
        return (datetime.date(int(match["year"]), month, int(match["day"])) - _DAY_ZERO).days
    except ValueError:
        return math.nan


def date_text(day: float) -> str:
    """Spells a `day_number` as in ISO 8601."""
    return str(np.datetime64(_DAY_ZERO) + np.timedelta64(round(day), "D"))


# With a space and no seconds, as in 09:00-11:00, the end is more likely a second time.
_ZONED = re.compile(
    r"(\d{4}-\d\d-\d\d(?:t\d\d:\d\d| \d\d:\d\d:)[\d:.]*) ?(?:z|utc|([+-]\d\d(?::?\d\d)?))", re.ASCII
)


def in_utc(folded: str) -> str:
    """Respells a time that has a zone as that instant in UTC. Any other cell stays as it is.

    A DataFrame has one zone for a whole column, which one row can change.
    """
    if not (match := _ZONED.fullmatch(folded)):
        return folded
    try:
        time = datetime.datetime.fromisoformat(match[1] + (match[2] or "Z"))
        return time.astimezone(datetime.UTC).replace(tzinfo=None).isoformat(" ")
    except (ValueError, OverflowError):
        return folded


_CLOCK = re.compile(
    r"(?:^|[t ])(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::[\d.]++)? ?(?P<half>[ap]m)?"
    r"[\d:+\- ]{0,8}(?:z|utc)?$",
    re.ASCII,
)


def hour_of_day(folded: str, *, is_date: bool) -> float:
    """Reads the time of a date, or a time alone such as `2:30 pm`, in hours as the clock showed.

    A date without a time is at 0, as in a spreadsheet. Any other cell gives NaN.
    """
    match = _CLOCK.search(folded) if is_date else _CLOCK.fullmatch(folded)
    if not match or (hour := int(match["hour"])) > 23:
        return 0.0 if is_date else math.nan
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    return hour + int(match["minute"]) / 60

"""Writes typed cells as text, so that a DataFrame or a workbook is read as its CSV file would be.

A cell's text follows from its value alone. Its column's type does not count, since one row can
change that, and neither do a column's listed categories, which come from the rows.
"""

import datetime
import decimal
import functools
import math
import numbers
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from dpshift.data.readers.cells import number_text

_TWO_READINGS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def cell_text(value: Any) -> str:
    """Returns a value as text: `7` for 7 and 7.0, a date as in ISO 8601, and nothing for a gap."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return "" if math.isnan(value) else number_text(value)
    if isinstance(value, int):
        return str(value)
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return cell_text((pd.Timestamp if value.dtype.kind == "M" else pd.Timedelta)(value))
    if isinstance(value, numbers.Integral):
        return str(int(value))
    if isinstance(value, numbers.Real | decimal.Decimal):
        is_whole = math.isfinite(number := float(value)) and number.is_integer()
        return str(math.floor(value)) if is_whole else cell_text(number)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return cell_text(value / datetime.timedelta(days=1))  # as a spreadsheet stores it
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def cell_writer(decimal_mark: str | None) -> Callable[[Any], str]:
    """Returns `cell_text` for a table whose text cells have this decimal mark."""

    def beside_commas(value: Any) -> str:
        text = cell_text(value)  # 1.234 would be read as 1234, and 1.2340 is not
        return text + "0" * (not isinstance(value, str) and bool(_TWO_READINGS.fullmatch(text)))

    return beside_commas if decimal_mark == "comma" else cell_text


def is_frame(source: Any) -> bool:
    """Returns whether this is a pandas or Polars DataFrame, or an Arrow table."""
    return hasattr(source, "columns") and len(getattr(source, "shape", ())) == 2


def column_names(frame: Any) -> list[Any]:
    """Returns the labels of a frame's columns, which in pandas need not be text."""
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


def text_columns(frame: Any, decimal_mark: str | None) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each column's name, and its cells as text. A pandas index is left out."""
    if isinstance(frame, pd.DataFrame):
        columns = (column.tolist() for _, column in frame.items())
    elif hasattr(type(frame), "column_names"):
        columns = (column.to_pylist() for column in frame.columns)
    else:
        columns = (column.to_list() for column in frame.iter_columns())
    shared, write = functools.lru_cache(2**16)(str), cell_writer(decimal_mark)
    for name, values in zip(column_names(frame), columns, strict=True):
        yield cell_text(name), np.fromiter(map(shared, map(write, values)), object, len(values))

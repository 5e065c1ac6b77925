"""A study's column of labels, groups or domains, with each value's spellings merged."""

import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.readers.cells import MISSING, distinct, identity

BLANK = "missing"


def in_order(key: str) -> tuple[float, list[str | int]]:
    """A sort key that puts numbers first, by value, and then text, with p2 before p10."""
    number = float(key) if re.fullmatch(r"-?\d{1,30}(\.\d+)?", key) else np.inf
    parts = re.split(r"(\d{1,30})", key)
    return number, [int(part) if place % 2 else part for place, part in enumerate(parts)]


def likeness(cell: str) -> str:
    """Returns what the spellings of one category share: `identity`, without a final dot."""
    key = identity(cell)
    return key if key in MISSING else identity(key.removesuffix("."))


def _tidy(cell: str) -> str:
    return " ".join(cell.split()) or BLANK


def listing(names: Sequence[str]) -> str:
    """Joins the first few names for a message."""
    return ", ".join(name[:30] for name in names[:12]) + (", ..." if names[12:] else "")


class Categories:
    """Numbers the distinct values of a column, in sorted order.

    Not for a release: the categories come from the rows, and messages quote cells.

    Args:
      cells: each row's value as text.
      place: from a row's number to the start of a message about its cell.
      key: from a cell to what the spellings of its category share.

    Attributes:
      codes: each row's category.
      keys: each category's key.
      names: each category's first spelling.
    """

    def __init__(
        self,
        cells: Sequence[str] | np.ndarray,
        place: Callable[[int], str],
        key: Callable[[str], str] = likeness,
    ) -> None:
        self.place = place
        self._spelled, written = distinct(np.asarray(cells, object))
        self._spellings, keys = [_tidy(cell) for cell in written], [key(cell) for cell in written]
        self.keys = sorted(set(keys), key=in_order)
        codes = {key: code for code, key in enumerate(self.keys)}
        self._spelling_codes = np.array([codes[key] for key in keys])
        self.codes = self._spelling_codes[self._spelled]
        firsts = np.unique(self._spelling_codes, return_index=True)[1]
        self.names = [self._spellings[first] for first in firsts]

    @property
    def counts(self) -> np.ndarray:
        """The number of rows in each category."""
        return np.bincount(self.codes, minlength=len(self.keys))

    def place_of(self, code: int) -> str:
        """Returns the start of a message about the first row of a category."""
        return self.place(int((self.codes == code).argmax()))

    def refuse_missing(self, what: str, fix: str = "fill it in or remove the row") -> None:
        """Refuses a missing value. `what` is what the column holds, such as "class"."""
        for code, key in enumerate(self.keys):
            if key in MISSING:
                raise DpshiftError(f"{self.place_of(code)}, so its {what} is unknown; {fix}")

    def point_out_merges(self, fix: str) -> None:
        """Warns of the first two spellings that are read as one category."""
        for number, (spelling, code) in enumerate(
            zip(self._spellings, self._spelling_codes, strict=True)
        ):
            if spelling != self.names[code]:
                where = self.place(int((self._spelled == number).argmax()))
                warnings.warn(
                    f"{where}, which is read as {self.names[code]!r}; if they differ, {fix}",
                    stacklevel=2,
                )
                return

    def chosen(self, entries: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """Matches the rows to the categories that a user has listed.

        A cell goes to the entry with its exact spelling, or else to the first that is like it.

        Args:
          entries: each is a value, or `name: this|that` to merge values under a new name.

        Returns:
          The number of each row's entry, or -1 for none, and the entries' names.
        """
        exact: dict[str, int] = {}
        names, found = [], {likeness(spelling) for spelling in self._spellings}
        for number, entry in enumerate(entries):
            name, values = entry, [entry]
            if likeness(entry) not in found:
                name, _, listed = entry.partition(": ")
                values = (listed or name).split("|")
            absent = [value for value in values if likeness(_tidy(value)) not in found]
            if absent == values:
                raise DpshiftError(f"no row has {entry!r}; choose from {listing(self.names)}")
            if absent:
                warnings.warn(f"no row has the {absent[0]!r} of {entry!r}", stacklevel=2)
            for value in map(_tidy, values):
                if exact.setdefault(value, number) != number:
                    raise DpshiftError(f"{entry!r} repeats {value!r}; list it once")
            names.append(name)
        alike = {likeness(value): number for value, number in reversed(exact.items())}
        numbers = [exact.get(s, alike.get(likeness(s), -1)) for s in self._spellings]
        return np.array(numbers)[self._spelled], names

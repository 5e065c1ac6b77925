"""A column of labels, groups, domains or ids, whatever their spelling."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.cells import MISSING, identity
from dpshift.data.columns import distinct

UNKNOWN = "missing"


def _in_order(key: str) -> tuple[float, list[str | int]]:
    """Numbers by value, then text with 2 before 10."""
    number = float(key) if re.fullmatch(r"-?\d{1,30}(\.\d+)?", key) else np.inf
    parts = re.split(r"(\d{1,30})", key)
    return number, [int(part) if place % 2 else part for place, part in enumerate(parts)]


def _key(cell: str) -> str:
    return "" if (key := identity(cell)) in MISSING else key


def listing(names: Sequence[str]) -> str:
    return ", ".join(name[:30] for name in names[:12]) + (", ..." if names[12:] else "")


@dataclasses.dataclass(frozen=True, eq=False)
class Categories:
    """Row i is in category `codes[i]`.

    Attributes:
      keys: what all spellings of a category share; empty for missing cells.
      names: the first spelling of each.
      place: points an error message at a row's cell.
    """

    codes: np.ndarray
    keys: list[str]
    names: list[str]
    place: Callable[[int], str]

    @classmethod
    def of(
        cls, cells: Iterable[str], place: Callable[[int], str], key: Callable[[str], str] = _key
    ) -> Self:
        codes, written = distinct(np.asarray(cells, object))
        keys = [key(cell) for cell in written]
        names = dict(zip(keys[::-1], written[::-1], strict=True))
        order = {key: number for number, key in enumerate(sorted(names, key=_in_order))}
        shown = [" ".join(names[key].split()) if key else UNKNOWN for key in order]
        return cls(np.array([order[key] for key in keys])[codes], list(order), shown, place)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.codes, minlength=len(self.keys))

    def place_of(self, code: int) -> str:
        return self.place(int((self.codes == code).argmax()))

    def refuse_missing(self, what: str) -> None:
        if "" in self.keys:
            where = self.place_of(self.keys.index(""))
            raise DpshiftError(f"{where}, so its {what} is unknown; fill it in or remove the row")

    def chosen(self, entries: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """Each row's entry, or -1, and the entries' names. One may read `name: this|that`."""
        numbers, names = np.full(len(self.keys), -1), []
        for number, entry in enumerate(entries):
            name, values = entry, [entry]
            if self._code(entry) is None:
                name, _, listed = entry.partition(": ")
                values = (listed or name).split("|")
            for code in {self._code(value) for value in values} - {None}:
                if numbers[code] >= 0:
                    raise DpshiftError(f"{entry!r} repeats {self.names[code]!r}; list it once")  # type: ignore[index]
                numbers[code] = number
            if number not in numbers:
                raise DpshiftError(f"no row has {entry!r}; choose from {listing(self.names)}")
            names.append(name)
        return numbers[self.codes], names

    def _code(self, value: str) -> int | None:
        if value in self.names:
            return self.names.index(value)
        return self.keys.index(_key(value)) if _key(value) in self.keys else None

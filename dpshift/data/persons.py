"""Whose each row is: the one rule by which every command and function reads person ids."""

import hashlib
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dpshift.checks import DpshiftError
from dpshift.data.categories import in_order, likeness
from dpshift.data.readers.cells import MISSING, distinct

_ROUNDED = re.compile(r"\d[.,]\d+e\+\d+")  # what a spreadsheet leaves of a long id


def person_numbers(ids: Any, name: str, where: Callable[[int], str] | None = None) -> np.ndarray:
    """Numbers the persons from 0, in the order of their ids, and returns each row's number.

    Padding is ignored. Doubtful ids are refused, since splitting one person or merging two would
    break the guarantee. No message quotes an id.

    Args:
      ids: one for each row, all text or all numbers.
      name: what the user calls them, such as "units".
      where: says where a row's id stands, such as "a.csv: line 3, column 'patient'".
    """
    if np.ndim(ids) != 1 or len(ids) == 0:
        raise DpshiftError(f"{name} must be a list with the id of each row's person")
    place = where or (lambda row: f"row {row} of {name}")
    # As objects, or one float among long ids would round them all.
    ids = np.asarray(ids, object if isinstance(ids, list | tuple) else None)
    _refuse_missing(pd.isna(ids), place)
    if ids.dtype.kind in "iubf":
        return np.unique(ids, return_inverse=True)[1].astype(np.int32)
    codes, written = distinct(ids)
    kinds = {_kind(person) for person in written}
    if len(kinds) > 1:
        raise DpshiftError(f'{name} mixes text and numbers, as in 7 and "7"; convert to one type')
    if kinds == {str}:
        written = [_as_text(person) for person in written]
        _refuse_doubtful(written, codes, place)
    ranks = {person: rank for rank, person in enumerate(sorted(set(written)))}
    return np.array([ranks[person] for person in written], np.int32)[codes]


class Persons(NamedTuple):
    """The persons of a study's rows.

    Attributes:
      codes: each row's person, numbered from 0.
      place: says where a row's id stands, for a message.
    """

    codes: np.ndarray
    place: Callable[[int], str]

    @classmethod
    def of(
        cls, ids: np.ndarray, name: str, place: Callable[[int], str], key: Callable[[str], str]
    ) -> Self:
        """Numbers the persons by `key` of their ids, with p2 before p10.

        The random splits follow these numbers, so stored studies depend on that order.
        """
        found = person_numbers(ids, name, place)
        keys = [in_order(key(ids[row])) for row in np.unique(found, return_index=True)[1]]
        return cls(np.argsort(sorted(range(len(keys)), key=keys.__getitem__))[found], place)


def lasting_numbers(ids: Any, name: str) -> np.ndarray:
    """Gives each id a number that is the same in any list, so that splits can be compared."""

    def lasting(person: Any) -> int:
        if isinstance(person, numbers.Real) and abs(float(person)) < 2**53 and person % 1 == 0:
            return int(float(person))
        digest = hashlib.blake2b(likeness(_as_text(person)).encode(errors="replace"), digest_size=8)
        return int.from_bytes(digest.digest(), signed=True)

    found = person_numbers(ids, name)
    firsts = np.asarray(ids, object)[np.unique(found, return_index=True)[1]]
    return np.array([lasting(person) for person in firsts], np.int64)[found]


def _as_text(person: Any) -> str:
    """Returns an id as text. Bytes are read as Latin-1, which keeps different ones apart."""
    return (person.decode("latin-1") if isinstance(person, bytes) else str(person)).strip()


def _kind(person: Any) -> type:
    if isinstance(person, str | bytes):
        return str
    return numbers.Number if isinstance(person, numbers.Number) else type(person)


def _refuse_missing(is_missing: np.ndarray, place: Callable[[int], str]) -> None:
    if is_missing.any():
        raise DpshiftError(
            f"the id is missing at {place(int(is_missing.argmax()))}, so the row's person is "
            "unknown; fill in the id or remove the row"
        )


def _refuse_doubtful(written: list[str], codes: np.ndarray, place: Callable[[int], str]) -> None:
    keys = [likeness(person) for person in written]
    _refuse_missing(np.array([key in MISSING for key in keys])[codes], place)
    first: dict[str, int] = {}
    for code, key in enumerate(keys):
        if _ROUNDED.fullmatch(key):
            raise DpshiftError(
                f"the id at {place(int((codes == code).argmax()))} was rounded, as a spreadsheet "
                "does in 1.23E+15; export the ids again as text"
            )
        if written[other := first.setdefault(key, code)] != written[code]:
            one, two = (place(int((codes == c).argmax())) for c in (other, code))
            raise DpshiftError(
                f"the ids at {one} and at {two} differ only in case or spelling, as P7 and p7 or 7 "
                "and 007 do; spell one person's id one way, or number the persons"
            )

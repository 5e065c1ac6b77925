"""Whose each row is: the one rule by which every command and function reads person ids."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from dpshift.checks import DpshiftError
from dpshift.data.cells import MISSING, identity
from dpshift.data.columns import distinct


def person_numbers(ids: Any, name: str, where: Callable[[int], str] | None = None) -> np.ndarray:
    """Each row's person, numbered from 0 in the order of the ids.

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
        written = [(p.decode("latin-1") if isinstance(p, bytes) else p).strip() for p in written]
        _refuse_doubtful(written, codes, place)
    ranks = {person: rank for rank, person in enumerate(sorted(set(written)))}
    return np.array([ranks[person] for person in written], np.int32)[codes]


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
    keys = [identity(person) for person in written]
    _refuse_missing(np.array([key in MISSING for key in keys])[codes], place)
    first: dict[str, int] = {}
    for code, key in enumerate(keys):
        if written[other := first.setdefault(key, code)] != written[code]:
            one, two = (place(int((codes == c).argmax())) for c in (other, code))
            raise DpshiftError(
                f"the ids at {one} and at {two} differ only in case or spelling, as P7 and p7 or 7 "
                "and 007 do; spell one person's id one way, or number the persons"
            )

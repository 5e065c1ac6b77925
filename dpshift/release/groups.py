"""The groups that a release balances. The user declares them, since the rows must not."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.plan import MOST_GROUPS

BALANCE_BY = ("groups", "classes", "both")


class Groups(NamedTuple):
    """The public name of every group, empty ones too, and each row's index among them."""

    names: tuple[str, ...]
    numbers: np.ndarray


def checked_groups(
    values: Any, names: Any, balance_by: str | None, y: np.ndarray, classes: Sequence[Any] | None
) -> Groups | None:
    """Checks `groups` (here `values`), `group_names` and `balance_by` of `release_model`.

    `y` holds each row's index in `classes`. The result is None if nothing is to be balanced.
    """
    if (values is None) != (names is None):
        raise DpshiftError(
            "groups and group_names go together; give each row's group and the list of all that "
            "can occur, or neither"
        )
    if balance_by is None and values is None:
        return None
    by, ways = checks.one_of("balance_by", balance_by or "groups", BALANCE_BY), []
    if (by == "classes") != (values is None):
        raise DpshiftError(
            f"balance_by is {by!r}, so "
            + ("give groups and group_names" if values is None else "leave groups out")
        )
    if by != "groups":
        if classes is None:
            raise DpshiftError("a model with its own loss has no classes to balance; give classes")
        ways.append(Groups(tuple(map(str, classes)), y))
    if by != "classes":
        ways.append(_declared(values, names, len(y)))
    sizes = [len(way.names) for way in ways]
    if np.prod(sizes) > MOST_GROUPS:
        raise DpshiftError(f"that is {np.prod(sizes):,} groups; merge them into {MOST_GROUPS:,}")
    crossed = tuple(map(", ".join, itertools.product(*(way.names for way in ways))))
    return Groups(crossed, np.ravel_multi_index([way.numbers for way in ways], sizes))


def _declared(values: Any, names: Any, rows: int) -> Groups:
    is_list = np.iterable(names) and not isinstance(names, str | set)
    listed = [n.item() if isinstance(n, np.generic) else n for n in names] if is_list else []
    are_plain = all(isinstance(name, str | int | float) for name in listed)
    if not (are_plain and 2 <= len(set(listed)) == len(listed)):
        raise DpshiftError('group_names must list two or more different names, as in ["a", "b"]')
    if np.shape(values) != (rows,):
        raise DpshiftError(f"groups has shape {np.shape(values)}; give one for each of {rows} rows")
    known = {name: number for number, name in enumerate(listed)}
    index = np.array([known.get(value, -1) for value in np.asarray(values, object).tolist()])
    if (index < 0).any():
        raise DpshiftError(
            f"the group of row {index.argmin()} is not among group_names; correct or remove the "
            "row, or add the group"
        )
    return Groups(tuple(map(str, listed)), index)

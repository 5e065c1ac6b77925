"""What every study's section is made of: its tables, and the words beside an epsilon."""

import math
from typing import NamedTuple

import pandas as pd

from dpshift import formats
from dpshift.report import tables

_NOT_COVERED = (
    "These runs are seeded, so epsilon is that of the same run with a secret key. It does not "
    "cover validation rows, tuning, the preparation of inputs and labels, or these scores."
)
_WEAK = f"Weak: an epsilon of {formats.WEAK_EPSILON} or more promises almost no privacy."


class Table(NamedTuple):
    caption: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    notes: tuple[str, ...] = ()
    is_detail: bool = False


# A summary short enough for a terminal, images by their alt text, and further tables.
Parts = tuple[Table, dict[str, str], list[Table]]


def epsilon_text(epsilon: float) -> str:
    if math.isinf(epsilon):
        return "inf (not private)"
    return formats.upper_bound(epsilon) + (" (weak)" if epsilon >= formats.WEAK_EPSILON else "")


def terms(table: pd.DataFrame, subject: str, with_tv: bool = True) -> tuple[str, ...]:
    """What every epsilon of these rows shares."""
    private = table[table.epsilon < math.inf]
    if private.empty:
        return ()
    first, accountants = private.iloc[0], ", ".join(sorted(private.accountant.unique()))
    terms = (
        f"Epsilon is for one {subject}, at delta = {first.delta:g} (unit: {first.unit}; "
        f"neighbours: {first.relation}; accountant: {accountants})."
    )
    terms += " TV is replace-one total variation." if with_tv else ""
    is_weak = private.epsilon.max() >= formats.WEAK_EPSILON
    return (terms, _NOT_COVERED, _WEAK) if is_weak else (terms, _NOT_COVERED)


def privacy_cells(runs: pd.DataFrame) -> tuple[str, str]:
    weakest = tables.weakest_guarantee(runs)
    return epsilon_text(weakest.epsilon), formats.upper_bound(weakest.tv_replace_one, 3)

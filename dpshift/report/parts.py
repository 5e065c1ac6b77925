"""What every study's section is made of: its tables, and the words beside an epsilon."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from dpshift import formats
from dpshift.report.figures import Plot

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


class Parts(NamedTuple):
    """A summary short enough for a terminal, figures by their captions, and further tables."""

    summary: Table
    figures: dict[str, Plot]
    tables: list[Table]
    findings: Sequence[str] = ()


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
    """The largest epsilon and TV of any of them."""
    return epsilon_text(runs.epsilon.max()), formats.upper_bound(runs.tv_replace_one.max(), 3)

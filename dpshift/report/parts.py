"""What a study's section is made of, and the wording that stands beside every epsilon."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from dpshift.privacy import guarantee
from dpshift.report.figures import Plot
from dpshift.studies.imported import STATED

_NOT_COVERED = (
    "These runs are seeded, so epsilon is that of the same run with a secret key. It does not "
    "cover validation rows, tuning, the preparation of inputs and labels, or these scores."
)
_NOT_COVERED_BY_A_SEARCH = (
    "These runs are seeded, so epsilon is that of the same search with a secret key. It does not "
    "cover the other methods and levels, the preparation of inputs and labels, or these scores."
)
_WHOLE_SEARCH = (
    "Quote the whole search: it covers one seed's trials, their noisy scores on the validation "
    "rows, and the choice of the winner. This run's epsilon and TV would hold only if nothing else "
    "had been tried."
)
_WEAK = f"Weak: an epsilon of {guarantee.WEAK_EPSILON} or more promises almost no privacy."


class ReportTable(NamedTuple):
    """A table of text. The page folds it away until it is clicked if it `is_detail`."""

    caption: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]
    notes: tuple[str, ...] = ()
    is_detail: bool = False


class Conclusion(NamedTuple):
    """A primary verdict in words: a sentence with the answer, and what a reader should know too."""

    answer: str
    context: str = ""

    def __str__(self) -> str:
        return f"{self.answer} {self.context}".strip()


class Exhibits(NamedTuple):
    """Figures by their captions, and tables."""

    figures: dict[str, Plot]
    tables: list[ReportTable]


class Parts(NamedTuple):
    """What each kind of study gives its section.

    Attributes:
      summary: a table that is short enough for a terminal.
      body: the section's figures and further tables.
      findings: the primary verdicts, one for each method.
      headline: the figures that stand beside them, on the page's first screen.
      paper: what repeats the source paper, for a section of its own.
    """

    summary: ReportTable
    body: Exhibits
    findings: Sequence[Conclusion] = ()
    headline: Exhibits = Exhibits({}, [])
    paper: Exhibits = Exhibits({}, [])


def epsilon_text(epsilon: float) -> str:
    """An epsilon rounded up, and marked if it is weak or infinite."""
    if math.isinf(epsilon):
        return "inf (not private)"
    return guarantee.rounded_up(epsilon) + (" (weak)" if epsilon >= guarantee.WEAK_EPSILON else "")


def terms(table: pd.DataFrame, subject: str, with_tv: bool = True) -> tuple[str, ...]:
    """Sentences that give the delta, unit, relation and accountant of these rows' epsilons.

    They also say what epsilon leaves uncovered. There are none if no row is private.

    Args:
      table: rows of a study's results.
      subject: what one epsilon is for, such as "run".
      with_tv: whether the table also shows total variation.
    """
    private = table[(table.epsilon < math.inf) & (table.accountant != STATED)]
    if private.empty:
        return ()
    searched = private[private.search_epsilon.notna()]
    first, accountants = private.iloc[0], ", ".join(sorted(private.accountant.unique()))
    opening = f"Epsilon is for one {subject},"
    if len(searched):
        opening = "Each epsilon is"
        accountants += f"; of a search: {' or '.join(sorted(searched.search_accountant.unique()))}"
    terms = (
        f"{opening} at delta = {first.delta:g} (unit: {' or '.join(private.unit.unique())}; "
        f"neighbours: {first.relation}; accountant: {accountants})."
    )
    terms += " TV is replace-one total variation." if with_tv else ""
    limits = (_WHOLE_SEARCH, _NOT_COVERED_BY_A_SEARCH) if len(searched) else (_NOT_COVERED,)
    return terms, *limits, *[_WEAK] * bool(quoted_epsilon(private) >= guarantee.WEAK_EPSILON)


def quoted_epsilon(runs: pd.DataFrame) -> float:
    """The largest epsilon of these runs. A run in a private search counts as the whole search."""
    return runs.search_epsilon.fillna(runs.epsilon).max()


def privacy_cells(runs: pd.DataFrame) -> tuple[str, str]:
    """The text of these runs' `quoted_epsilon`, and of their largest total variation."""
    tv = runs.tv_replace_one.max()
    return epsilon_text(quoted_epsilon(runs)), "n/a" if math.isnan(tv) else guarantee.rounded_up(
        tv, 3
    )

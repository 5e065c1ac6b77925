"""What each term of a fitted model adds to a score, against what it adds on average.

It reads only the model, so it spends no budget, and can show no name that the model does not hold.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from dpshift.data.readers.cells import date_text
from dpshift.data.readers.columns import Column
from dpshift.margin.additive.model import AdditiveModel
from dpshift.margin.additive.terms import BLANK, ColumnTerm, PairTerm, as_seen_by, spans

BLANKS, OTHERS = "(blank)", "(other)"
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")


class TermEffects(NamedTuple):
    """One term, ready to show.

    Attributes:
      title: such as "pickup (hour)".
      subject: its column, or its two columns.
      variance: (scores,) of what it adds, over the units.
      labels: of its entries: first those on its curve, then its categories.
      knots: the numbers of the entries on its curve.
      shares: how common each entry is.
      effects: (entries, scores).
      is_text: whether the entries are words. One counts 1 / sqrt(k) in a cell of k words.
      sides: for a pair, the two terms' titles, and the labels of each one's levels.
    """

    title: str
    subject: str
    variance: np.ndarray
    labels: list[str]
    knots: np.ndarray
    shares: np.ndarray
    effects: np.ndarray
    is_text: bool = False
    sides: tuple[tuple[str, list[str]], ...] = ()

    @property
    def is_inside(self) -> np.ndarray:
        """Marks the knots but those at the curve's ends, whose few units may be only noise."""
        shares = self.shares[: len(self.knots)]
        below, above = np.cumsum(shares), np.cumsum(shares[::-1])[::-1]
        inside = np.minimum(below, above) >= 0.03 * shares.sum()
        return inside | (inside.sum() < 2)


def term_effects(model: AdditiveModel) -> list[TermEffects]:
    """Returns the effects of each of the model's terms, in order."""
    found: list[TermEffects] = []
    variances = model.moments()[1]
    parts = zip(model.terms, model.centred_weights(), model.term_shares(), variances, strict=True)
    for term, effects, shares, variance in parts:
        if isinstance(term, ColumnTerm):
            found.append(_of_column(model, term, variance, shares, effects))
            continue
        sides = tuple(
            (found[t].title, _level_labels(model, t, levels))
            for t, levels in zip(term.terms, term.levels, strict=True)
        )
        title = f"{sides[0][0]} with {sides[1][0]}"
        labels = [f"{first} with {second}" for first in sides[0][1] for second in sides[1][1]]
        found.append(
            TermEffects(title, title, variance, labels, np.zeros(0), shares, effects, sides=sides)
        )
    return found


def _of_column(
    model: AdditiveModel,
    term: ColumnTerm,
    variance: np.ndarray,
    shares: np.ndarray,
    effects: np.ndarray,
) -> TermEffects:
    """Lists the knots and the names, and then the blank and all buckets as one, if they occur."""
    bins = list(range(term.curve.start, term.named.stop))
    labels = [*(number_label(model, term, knot) for knot in term.knots), *term.names]
    if shares[BLANK] > 0:
        bins, labels = [*bins, BLANK], [*labels, BLANKS]
    listed, own = shares[bins], effects[bins]
    if (others := shares[term.hashed].sum()) > 0.005:
        pooled = shares[term.hashed] @ effects[term.hashed] / others
        labels, listed, own = [*labels, OTHERS], np.append(listed, others), np.vstack([own, pooled])
    name = model.columns[term.column]
    title = name if term.part == "value" else f"{name} ({term.part})"
    knots = term.knots[:0] if term.part == "weekday" else term.knots
    return TermEffects(title, name, variance, labels, knots, listed, own, term.kind == "text")


def number_label(model: AdditiveModel, term: ColumnTerm, number: float) -> str:
    """Spells a number on a term's curve: as a weekday, a time, a date or a plain number."""
    if term.part == "weekday":
        return _DAYS[int(number)]
    if term.part == "hour":
        return "{:02}:{:02}".format(*divmod(round(60 * number), 60))
    has_weekday = any(
        isinstance(other, ColumnTerm) and (other.column, other.part) == (term.column, "weekday")
        for other in model.terms
    )
    if has_weekday and abs(number) < 6e5:
        return date_text(number)
    return f"{number:,.10g}" if abs(number) >= 10_000 else f"{number:.10g}"


def _level_labels(model: AdditiveModel, position: int, levels: np.ndarray) -> list[str]:
    term = model.terms[position]
    assert isinstance(term, ColumnTerm)
    labels = [OTHERS] * (levels.max() + 1)
    for name, level in zip(term.names, levels[term.named], strict=True):
        labels[level] = name if level else OTHERS
    for level in set(levels[term.curve].tolist()) - {0}:
        low, high = term.knots[levels[term.curve] == level][[0, -1]]
        first, last = (number_label(model, term, end) for end in (low, high))
        labels[level] = first if low == high else f"{first} to {last}"
        if (
            term.part == "value"
            and low < high
            and (low == term.knots[0]) != (high == term.knots[-1])
        ):
            labels[level] = f"up to {last}" if low == term.knots[0] else f"from {first}"
    return labels


def contributions(model: AdditiveModel, row: sparse.csr_array) -> tuple[np.ndarray, np.ndarray]:
    """Returns the average scores, and the (terms, scores) that one row's bins add to those."""
    amounts, means = row.toarray()[0], model.moments()[0]
    added = [amounts[span] @ model.linear.weights[span] for span in spans(model.terms)]
    return model.linear.intercept + means.sum(axis=0), np.array(added) - means


def cell_labels(model: AdditiveModel, columns: list[Column], row: int) -> list[str]:
    """Says what each term sees in a row. A category or word that it does not name stays unnamed."""
    labels: list[str] = []
    columns = as_seen_by(model.terms, columns)
    for term in model.terms:
        if isinstance(term, PairTerm):
            labels.append(" with ".join(labels[t] for t in term.terms))
            continue
        column = columns[term.column]
        cell = int(column.codes[row])
        if not np.isnan(number := term.numbers(column)[cell]):
            labels.append(number_label(model, term, number))
        elif term.part != "value" or not (words := term.candidates(column, cell)):
            labels.append(BLANKS)
        else:
            labels.append(" ".join(word for word in words if word in term.names) or OTHERS)
    return labels

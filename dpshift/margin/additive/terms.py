"""The terms of an additive model, which sort each cell into bins. The model has a weight for each.

A row's bins follow from that row's cells and the terms alone. Model files depend on every rule
here: a change needs a new format version. Pickles name both classes by this module's path.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from dpshift.data.readers.cells import MISSING, date_text, number_text
from dpshift.data.readers.columns import Column
from dpshift.data.readers.words import stable_hash, words_of

PARTS = ("value", "hour", "weekday")
BLANK = 0  # the first bin of a column's term


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnTerm:
    """The bins of one column: the blank, then `knots`, then `names`, then `buckets`.

    A number is split between the two knots beside it, so weights on the knots draw a curve. A
    category or word has its own bin if it is named, and otherwise the bucket of its hash.

    Attributes:
      column: the column's position.
      kind: "auto"; "categorical" if a number is a category too; or "text" for prose.
      part: one of `PARTS`: the cell itself, or a date's hour or weekday.
      knots: increasing numbers; none if the column showed no numbers.
      names: the categories, or for "text" the words, that were declared or passed the threshold.
      buckets: how many bins the other categories and words share.
    """

    column: int
    kind: str = "auto"
    part: str = "value"
    knots: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    names: tuple[str, ...] = ()
    buckets: int = 0

    @property
    def size(self) -> int:
        """The number of bins."""
        return self.hashed.stop

    @property
    def curve(self) -> slice:
        """The bins of the knots."""
        return slice(1, 1 + len(self.knots))

    @property
    def named(self) -> slice:
        """The bins of the names."""
        return slice(self.curve.stop, self.curve.stop + len(self.names))

    @property
    def hashed(self) -> slice:
        """The bins of the buckets."""
        return slice(self.named.stop, self.named.stop + self.buckets)

    def numbers(self, column: Column) -> np.ndarray:
        """Returns each distinct cell's place on the curve, or NaN."""
        if self.part != "value":
            return column.hours if self.part == "hour" else column.weekdays
        return column.numbers if len(self.knots) else np.full(len(column.texts), math.nan)

    def candidates(self, column: Column, cell: int) -> list[str]:
        """Returns what a cell may be named by: its words, its category, or its number's unit."""
        text, number = column.texts[cell], column.numbers[cell]
        if text in MISSING:
            return []
        if self.kind == "text":
            return words_of(text, number, "text")
        if math.isnan(number):
            return [text]
        if self.kind == "categorical":
            return [date_text(number) if cell in column.dates else number_text(number)]
        if not len(self.knots):  # too few numbers for a curve: one category for each power of 2
            low = math.copysign(2.0 ** (math.frexp(number)[1] - 1), number) if number else 0
            return [f"about {low:.3g}"]
        return [f"in {column.units[cell]}"] if cell in column.units else []

    def encode(self, column: Column) -> sparse.csr_array:
        """Returns the (distinct cells, bins) matrix. A cell's words have a norm of 1 in all."""
        numbers = self.numbers(column)
        is_number = ~np.isnan(numbers)
        on_curve = np.flatnonzero(is_number)
        entries = [self._word_entries(column, is_number)]
        if len(on_curve):
            places = np.interp(numbers[on_curve], self.knots, np.arange(len(self.knots)))
            lower = np.minimum(places.astype(np.intp), len(self.knots) - 2)
            entries.append((on_curve, self.curve.start + lower, 1 - (places - lower)))
            entries.append((on_curve, self.curve.start + lower + 1, places - lower))
        cells, bins, amounts = map(np.concatenate, zip(*entries, strict=True))
        matrix = sparse.csr_array((amounts, (cells, bins)), (len(numbers), self.size))
        matrix.eliminate_zeros()
        return matrix

    def _word_entries(
        self, column: Column, is_number: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.part != "value":
            blank = np.flatnonzero(~is_number)
            return blank, np.full(len(blank), BLANK), np.ones(len(blank))
        named = {name: self.named.start + place for place, name in enumerate(self.names)}
        unpunctuated = {
            tuple(words_of(name, math.nan, "auto")): place for name, place in named.items()
        }
        bucket = functools.cache(lambda word: self.hashed.start + stable_hash(word) % self.buckets)
        worded = sorted({*np.flatnonzero(~is_number).tolist(), *column.units})
        found = []
        for cell in worded:
            words = self.candidates(column, cell)
            is_phrase = self.kind == "auto" and math.isnan(column.numbers[cell])
            if is_phrase and words and words[0] not in named:
                # A rare phrase, such as a job title, may still share words with others.
                parts = tuple(words_of(words[0], math.nan, "auto"))
                found.append(
                    {unpunctuated[parts]} if parts in unpunctuated else set(map(bucket, parts))
                )
            else:
                found.append({named.get(word) or bucket(word) for word in words} or {BLANK})
        counts = np.array([len(bins) for bins in found], np.intp)
        bins = np.array([one for bins in found for one in bins], np.intp)
        return np.repeat(np.array(worded, np.intp), counts), bins, np.repeat(counts**-0.5, counts)


@dataclasses.dataclass(frozen=True, eq=False)
class PairTerm:
    """The interaction of two column terms: a bin for each pair of their levels.

    Attributes:
      terms: the positions of the two terms.
      levels: for each of the two, the level of each of its bins. A cell has its fullest bin's.
    """

    terms: tuple[int, int]
    levels: tuple[np.ndarray, np.ndarray]

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of levels."""
        return int(self.levels[0].max()) + 1, int(self.levels[1].max()) + 1

    @property
    def size(self) -> int:
        """The number of bins."""
        return math.prod(self.shape)

    def bins(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Returns each row's bin, given its fullest bins in the two terms."""
        return self.levels[0][first] * self.shape[1] + self.levels[1][second]


Term = ColumnTerm | PairTerm


def spans(terms: Sequence[Term]) -> list[slice]:
    """Returns where each term's bins are among those of all the terms."""
    ends = np.cumsum([term.size for term in terms]).tolist()
    return [slice(end - term.size, end) for term, end in zip(terms, ends, strict=True)]


def fullest_bins(block: sparse.csr_array) -> np.ndarray:
    """Returns the bin with the largest amount in each row of one term; of equals, the first."""
    block = block.sorted_indices()
    starts = block.indptr[:-1]
    is_top = block.data == np.repeat(np.maximum.reduceat(block.data, starts), np.diff(block.indptr))
    return np.minimum.reduceat(np.where(is_top, block.indices, block.shape[1]), starts)


def with_pairs(x: sparse.csr_array, terms: Sequence[Term]) -> sparse.csr_array:
    """Adds the bins of the pairs among `terms` to `x`, which holds those of the columns."""
    pairs, where = [term for term in terms if isinstance(term, PairTerm)], spans(terms)
    fullest = {t: fullest_bins(x[:, where[t]]) for t in {t for pair in pairs for t in pair.terms}}
    ones, starts = np.ones(x.shape[0]), np.arange(x.shape[0] + 1)
    blocks = [
        sparse.csr_array(
            (ones, pair.bins(*(fullest[t] for t in pair.terms)), starts), (len(ones), pair.size)
        )
        for pair in pairs
    ]
    return sparse.hstack([x, *blocks], "csr") if pairs else x


def as_seen_by(terms: Sequence[Term], columns: Sequence[Column]) -> list[Column]:
    """Returns the columns. In one that has a weekday's term, serial numbers are dates."""
    dated = {t.column for t in terms if isinstance(t, ColumnTerm) and t.part == "weekday"}
    return [c.with_serial_dates() if index in dated else c for index, c in enumerate(columns)]


def encode(terms: Sequence[Term], columns: Sequence[Column]) -> sparse.csr_array:
    """Returns the (rows, bins) matrix of all the terms. The columns' terms must come first."""
    columns = as_seen_by(terms, columns)
    blocks = [
        term.encode(columns[term.column])[columns[term.column].codes]
        for term in terms
        if isinstance(term, ColumnTerm)
    ]
    return with_pairs(sparse.hstack(blocks, "csr"), terms)

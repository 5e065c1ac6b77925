"""Turns the cells of a table into sparse features, with no vocabulary and no column types.

A row's features depend on that row and on the `TableEncoder` alone. Words and categories are
hashed into buckets. A number is hashed by its magnitude, and a small whole number by its value
too. Where a column's quantiles are known, a number also gives a few cosines of its rank.

`dpshift train` uses it, and so do the files of `dpshift fit` before format version 3.

Model files depend on every constant and rule here: a change needs a new format version.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from dpshift.data.readers.columns import Column, parse_columns
from dpshift.data.readers.delimited import Table
from dpshift.data.readers.words import stable_hash, words_of

KINDS = ("auto", "categorical", "text")
BUCKETS = 2**15
CELL_RULES = 3
KNOTS = 33

# The features of a text or category have norm 1. These weigh the three parts of a number against
# that: the cosines of its rank, its magnitude, and its value as a code.
_COSINE_WEIGHTS = np.array([0.8, 0.4, 0.2])
_MAGNITUDE_WEIGHT, _CODE_WEIGHT = 1.0, 0.7
_LARGEST_CODE = 999


class _Tokens(NamedTuple):
    """Cell `cells[i]` has `tokens[i]` with `weights[i]`. Tokens of two families never match."""

    family: str
    cells: np.ndarray
    tokens: Sequence[str | float]
    weights: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class TableEncoder:
    """Maps a table's rows to features: three cosines for each column, then the shared buckets.

    Attributes:
      names: the case-folded column names, sorted so that their order in a file does not matter.
      kinds: each column's entry of `KINDS`.
      knots: each column's quantiles at evenly spaced ranks; all equal where none are known.
      buckets: the number of hashed features.
      cell_rules: the version of the rules for cells. In version 1, numbers with units and dates
        without a century are words. From version 3, a time with a zone is read in UTC.
    """

    names: tuple[str, ...]
    kinds: tuple[str, ...]
    knots: np.ndarray
    buckets: int = BUCKETS
    cell_rules: int = CELL_RULES

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.names) * len(_COSINE_WEIGHTS) + self.buckets

    def has_knots(self, index: int) -> bool:
        """Whether a column's range is known, which suggests that it holds numbers."""
        return bool(self.knots[index, 0] < self.knots[index, -1])

    def as_record(self) -> dict[str, Any]:
        """Returns what turns parsed cells into features, as JSON values."""
        return {"buckets": self.buckets, "knots": self.knots.tolist()}

    def parse(self, table: Table) -> list[Column]:
        """Reads the cells of the encoder's columns as text and numbers."""
        kinds = dict(zip(self.names, self.kinds, strict=True))
        as_text = {name for name, kind in kinds.items() if kind == "text"}
        as_written = {name for name, kind in kinds.items() if kind != "auto" or self.cell_rules < 2}
        in_utc = self.cell_rules >= 3
        return parse_columns(table, self.names, as_text, as_written=as_written, in_utc=in_utc)

    def transform(self, columns: Sequence[Column]) -> sparse.csr_matrix:
        """Returns features of shape (rows, size) for the columns that `parse` returned."""
        blocks = [self._distinct_cells(index, column) for index, column in enumerate(columns)]
        starts = np.cumsum([0, *(block.shape[0] for block in blocks)])
        # Each row picks one distinct cell from every column, and the product adds them up.
        picks = np.stack([column.codes for column in columns], axis=1) + starts[:-1]
        bounds = np.arange(0, picks.size + 1, len(columns))
        chooser = sparse.csr_matrix(
            (np.ones(picks.size, np.float32), picks.ravel(), bounds), (len(picks), starts[-1])
        )
        features = chooser @ sparse.vstack(blocks, format="csr")
        features.sort_indices()
        return features

    def _distinct_cells(self, index: int, column: Column) -> sparse.csr_matrix:
        """Returns the features of each distinct cell of one column."""
        name, kind, knots = self.names[index], self.kinds[index], self.knots[index]
        is_number = ~np.isnan(column.numbers) & (kind == "auto")
        numbered, values = np.flatnonzero(is_number), column.numbers[is_number]
        words = _word_tokens(np.flatnonzero(~is_number), column, kind)
        measured = np.array(list(column.units), int)
        units = _Tokens("unit", measured, list(column.units.values()), np.ones(len(measured)))
        parts = [self._hashed(name, t) for t in (words, units, *_number_tokens(numbered, values))]
        if self.has_knots(index):
            ranks = np.interp(values, knots, np.linspace(0, 1, len(knots)))
            for order, weight in enumerate(_COSINE_WEIGHTS):
                feature = np.full(len(values), index * len(_COSINE_WEIGHTS) + order)
                parts.append((numbered, feature, weight * np.cos(np.pi * (order + 1) * ranks)))
        cells, features, entries = map(np.concatenate, zip(*parts, strict=True))
        shape = (len(column.texts), self.size)
        return sparse.csr_matrix((entries.astype(np.float32), (cells, features)), shape)

    def _hashed(self, name: str, found: _Tokens) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the cell, the feature and the signed weight of each token."""
        hashes = {t: stable_hash(f"{name}\n{found.family}\n{t}") for t in set(found.tokens)}
        codes = np.array([hashes[token] for token in found.tokens], np.int64)
        features = self.size - self.buckets + (codes >> 1) % self.buckets
        # With random signs, tokens that share a bucket cancel on average.
        return found.cells, features, (1 - 2 * (codes & 1)) * found.weights


def _word_tokens(cells: np.ndarray, column: Column, kind: str) -> _Tokens:
    found = [words_of(column.texts[cell], column.numbers[cell], kind) for cell in cells]
    counts = np.array([len(some) for some in found], int)
    tokens = [word for some in found for word in some]
    return _Tokens("word", np.repeat(cells, counts), tokens, np.repeat(counts**-0.5, counts))


def _number_tokens(cells: np.ndarray, values: np.ndarray) -> Iterator[_Tokens]:
    """Puts numbers into fixed bins, which cost no budget."""
    # A small whole number may be a code, with nothing in common with its neighbours.
    is_code = (values == np.round(values)) & (np.abs(values) <= _LARGEST_CODE)
    codes = values[is_code].astype(int).tolist()
    yield _Tokens("code", cells[is_code], codes, np.full(len(codes), _CODE_WEIGHT))

    # A number leans on the powers of two on either side of it; zero has a bin to itself.
    exponents = np.log2(np.abs(np.where(values == 0, 1, values)))
    below = np.floor(exponents).astype(int)
    angles = (exponents - below) * np.pi / 2
    for family, chosen in (("+", values > 0), ("-", values < 0), ("0", values == 0)):
        for powers, share in ((below, np.cos(angles)), (below + 1, np.sin(angles))):
            weights = _MAGNITUDE_WEIGHT * share[chosen]
            yield _Tokens(family, cells[chosen], powers[chosen].tolist(), weights)

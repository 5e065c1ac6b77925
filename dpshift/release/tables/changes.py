"""Finds the columns of a new table that have another form than they had in training.

Examples are a new unit of measurement, or Y and N in place of yes and no. The model would score
such rows wrongly without any sign of it. The new cells are compared with the model's profile.

A file may hold any selection of rows, so usual values may come in any proportions. What counts is
many cells of a kind that the training rows hardly had. No message quotes a cell.
"""

import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from dpshift.checks import DpshiftError
from dpshift.data.readers.cells import MISSING, fold
from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Table
from dpshift.release.tables.encoder import TableEncoder
from dpshift.release.tables.profile import (
    BLANK,
    NUMBER,
    SIZES,
    SLOT_WEIGHTS,
    SLOTS,
    VAGUE,
    WORDS,
    Profile,
    slots_of,
)

# The p-values below which a change is certain, and below which it can be worth a warning.
_CERTAIN, _LIKELY = 1e-4, 5e-3
_SEEN = 4  # a slot was seen in training if its share is this many standard deviations above 0
_COMMON = 0.04  # the share of the new rows from which a value counts as recurring
_FEW_VALUES, _FEW_ROWS = 3, 5
_TRUE_SHARES = np.linspace(0, 1, 501)  # the grid on which a p-value is maximised

# Each cause of a change: what is wrong with the column, and how to fix it.
_BLANK = "is blank", "fill it in"
_NUMBERS = "has numbers in place of words", "write its values as in training"
_WORDS = "has words in place of numbers", "write numbers or blanks"
_UNITS = "has a new unit beside its numbers", "write them in the training file's unit and form"
_VALUES = "has values that training hardly had", "spell its values as in training"
_LETTERS = _VALUES[0], "name the file's --encoding, spell them as in training"
_SIZES = "has numbers of a size that training hardly had", "use the training file's units and codes"


class _Change(NamedTuple):
    """A change in the rows that `rows` marks. Only a certain one can get a file refused."""

    cause: tuple[str, str]
    rows: np.ndarray
    is_certain: bool


def check(
    table: Table,
    encoder: TableEncoder,
    columns: Sequence[Column],
    profile: Profile | None,
    accepted: Collection[str] = (),
) -> None:
    """Refuses a table in which most of a column's rows have changed, and warns of lesser changes.

    Args:
      table: the new table, to name its file and lines.
      encoder: the model's.
      columns: the new table's, from `encoder.parse`.
      profile: what the columns held in training. Without one there are only warnings.
      accepted: columns that the user knows to differ, which are not checked.
    """
    accepted = {fold(name) for name in ([accepted] if isinstance(accepted, str) else accepted)}
    if unknown := sorted(accepted - set(encoder.names)):
        raise DpshiftError(f"--accept names {unknown[0]!r}, which the model does not use")
    found = {}
    for index, name in enumerate(encoder.names):
        changes = [] if name in accepted else _Comparison(encoder, index, columns, profile).all()
        if changes:
            found[name] = max(changes, key=lambda change: (_is_refused(change), change.rows.sum()))

    def described(name: str) -> str:
        (cause, fix), rows, _ = found[name]
        return (
            f"{table.path}: column {name!r} {cause} in {rows.sum():,} of {len(rows):,} rows, from "
            f"{table.line(int(rows.argmax()))}; {fix}, or pass --accept {name!r} if that "
            "is right"
        )

    if refused := [name for name, change in found.items() if _is_refused(change)]:
        others = f" ({', '.join(map(repr, refused[1:]))} changed too)" if refused[1:] else ""
        raise DpshiftError(f"{described(refused[0])}{others}")
    for name in found:
        warnings.warn(described(name), stacklevel=2)


def doubtful_rows(
    encoder: TableEncoder, columns: Sequence[Column], profile: Profile | None
) -> np.ndarray:
    """Returns the rows that seem not to be data, such as a line of units under the header.

    They have only words where training had numbers, or no filled cell at all.
    """
    numeric = np.array([_is_numeric(encoder, i, profile) for i in range(len(columns))])
    has_number = np.array([~np.isnan(c.numbers)[c.codes] for c in columns])
    filled = np.array([np.array([t not in MISSING for t in c.texts])[c.codes] for c in columns])
    is_worded = filled[numeric].any(axis=0) & ~has_number[numeric].any(axis=0)
    if profile is None and is_worded.mean() > 0.5:  # noise can give knots to a column of words
        is_worded[:] = False
    return np.flatnonzero(is_worded | ~filled.any(axis=0))


def _if_significant(
    cause: tuple[str, str], rows: np.ndarray, p_value: float, is_conclusive: bool = True
) -> Iterator[_Change]:
    """Yields a change if its p-value is low enough. One that may be harmless is never certain."""
    if p_value < (_LIKELY if rows.mean() > 0.9 else _CERTAIN):
        yield _Change(cause, rows, is_conclusive and p_value < _CERTAIN)


def _is_new(rows: np.ndarray, share: float) -> bool:
    """Says whether `rows` are too many to be rare values that became common, as under a shift."""
    return bool(rows.mean() > min(0.9, 10 * share))


def _is_refused(change: _Change) -> bool:
    """Says whether a change gets the file refused."""
    return change.is_certain and change.rows.mean() > 0.5


def _is_numeric(encoder: TableEncoder, index: int, profile: Profile | None) -> bool:
    """Whether training had numbers in the column, and no words to speak of."""
    if profile is None:
        return encoder.has_knots(index)
    shares, stddev = profile.shares[index], profile.stddev / SLOT_WEIGHTS[NUMBER]
    words = 1 - shares[NUMBER] - shares[BLANK]
    return bool(shares[NUMBER] > _SEEN * stddev and words < min(_SEEN * stddev, 0.25))


class _Comparison:
    """Compares one column's new cells with its shares in the profile."""

    def __init__(
        self,
        encoder: TableEncoder,
        index: int,
        columns: Sequence[Column],
        profile: Profile | None,
    ) -> None:
        self._column = column = columns[index]
        slots, sizes = slots_of(encoder.names[index], encoder.kinds[index], column)
        self._slots, self._sizes = slots[column.codes], sizes[column.codes]
        self._is_word = self._slots >= WORDS.start
        self._has_unit = np.isin(column.codes, list(column.units))
        self._is_numeric = _is_numeric(encoder, index, profile)
        self._is_profiled = profile is not None
        self._shares = profile.shares[index] if profile else np.zeros(SLOTS)
        self._stddevs = (profile.stddev if profile else 1) / SLOT_WEIGHTS
        self._is_seen = self._shares > _SEEN * self._stddevs
        self._column_count = len(columns)

    def all(self) -> list[_Change]:
        """Returns every change found. Of two in as many rows, the first is the likelier cause."""
        changes = [*(self._shown() if self._is_profiled else ()), *self._suspected()]
        return [change for change in changes if change.rows.any()]

    def _shown(self) -> Iterator[_Change]:
        """Yields the changes that a test against the profile shows."""
        is_blank, is_number, codes = self._slots == BLANK, self._slots == NUMBER, self._column.codes
        # More gaps than usual are natural, unless nothing is left.
        gaps = self._p_value(is_blank, *self._share_of([BLANK]), times=1 if is_blank.all() else 3)
        yield from _if_significant(_BLANK, is_blank, gaps, self._shares[BLANK] < 0.5)
        if not self._is_seen[NUMBER]:
            p_value = self._p_value(is_number, *self._share_of([NUMBER]))
            yield from _if_significant(_NUMBERS, is_number, p_value)
        words = self._is_word & ~self._is_seen[self._slots]
        p_value = min(
            self._p_value(words, 1 - share, stddev)
            for share, stddev in map(self._share_of, ([NUMBER], [NUMBER, BLANK]))
        )
        yield from _if_significant(self._wording(words, _WORDS), words, p_value)
        # One value throughout may be a selection of rows, such as one month's or one town's.
        for rows, p_value, is_new in self._unseen(self._is_word, self._slots, slice(0, WORDS.stop)):
            is_varied = len({self._column.texts[cell] for cell in np.unique(codes[rows])}) > 1
            yield from _if_significant(
                self._wording(rows, _VALUES), rows, p_value, is_new and is_varied
            )
        numbers = self._column.numbers[codes]
        is_varied = len(np.unique(numbers[is_number])) > _FEW_VALUES
        is_coded = self._is_seen[SIZES].sum() <= _FEW_VALUES
        # A running id outgrows the training rows' without any change of form.
        is_counter = is_varied and (np.diff(numbers) > 0).all() and (numbers % 1 == 0).all()
        if self._shares[NUMBER] > 0.25 and (is_varied or is_coded):
            for rows, p_value, is_new in self._unseen(is_number, self._sizes, SIZES):
                is_conclusive = is_new and (is_varied or len(np.unique(numbers[rows])) > 1)
                yield from _if_significant(_SIZES, rows, p_value, is_conclusive and not is_counter)

    def _suspected(self) -> Iterator[_Change]:
        """Yields what is odd in itself, for when too few rows or too much noise defeat a test."""
        if self._is_numeric:
            words = self._is_word & ~self._is_seen[self._slots]
            if not (self._is_profiled or (self._slots == NUMBER).any()):
                # Only the knots say that the column was numeric, and noise can give knots to a
                # column of words. So count only cells with a digit.
                has_digit = [any(map(str.isdigit, text)) for text in self._column.texts]
                words = words & np.array(has_digit)[self._column.codes]
            yield _Change(self._wording(words, _WORDS), words, False)
        is_blank = self._slots == BLANK
        if is_blank.all() and len(is_blank) >= _FEW_ROWS and self._shares[BLANK] < 0.5:
            yield _Change(_BLANK, is_blank, False)
        usual = self._shares[np.unique(self._slots[self._has_unit])].sum()
        if self._has_unit.all() and usual < 0.5 and self._stddevs[BLANK] > VAGUE:
            yield _Change(_UNITS, self._has_unit, False)

    def _unseen(
        self, among: np.ndarray, slots: np.ndarray, span: slice
    ) -> Iterator[tuple[np.ndarray, float, bool]]:
        """Tests the rows of `among` whose slots were not seen in training, in two ways.

        Each test yields the rows, their p-value, and whether their values are new and not just
        more common. `span` is the range of slots that are compared.
        """
        rows = among & ~self._is_seen[slots]
        # First: the slots that were seen leave too small a share for so many other rows. `luck`
        # allows for the noise that helped some of them to be seen.
        seen = span.start + np.flatnonzero(self._is_seen[span])
        share, stddev = self._share_of(seen)
        luck = (2 * _SEEN**2 * self._stddevs[seen] ** 3 / self._shares[seen] ** 2).sum()
        yield rows, self._p_value(rows, 1 - share + luck, stddev), _is_new(rows, 1 - share)
        # Second: the values that recur now had too small a share. Their slots are chosen by the new
        # rows, so the noise in the profile does not bias the choice.
        common = np.flatnonzero(np.bincount(slots[among]) >= max(_COMMON * len(rows), 2))
        recurs = among & np.isin(slots, common)
        share, stddev = self._share_of(common)
        p_value = self._p_value(recurs, share, stddev, chosen=len(common))
        yield recurs & rows, p_value, _is_new(recurs & rows, share)

    def _share_of(self, slots: Sequence[int] | np.ndarray) -> tuple[float, float]:
        """Returns the total share of these slots in training, and its standard deviation."""
        return self._shares[slots].sum(), float(np.linalg.norm(self._stddevs[slots]))

    def _p_value(
        self, rows: np.ndarray, share: float, stddev: float, *, times: float = 3, chosen: int = 0
    ) -> float:
        """Returns a p-value for one true share giving both the noisy `share` and so many `rows`.

        It is maximised over the true share, and multiplied by the number of columns tested.

        Args:
          rows: marks the new rows of some kind.
          share: that kind's noisy share in training.
          stddev: the standard deviation of `share`.
          times: unless the kind is now more than this many times as frequent, the result is 1.
          chosen: how many of the rows served to pick the slots, and so are no evidence.
        """
        if not rows.any() or rows.mean() <= times * share:
            return 1
        by_noise = special.ndtr((max(share, 0) - _TRUE_SHARES) / stddev)
        by_sampling = special.bdtrc(rows.sum() - chosen - 1, len(rows) - chosen, _TRUE_SHARES)
        return self._column_count * (by_noise * by_sampling).max()

    def _wording(self, rows: np.ndarray, cause: tuple[str, str]) -> tuple[str, str]:
        """Returns a more exact cause if the cells suggest a new unit or another encoding."""
        if rows.any() and self._has_unit[rows].mean() > 0.5:
            return _UNITS
        texts = (self._column.texts[cell] for cell in np.unique(self._column.codes[rows]))
        return cause if cause == _WORDS or all(map(str.isascii, texts)) else _LETTERS

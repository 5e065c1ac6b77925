"""Names the columns of a new table that have another form than they had in training.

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
    HEIGHTS,
    NUMBER,
    SIZES,
    SLOTS,
    VAGUE,
    WORDS,
    Profile,
    slots_of,
)

# How seldom noise and chance must explain a change, for it to be certain, or worth a warning.
_CERTAIN, _LIKELY = 1e-4, 5e-3
_SEEN = 4  # standard deviations, above which a slot's share is no noise
_COMMON = 0.04  # of the new rows, for a value to be looked up on its own
_FEW_VALUES, _FEW_ROWS = 3, 5
_SHARES = np.linspace(0, 1, 501)

_BLANK = "is blank", "fill it in"
_NUMBERS = "has numbers in place of words", "write its values as in training"
_WORDS = "has words in place of numbers", "write numbers or blanks"
_UNITS = "has a new unit beside its numbers", "write them in the training file's unit and form"
_VALUES = "has values that training hardly had", "spell its values as in training"
_LETTERS = _VALUES[0], "name the file's --encoding, spell them as in training"
_SIZES = "has numbers of a size that training hardly had", "use the training file's units and codes"


class _Change(NamedTuple):
    """`rows` marks those affected. Only what `is_certain` can get a file refused."""

    cause: tuple[str, str]
    rows: np.ndarray
    is_certain: bool


def check(
    table: Table,
    featurizer: TableEncoder,
    columns: Sequence[Column],
    profile: Profile | None,
    accepted: Collection[str] = (),
) -> None:
    """Refuses a change in most of a column's rows, and warns of one in fewer.

    Args:
      accepted: columns that the user knows to differ.
    """
    accepted = {fold(name) for name in accepted}
    if unknown := sorted(accepted - set(featurizer.names)):
        raise DpshiftError(f"--accept names {unknown[0]!r}, which the model does not use")
    found = {}
    for index, name in enumerate(featurizer.names):
        changes = [] if name in accepted else _Comparison(featurizer, index, columns, profile).all()
        if changes:
            found[name] = max(changes, key=lambda change: (_is_grave(change), change.rows.sum()))

    def described(name: str) -> str:
        (cause, fix), rows, _ = found[name]
        return (
            f"{table.path}: column {name!r} {cause} in {rows.sum():,} of {len(rows):,} rows, from "
            f"line {table.line_numbers[rows.argmax()]}; {fix}, or pass --accept {name!r} if that "
            "is right"
        )

    if grave := [name for name, change in found.items() if _is_grave(change)]:
        others = f" ({', '.join(map(repr, grave[1:]))} changed too)" if grave[1:] else ""
        raise DpshiftError(f"{described(grave[0])}{others}")
    for name in found:
        warnings.warn(described(name), stacklevel=2)


def doubtful_rows(
    featurizer: TableEncoder, columns: Sequence[Column], profile: Profile | None
) -> np.ndarray:
    """Rows like a line of units: only words where there were numbers, or nothing anywhere."""
    numeric = np.array([_is_numeric(featurizer, i, profile) for i in range(len(columns))])
    has_number = np.array([~np.isnan(c.numbers)[c.codes] for c in columns])
    filled = np.array([np.array([t not in MISSING for t in c.texts])[c.codes] for c in columns])
    is_worded = filled[numeric].any(axis=0) & ~has_number[numeric].any(axis=0)
    return np.flatnonzero(is_worded | ~filled.any(axis=0))


def _judged(
    cause: tuple[str, str], rows: np.ndarray, chance: float, is_telling: bool = True
) -> Iterator[_Change]:
    if chance < (_LIKELY if rows.mean() > 0.9 else _CERTAIN):
        yield _Change(cause, rows, is_telling and chance < _CERTAIN)


def _is_new(rows: np.ndarray, share: float) -> bool:
    """Otherwise rare values may just have become common, as under a shift."""
    return bool(rows.mean() > min(0.9, 10 * share))


def _is_grave(change: _Change) -> bool:
    return change.is_certain and change.rows.mean() > 0.5


def _is_numeric(featurizer: TableEncoder, index: int, profile: Profile | None) -> bool:
    """Whether training had numbers in the column, and no words to speak of."""
    if profile is None:
        return bool(featurizer.knots[index, 0] < featurizer.knots[index, -1])
    shares, stddev = profile.shares[index], profile.stddev / HEIGHTS[NUMBER]
    words = 1 - shares[NUMBER] - shares[BLANK]
    return bool(shares[NUMBER] > _SEEN * stddev and words < min(_SEEN * stddev, 0.25))


class _Comparison:
    """One column's new cells beside its shares in training."""

    def __init__(
        self,
        featurizer: TableEncoder,
        index: int,
        columns: Sequence[Column],
        profile: Profile | None,
    ) -> None:
        self._column = column = columns[index]
        slots, sizes = slots_of(featurizer.names[index], featurizer.kinds[index], column)
        self._slots, self._sizes = slots[column.codes], sizes[column.codes]
        self._is_word = self._slots >= WORDS.start
        self._has_unit = np.isin(column.codes, list(column.units))
        self._is_numeric = _is_numeric(featurizer, index, profile)
        self._is_profiled = profile is not None
        self._shares = profile.shares[index] if profile else np.zeros(SLOTS)
        self._stddevs = (profile.stddev if profile else 1) / HEIGHTS
        self._is_seen = self._shares > _SEEN * self._stddevs
        self._tests = len(columns)

    def all(self) -> list[_Change]:
        """Of changes that affect as many rows, the first is the likelier cause."""
        changes = [*(self._shown() if self._is_profiled else ()), *self._suspected()]
        return [change for change in changes if change.rows.any()]

    def _shown(self) -> Iterator[_Change]:
        is_blank, is_number, codes = self._slots == BLANK, self._slots == NUMBER, self._column.codes
        # More gaps than usual are natural, unless nothing is left.
        gaps = self._chance(is_blank, *self._share_of([BLANK]), times=1 if is_blank.all() else 3)
        yield from _judged(_BLANK, is_blank, gaps, self._shares[BLANK] < 0.5)
        if not self._is_seen[NUMBER]:
            chance = self._chance(is_number, *self._share_of([NUMBER]))
            yield from _judged(_NUMBERS, is_number, chance)
        words = self._is_word & ~self._is_seen[self._slots]
        chance = min(
            self._chance(words, 1 - share, stddev)
            for share, stddev in map(self._share_of, ([NUMBER], [NUMBER, BLANK]))
        )
        yield from _judged(self._wording(words, _WORDS), words, chance)
        # One value throughout may be a selection of rows, such as one month's or one town's.
        for rows, chance, is_new in self._unseen(self._is_word, self._slots, slice(0, WORDS.stop)):
            is_varied = len(np.unique(codes[rows])) > 1
            yield from _judged(self._wording(rows, _VALUES), rows, chance, is_new and is_varied)
        numbers = self._column.numbers[codes]
        is_varied = len(np.unique(numbers[is_number])) > _FEW_VALUES
        is_coded = self._is_seen[SIZES].sum() <= _FEW_VALUES
        # A running id outgrows the training rows' without any change of form.
        is_counter = is_varied and (np.diff(numbers) > 0).all() and (numbers % 1 == 0).all()
        if self._shares[NUMBER] > 0.25 and (is_varied or is_coded):
            for rows, chance, is_new in self._unseen(is_number, self._sizes, SIZES):
                is_telling = is_new and (is_varied or len(np.unique(numbers[rows])) > 1)
                yield from _judged(_SIZES, rows, chance, is_telling and not is_counter)

    def _suspected(self) -> Iterator[_Change]:
        """What is odd in itself, where too few rows or too much noise rule out a proof."""
        if self._is_numeric:
            words = self._is_word & ~self._is_seen[self._slots]
            if not (self._is_profiled or (self._slots == NUMBER).any()):
                # Knots are all that says so, and noise gives some to columns of words.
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
        """Rows in slots that did not stand out in training, their chance, and if they are new."""
        rows = among & ~self._is_seen[slots]
        # The slots that stood out leave too little for so many. Noise helped some to stand out.
        seen = span.start + np.flatnonzero(self._is_seen[span])
        share, stddev = self._share_of(seen)
        luck = (2 * _SEEN**2 * self._stddevs[seen] ** 3 / self._shares[seen] ** 2).sum()
        yield rows, self._chance(rows, 1 - share + luck, stddev), _is_new(rows, 1 - share)
        # Or the values that recur had too little. They are chosen without a look at the noise.
        common = np.flatnonzero(np.bincount(slots[among]) >= max(_COMMON * len(rows), 2))
        recurs = among & np.isin(slots, common)
        share, stddev = self._share_of(common)
        chance = self._chance(recurs, share, stddev, chosen=len(common))
        yield recurs & rows, chance, _is_new(recurs & rows, share)

    def _share_of(self, slots: Sequence[int] | np.ndarray) -> tuple[float, float]:
        return self._shares[slots].sum(), float(np.linalg.norm(self._stddevs[slots]))

    def _chance(
        self, rows: np.ndarray, share: float, stddev: float, *, times: float = 3, chosen: int = 0
    ) -> float:
        """How well the best true share explains both the noisy `share` and so many new `rows`.

        It is 1 unless these are `times` as frequent. The `chosen` rows picked the slots, and so
        prove nothing.
        """
        if not rows.any() or rows.mean() <= times * share:
            return 1
        by_noise = special.ndtr((max(share, 0) - _SHARES) / stddev)
        by_chance = special.bdtrc(rows.sum() - chosen - 1, len(rows) - chosen, _SHARES)
        return self._tests * (by_noise * by_chance).max()

    def _wording(self, rows: np.ndarray, cause: tuple[str, str]) -> tuple[str, str]:
        if rows.any() and self._has_unit[rows].mean() > 0.5:
            return _UNITS
        texts = (self._column.texts[cell] for cell in np.unique(self._column.codes[rows]))
        return cause if cause == _WORDS or all(map(str.isascii, texts)) else _LETTERS

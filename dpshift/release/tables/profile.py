"""What each column held in training, as noisy shares of the units, to compare new rows with.

Model files depend on the slots and on the rule that fills them: a change needs a new version.
"""

import dataclasses
import math
import unicodedata
from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from dpshift.data.readers.cells import MISSING
from dpshift.data.readers.columns import Column
from dpshift.privacy import noise
from dpshift.privacy.units import Units
from dpshift.release.tables.encoder import TableEncoder, stable_hash, words_of

# A cell fills one slot: for a blank, for a number, or by its hashed words. A number also fills one
# of the SIZES, by its sign and power of two.
BLANK, NUMBER = 0, 1
WORDS, SIZES = slice(2, 256), slice(256, 320)
SLOTS = SIZES.stop
# What a cell adds to each slot. Its squares add up to 1.
HEIGHTS = np.ones(SLOTS)
HEIGHTS[NUMBER], HEIGHTS[SIZES] = 0.8, 0.6

PURPOSE = "what each column holds, so that predict notices a change"
_PROSE_WORDS = 5
# As shares of the units: the noise that is worth a little budget, that which is worth much, and
# that which hides everything.
_WANTED_NOISE, _BEARABLE_NOISE, _USELESS_NOISE = 0.005, 0.05, 0.3
VAGUE = 0.1  # above this noise, a change of values may pass unnoticed


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """`shares` is (columns, SLOTS). Each is uncertain by `stddev` over its slot's height."""

    shares: np.ndarray
    stddev: float

    @classmethod
    def private(
        cls,
        key: jax.Array,
        featurizer: TableEncoder,
        columns: Sequence[Column],
        units: Units,
        mu: float,
    ) -> Self:
        """mu-GDP: a unit's rows weigh 1 together, and a row has norm 1 in each column."""
        scale = math.sqrt(len(columns))
        noisy = noise.release(key, _totals(featurizer, columns, units) / scale, mu)
        return cls._of(noisy * scale, units, scale / (mu * units.count))

    @classmethod
    def exact(cls, featurizer: TableEncoder, columns: Sequence[Column], units: Units) -> Self:
        """To check a test file before anything is spent. It must never be saved."""
        return cls._of(_totals(featurizer, columns, units), units, _WANTED_NOISE)

    @classmethod
    def _of(cls, totals: np.ndarray, units: Units, stddev: float) -> Self:
        sampling = 0.5 / math.sqrt(units.count)
        return cls((totals / HEIGHTS / units.count).round(3), max(stddev, sampling))


def is_vague(profile: Profile | None) -> bool:
    return profile is None or profile.stddev > VAGUE


def mu_to_spend(unit_count: int, column_count: int, *, little: float, much: float) -> float:
    """The mu to spend, at most `much`, from public numbers alone. Zero where nothing would show."""
    noise_at_mu_1 = math.sqrt(column_count) / unit_count
    if noise_at_mu_1 > _USELESS_NOISE * much:
        return 0.0
    return max(
        min(noise_at_mu_1 / _WANTED_NOISE, little), min(noise_at_mu_1 / _BEARABLE_NOISE, much)
    )


def slots_of(name: str, kind: str, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """For each distinct cell, its slot and that of its size, which only a NUMBER fills."""
    is_number = ~np.isnan(column.numbers) & (kind == "auto")
    is_number[list(column.units)] = False
    slots = np.full(len(is_number), NUMBER)
    for cell in np.flatnonzero(~is_number).tolist():
        hashed = stable_hash(f"{name}\n{_gist(column, cell, kind)}") % (WORDS.stop - WORDS.start)
        slots[cell] = BLANK if column.texts[cell] in MISSING else WORDS.start + hashed
    values, half = np.where(is_number, column.numbers, 0), (SIZES.stop - SIZES.start) // 2
    octaves = np.where(values == 0, half - 1, np.frexp(values)[1] % (half - 1))
    return slots, SIZES.start + octaves + half * (values < 0)


def _gist(column: Column, cell: int, kind: str) -> str:
    """What recurs in a column: a category's words, a number's unit, or the script of a text."""
    if cell in column.units:
        return f"unit\n{column.units[cell]}"
    words = words_of(text := column.texts[cell], column.numbers[cell], kind)
    if kind != "text" and len(words) < _PROSE_WORDS:
        return " ".join(sorted(words))
    letters = sorted(filter(str.isalpha, text[:200])) or ["a"]
    usual = letters[len(letters) // 2]
    return f"script\n{usual.isascii() or unicodedata.name(usual, '').partition(' ')[0]}"


def _totals(featurizer: TableEncoder, columns: Sequence[Column], units: Units) -> np.ndarray:
    weights, totals = units.counted(1), []
    for name, kind, column in zip(featurizer.names, featurizer.kinds, columns, strict=True):
        slots, sizes = slots_of(name, kind, column)
        counts = np.bincount(column.codes, weights, len(slots))
        sized = np.bincount(sizes, counts * (slots == NUMBER), SLOTS)
        totals.append(HEIGHTS * (np.bincount(slots, counts, SLOTS) + sized))
    return np.stack(totals)

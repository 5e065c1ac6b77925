"""The profile of a table: a noisy histogram of what each column held in training.

A model keeps it so that `changes` can compare new rows with it. Its bins are called slots.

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
from dpshift.data.readers.words import PROSE_WORDS, stable_hash, words_of
from dpshift.privacy import noise
from dpshift.privacy.units import Units
from dpshift.release.tables.encoder import TableEncoder

# A cell fills one slot: for a blank, for a number, or by its hashed words. A number also fills one
# of the SIZES, by its sign and power of two.
BLANK, NUMBER = 0, 1
WORDS, SIZES = slice(2, 256), slice(256, 320)
SLOTS = SIZES.stop
# What a cell adds to a slot that it fills. The squares of one cell's additions sum to 1.
SLOT_WEIGHTS = np.ones(SLOTS)
SLOT_WEIGHTS[NUMBER], SLOT_WEIGHTS[SIZES] = 0.8, 0.6

PURPOSE = "what each column holds, so that predict notices a change"
# Standard deviations of a share: the noise that is worth the usual budget, the noise that is worth
# the largest, and the noise that hides everything.
_WANTED_NOISE, _BEARABLE_NOISE, _USELESS_NOISE = 0.005, 0.05, 0.3
VAGUE = 0.1  # above this noise, a change of values may pass unnoticed


@dataclasses.dataclass(frozen=True, eq=False)
class Profile:
    """The share of the units that filled each slot of each column.

    Attributes:
      shares: of shape (columns, SLOTS).
      stddev: the uncertainty of a share, from noise or from sampling, times its slot's weight.
    """

    shares: np.ndarray
    stddev: float

    @classmethod
    def private(
        cls,
        key: jax.Array,
        encoder: TableEncoder,
        columns: Sequence[Column],
        units: Units,
        mu: float,
    ) -> Self:
        """Counts the slots with Gaussian noise, which is mu-GDP for each unit.

        A row has norm 1 in each column, and a unit's rows weigh at most 1 together. So a unit
        moves the counts by at most the square root of the number of columns.
        """
        scale = math.sqrt(len(columns))
        noisy = noise.release(key, _totals(encoder, columns, units) / scale, mu)
        return cls._of(noisy * scale, units, scale / (mu * units.count))

    @classmethod
    def exact(cls, encoder: TableEncoder, columns: Sequence[Column], units: Units) -> Self:
        """Counts without noise, to check a test file before anything is spent. Never save this."""
        return cls._of(_totals(encoder, columns, units), units, _WANTED_NOISE)

    @classmethod
    def _of(cls, totals: np.ndarray, units: Units, stddev: float) -> Self:
        sampling = 0.5 / math.sqrt(units.count)
        return cls((totals / SLOT_WEIGHTS / units.count).round(3), max(stddev, sampling))


def is_vague(profile: Profile | None) -> bool:
    """Says whether a profile is missing, or so noisy that a recoded column may pass unnoticed."""
    return profile is None or profile.stddev > VAGUE


def mu_to_spend(unit_count: int, column_count: int, *, usual: float, most: float) -> float:
    """Returns the Gaussian-DP budget of a profile, which follows from public numbers alone.

    It buys low noise for at most `usual`, or else bearable noise for at most `most`. It is zero
    where even `most` would leave the profile useless.
    """
    noise_at_mu_1 = math.sqrt(column_count) / unit_count
    if noise_at_mu_1 > _USELESS_NOISE * most:
        return 0.0
    return max(
        min(noise_at_mu_1 / _WANTED_NOISE, usual), min(noise_at_mu_1 / _BEARABLE_NOISE, most)
    )


def slots_of(name: str, kind: str, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Returns each distinct cell's slot, and the slot of its size, which only a NUMBER fills."""
    is_number = ~np.isnan(column.numbers) & (kind == "auto")
    is_number[list(column.units)] = False
    slots = np.full(len(is_number), NUMBER)
    for cell in np.flatnonzero(~is_number).tolist():
        hashed = stable_hash(f"{name}\n{_recurring_part(column, cell, kind)}") % (
            WORDS.stop - WORDS.start
        )
        slots[cell] = BLANK if column.texts[cell] in MISSING else WORDS.start + hashed
    values, half = np.where(is_number, column.numbers, 0), (SIZES.stop - SIZES.start) // 2
    octaves = np.where(values == 0, half - 1, np.frexp(values)[1] % (half - 1))
    return slots, SIZES.start + octaves + half * (values < 0)


def _recurring_part(column: Column, cell: int, kind: str) -> str:
    """Returns what is likely to recur: a category's words, a number's unit or a text's script."""
    if cell in column.units:
        return f"unit\n{column.units[cell]}"
    words = words_of(text := column.texts[cell], column.numbers[cell], kind)
    if kind != "text" and len(words) < PROSE_WORDS:
        return " ".join(sorted(words))
    letters = sorted(filter(str.isalpha, text[:200])) or ["a"]
    usual = letters[len(letters) // 2]
    return f"script\n{usual.isascii() or unicodedata.name(usual, '').partition(' ')[0]}"


def _totals(encoder: TableEncoder, columns: Sequence[Column], units: Units) -> np.ndarray:
    weights, totals = units.counted(1), []
    for name, kind, column in zip(encoder.names, encoder.kinds, columns, strict=True):
        slots, sizes = slots_of(name, kind, column)
        counts = np.bincount(column.codes, weights, len(slots))
        sized = np.bincount(sizes, counts * (slots == NUMBER), SLOTS)
        totals.append(SLOT_WEIGHTS * (np.bincount(slots, counts, SLOTS) + sized))
    return np.stack(totals)

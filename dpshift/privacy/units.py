"""The unit of privacy: a row, or a person with several rows."""

import dataclasses
from typing import Self

import jax
import numpy as np

from dpshift.privacy import noise


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """Which unit of privacy each row belongs to.

    The number of units is public. With persons, the number of rows is not. A *blank* unit is
    counted but has no rows, as in a neighbouring dataset.

    Attributes:
      count: the number of units.
      index: each row's unit, numbered from 0; None where each row is its own unit.
      rows: without `index`, the number of units that are not blank, which is private. None means
        that no unit is blank.
    """

    count: int
    index: np.ndarray | None = None
    rows: int | None = None

    @classmethod
    def of_persons(cls, persons: np.ndarray) -> Self:
        """Returns one unit for each distinct value in `persons`, which holds each row's id."""
        names, index = np.unique(persons, return_inverse=True)
        return cls(len(names), index)

    def keeping(self, is_kept: np.ndarray) -> "Units":
        """Returns the units of the rows that `is_kept` marks. One that loses all rows is blank."""
        if self.index is None:
            return Units(self.count, rows=int(is_kept.sum()))
        return Units(self.count, self.index[is_kept])

    def __str__(self) -> str:
        return f"{self.count:,} {'rows' if self.index is None else 'persons'}"

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Gives each row its unit's entry of `values`."""
        return values[: self.rows] if self.index is None else values[self.index]

    def weights(self, sizes: np.ndarray) -> np.ndarray:
        """Returns row weights, at most 1, under which each unit's `sizes` add up to at most 1.

        With each row's L2 norm as its size, one unit moves the weighted sum by at most 1.
        """
        if self.index is not None:
            sizes = np.bincount(self.index, sizes)
        return self.per_row(1 / np.maximum(sizes, 1))

    def counted(self, most: float) -> np.ndarray:
        """Returns row weights for a count that one unit moves by at most 1.

        A person's rows weigh 1 / `most` each, or less if they are more than `most`. A row that is
        its own unit weighs 1.
        """
        if self.index is None:
            return np.ones(self._slots)
        return self.weights(np.full(len(self.index), 1 / most)) / most

    def drawn(self, key: jax.Array, rate: float) -> np.ndarray:
        """Draws each unit independently at `rate`, and returns a mask of the drawn units' rows."""
        return self.per_row(noise.host_words(key, max(self.count, self._slots))[0] < rate * 2.0**32)

    def split(self, key: jax.Array, count: int) -> tuple[np.ndarray, "Units", "Units"]:
        """Draws `count` of the units, whatever their rows hold.

        Returns a mask of the drawn units' rows, the units of those rows, and those of the others.
        """
        is_drawn = np.arange(self.count) < count
        np.random.default_rng(noise.host_words(key, 4)[0]).shuffle(is_drawn)
        mask = self.per_row(is_drawn)

        def part(units: np.ndarray, rows: np.ndarray) -> Units:
            if self.index is None:
                return Units(int(units.sum()), rows=int(rows.sum()))
            return Units(int(units.sum()), (np.cumsum(units) - 1)[self.index[rows]])

        return mask, part(is_drawn, mask), part(~is_drawn, ~mask)

    def counting(self, count: int) -> "Units":
        """Returns the same units with a released estimate of how many are not blank as `count`."""
        return Units(count, self.index, self._slots if self.index is None else None)

    @property
    def _slots(self) -> int:
        """One more than the highest number of a unit that has rows."""
        if self.index is None:
            return self.count if self.rows is None else self.rows
        return int(self.index.max(initial=-1)) + 1

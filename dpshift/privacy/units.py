"""The unit of privacy: a row, or a person with several rows."""

import dataclasses
from typing import Self

import jax
import numpy as np

from dpshift.privacy import noise


@dataclasses.dataclass(frozen=True, eq=False)
class Units:
    """Whose each row is. `count` is public; with persons, the number of rows is not.

    Attributes:
      count: the number of units.
      index: each row's unit, from 0; None where each row is its own.
      rows: without `index`, how many units are not blank, where some may be. That is private.
    """

    count: int
    index: np.ndarray | None = None
    rows: int | None = None

    @classmethod
    def of_persons(cls, persons: np.ndarray) -> Self:
        names, index = np.unique(persons, return_inverse=True)
        return cls(len(names), index)

    def keeping(self, is_kept: np.ndarray) -> "Units":
        """Those of the marked rows alone. A unit that is left with none is blank, and counts."""
        if self.index is None:
            return Units(self.count, rows=int(is_kept.sum()))
        return Units(self.count, self.index[is_kept])

    def __str__(self) -> str:
        return f"{self.count:,} {'rows' if self.index is None else 'persons'}"

    def per_row(self, values: np.ndarray) -> np.ndarray:
        """Gives each row its unit's value."""
        return values[: self.rows] if self.index is None else values[self.index]

    def weights(self, sizes: np.ndarray) -> np.ndarray:
        """Row weights, at most 1, under which each unit's `sizes` add up to at most 1.

        With each row's L2 norm as its size, a unit moves the weighted sum by at most 1.
        """
        if self.index is not None:
            sizes = np.bincount(self.index, sizes)
        return self.per_row(1 / np.maximum(sizes, 1))

    def counted(self, most: float) -> np.ndarray:
        """Row weights that add up to at most 1 a unit, and are equal up to `most` rows a unit."""
        if self.index is None:
            return self.per_row(np.ones(self.count))
        return self.weights(np.full(len(self.index), 1 / most)) / most

    def drawn(self, key: jax.Array, rate: float) -> np.ndarray:
        """Marks the rows of units that are each drawn independently at `rate`."""
        return self.per_row(noise.host_words(key, self.count)[0] < rate * 2.0**32)

"""Means over seeds, with a deviation or an interval, and how a table writes them."""

import functools
import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

ERROR_RATE = 0.05
INTERVALS = (
    "Brackets are 95% t intervals, paired by seed. In each column they hold together for all rows "
    "of one method, at all its noise levels, so a longer table has wider ones."
)


class Cell(str):
    """The text of a table's cell, which also carries the numbers that a CSV export writes instead.

    `values` holds them by the suffix of their column: "" for the value itself, and such as "sd".
    """

    values: dict[str, float | str]

    def __new__(cls, text: str, value: float | str, **more: float) -> Self:
        cell = super().__new__(cls, text)
        cell.values = {"": value} | more
        return cell


def decimals(value: float, signed: bool = False) -> str:
    """A number to three decimals, or "n/a". A tiny negative number does not become -0.000."""
    return "n/a" if pd.isna(value) else f"{round(value, 3) + 0.0:{'+' if signed else ''}.3f}"


class Interval(NamedTuple):
    """A mean with its confidence interval, whose ends are NaN with fewer than two seeds."""

    mean: float
    low: float
    high: float

    def text(self) -> Cell:
        """A cell such as "+0.012 [-0.003, +0.027]"."""
        mean, low, high = (decimals(value, signed=True) for value in self)
        text = mean if pd.isna(self.low) else f"{mean} [{low}, {high}]"
        return Cell(text, self.mean, low=self.low, high=self.high)


class Estimate(NamedTuple):
    """A mean over seeds and their sample standard deviation. One NaN seed makes both NaN."""

    mean: float
    std: float
    seeds: int

    @classmethod
    def of(cls, values: pd.Series | np.ndarray) -> "Estimate":
        """The estimate from one value for each seed."""
        found, seeds = np.asarray(values, float), len(values)
        with np.errstate(invalid="ignore", over="ignore"):  # a diverged run's score may be inf
            mean = found.mean() if seeds else math.nan
            return cls(mean, found.std(ddof=1) if seeds > 1 else math.nan, seeds)

    def text(self, signed: bool = False) -> Cell:
        """A cell such as "0.650 ± 0.071"."""
        mean = decimals(self.mean, signed)
        text = mean if pd.isna(self.std) else f"{mean} ± {self.std:.3f}"
        return Cell(text, self.mean, sd=self.std)

    def interval(self, comparisons: int, rows: float) -> Interval:
        """The 95% Student's t interval of a difference that is paired by seed.

        Seeds share their test rows, and can agree closely on a difference that a handful of rows
        make. So the interval reaches at least the least difference that McNemar's test could find.

        Args:
          comparisons: how many intervals must hold together, for Bonferroni's correction.
          rows: the number of test rows that the score rests on.
        """
        if self.seeds < 2 or pd.isna(self.mean):
            return Interval(self.mean, math.nan, math.nan)
        t, z = _critical_values(comparisons, self.seeds)
        reach = max(t * self.std / math.sqrt(self.seeds), z**2 / max(rows, 1))
        return Interval(self.mean, self.mean - reach, self.mean + reach)


@functools.cache
def _critical_values(comparisons: int, seeds: int) -> tuple[float, float]:
    tail = ERROR_RATE / 2 / comparisons
    return stats.t.isf(tail, seeds - 1), stats.norm.isf(tail)


def margin_estimate(runs: pd.DataFrame, split: str, metric: str = "accuracy") -> Estimate:
    """The estimate of one metric on one split, from the rows of a margin study's results."""
    return Estimate.of(runs.loc[(runs.split == split) & (runs.metric == metric), "value"])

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
    """A cell's text, with the values that a CSV file holds in its place, by column suffix."""

    values: dict[str, float | str]

    def __new__(cls, text: str, value: float | str, **more: float) -> Self:
        cell = super().__new__(cls, text)
        cell.values = {"": value} | more
        return cell


def decimals(value: float, signed: bool = False) -> str:
    return "n/a" if pd.isna(value) else f"{round(value, 3) + 0.0:{'+' if signed else ''}.3f}"


class Interval(NamedTuple):
    """Its ends are NaN with fewer than two seeds."""

    mean: float
    low: float
    high: float

    def text(self) -> Cell:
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
        found, seeds = np.asarray(values, float), len(values)
        with np.errstate(invalid="ignore", over="ignore"):  # a diverged run's score may be inf
            mean = found.mean() if seeds else math.nan
            return cls(mean, found.std(ddof=1) if seeds > 1 else math.nan, seeds)

    def text(self, signed: bool = False) -> Cell:
        mean = decimals(self.mean, signed)
        text = mean if pd.isna(self.std) else f"{mean} ± {self.std:.3f}"
        return Cell(text, self.mean, sd=self.std)

    def interval(self, comparisons: int, rows: float) -> Interval:
        """Student's t for a difference paired by seed, with Bonferroni's correction.

        Seeds share the test `rows`, and can agree closely on a difference that a handful of them
        make. So it reaches at least as far as the least difference that McNemar's test could find.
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
    return Estimate.of(runs.loc[(runs.split == split) & (runs.metric == metric), "value"])

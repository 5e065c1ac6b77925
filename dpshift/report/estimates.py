"""Numbers as the text of a table's cell: a mean with its interval, or with its deviation."""

import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from dpshift.studies.verdict.samples import Interval

INTERVALS = (
    "Brackets are 95% intervals that cover the seeds and the draw of the test rows. Those of "
    "differences from ERM hold together for all rows of one method, so a longer table has wider "
    "ones."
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


def interval_cell(interval: Interval, *, signed: bool = False, **more: float) -> Cell:
    """A cell such as "+0.012 [-0.003, +0.027]"; without ends, the estimate alone."""
    mean, low, high = (decimals(value, signed) for value in interval)
    text = mean if pd.isna(interval.low) else f"{mean} [{low}, {high}]"
    return Cell(text, interval.mean, **more, low=interval.low, high=interval.high)


def p_cell(p_value: float) -> Cell:
    """A p-value, rounded up so that it never seems to pass a level that it missed."""
    text = "<0.001" if p_value < 0.001 else decimals(np.ceil(round(1000 * p_value, 6)) / 1000)
    return Cell(text, p_value)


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

    @property
    def low(self) -> float:
        """One deviation below the mean."""
        return self.mean - self.std

    @property
    def high(self) -> float:
        """One deviation above the mean."""
        return self.mean + self.std


def margin_estimate(runs: pd.DataFrame, split: str, metric: str = "accuracy") -> Estimate:
    """The estimate of one metric on one split, from the rows of a margin study's results."""
    return Estimate.of(runs.loc[(runs.split == split) & (runs.metric == metric), "value"])

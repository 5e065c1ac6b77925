"""Scores with their two errors, from the seeds and from the test rows, and their intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import special

from dpshift.studies import halves, metrics

ERROR_RATE = 0.05
# The last axis of packed scores. `_BOUND` bounds the rows' deviation where no halves are stored,
# and `_ONE_ROW` is what one row can move the score.
_VALUE, _BOUND, _ONE_ROW, _HALVES = 0, 1, 2, slice(3, None)
_WIDTH = 3 + halves.COUNT
_TEST_SET = ["scenario", "split", "shift", "severity"]
_BOUNDED = ("accuracy", "balanced_accuracy", "auc")


class Interval(NamedTuple):
    """An estimate with its confidence interval, whose ends are NaN if nothing supports them."""

    mean: float
    low: float
    high: float

    @classmethod
    def mean_of(cls, intervals: Sequence["Interval"]) -> "Interval":
        """That of the mean, which holds however closely the estimates' errors go together."""
        return cls(*np.mean(intervals, axis=0).tolist())

    def within(self, least: float, most: float) -> "Interval":
        """The same, with its ends kept to the values that are possible."""
        return Interval(*np.clip(self, least, most).tolist())


class Level(NamedTuple):
    """How often an interval may miss.

    Attributes:
      error_rate: of the interval.
      looks: how many times the study has been finished, each time with more seeds.
    """

    error_rate: float = ERROR_RATE
    looks: int = 1

    def of_rows(self) -> float:
        """The multiple of the test rows' standard error. Every look has the same rows."""
        return float(-special.stdtrit(halves.COUNT, self.error_rate / 2))

    def of_seeds(self, freedom: np.ndarray | float) -> np.ndarray:
        """The multiple of the seeds' standard error. The shares of all looks sum to 0.95."""
        share = 0.8 if self.looks == 1 else 0.15 / (self.looks * (self.looks - 1))
        return -special.stdtrit(freedom, share * self.error_rate / 2)

    def among(self, comparisons: int) -> "Level":
        """The level at which that many intervals hold together, by Bonferroni's correction."""
        return self._replace(error_rate=self.error_rate / max(comparisons, 1))


def with_rows(table: pd.DataFrame, rows_per_person: int = 1, classes: int = 1) -> pd.DataFrame:
    """Adds two columns, with the size of the smallest group or class that each score rests on.

    One row moves the score by at most 1 / `rows`. `units` is a least number of independent rows, or
    NaN if that would bound nothing.
    """
    test_set = table.groupby(_TEST_SET, dropna=False, sort=False).ngroup().to_numpy()
    counts = table["count"].to_numpy(float, na_value=math.nan)
    codes, names = pd.factorize(table.metric)
    bases = list(map(metrics.base_of, names))

    def least(values: np.ndarray, where: np.ndarray) -> np.ndarray:
        found = np.full(test_set.max(initial=0) + 1, math.nan)
        np.fmin.at(found, test_set[where], values[where])
        return found[test_set]

    def marked(flags: Sequence[bool]) -> np.ndarray:
        return np.array(flags, bool)[codes]

    has_groups = marked([name != base for name, base in zip(names, bases, strict=True)])
    is_group = (table.group != "").to_numpy()
    rows = np.where(has_groups & ~is_group, np.fmin(least(counts, is_group), counts), counts)
    rarest = [least(table.value.to_numpy(), marked(names == name)) for name in metrics.RAREST]
    by_class = marked([base in ("balanced_accuracy", "auc") for base in bases])
    units = np.where(by_class, np.where(has_groups, rarest[1], rarest[0]), rows)
    is_bounded = marked([base in _BOUNDED for base in bases])
    # A squared error or a user's metric has units, and no step of one row.
    has_step = marked([metrics.metric_of(base).limits[1] == 1 for base in bases])
    # Balanced accuracy divides each class's share by the number of classes.
    shares = np.where(marked([name == "balanced_accuracy" for name in names]), classes, 1)
    return table.assign(
        rows=np.where(has_step, np.fmin(units * shares, rows), math.inf),
        units=np.where(is_bounded, np.maximum(units / rows_per_person, 1), math.nan),
    )


def packed(rows: pd.DataFrame) -> np.ndarray:
    """Rows of a table from `with_rows` as an array, in which a mean is that of the scores."""
    found = np.empty((len(rows), _WIDTH))
    value = found[:, _VALUE] = rows.value.to_numpy()
    # This bounds the variance of a mean of values from 0 to 1, and by Birnbaum and Klose an AUC's.
    found[:, _BOUND] = np.sqrt(np.abs(value * (1 - value)) / rows.units.to_numpy())
    found[:, _ONE_ROW] = 1 / np.fmax(rows.rows.to_numpy(), 1)
    found[:, _HALVES] = halves.from_text(rows.halves.tolist())
    return found


def means(scores: np.ndarray, cells: np.ndarray, count: int) -> np.ndarray:
    """The mean of packed scores in each of `count` cells; NaN for an empty one."""
    sums = np.zeros((count, scores.shape[1]))
    np.add.at(sums, cells, scores)
    with np.errstate(invalid="ignore"):
        return sums / np.bincount(cells, minlength=count)[:, None]


def difference(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Packed scores minus others. Without halves, their errors may at worst add up."""
    found = one - other
    found[..., _BOUND] = one[..., _BOUND] + other[..., _BOUND]
    found[..., _ONE_ROW] = np.maximum(one[..., _ONE_ROW], other[..., _ONE_ROW])
    return found


def values(scores: np.ndarray) -> np.ndarray:
    """The plain values of packed scores."""
    return scores[..., _VALUE]


class Moments(NamedTuple):
    """The mean over seeds of one or more scores, and its covariance from each source.

    Attributes:
      mean: (..., score).
      by_seed: (..., score, score).
      by_row: the same shape.
      by_one_row: the same shape. A few rows that all differ one way seem to have little variance,
        so every score gets that of two more such rows.
      seeds: (...), how many have all the scores.
      is_paired: (...), whether `by_row` comes from halves, and is not a mere bound.
    """

    mean: np.ndarray
    by_seed: np.ndarray
    by_row: np.ndarray
    by_one_row: np.ndarray
    seeds: np.ndarray
    is_paired: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray) -> Self:
        """From packed scores, as (..., seed, score, packed). A seed with a NaN is left out."""
        is_kept = np.isfinite(values(scores)).all(axis=-1)
        has_halves = is_kept & np.isfinite(scores[..., -1]).all(axis=-1)
        seeds, each = is_kept.sum(axis=-1), np.eye(scores.shape[-2])

        def over_seeds(part: np.ndarray, where: np.ndarray) -> np.ndarray:
            where = where[..., None, None]
            return np.where(where, part, 0).sum(axis=-3) / where.sum(axis=-3)

        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            mean = over_seeds(scores[..., : _HALVES.start], is_kept)
            off = values(scores) - values(mean)[..., None, :]
            by_seed = over_seeds(off[..., :, None] * off[..., None, :], is_kept)
            by_seed /= seeds[..., None, None] - 1
            departures = over_seeds(scores[..., _HALVES], has_halves)
            paired = departures @ departures.swapaxes(-1, -2) / halves.COUNT
        # This much holds whatever the correlation between the scores.
        bound = len(each) * each * mean[..., _BOUND, None] ** 2
        is_paired = has_halves.any(axis=-1)
        by_row = np.where(is_paired[..., None, None], paired, bound)
        by_one_row = 2 * each * mean[..., _ONE_ROW, None] ** 2
        return cls(values(mean), by_seed, by_row, by_one_row, seeds, is_paired)


def _arrays(rows: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return rows.seed.to_numpy(int), rows.severity.to_numpy(int, na_value=-1), packed(rows)


class Sample(NamedTuple):
    """One score on each seed, with what is known of its dependence on the test rows.

    Attributes:
      seeds: in rising order.
      scores: packed, one for each seed.
    """

    seeds: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, rows: pd.DataFrame) -> Self:
        """Averages rows of a table from `with_rows` within each seed, weighing severities alike.

        A seed that lacks one of the severities is left out.
        """
        return cls._of(*_arrays(rows))

    @classmethod
    def each(cls, rows: pd.DataFrame, keys: Sequence[str]) -> dict[tuple, Self]:
        """The same for each group of rows that agree in the columns `keys`."""
        arrays, groups = _arrays(rows), rows.groupby(list(keys), sort=False).indices
        return {
            key if isinstance(key, tuple) else (key,): cls._of(*(a[kept] for a in arrays))
            for key, kept in groups.items()
        }

    @classmethod
    def _of(cls, seed: np.ndarray, level: np.ndarray, scores: np.ndarray) -> Self:
        (seeds, seed), (levels, level) = np.unique_inverse(seed), np.unique_inverse(level)
        cells, shape = seed * len(levels) + level, (len(seeds), len(levels))
        found = means(scores, cells, math.prod(shape)).reshape(*shape, _WIDTH)
        is_whole = np.bincount(cells, minlength=math.prod(shape)).reshape(shape).all(axis=1)
        return cls(seeds[is_whole], found[is_whole].sum(axis=1) / max(len(levels), 1))

    @property
    def deviation(self) -> float:
        """The sample standard deviation over seeds."""
        with np.errstate(invalid="ignore", over="ignore"):
            return float(values(self.scores).std(ddof=1)) if len(self.seeds) > 1 else math.nan

    def minus(self, other: "Sample") -> "Sample":
        """The difference, paired by seed and by row, on the seeds that both have."""
        seeds, mine, theirs = np.intersect1d(self.seeds, other.seeds, return_indices=True)
        return Sample(seeds, difference(self.scores[mine], other.scores[theirs]))

    def taking_rows_as_given(self) -> "Sample":
        """The same with no error from the rows, as for a score on the training rows."""
        scores = np.zeros_like(self.scores)
        scores[:, _VALUE] = values(self.scores)
        return Sample(self.seeds, scores)

    def interval(self, level: Level) -> Interval:
        """The mean, and an interval that covers seeds and test rows. One NaN seed makes all NaN."""
        if not len(self.seeds) or not np.isfinite(values(self.scores)).all():
            return Interval(math.nan, math.nan, math.nan)
        found = Moments.of(self.scores[:, None])
        square = level.of_seeds(found.seeds - 1) ** 2 * found.by_seed
        square += level.of_rows() ** 2 * (found.by_row + found.by_one_row)
        mean, reach = found.mean.item(), math.sqrt(square.item())
        return Interval(mean, mean - reach, mean + reach)

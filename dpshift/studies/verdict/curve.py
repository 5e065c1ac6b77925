"""Effective robustness against ERM's curve, with its interval. docs/robustness.md has the rule.

At each of ERM's checkpoints, x and y are the method's score minus ERM's, in distribution and under
the shift; higher is better. Effective robustness is y where x = 0. Each point of the curve has an
error ellipse, and the interval spans every y at which some ellipse meets x = 0.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dpshift.studies.verdict.samples import Interval, Level, Moments

_ALONG = np.linspace(0, 1, 21)
_MOST_BORROWED = 2.0  # degrees of freedom


class Growth(NamedTuple):
    """How many times the seeds and the test rows of a study that was not run."""

    seeds: float = 1
    rows: float = 1


class Lead(NamedTuple):
    """A method's lead over each point of ERM's curves, for one training set and one shift.

    Attributes:
      moments: of (x, y) at each point.
      freedom: the degrees of freedom of each point's `by_seed`.
      run: the number of each point's ERM run. A run's points are in the order of training.
      steps: the steps that each point had trained for.
    """

    moments: Moments
    freedom: np.ndarray
    run: np.ndarray
    steps: np.ndarray

    @classmethod
    def of(cls, scores: np.ndarray, run: np.ndarray, steps: np.ndarray, sign: int) -> Self:
        """From packed differences, as (point, seed, x or y, packed); `sign` is -1 for a loss."""
        found = Moments.of(scores)
        return cls(found._replace(mean=sign * found.mean), found.seeds - 1.0, run, steps)

    def borrowing(self, others: Sequence["Lead"]) -> "Lead":
        """Shares the seeds' variance with other leads over these points, as far as they agree."""
        if not others:
            return self
        own = self.moments.by_seed
        theirs = np.mean([other.moments.by_seed for other in others], axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):
            ratio = theirs[:, 1, 1] / own[:, 1, 1]
            agreement = np.nan_to_num(np.minimum(ratio, 1 / ratio))
            borrowed = min(_MOST_BORROWED, len(others) / 2) * agreement
            share = np.nan_to_num(borrowed / (self.freedom + borrowed))[:, None, None]
        shared = own + share * np.nan_to_num(theirs - own)
        return self._replace(
            moments=self.moments._replace(by_seed=shared), freedom=self.freedom + borrowed
        )


class Reading:
    """Reads one `Lead` at x = 0.

    Attributes:
      estimate: the lead over the best of the ERM runs that reach the method's score.
      is_beyond: whether none does, so that the curve is continued.
    """

    def __init__(self, lead: Lead) -> None:
        seeds = lead.moments.seeds
        kept = np.flatnonzero(seeds >= np.clip(seeds.max(initial=0), 1, 2))
        self._moments = Moments(*(part[kept] for part in lead.moments))
        self._freedom, run, steps = lead.freedom[kept], lead.run[kept], lead.steps[kept]
        self.estimate, self.is_beyond = math.nan, False
        self.is_paired = bool(self._moments.is_paired.all())
        self._first = first = np.flatnonzero(run[1:] == run[:-1])
        if not len(first):
            return
        x, y = self._moments.mean.T
        with np.errstate(divide="ignore", invalid="ignore"):
            self._bend = np.nan_to_num(np.abs(np.log(steps[first + 1] / steps[first])), posinf=1e9)
        self._rays = [
            (end, way, slope)
            for end, way in ((x.argmin(), -1), (x.argmax(), 1))
            for slope in _slopes(x[run == run[end]], y[run == run[end]])
        ]
        at = first[(x[first] > 0) != (x[first + 1] > 0)]
        crossings = y[at] + (y[at + 1] - y[at]) * x[at] / (x[at] - x[at + 1])
        by_run = [crossings[run[at] == number].mean() for number in set(run[at])]
        self.is_beyond = not by_run
        if self.is_beyond:
            nearest = np.abs(x).argmin()
            slopes = _slopes(x[run == run[nearest]], y[run == run[nearest]])
            by_run = [y[nearest] - np.mean(slopes) * x[nearest]]
        self.estimate = float(min(by_run))

    def interval(self, level: Level, growth: Growth = Growth()) -> Interval:  # noqa: B008
        """The estimate and its interval; with `growth`, as a larger study would have it."""
        moments, first = self._moments, self._first
        if math.isnan(self.estimate):
            return Interval(math.nan, math.nan, math.nan)
        t = level.of_seeds((self._freedom + 1) * growth.seeds - 1)[:, None, None]
        by_row = (moments.by_row + moments.by_one_row / growth.rows) / growth.rows
        ellipses = t**2 * moments.by_seed / growth.seeds + level.of_rows() ** 2 * by_row
        if not np.isfinite(ellipses).all():
            return Interval(self.estimate, math.nan, math.nan)
        points = np.c_[moments.mean, ellipses[:, 0, 0], ellipses[:, 1, 1], ellipses[:, 0, 1]]
        starts, ends = [points[first]], [points[first + 1]]
        for end, way, slope in self._rays:
            length = way * (abs(points[end, 0]) + 2 * math.sqrt(points[end, 2]))
            starts.append(points[end, None])
            ends.append(points[end, None] + length * np.array([1, slope, 0, 0, 0]))
        bend = np.r_[self._bend, np.zeros(len(self._rays))]
        low, high = _cuts(np.concatenate(starts), np.concatenate(ends), bend)
        return Interval(self.estimate, min(low, self.estimate), max(high, self.estimate))


def _slopes(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """The slopes at which a curve may go on past its end: 0 to 1, and that of its own points."""
    spread = np.var(x)
    fitted = np.mean((x - x.mean()) * y) / spread if spread else 0.0
    return min(fitted, 0), max(fitted, 1)


def _cuts(starts: np.ndarray, ends: np.ndarray, bend: np.ndarray) -> tuple[float, float]:
    """The least and most y at which x = 0 cuts an ellipse on these lines.

    A point is (x, y, xx, yy, xy). `bend` is the logarithm of the ratio of a line's steps.
    """
    change = ends - starts
    reach = np.sqrt(np.maximum(starts[:, 2], ends[:, 2]) + 1e-24)[:, None] * [-1, 1]
    # Only the part of a line that is within reach of x = 0 is searched.
    run = np.where(change[:, 0] == 0, 1e-300, change[:, 0])[:, None]
    near = np.clip((reach - starts[:, :1]) / run, 0, 1)
    share = near[:, :1] + (near[:, 1:] - near[:, :1]) * _ALONG
    share = np.c_[share, np.clip(-starts[:, :1] / run, 0, 1)]
    x, y, xx, yy, xy = starts.T[..., None] + change.T[..., None] * share
    xx = np.maximum(xx, 1e-24)
    centre, is_cut = y - xy / xx * x, x**2 <= xx
    half = np.sqrt(np.abs((1 - np.minimum(x**2 / xx, 1)) * (yy - xy**2 / xx)))
    # Between two checkpoints the curve may bend, but not past either of them.
    rise, bent = change[:, 1:2], share * (1 - share) * bend[:, None]
    back, on = -np.minimum(bent, share) * rise, np.minimum(bent, 1 - share) * rise
    low, high = centre - half + np.minimum(back, on), centre + half + np.maximum(back, on)
    return float(low[is_cut].min(initial=math.inf)), float(high[is_cut].max(initial=-math.inf))

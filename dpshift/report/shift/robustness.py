"""Effective robustness: a shifted score, less ERM's at the same in-distribution score."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpshift.report.estimates import Estimate, Interval
from dpshift.report.shift import gaps
from dpshift.report.shift.study import ERM, Method, Study
from dpshift.studies import metrics
from dpshift.studies.shift.methods import SETTINGS

# How far ERM's curve is continued beyond its best and worst checkpoints.
REACH = 0.02
_RUN = ["scenario", "seed", *SETTINGS]
_MODEL = [*_RUN, "step"]
_COLUMNS = ["familiar", "shifted", "effective", "least", "most", "above", "below"]


def in_distribution(runs: pd.DataFrame, metric: str) -> pd.Series:
    """Each model's score on rows like its training rows.

    That is its unshifted test set. A skewed training set has none, and it is then the accuracy of
    the test groups, weighted as in training. For a loss, or failing that, it is the validation
    score.
    """
    is_whole, is_scored = runs.group == "", runs.metric == metric
    is_test = runs.split == "test"
    # Equal test groups are no sample of the training rows, even where the attribute is even.
    is_unshifted = (runs.severity == 0) & ~runs.origin.isin(["resampled", "generated"])
    sources = [
        is_test & is_unshifted & is_scored,
        is_test & (runs.metric == "train_weighted_accuracy") & (not metrics.is_loss(metric)),
        (runs.split == "validation") & is_scored,
    ]
    rows = runs[[*_MODEL, "value"]].assign(source=np.select(sources, [1, 2, 3]))
    rows = _filled(rows[is_whole & (rows.source > 0)])
    scores = gaps.means(rows, ["source", *_MODEL], ["value"]).value.droplevel("source")
    return scores[~scores.index.duplicated()].rename("familiar")


def _filled(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.fillna(dict.fromkeys(("step", *SETTINGS), -1))


def points(study: Study, runs: pd.DataFrame, shift: str | None = None) -> pd.DataFrame:
    """Each model's `familiar` and `shifted` score at each severity, or under one `shift` alone."""
    is_scored = (runs.split == "test") & (runs.metric == study.results.verdict_metric)
    is_kept = is_scored if shift is None else is_scored & (runs["shift"] == shift)
    tests = runs.loc[is_kept, [*_MODEL, "severity", "value"]]
    shifted = gaps.means(_filled(tests), [*_MODEL, "severity"], ["value"])
    shifted = shifted.reset_index().rename(columns={"value": "shifted"})
    familiar = in_distribution(runs, metrics.base_of(study.results.verdict_metric))
    return shifted.merge(familiar.reset_index(), how="left", on=_MODEL)


class Reading(NamedTuple):
    """A curve's `value`, the range that its bend allows, and how far past its ends it was read."""

    value: float
    low: float
    high: float
    beyond: float


def read_curve(xs: np.ndarray, ys: np.ndarray, x: float) -> Reading:
    """On the straight line between the two nearest checkpoints."""
    xs, place = np.unique(xs, return_inverse=True)
    if len(xs) < 2 or math.isnan(x):
        return Reading(math.nan, math.nan, math.nan, 0.0)
    ys = np.bincount(place, ys) / np.bincount(place)
    value, right = float(np.interp(x, xs, ys)), int(np.searchsorted(xs, x))
    if beyond := float(x - np.clip(x, xs[0], xs[-1])):
        # Holding the curve level there would credit a model for merely being a little better.
        value += max(np.polyfit(xs, ys, 1)[0], 0) * np.clip(beyond, -REACH, REACH)
    if beyond or xs[right] == x:
        return Reading(value, value, value, beyond)
    # A curve that bends one way stays between its chord and the neighbouring chords, continued.
    slopes, ends = np.diff(ys) / np.diff(xs), ys[right - 1 : right + 1]
    continued = [
        ys[i] + slopes[i] * (x - xs[i]) for i in (right - 2, right) if 0 <= i < len(slopes)
    ]
    low = np.clip(max(continued, default=-math.inf), ends.min(), value)
    high = np.clip(min(continued, default=math.inf), value, ends.max())
    return Reading(value, float(low), float(high), 0.0)


class Baseline:
    """ERM's curves: for each training set, seed and severity, one through each run's checkpoints.

    The chosen run's curve defines effective robustness. The others, a slow run among them, only
    raise the bar for a lead, since a mere change of learning rate must not pass for robustness.
    """

    def __init__(self, study: Study, shift: str | None = None) -> None:
        self._study, self._shift = study, shift
        self._sign = -1 if metrics.is_loss(study.results.verdict_metric) else 1
        table = study.results.table
        along = points(
            study, table[(table.method == ERM.name) | table.step.notna()], shift
        ).dropna()
        chosen = set(_filled(study.runs(ERM))[_RUN].itertuples(index=False, name=None))
        self._curves: dict[tuple, list[tuple[np.ndarray, np.ndarray]]] = {}
        self._chosen: dict[tuple, tuple[np.ndarray, np.ndarray]] = {}
        for (*run, severity), rows in along.groupby([*_RUN, "severity"]):
            curve = (self._sign * rows.familiar.to_numpy(), self._sign * rows.shifted.to_numpy())
            self._curves.setdefault(key := (*run[:2], severity), []).append(curve)
            if tuple(run) in chosen:
                self._chosen[key] = curve

    def against(self, method: Method) -> pd.DataFrame:
        """By (severity, seed), on the seeds that ERM has finished too.

        `least` and `most` are effective robustness against the ends of what ERM may score there.
        `above` and `below` are positive where the in-distribution score is out of ERM's reach.
        """
        found = []
        for row in points(self._study, self._study.runs(method), self._shift).itertuples():
            if (key := (row.scenario, row.seed, row.severity)) not in self._chosen:
                continue
            own = read_curve(*self._chosen[key], x := self._sign * row.familiar)
            others = (read_curve(*curve, x) for curve in self._curves[key])
            best = max([own.high, *(other.high for other in others if abs(other.beyond) <= REACH)])
            effective, *ends = (row.shifted - self._sign * y for y in (own.value, own.low, best))
            scores = (row.familiar, row.shifted, effective, *sorted(ends))
            found.append((row.severity, row.seed, *scores, own.beyond > REACH, own.beyond < -REACH))
        frame = pd.DataFrame(found, columns=["severity", "seed", *_COLUMNS], dtype=float)
        return gaps.means(frame, ["severity", "seed"], _COLUMNS)


def interval(
    study: Study, row: dict[str, Estimate], method: Method, shifts: int, severities: list[int]
) -> Interval:
    """Of a row of `Baseline.against`: over seeds, and over the doubt about ERM's curve."""
    usual, least, most = (
        study.interval(row[column], method, shifts, severities, study.results.verdict_metric)
        for column in ("effective", "least", "most")
    )
    return Interval(usual.mean, min(usual.low, least.low), max(usual.high, most.high))

"""Effective robustness: a shifted score, less ERM's at the same in-distribution score."""

import math

import numpy as np
import pandas as pd

from dpshift.report.shift import gaps
from dpshift.report.shift.study import CHECKPOINTS, ERM, Method, Study
from dpshift.studies import metrics

# How far ERM's curve is continued beyond its best and worst checkpoints.
REACH = 0.02
_MODEL = ["scenario", "seed", "step"]
_COLUMNS = ["familiar", "shifted", "baseline", "effective", "above", "below"]


def in_distribution(runs: pd.DataFrame, metric: str) -> pd.Series:
    """Each model's score on rows like its training rows, by (scenario, seed, step).

    That is its unshifted test set. A skewed training set has none, and the test groups are then
    weighted as in training; metrics that cannot be weighted take the validation rows.
    """
    runs = runs[runs.group == ""].fillna({"step": -1})
    tests = runs[runs.split == "test"]
    sources = [
        tests[(tests.severity == 0) & (tests.metric == metric)],
        tests[tests.metric == f"train_weighted_{metric}"],
        runs[(runs.split == "validation") & (runs.metric == metric)],
    ]
    scores = pd.concat([gaps.means(rows, _MODEL, ["value"]).value for rows in sources])
    return scores[~scores.index.duplicated()].rename("familiar")


def points(study: Study, *methods: Method, shift: str | None = None) -> pd.DataFrame:
    """Each model's `familiar` and `shifted` score at each severity, or under one `shift` alone."""
    runs = pd.concat([study.runs(method) for method in methods])
    tests = runs[(runs.split == "test") & (runs.metric == study.results.verdict_metric)]
    tests = tests if shift is None else tests[tests["shift"] == shift]
    shifted = gaps.means(tests.fillna({"step": -1}), [*_MODEL, "severity"], ["value"])
    shifted = shifted.reset_index().rename(columns={"value": "shifted"})
    return shifted.merge(in_distribution(runs, study.metric).reset_index(), how="left", on=_MODEL)


class Baseline:
    """ERM's curves: for each training set, seed and severity, through that run's checkpoints."""

    def __init__(self, study: Study, shift: str | None = None) -> None:
        self._study, self._shift = study, shift
        self._sign = -1 if metrics.is_loss(study.results.verdict_metric) else 1
        along = points(study, ERM, CHECKPOINTS, shift=shift).dropna()
        self._curves = {
            key: (rows.familiar.to_numpy(), self._sign * rows.shifted.to_numpy())
            for key, rows in along.groupby(["scenario", "seed", "severity"])
        }

    def against(self, method: Method) -> pd.DataFrame:
        """By (severity, seed), on the seeds that ERM has finished too.

        `above` and `below` are positive where the in-distribution score is out of ERM's reach.
        """
        found = []
        for row in points(self._study, method, shift=self._shift).itertuples():
            if curve := self._curves.get((row.scenario, row.seed, row.severity)):
                baseline, beyond = read_curve(*curve, row.familiar)
                baseline *= self._sign
                scores = (row.familiar, row.shifted, baseline, row.shifted - baseline)
                found.append((row.severity, row.seed, *scores, beyond > REACH, beyond < -REACH))
        frame = pd.DataFrame(found, columns=["severity", "seed", *_COLUMNS], dtype=float)
        return gaps.means(frame, ["severity", "seed"], _COLUMNS)


def read_curve(xs: np.ndarray, ys: np.ndarray, x: float) -> tuple[float, float]:
    """The straight line between the two nearest checkpoints, and how far `x` is beyond them all."""
    xs, place = np.unique(xs, return_inverse=True)
    if len(xs) < 2 or math.isnan(x):
        return math.nan, 0.0
    ys = np.bincount(place, ys) / np.bincount(place)
    beyond = x - np.clip(x, xs[0], xs[-1])
    # Holding the curve level there would credit a model for merely being a little better.
    slope = max(np.polyfit(xs, ys, 1)[0], 0) if beyond else 0
    return float(np.interp(x, xs, ys) + slope * np.clip(beyond, -REACH, REACH)), float(beyond)

"""ERM's curves, and each method's place beside them: scores in distribution and under a shift."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dpshift.studies import metrics
from dpshift.studies.shift.methods import SETTINGS
from dpshift.studies.verdict import samples
from dpshift.studies.verdict.compared import CHECKPOINTS, ERM, SLOW, Compared, MethodLevel
from dpshift.studies.verdict.curve import Lead


def in_distribution(runs: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Of one training set's results, the scores on rows like its training rows.

    Those are its unshifted test set's. A skewed training set has none, and they are then the
    accuracy of the test groups, weighted as in training. For a loss, or failing that, they are the
    validation scores.
    """
    runs = runs[runs.metric.isin([metric, "train_weighted_accuracy"])]
    is_scored, is_test = runs.metric == metric, runs.split == "test"
    # Equal test groups are no sample of the training rows, even where the attribute is even.
    is_unshifted = (runs.severity == 0).fillna(False) & ~runs.origin.isin(
        ["resampled", "generated"]
    )
    sources = [
        is_test & is_unshifted & is_scored,
        is_test & ~is_scored & (not metrics.is_loss(metric)),
        (runs.split == "validation") & is_scored,
    ]
    return runs[next((source for source in sources if source.any()), sources[0])]


class Placed(NamedTuple):
    """Packed scores of some models, as (model, seed, ...). Those not measured are NaN.

    Attributes:
      home: in distribution.
      shifted: with a further axis for the shifts.
      is_run: whether each model and seed has scores at all, even undefined ones.
    """

    home: np.ndarray
    shifted: np.ndarray
    is_run: np.ndarray

    def at(self, shifts: Sequence[int]) -> np.ndarray:
        """(model, seed, x or y, packed), with y averaged over these places in `shifted`."""
        return np.stack([self.home, self.shifted[:, :, shifts].mean(axis=2)], axis=2)


class Baseline:
    """The curves of all ERM's runs on one training set.

    A lead must hold against each of them, since a mere change of learning rate must not pass for
    robustness.

    Args:
      study: the results.
      scenario: the training set's name.
      by: the column that tells the shifts apart: "severity", or "shift" for single corruptions.

    Attributes:
      shifts: that column's values in this training set's test sets.
      run: for each point of the curves, the number of its run.
      rates: each run's learning rate.
      steps: how long each point had trained.
    """

    def __init__(self, study: Compared, scenario: str, by: str = "severity") -> None:
        self._study, self.scenario, self._by = study, scenario, by
        self._score, grid = study.results.verdict_metric, study.grid
        grid = grid[grid.scenario == scenario]
        tests = study.tests[study.tests.scenario == scenario]
        self.shifts = tests[by][tests.severity.isin(study.judged_severities)].unique().tolist()
        self._seeds = np.unique(grid.seed.to_numpy(int))
        rows = grid[grid.method.isin([ERM.name, CHECKPOINTS.name, SLOW.name])]
        rows = rows.assign(run=rows.groupby(SETTINGS, dropna=False).ngroup())
        taken = rows[rows.metric == "steps"].groupby("run").value.mean()
        self.rates = rows.groupby("run").learning_rate.first().to_numpy()
        rows = rows[rows.split != "train"]
        steps = rows.step.to_numpy(float, na_value=math.inf)
        points, point = np.unique(np.c_[rows.run, steps], axis=0, return_inverse=True)
        self._erm = self._placed(rows.assign(model=point.ravel()), len(points))
        self.run, self.steps = points[:, 0].astype(int), points[:, 1]
        for number in range(len(self.rates)):
            self._complete(np.flatnonzero(self.run == number), taken.get(number, math.nan))
        # A fast run leaps from its start, and the line across that leap holds no ERM model.
        rates = np.nan_to_num(self.rates)
        is_kept = (self.steps > 0) | (rates[self.run] == rates.min(initial=math.inf))
        self._erm = Placed(*(part[is_kept] for part in self._erm))
        self.run, self.steps = self.run[is_kept], self.steps[is_kept]

    def _complete(self, points: np.ndarray, taken: float) -> None:
        """Where a seed stopped early, its last model stands for the checkpoints that it missed."""
        if len(points) > 1 and math.isinf(self.steps[points[-1]]):
            before = self.steps[points[-2]]
            self.steps[points[-1]] = 2 * before if math.isnan(taken) else max(taken, before)
        for seed, is_run in enumerate(self._erm.is_run[points].T):
            if is_run.any():
                for scores in self._erm[:2]:
                    scores[points[~is_run], seed] = scores[points[is_run][-1], seed]

    def _placed(self, rows: pd.DataFrame, models: int) -> Placed:
        shape = (models, len(self._seeds))

        def cells(part: pd.DataFrame) -> np.ndarray:
            return part.model.to_numpy() * shape[1] + self._seeds.searchsorted(
                part.seed.to_numpy(int)
            )

        def mean(part: pd.DataFrame, cell: np.ndarray, *shape: int) -> np.ndarray:
            found = samples.means(samples.packed(part), cell, math.prod(shape))
            return found.reshape(*shape, found.shape[-1])

        home = in_distribution(rows, metrics.base_of(self._score))
        tests = rows[(rows.metric == self._score) & (rows.split == "test")]
        tests = tests[tests.severity.isin(self._study.judged_severities)]
        tests = tests[tests[self._by].isin(self.shifts)]
        shift = pd.Index(self.shifts).get_indexer(tests[self._by])
        return Placed(
            mean(home, cells(home), *shape),
            mean(tests, cells(tests) * len(self.shifts) + shift, *shape, len(self.shifts)),
            np.bincount(cells(tests), minlength=math.prod(shape)).reshape(shape) > 0,
        )

    def place(self, method: MethodLevel) -> Placed:
        """The scores of one method's chosen settings."""
        runs = self._study.runs(method)
        return self._placed(runs[runs.scenario == self.scenario].assign(model=0), 1)

    def points(self, shifts: Sequence[int | str]) -> np.ndarray:
        """The curves' (in-distribution, shifted) scores, averaged over seeds and shifts."""
        return samples.Moments.of(self._erm.at(self._places(shifts))).mean

    def point(self, method: Placed, shifts: Sequence[int | str]) -> np.ndarray:
        """The same for one method."""
        return samples.Moments.of(method.at(self._places(shifts))).mean[0]

    def lead(self, method: Placed, shifts: Sequence[int | str]) -> Lead:
        """A method's lead over every point, under the mean of `shifts`."""
        places, sign = self._places(shifts), -1 if metrics.is_loss(self._score) else 1
        differences = samples.difference(method.at(places), self._erm.at(places))
        return Lead.of(differences, self.run, self.steps, sign)

    def _places(self, shifts: Sequence[int | str]) -> list[int]:
        return [self.shifts.index(shift) for shift in shifts if shift in self.shifts]

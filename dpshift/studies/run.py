"""Runs a study: makes the runs that its folder lacks, and stores each one as it finishes."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from dpshift.data.dataset import Dataset
from dpshift.studies import journal, schedule, store
from dpshift.studies.base import CustomParts, Row, Shift
from dpshift.studies.journal import Journal
from dpshift.studies.plan import PreparedStudy, prepare
from dpshift.studies.results import Results
from dpshift.studies.schedule import Parallelism
from dpshift.training.checkpoint import Checkpoint
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss

# Takes the current run's label, and the share of the study that is done.
OnProgress = Callable[[str, float], None]
_SAVE_RATIO = 20  # saving takes at most one part in this many of the time


def run_study(
    config: ConfigDict | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    dataset: Dataset | None = None,
    model: Model | Callable[[int], Model] | None = None,
    shift: Shift | None = None,
    loss: Loss | None = None,
    optimizer: Callable[[float], optax.GradientTransformation] | None = None,
    augment: Augment | None = None,
    on_progress: OnProgress | None = None,
    split: str | None = None,
    stack_size: int | None = None,
) -> Results:
    """Runs a study, and returns its measurements. Everything is checked before the first run.

    A study is a seeded measurement, and is not itself private: it stores exact scores. The epsilon
    in a row is that of the same run with a secret key. It covers the choice among settings only
    with `tuning="private"`, in the column `search_epsilon`.

    Args:
      config: from `default_config`, or a dictionary with `study` and the settings that differ from
        the defaults. It may also hold the arguments from `dataset` to `augment`, by name.
      out: the folder for `results.csv` and `config.json`, which are saved as runs finish. If it
        holds the same study, that goes on where it stopped.
      dataset: your own `Dataset`, in place of `config.data.name`.
      model: your own Flax model, or a function from the number of classes to one.
      shift: your own function from a dataset and the config to a list of `Scenario`.
      loss: `loss(output, label)` of one example, in place of cross-entropy or squared error.
      optimizer: a function from a learning rate to an optax optimiser, in place of SGD.
      augment: `augment(key, x)`, applied to one training input.
      on_progress: called with the current run's label and the share of the study that is done.
      split: what all processes and their devices divide: the "runs", or each "batch". By default
        this process works alone, and its devices divide the runs.
      stack_size: how many runs train at once; by default as many as suit the device.

    Returns:
      The `Results`. Their `table` is a DataFrame with one measurement a row, and `selected` holds
      the rows of the settings that validation chose.

    Raises:
      DpshiftError: if a setting or the data is wrong, if `out` holds another study, or if another
        process is writing to it.

    Example:
      >>> import dpshift
      >>> config = {"study": "label", "methods": "sl", "seeds": 0, "data.train_examples": 200}
      >>> config |= {"train.epochs": 8, "sl.batch_size": 180, "sl.epsilons": 4}
      >>> results = dpshift.run_study(config, "runs/label")
      >>> rows = results.selected.query("split == 'test' and metric == 'accuracy'")
      >>> rows.severity.nunique(), bool(rows.epsilon.max() <= 4)
      (6, True)
    """
    custom, parallelism = (
        CustomParts(model, shift, loss, optimizer, augment),
        Parallelism(split, stack_size),
    )
    return execute(prepare(config, out, dataset, custom), on_progress, parallelism)


def execute(
    study: PreparedStudy,
    on_progress: OnProgress | None = None,
    parallelism: Parallelism | None = None,
    barrier: Callable[[], None] = schedule.wait_for_all,
) -> Results:
    """Makes the unfinished runs of a prepared study, or this process's share of them.

    Of several workers, the last to finish stores the results; the others return partial ones. Every
    worker calls `barrier` once, before any of them writes a run.
    """
    runs, parallelism, me = study.runs, parallelism or Parallelism(), jax.process_index()
    folder = None if parallelism.split == "batch" and me else study.folder
    with journal.writing(folder, me) if folder else contextlib.nullcontext():
        # Another process may have written here since the study was prepared.
        found = _Stored.of(study)
        is_left = [not found.results and number not in found.rows for number in range(len(runs))]
        mine, workers = _share_of_runs(study, is_left, parallelism.split, barrier)
        if folder:
            journal.refuse_other_writers(folder, workers)
        recorder = _Recorder(study, folder, found, len(workers) > 1)
        if found.results and on_progress:
            on_progress("finished before", 1.0)
        return _run_all(recorder, mine, parallelism, on_progress)


def finished_runs(study: PreparedStudy) -> int:
    """Counts the runs that the study's folder already holds."""
    found = _Stored.of(study)
    return len(study.runs if found.results else found.rows)


def _share_of_runs(
    study: PreparedStudy, is_left: list[bool], split: str | None, barrier: Callable[[], None]
) -> tuple[list[int], list[int]]:
    """The numbers of this process's runs, and the processes that write to its folder."""
    digest, me = journal.digest(study.record), jax.process_index()
    if split == "batch":
        return np.flatnonzero(schedule.in_lockstep(digest, is_left)).tolist(), [me]
    workers = schedule.workers_sharing(study.folder, digest, barrier) if split else [me]
    shares = schedule.deal(study.runs, np.flatnonzero(is_left).tolist(), len(workers))
    return shares[workers.index(me)], workers


class _Stored(NamedTuple):
    """What a study's folder already holds.

    Attributes:
      rows: those of the runs in the journal, by each run's number.
      is_complete: whether the folder's record says that every run has finished.
      results: the complete results, unless their table is missing or damaged.
    """

    rows: dict[int, list[Row]]
    is_complete: bool = False
    results: Results | None = None

    @classmethod
    def of(cls, study: PreparedStudy) -> "_Stored":
        if not (folder := study.folder):
            return cls({})
        is_complete = journal.check_folder(folder, study.record)
        results = journal.finished_results(folder) if is_complete else None
        if not results:
            store.refuse_foreign(folder)
        return cls(Journal(folder, study.record, study.runs).finished(), is_complete, results)


class _Recorder:
    """Collects the `rows` of finished runs, and writes them to `folder` if this process has one.

    Partial results never replace complete ones, whether an earlier attempt's or another worker's.
    """

    def __init__(
        self, study: PreparedStudy, folder: Path | None, found: _Stored, is_shared: bool
    ) -> None:
        self.study, self.rows, self.is_shared = study, found.rows, is_shared
        self._folder, self._stored = folder, found.results
        self._saves_partial, self._next_save = not (is_shared or found.is_complete), 0.0
        self._journal = Journal(study.folder, study.record, study.runs)
        if folder:
            self._journal.begin()

    def checkpoint(self, number: int) -> Checkpoint:
        path = self._journal.checkpoint_path(number)
        return Checkpoint(path, is_writer=bool(self._folder), is_expendable=True)

    def keep(self, number: int, measured: list[Row]) -> None:
        """Journals a finished run, and now and then saves the partial table."""
        runs, record, _ = self.study
        names = (record["config"]["study"], record["data"]["name"], record["model"])
        shared = dict(zip(("study", "dataset", "model"), names, strict=True))
        self.rows[number] = [shared | row for row in measured]
        if not self._folder:
            return
        self._journal.add(number, self.rows[number])
        # Every save writes the whole table, which a large grid's runs would wait for.
        is_due = (start := monotonic()) >= self._next_save
        if is_due and self._saves_partial and len(self.rows) < len(runs):
            self.save()
            self._next_save = start + _SAVE_RATIO * (monotonic() - start)

    def gather(self) -> None:
        """Adds the runs of other workers."""
        if self.is_shared and self._folder:
            self.rows |= self._journal.finished()

    def save(self) -> Results:
        """Writes the results so far, and deletes the journal once they are complete."""
        results = self._stored or journal.as_results(self.study.record, self.rows)
        is_wanted = results.is_complete or (self.rows and self._saves_partial)
        if self._folder and is_wanted and not self._stored:
            store.save(self._folder, results)
        if self._folder and results.is_complete:
            journal.remove(self._folder)
        return results


def _run_all(
    recorder: _Recorder, mine: list[int], parallelism: Parallelism, on_progress: OnProgress | None
) -> Results:
    """Makes the runs `mine`, and saves what has finished even if one of them fails."""
    runs = recorder.study.runs
    shares, total, work_done = dict.fromkeys(mine, 0.0), sum(runs[n].work for n in mine), 0.0

    def report(number: int, share: float) -> None:
        nonlocal work_done
        work_done += (share - shares[number]) * runs[number].work
        shares[number] = share
        if on_progress:
            on_progress(runs[number].label, work_done / total)

    def keep(number: int, measured: list[Row]) -> None:
        recorder.keep(number, measured)
        report(number, 1)

    work = schedule.Assignment(runs, mine, recorder.checkpoint, is_all_left=not recorder.is_shared)
    try:
        schedule.execute(work, parallelism, report, keep)
        if parallelism.split == "runs":
            schedule.wait_for_all()
            recorder.gather()
            schedule.wait_for_all()
    finally:
        results = recorder.save()
    return results

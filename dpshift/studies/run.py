"""The one path of every study: load its data, plan its runs, and check its folder."""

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

# (the current run's label, the share of the study that is done)
OnProgress = Callable[[str, float], None]
_SAVE_RATIO = 20  # saving takes at most one part in this many of the time


class _Found(NamedTuple):
    """What a folder holds of a study. `results` are whole, and need not be made again."""

    rows: dict[int, list[Row]]
    is_whole: bool = False
    results: Results | None = None

    @classmethod
    def of(cls, study: PreparedStudy) -> "_Found":
        if not (folder := study.folder):
            return cls({})
        is_whole = journal.check_folder(folder, study.record)
        results = journal.finished_results(folder) if is_whole else None
        if not results:
            store.refuse_foreign(folder)
        return cls(Journal(folder, study.record, study.runs).finished(), is_whole, results)


def finished_runs(study: PreparedStudy) -> int:
    """How many its folder holds. One that holds another study is refused."""
    found = _Found.of(study)
    return len(study.runs if found.results else found.rows)


def execute(
    study: PreparedStudy,
    on_progress: OnProgress | None = None,
    layout: Parallelism | None = None,
    meet: Callable[[], None] = schedule.wait_for_all,
) -> Results:
    """Makes the runs that are not finished, or this process's share of them.

    Of several workers, the last to finish stores the results; the others' are partial. They
    `meet` once before any of them writes a run.
    """
    runs, layout, me = study.runs, layout or Parallelism(), jax.process_index()
    folder = None if layout.split == "batch" and me else study.folder
    with journal.writing(folder, me) if folder else contextlib.nullcontext():
        # Another process may have written here since the study was prepared.
        found = _Found.of(study)
        is_left = [not found.results and number not in found.rows for number in range(len(runs))]
        mine, members = _own_part(study, is_left, layout.split, meet)
        if folder:
            journal.refuse_other_writers(folder, members)
        keeper = _Keeper(study, folder, found, len(members) > 1)
        if found.results and on_progress:
            on_progress("finished before", 1.0)
        return _make(keeper, mine, layout, on_progress)


def _own_part(
    study: PreparedStudy, is_left: list[bool], split: str | None, meet: Callable[[], None]
) -> tuple[list[int], list[int]]:
    """This process's runs, and the processes that write to its folder."""
    digest, me = journal.digest(study.record), jax.process_index()
    if split == "batch":
        return np.flatnonzero(schedule.in_lockstep(digest, is_left)).tolist(), [me]
    members = schedule.workers_sharing(study.folder, digest, meet) if split else [me]
    shares = schedule.deal(study.runs, np.flatnonzero(is_left).tolist(), len(members))
    return shares[members.index(me)], members


class _Keeper:
    """Holds finished runs' `rows`, and writes them to `folder` if this process has one.

    Partial results never replace whole ones, whether an earlier attempt's or another worker's.
    """

    def __init__(
        self, study: PreparedStudy, folder: Path | None, found: _Found, is_shared: bool
    ) -> None:
        self.study, self.rows, self.is_shared = study, found.rows, is_shared
        self._folder, self._stored = folder, found.results
        self._saves_parts, self._next_save = not (is_shared or found.is_whole), 0.0
        self._journal = Journal(study.folder or Path(), study.record, study.runs)
        if folder:
            self._journal.begin()

    def checkpoint(self, number: int) -> Checkpoint:
        path = self._journal.checkpoint_path(number)
        return Checkpoint(path, is_writer=bool(self._folder), is_expendable=True)

    def keep(self, number: int, measured: list[Row]) -> None:
        runs, record, _ = self.study
        names = (record["config"]["study"], record["data"]["name"], record["model"])
        shared = dict(zip(("study", "dataset", "model"), names, strict=True))
        self.rows[number] = [shared | row for row in measured]
        if not self._folder:
            return
        self._journal.add(number, self.rows[number])
        # Every save writes the whole table, which a large grid's runs would wait for.
        is_due = (start := monotonic()) >= self._next_save
        if is_due and self._saves_parts and len(self.rows) < len(runs):
            self.save()
            self._next_save = start + _SAVE_RATIO * (monotonic() - start)

    def gather(self) -> None:
        """Adds the runs of other workers."""
        if self.is_shared and self._folder:
            self.rows |= self._journal.finished()

    def save(self) -> Results:
        results = self._stored or journal.as_results(self.study.record, self.rows)
        is_wanted = results.is_complete or (self.rows and self._saves_parts)
        if self._folder and is_wanted and not self._stored:
            store.save(self._folder, results)
        if self._folder and results.is_complete:
            journal.remove(self._folder)
        return results


def _make(
    keeper: _Keeper, mine: list[int], layout: Parallelism, on_progress: OnProgress | None
) -> Results:
    runs = keeper.study.runs
    shares, total, work_done = dict.fromkeys(mine, 0.0), sum(runs[n].work for n in mine), 0.0

    def report(number: int, share: float) -> None:
        nonlocal work_done
        work_done += (share - shares[number]) * runs[number].work
        shares[number] = share
        if on_progress:
            on_progress(runs[number].label, work_done / total)

    def keep(number: int, measured: list[Row]) -> None:
        keeper.keep(number, measured)
        report(number, 1)

    work = schedule.Assignment(runs, mine, keeper.checkpoint, is_all_left=not keeper.is_shared)
    try:
        schedule.execute(work, layout, report, keep)
        if layout.split == "runs":
            schedule.wait_for_all()
            keeper.gather()
            schedule.wait_for_all()
    finally:
        results = keeper.save()
    return results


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
    """Runs a study. Everything is checked before the first run starts.

    Args:
      config: from `default_config`, or only `study` and the settings that differ. It may also
        hold any of the values below, under their names.
      out: the folder for `results.csv` and `config.json`, which are saved as runs finish. The
        same study there goes on where it stopped.
      dataset: your own, in place of `config.data.name`.
      model: your own Flax model, or a function from the number of classes to one.
      shift: your own function from a dataset and the config to a list of `Scenario`.
      loss: of one example's output and label, in place of cross-entropy or squared error.
      optimizer: a function from a learning rate to an optax optimiser.
      augment: `augment(key, x)`, applied to one training input.
      on_progress: called with the current run's label and the share of the study that is done.
      split: what all processes and their devices divide: the "runs", or each "batch". By default
        this process works alone, and its devices divide the runs.
      stack_size: how many runs train at once; by default as many as suit the device.

    Returns:
      The results; their `table` is a DataFrame with one measurement a row, and
      `selected` holds the rows of the settings that validation chose.
    """
    own, layout = (
        CustomParts(model, shift, loss, optimizer, augment),
        Parallelism(split, stack_size),
    )
    return execute(prepare(config, out, dataset, own), on_progress, layout)

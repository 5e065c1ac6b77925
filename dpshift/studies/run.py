"""Runs a study: makes the runs that its folder lacks, and stores each one as it finishes."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.studies import extension, journal, schedule, store
from dpshift.studies.base import CustomParts, PlannedRun, Row, Shift
from dpshift.studies.journal import Holds, Journal
from dpshift.studies.plan import PreparedStudy, prepare
from dpshift.studies.results import Results
from dpshift.studies.schedule import Parallelism
from dpshift.training.checkpoint import Checkpoint
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss

# Takes the current run's label, and the share of the present round that is done.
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
    variables: Any = None,
    frozen: Callable[[str], bool] | None = None,
    on_progress: OnProgress | None = None,
    split: str | None = None,
    stack_size: int | None = None,
) -> Results:
    """Runs a study, and returns its measurements. Everything is checked before the first run.

    Unless `seeds` is given, it adds seeds until each method's primary verdict is settled, or until
    `max_seeds` or `max_steps` is reached.

    A study is a seeded measurement, and is not itself private: it stores exact scores. The epsilon
    in a row is that of the same run with a secret key. It covers the choice among settings only
    with `tuning="private"`, in the column `search_epsilon`.

    Args:
      config: from `default_config`, or a dictionary with `study` and the settings that differ from
        the defaults. It may also hold the arguments from `dataset` to `augment`, and `frozen`, by
        name. One method gets its own under a name such as "sl.optimizer", and a section with
        "like" is a new method. `metrics` may hold functions of `(outputs, labels)`.
      out: the folder for `results.csv` and `config.json`, which are saved as runs finish. If it
        holds the same study, that goes on where it stopped; more seeds or methods extend it.
      dataset: your own `Dataset`, in place of `config.data.name`.
      model: your own model, as `train` takes it, or a function from the number of classes to one.
        Of several outputs, "logits" or the first is scored.
      shift: your own function from a dataset and the config to a list of `Scenario`.
      loss: `loss(output, label)` of one example, in place of cross-entropy or squared error.
      optimizer: a function from a learning rate to an optax optimiser, in place of SGD.
      augment: `augment(key, x)`, applied to one training input.
      variables: where every run starts, such as pretrained weights.
      frozen: whether a parameter stays fixed, from its path, such as "Dense_0/kernel".
      on_progress: called with the current run's label and the share of its round that is done.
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
        CustomParts(model, shift, loss, optimizer, augment, variables, frozen),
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
    parallelism, me = parallelism or Parallelism(), jax.process_index()
    folder = None if parallelism.split == "batch" and me else study.folder
    with journal.writing(folder, me) if folder else contextlib.nullcontext():
        # Another process may have written here since the study was prepared.
        recorder = _Recorder(study, folder, _Stored.of(study))
        left, workers = recorder.left(), [me]
        if parallelism.split == "runs":
            workers = schedule.workers_sharing(folder, journal.digest(study.record), barrier)
        if folder:
            journal.refuse_other_writers(folder, workers)
        recorder.begin(is_shared=len(workers) > 1)
        if recorder.stored.results and on_progress:
            on_progress("finished before", 1.0)
        with contextlib.ExitStack() as lock:
            try:
                mine = schedule.deal(study.runs, left, len(workers))[workers.index(me)]
                _run_rounds(recorder, mine, parallelism, on_progress, lock)
            finally:
                results = recorder.save()
        return results


def finished_runs(study: PreparedStudy) -> int:
    """Counts the runs that the study's folder already holds."""
    found = _Stored.of(study)
    return found.results.record["runs_done"] if found.results else len(found.rows)


class _Stored(NamedTuple):
    """What a study's folder already holds.

    Attributes:
      rows: those of the finished runs, by each run's number.
      is_complete: whether the folder's record is of a finished study, this one or a smaller.
      results: the complete results, unless their table is missing or damaged.
      smaller: the results of the study that this one extends.
    """

    rows: dict[int, list[Row]]
    is_complete: bool = False
    results: Results | None = None
    smaller: Results | None = None

    @classmethod
    def of(cls, study: PreparedStudy) -> "_Stored":
        if not (folder := study.folder):
            return cls({})
        holds = journal.check_folder(folder, study.record)
        results = journal.finished_results(folder) if holds is Holds.FINISHED else None
        if not results:
            store.refuse_foreign(folder)
        rows = Journal(folder, study.record, study.runs).finished()
        if smaller := store.load(folder) if holds is Holds.SMALLER else None:
            rows |= extension.stored_rows(smaller, study.runs)
        return cls(rows, holds is not Holds.UNFINISHED, results, smaller)


class _Recorder:
    """Collects the `rows` of finished runs, and writes them to `folder` if this process has one.

    Partial results never replace complete ones, whether an earlier attempt's or another worker's.

    Attributes:
      round: the numbers of the runs in the present round.
    """

    def __init__(self, study: PreparedStudy, folder: Path | None, stored: _Stored) -> None:
        self.study, self.folder, self.stored, self.rows = study, folder, stored, stored.rows
        self.round: list[int] = []
        self.is_shared, self._is_done, self._next_save = False, bool(stored.results), 0.0
        self._wanted: set[int] = set()
        so_far = functools.lru_cache(maxsize=1)(self._results)
        self._rounds = study.rounds(lambda: so_far(frozenset(self._wanted)))
        self._journal = Journal(study.folder, study.record, study.runs)

    def begin(self, *, is_shared: bool) -> None:
        self.is_shared = is_shared
        if self.folder:
            self._journal.begin()

    def left(self) -> list[int]:
        """The unfinished runs of the first round that has any; none once the study is complete."""
        while not self._is_done and self._wanted <= self.rows.keys():
            found = next(self._rounds, None)
            self._is_done, self.round = found is None, found or []
            self._wanted.update(self.round)
        return [number for number in self.round if number not in self.rows]

    def checkpoint(self, number: int) -> Checkpoint:
        path = self._journal.checkpoint_path(number)
        return Checkpoint(path, is_writer=bool(self.folder), is_expendable=True)

    def expect_round(self) -> None:
        if self.folder:
            self._journal.expect(len(self._wanted | self.rows.keys()))

    def keep(self, number: int, measured: list[Row]) -> None:
        """Journals a finished run, and now and then saves the partial table."""
        record = self.study.record
        names = (record["config"]["study"], record["data"]["name"], record["model"])
        shared = dict(zip(("study", "dataset", "model"), names, strict=True))
        self.rows[number] = [shared | row for row in measured]
        if not self.folder:
            return
        self._journal.add(number, self.rows[number])
        # Every save writes the whole table, which a large grid's runs would wait for.
        is_due = (start := monotonic()) >= self._next_save
        if is_due and self._saves_partial and not self._wanted <= self.rows.keys():
            self.save()
            self._next_save = start + _SAVE_RATIO * (monotonic() - start)

    def gather(self) -> None:
        """Adds the runs of other workers."""
        if self.is_shared and self.folder:
            self.rows |= self._journal.finished()

    def save(self) -> Results:
        """Writes the results so far, and deletes the journal once they are complete."""
        results = self.stored.results or self._results(self.rows, is_open=not self._is_done)
        is_wanted = results.is_complete or (self.rows and self._saves_partial)
        if self.folder and is_wanted and not self.stored.results:
            store.save(self.folder, results)
        if self.folder and results.is_complete:
            journal.remove(self.folder)
        return results

    @property
    def _saves_partial(self) -> bool:
        return not (self.is_shared or self.stored.is_complete)

    def _results(self, numbers: Collection[int], *, is_open: bool = False) -> Results:
        """Those of these runs. While the study `is_open`, at least one more counts as planned."""
        planned = max(len({*numbers, *self._wanted}), len(numbers) + is_open)
        found = journal.as_results(self.study.record, {n: self.rows[n] for n in numbers})
        looks = 1
        if smaller := self.stored.smaller:
            looks = smaller.record.get("looks", 1) + bool({*found.seeds} - {*smaller.seeds})
        return Results(found.table, found.record | {"runs_planned": planned, "looks": looks})


def _run_rounds(
    recorder: _Recorder,
    mine: list[int],
    parallelism: Parallelism,
    on_progress: OnProgress | None,
    lock: contextlib.ExitStack,
) -> None:
    """Makes the runs `mine`. The worker that finds their round finished makes the later ones."""
    study, progress = recorder.study, _Progress(recorder.study.runs, on_progress)

    def agreed(numbers: list[int]) -> list[int]:
        if parallelism.split != "batch":
            return numbers
        is_left = np.isin(np.arange(len(study.runs)), numbers).tolist()
        return np.flatnonzero(schedule.in_lockstep(journal.digest(study.record), is_left)).tolist()

    def keep(number: int, measured: list[Row]) -> None:
        recorder.keep(number, measured)
        progress.report(number, 1)

    def make(numbers: list[int], *, is_alone: bool) -> None:
        progress.begin(numbers)
        peers = agreed(recorder.round) if is_alone else numbers
        work = schedule.Assignment(study.runs, numbers, recorder.checkpoint, peers)
        schedule.execute(work, parallelism, progress.report, keep)

    make(agreed(mine), is_alone=not recorder.is_shared)
    if parallelism.split == "runs":
        schedule.wait_for_all()
        recorder.gather()
        schedule.wait_for_all()
    if recorder.is_shared and recorder.folder:
        if not {*recorder.round} <= recorder.rows.keys() or not recorder.left():
            return
        try:
            lock.enter_context(journal.leading(recorder.folder))
        except DpshiftError:  # another worker finished at the same moment
            return
    while numbers := agreed(recorder.left()):
        recorder.expect_round()
        make(numbers, is_alone=True)


class _Progress:
    """Reports the share that is done of the present round."""

    def __init__(self, runs: Sequence[PlannedRun], on_progress: OnProgress | None) -> None:
        self._runs, self._on_progress, self._round = runs, on_progress, 0

    def begin(self, numbers: list[int]) -> None:
        self._shares, self._done, self._round = dict.fromkeys(numbers, 0.0), 0.0, self._round + 1
        self._total = sum(self._runs[number].work for number in numbers)

    def report(self, number: int, share: float) -> None:
        run = self._runs[number]
        self._done += (share - self._shares[number]) * run.work
        self._shares[number] = share
        if self._on_progress:
            prefix = f"round {self._round}: " if self._round > 1 else ""
            self._on_progress(prefix + run.label, self._done / self._total)

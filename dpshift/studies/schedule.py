"""Shares a study's runs among processes and devices, and trains similar runs together in stacks."""

import collections
import contextlib
import dataclasses
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.storage.files import write_text
from dpshift.studies import journal
from dpshift.studies.base import PlannedRun, Row
from dpshift.studies.shift.run import ShiftRun
from dpshift.training import devices, loop
from dpshift.training.checkpoint import Checkpoint
from dpshift.training.devices import with_jax_settings

SPLITS = ("runs", "batch")
# Both take a run's number; the first also takes the share of its work that is done.
OnShare = Callable[[int, float], None]
OnRows = Callable[[int, list[Row]], None]
_BLOCKS_A_WORKER = 3
_REPORTS = 200  # of one run's progress in training


@dataclasses.dataclass(frozen=True)
class Parallelism:
    """How a study uses its hardware; see `run_study`. It changes the results by rounding alone."""

    split: str | None = None
    stack_size: int | None = None

    def __post_init__(self) -> None:
        if self.split is not None:
            checks.one_of("split", self.split, SPLITS)
        if self.stack_size is not None:
            size = checks.integer("stack_size", self.stack_size, at_least=1)
            object.__setattr__(self, "stack_size", size)


def by_kind(runs: Sequence[PlannedRun], numbers: Iterable[int]) -> list[list[int]]:
    """Groups the runs with these `numbers`, so that each group could train as one stack."""
    kinds = collections.defaultdict(list)
    for number in numbers:
        source = runs[number].source
        kinds[source.kind if isinstance(source, ShiftRun) else number].append(number)
    return list(kinds.values())


def deal(runs: Sequence[PlannedRun], numbers: Sequence[int], workers: int) -> list[list[int]]:
    """Divides the runs with these `numbers` into one share for each worker, of about equal work.

    Runs of a kind go out in blocks, to fill stacks. Each worker gets a few blocks, since the work
    of different kinds is known only roughly.
    """
    size = max(math.ceil(len(numbers) / (workers * _BLOCKS_A_WORKER)), 1)
    blocks = []
    for kind in by_kind(runs, numbers):
        count = math.ceil(len(kind) / size)
        blocks += [kind[first::count] for first in range(count)]

    def work(block: list[int]) -> float:
        return sum(runs[number].work for number in block)

    shares: list[list[int]] = [[] for _ in range(workers)]
    for block in sorted(blocks, key=work, reverse=True):
        min(shares, key=work).extend(block)
    return [sorted(share) for share in shares]


def workers_sharing(folder: Path | None, study: str, barrier: Callable[[], None]) -> list[int]:
    """Finds the processes of this job that write to the same folder, this one included.

    Each leaves a marker file with `study`, the study's digest, and reads the others' after
    `barrier`, which returns once every process has called it. A process with a folder of its own
    works alone.
    """
    if jax.process_count() == 1 or folder is None:
        barrier()
        return [jax.process_index()]
    job = " ".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    markers = [folder / journal.FOLDER / f"worker-{n}.card" for n in range(jax.process_count())]
    markers[0].parent.mkdir(exist_ok=True)
    write_text(markers[jax.process_index()], f"{job}\n{study}")
    barrier()
    found = {}
    for number, marker in enumerate(markers):
        with contextlib.suppress(FileNotFoundError):  # or gone, if nothing was left to do
            found[number] = marker.read_text().split("\n")
    workers = [number for number, (its_job, _) in found.items() if its_job == job]
    if any(found[number][1] != study for number in workers):
        raise DpshiftError(
            f"the workers that write to {folder} differ in their settings or data; give them the "
            "same, or each a folder of its own"
        )
    return sorted({*workers, jax.process_index()})


def in_lockstep(study: str, is_left: Sequence[bool]) -> np.ndarray:
    """Returns the first process's `is_left`, so that all processes make the same runs together."""
    mesh = devices.mesh_of(jax.devices())
    devices.check_same(mesh, "their settings or data", study)
    return np.asarray(devices.agreed(mesh, np.array(is_left)))


def wait_for_all() -> None:
    """Returns once every process of a distributed job has called it."""
    if jax.process_count() > 1 and jax.distributed.is_initialized():
        multihost_utils.sync_global_devices("study")


class Assignment(NamedTuple):
    """The runs that one process is to make.

    Attributes:
      runs: all the runs of the study.
      numbers: the places in `runs` of those to make.
      checkpoint: from a run's number, where it is saved while it trains.
      peers: those and the finished runs of their round. Stacks are as wide as if all these were
        still to come, so that a resumed study rounds as an unbroken one does.
    """

    runs: Sequence[PlannedRun]
    numbers: Sequence[int]
    checkpoint: Callable[[int], Checkpoint]
    peers: Sequence[int]


class _StoppedError(Exception):
    """Ends one device's thread after another has failed."""

    pass


def execute(work: Assignment, parallelism: Parallelism, on_share: OnShare, on_rows: OnRows) -> None:
    """Makes the runs on this process's devices. The callbacks never run at the same time."""
    devices = jax.local_devices()
    if parallelism.split == "batch" or len(devices) == 1:
        spread = jax.devices() if parallelism.split == "batch" and jax.device_count() > 1 else None
        for number, rows in _in_turn(work, parallelism.stack_size, spread, on_share):
            on_rows(number, rows)
        return
    lock, has_stopped = threading.Lock(), threading.Event()

    def report(number: int, share: float) -> None:
        if has_stopped.is_set():
            raise _StoppedError
        with lock:
            on_share(number, share)

    @with_jax_settings
    def on_device(device: jax.Device, share: list[int]) -> None:
        part = work._replace(numbers=share, peers=share)
        with jax.default_device(device):
            for number, rows in _in_turn(part, parallelism.stack_size, None, report):
                with lock:
                    on_rows(number, rows)

    with futures.ThreadPoolExecutor(len(devices)) as pool:
        shares = deal(work.runs, work.numbers, len(devices))
        try:
            pairs = zip(devices, shares, strict=True)
            for worker in futures.as_completed([pool.submit(on_device, *pair) for pair in pairs]):
                worker.result()
        finally:
            has_stopped.set()


def _in_turn(
    work: Assignment,
    stack_size: int | None,
    devices: Sequence[jax.Device] | None,
    on_share: OnShare,
) -> Iterator[tuple[int, list[Row]]]:
    """Yields each run's number and rows as it finishes.

    Runs that gain nothing from a stack keep their order, in which whole seeds finish first.
    """
    kinds = by_kind(work.runs, work.peers)
    alike, left = {number: kind for kind in kinds for number in kind}, set(work.numbers)
    for first in work.numbers:
        if first not in left:
            continue
        on_share(first, 0)
        if execute_alone := work.runs[first].execute:
            yield first, execute_alone(functools.partial(on_share, first))
            continue
        kind = work._replace(numbers=[number for number in alike[first] if number in left])
        for number, rows in _stacked(kind, len(alike[first]), stack_size, devices, on_share):
            left.remove(number)
            yield number, rows


def _stacked(
    work: Assignment,
    of_this_kind: int,
    stack_size: int | None,
    devices: Sequence[jax.Device] | None,
    on_share: OnShare,
) -> Iterator[tuple[int, list[Row]]]:
    """Trains runs of one kind as a stack; or only the first, if a stack would hold just one."""
    first: ShiftRun = work.runs[work.numbers[0]].source
    problem = first.problem(devices)
    width = stack_size or loop.default_width(problem, first.stacked, of_this_kind)
    width = min(width, of_this_kind)
    numbers = work.numbers if width > 1 else work.numbers[:1]
    runs: list[ShiftRun] = [work.runs[number].source for number in numbers]
    parts = [run.training_work / run.work / run.plan.steps for run in runs]
    every = max(first.plan.steps // _REPORTS, 1)

    def on_step(place: int, done: int) -> None:
        if done % every == 0:
            on_share(numbers[place], parts[place] * done)

    stacked, kept = [run.stacked for run in runs], list(map(work.checkpoint, numbers))
    for place, trained in loop.run(
        problem,
        first.optimizer,
        stacked,
        stack_size=width,
        is_padded=True,
        on_step=on_step,
        checkpoints=kept,
    ):
        number = numbers[place]
        trained.warn_if_dropped()
        yield number, runs[place].measure(trained, functools.partial(on_share, number))

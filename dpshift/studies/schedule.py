"""Which process and device takes which runs, and which of them train together."""

import collections
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures

import jax

from dpshift import checks
from dpshift.studies import shift_run
from dpshift.studies.metrics import Row
from dpshift.studies.runs import Run
from dpshift.studies.shift_run import ShiftRun
from dpshift.training.lanes import in_this_context

SPLITS = ("runs", "batch")
# Both take a run's place in the study; the first also the share of its work that is done.
OnShare = Callable[[int, float], None]
OnRows = Callable[[int, list[Row]], None]
_BLOCKS_A_WORKER = 3


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a study uses its hardware, which changes its results by rounding alone."""

    split: str | None = None
    stack_size: int | None = None

    def __post_init__(self) -> None:
        if self.split is not None:
            checks.one_of("split", self.split, SPLITS)
        if self.stack_size is not None:
            size = checks.integer("stack_size", self.stack_size, at_least=1)
            object.__setattr__(self, "stack_size", size)


def by_kind(runs: Sequence[Run], numbers: Iterable[int]) -> list[list[int]]:
    """Those runs, in groups that could share a stack."""
    kinds = collections.defaultdict(list)
    for number in numbers:
        source = runs[number].source
        kinds[source.kind if isinstance(source, ShiftRun) else number].append(number)
    return list(kinds.values())


def deal(runs: Sequence[Run], numbers: Sequence[int], workers: int) -> list[list[int]]:
    """Shares of about equal work.

    Runs of a kind go out in blocks, to fill stacks. Each worker gets a few, since the work of
    different kinds is known only roughly.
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


class _StoppedError(Exception):
    pass


def execute(
    runs: Sequence[Run], numbers: Sequence[int], layout: Layout, on_share: OnShare, on_rows: OnRows
) -> None:
    """Makes those runs on this process's devices. The callbacks never run at the same time."""
    devices = jax.local_devices()
    if layout.split == "batch" or len(devices) == 1:
        spread = jax.devices() if layout.split == "batch" and jax.device_count() > 1 else None
        for number, rows in _in_turn(runs, numbers, layout.stack_size, spread, on_share):
            on_rows(number, rows)
        return
    lock, has_stopped = threading.Lock(), threading.Event()

    def report(number: int, share: float) -> None:
        if has_stopped.is_set():
            raise _StoppedError
        with lock:
            on_share(number, share)

    @in_this_context
    def work(device: jax.Device, share: list[int]) -> None:
        with jax.default_device(device):
            for number, rows in _in_turn(runs, share, layout.stack_size, None, report):
                with lock:
                    on_rows(number, rows)

    with futures.ThreadPoolExecutor(len(devices)) as pool:
        shares = deal(runs, numbers, len(devices))
        try:
            pairs = zip(devices, shares, strict=True)
            for worker in futures.as_completed([pool.submit(work, *pair) for pair in pairs]):
                worker.result()
        finally:
            has_stopped.set()


def _in_turn(
    runs: Sequence[Run],
    numbers: Sequence[int],
    stack_size: int | None,
    devices: Sequence[jax.Device] | None,
    on_share: OnShare,
) -> Iterator[tuple[int, list[Row]]]:
    """Runs that gain nothing from a stack keep their order, in which whole seeds finish first."""
    alike, left = {number: kind for kind in by_kind(runs, numbers) for number in kind}, set(numbers)
    for first in numbers:
        if first not in left:
            continue
        on_share(first, 0)
        if execute_alone := runs[first].execute:
            yield first, execute_alone(functools.partial(on_share, first))
            continue
        sources = {number: runs[number].source for number in alike[first] if number in left}
        for number, rows in shift_run.execute(sources, stack_size, devices, on_share):
            left.remove(number)
            yield number, rows

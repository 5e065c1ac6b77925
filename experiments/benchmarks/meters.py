"""Time and memory, measured alike for every contender."""

import ctypes
import gc
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from workload import IS_CPU


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def seconds_a_row(
    contenders: Sequence[Callable[[int], int]], rounds: int, turn: float
) -> list[float]:
    """Medians over turns of about `turn` seconds, so that a slow spell of the machine hits all.

    A contender takes a number of steps and returns the rows that they drew.
    """
    times = np.zeros((rounds, len(contenders)))
    counts = [0] * len(contenders)
    for row, number in np.ndindex(times.shape):
        steps = contenders[number]
        seconds, drawn = timed(lambda: steps(counts[number] or 1))  # noqa: B023
        if not counts[number]:
            counts[number] = math.ceil(turn / seconds)
            if counts[number] > 1:
                seconds, drawn = timed(lambda: steps(counts[number]))  # noqa: B023
        times[row, number] = seconds / max(drawn, 1)
    return np.median(times, axis=0).tolist()


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = [(f"field{number}", ctypes.c_size_t) for number in range(10)]


def _bytes_in_use() -> float:
    if not IS_CPU:
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_in_use", math.nan)
    try:
        mallinfo = ctypes.CDLL(None).mallinfo2
    except (AttributeError, TypeError):
        return math.nan
    mallinfo.restype = _Heap
    heap = mallinfo()
    return heap.field4 + heap.field7  # mapped blocks, and those in use in the arenas


def peak_bytes(work: Callable[[], Any]) -> float:
    """The most that the allocator holds during `work`, above what it held before."""
    gc.collect()
    if cuda := None if IS_CPU else getattr(sys.modules.get("torch"), "cuda", None):
        cuda.reset_peak_memory_stats()
        torch_before = cuda.memory_allocated()
    samples, is_done = [_bytes_in_use()], threading.Event()

    def watch() -> None:
        while not is_done.wait(1e-4):
            samples.append(_bytes_in_use())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        is_done.set()
        watcher.join()
    return max(samples) - samples[0] + (cuda.max_memory_allocated() - torch_before if cuda else 0)

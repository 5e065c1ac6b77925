"""Adding up a batch's chunks on several of a CPU's cores."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from dpshift import hardware

_MAX_LANES = 8


def in_this_context(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f` for another thread, under the settings that JAX keeps for this one."""
    names = ("enable_x64", "default_matmul_precision", "default_device", "threefry_partitionable")
    settings = [(getattr(jax, name), getattr(jax, name).value) for name in names]

    def call(*arguments: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for setting, value in settings:
                stack.enter_context(setting(value))
            return f(*arguments)

    return call


def sum_chunks(
    add_chunk: Callable[[int, Any], Any],
    zeros: Callable[[], Any],
    count: int,
    longest: int,
    *,
    is_serial: bool = False,
) -> Iterator[Any]:
    """One or more sums, each of `add_chunk(number, sums)` over at most `longest` of the chunks.

    A chunk that fits a CPU's cache is too small to fill its cores, so several run side by side.
    """
    lanes = min(hardware.cores(), _MAX_LANES, count // 2) if hardware.is_cpu() else 1
    lanes = 1 if is_serial else max(lanes, 1)
    runs = lanes * max(math.ceil(count / (lanes * max(longest, 1))), 1)
    spans = [range(count * n // runs, count * (n + 1) // runs) for n in range(runs)]

    def lane(numbers: range) -> Any:
        sums = functools.reduce(lambda sums, number: add_chunk(number, sums), numbers, zeros())
        return jax.block_until_ready(sums) if lanes > 1 else sums

    if lanes == 1:
        yield from map(lane, spans)
        return
    with ThreadPoolExecutor(lanes - 1) as pool:
        threaded = in_this_context(lane)
        for first in range(0, runs, lanes):
            others = [pool.submit(threaded, span) for span in spans[first + 1 : first + lanes]]
            yield lane(spans[first])
            yield from (other.result() for other in others)

"""Adding up a batch's chunks on several of a CPU's cores."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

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


def sum_chunks(add_chunk: Callable[[int, Any], Any], zeros: Any, count: int) -> Any:
    """Folds `add_chunk(number, sums)`, which may consume its sums, over `count` chunks.

    A chunk that fits a CPU's cache is too small to fill its cores, so several run side by side.
    """
    lanes = min(hardware.cores(), _MAX_LANES, count // 2) if hardware.is_cpu() else 1

    def lane(numbers: range, sums: Any) -> Any:
        for number in numbers:
            sums = add_chunk(number, sums)
        return sums

    if lanes <= 1:
        return lane(range(count), zeros)

    def finished_lane(first: int, sums: Any) -> Any:
        return jax.block_until_ready(lane(range(first, count, lanes), sums))

    with ThreadPoolExecutor(lanes - 1) as pool:
        threaded = in_this_context(finished_lane)
        others = [pool.submit(threaded, first, _copy(zeros)) for first in range(1, lanes)]
        return _total(finished_lane(0, zeros), *(other.result() for other in others))


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


@functools.partial(jax.jit, donate_argnums=0)
def _total(*trees: Any) -> Any:
    return jax.tree.map(lambda *leaves: sum(leaves), *trees)

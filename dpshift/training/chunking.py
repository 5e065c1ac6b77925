"""Splitting a batch into chunks that suit the device."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from dpshift.privacy.onepass import graph as graphs

# On a CPU, larger buffers leave the cache and are mapped afresh from the system on every call.
_CPU_BYTES = 32 * 2**20
_ACCELERATOR_BYTES = 4 * 2**30
_MAX_LANES = 8


def bytes_per_example(loss: Callable[..., Any], params: Any, *arguments: Any) -> int:
    """A rough cost of one example: every activation, and one copy of the parameters."""
    ops = graphs.all_ops(graphs.build(jax.make_jaxpr(loss)(params, *arguments)).steps)
    activations = sum(getattr(var.aval, "size", 0) for op in ops for var in op.eqn.outvars)
    return 4 * (activations + sum(math.prod(p.shape) for p in jax.tree.leaves(params)))


def choose_chunk_size(example_bytes: int, batch_size: float, num_examples: int) -> int:
    """The cheapest size that fits in memory. It depends on public numbers alone."""
    budget = _CPU_BYTES if jax.default_backend() == "cpu" else _ACCELERATOR_BYTES
    fits = 2 ** max(int(math.log2(budget / max(example_bytes, 1))), 2)
    # Half a chunk of each draw is padding, and a call costs about 1/32 of the largest chunk.
    balanced = math.sqrt(batch_size * fits / 16)
    likely_draw = batch_size + 2 * math.sqrt(batch_size)
    return min(fits, 8 * math.ceil(min(balanced, likely_draw) / 8), num_examples)


def sum_chunks(add_chunk: Callable[[int, Any], Any], zeros: Any, count: int) -> Any:
    """Folds `add_chunk(number, sums)`, which may consume its sums, over `count` chunks.

    A chunk that fits a CPU's cache is too small to fill its cores, so several run side by side.
    """
    on_cpu = jax.default_backend() == "cpu"
    lanes = min(os.cpu_count() or 1, _MAX_LANES, count // 2) if on_cpu else 1

    def lane(numbers: range, sums: Any) -> Any:
        for number in numbers:
            sums = add_chunk(number, sums)
        return sums

    if lanes <= 1:
        return lane(range(count), zeros)
    # JAX keeps these settings for each thread.
    x64, precision = jax.enable_x64.value, jax.default_matmul_precision.value

    def threaded_lane(first: int) -> Any:
        with jax.enable_x64(x64), jax.default_matmul_precision(precision):
            return jax.block_until_ready(lane(range(first, count, lanes), _copy(zeros)))

    with ThreadPoolExecutor(lanes) as pool:
        return _total(*pool.map(threaded_lane, range(lanes)))


@jax.jit
def _copy(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


@jax.jit
def _total(*trees: Any) -> Any:
    return jax.tree.map(lambda *leaves: sum(leaves), *trees)

"""How many examples to differentiate at once."""

import math
from collections.abc import Callable
from typing import Any

import jax

from dpshift.privacy.onepass import graph as graphs

# On a CPU, larger buffers leave the cache and are mapped afresh from the system on every call.
_CPU_BYTES = 32 * 2**20
_ACCELERATOR_BYTES = 4 * 2**30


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

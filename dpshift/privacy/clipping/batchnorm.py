"""Refuses BatchNorm that computes its statistics from the data.

On a single example it normalises away the signal, and its running averages would be released
without noise.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dpshift.checks import DpshiftError
from dpshift.privacy.clipping.graph import all_equations

_MESSAGE = (
    "the model updates its state (BatchNorm statistics, say), which would leak examples outside "
    "the clipped gradient; freeze it with use_running_average=True, or use GroupNorm"
)
Line = tuple[str, int]  # a source file and a line number


def refuse_updates(loss: Callable[..., Any], *arguments: Any) -> None:
    """Traces the loss, and raises if linen or NNX would update statistics in it."""
    # Whatever else stops the trace, differentiating the loss will report.
    with contextlib.suppress(jax.errors.JAXTypeError):
        try:
            jaxpr = jax.make_jaxpr(loss)(*arguments).jaxpr
        except Exception as error:
            if _is_state_update(error):
                raise DpshiftError(_MESSAGE) from error
            raise
        # Once the statistics are mutable Flax raises nothing, and only the call stack tells.
        lines = {_statistics_line(api) for api in ("flax.linen", "flax.nnx") if api in sys.modules}
        if lines and any(lines.intersection(stack) for stack in _stacks_of_sums(jaxpr)):
            raise DpshiftError(_MESSAGE)


def _stacks_of_sums(jaxpr: core.Jaxpr) -> list[list[Line]]:
    """Returns the call stack of each sum in a traced program, innermost line first."""
    sums = (eqn for eqn in all_equations(jaxpr) if eqn.primitive.name == "reduce_sum")
    stacks: list[Any] = [eqn.source_info.traceback for eqn in sums]
    return [
        [(frame.file_name, frame.line_num) for frame in stack.frames] for stack in stacks if stack
    ]


@functools.cache
def _statistics_line(api: str) -> Line:
    """Finds the line where the installed BatchNorm takes its statistics, by tracing one."""
    flax = sys.modules[api]

    def updating() -> Any:
        x = jnp.ones((2, 2))
        if api == "flax.nnx":
            return flax.BatchNorm(2, use_running_average=False, rngs=flax.Rngs(0))(x)
        return flax.BatchNorm(use_running_average=False).init_with_output(jax.random.key(0), x)

    file = inspect.unwrap(flax.BatchNorm.__call__).__code__.co_filename
    for stack in _stacks_of_sums(jax.make_jaxpr(updating)().jaxpr):
        # The outermost is the layer's own. Those within are shared with other normalisations.
        if own := [line for line in stack if line[0] == file]:
            return own[-1]
    raise DpshiftError(
        "with these versions of Flax and JAX, dpshift cannot see whether BatchNorm updates its "
        "statistics; upgrade dpshift, or install the versions in docs/dependencies.md"
    )


def _is_state_update(error: Exception) -> bool:
    from flax import errors  # slow to import, and needed only on failure

    if isinstance(error, errors.ModifyScopeVariableError):
        return True
    return isinstance(error, errors.TraceContextError) and "BatchStat" in str(error)

"""Refuses BatchNorm that computes its statistics from the data.

On one example it normalises away the signal, and its running averages carry no noise.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from dpshift.checks import DpshiftError
from dpshift.privacy.onepass.graph import all_equations

_MESSAGE = (
    "the model updates its state (BatchNorm statistics, say), which would leak examples outside "
    "the clipped gradient; freeze it with use_running_average=True, or use GroupNorm"
)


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
        if any(map(_is_batch_mean, all_equations(jaxpr))):
            raise DpshiftError(_MESSAGE)


def _is_batch_mean(eqn: core.JaxprEqn) -> bool:
    """Once the statistics are mutable Flax raises nothing, and only the call stack tells."""
    if eqn.primitive.name != "reduce_sum" or eqn.source_info.traceback is None:
        return False
    return any(
        frame.function_name == "BatchNorm.__call__" and "flax" in frame.file_name
        for frame in eqn.source_info.traceback.frames
    )


def _is_state_update(error: Exception) -> bool:
    from flax import errors  # slow to import, and needed only on failure

    if isinstance(error, errors.ModifyScopeVariableError):
        return True
    return isinstance(error, errors.TraceContextError) and "BatchStat" in str(error)

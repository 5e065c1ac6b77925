"""The product's two ways into DP-SGD, each run on a block of keys at once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dpshift.audit.sgd import probe
from dpshift.data.lazy import LazyRows
from dpshift.privacy.plan import Plan
from dpshift.training import optimizers
from dpshift.training.kernel import Engine
from dpshift.training.loop import Stack
from dpshift.training.private_step import PrivateStep
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.state import TrainState

_BLOCK = 1024

# key -> the (runs, steps, parameters) noisy gradients of independent runs
Runs = Callable[[jax.Array], jax.Array]
# ((inputs, labels), each row's unit) -> the runs on that data
Program = Callable[[tuple[np.ndarray, np.ndarray], np.ndarray], Runs]


def private_step(plan: Plan, *, block: int = _BLOCK, **options: Any) -> Program:
    """A `PrivateStep` with these options, in a compiled loop."""
    loss, recorder = probe.example_loss(), probe.recorder(plan.steps)
    step = PrivateStep(loss, recorder, plan, has_key=True, **options)

    def run(key: jax.Array, data: Any, units: Any) -> Any:
        def advance(_: Any, state: TrainState) -> TrainState:
            return step(key, state, data, units=units)[0]

        return jax.lax.fori_loop(0, plan.steps, advance, step.init(probe.variables())).opt_state

    @jax.jit
    def runs(data: Any, units: Any, key: jax.Array) -> jax.Array:
        return jax.vmap(run, (0, None, None))(jax.random.split(key, block), data, units)

    return lambda data, owners: functools.partial(
        runs, jax.device_put(data), owners if plan.unit else None
    )


def stack(plan: Plan, *, chunk_size: int, is_streamed: bool = False, **options: Any) -> Program:
    """The job and the stack that `train` and `train_stacked` make of these options."""
    optimizer_of = optimizers.Constant(probe.recorder(plan.steps))
    engine_of = functools.cache(Engine)

    def runs_on(data: tuple[np.ndarray, np.ndarray], owners: np.ndarray) -> Runs:
        x, y = data
        lazy = LazyRows(x.__getitem__, np.arange(len(x)), x.shape[1:], x.dtype)
        job = Problem(
            probe.Probe(),
            (lazy if is_streamed else x, y),
            loss=probe.weighted,
            variables=probe.variables(),
            units=owners if plan.unit else None,
            **options,
        )
        full = _FullStack(job, optimizer_of, StackedRun(jax.random.key(0), plan))
        full.open_chunked(engine_of, chunk_size)
        return full.runs

    return runs_on


class _FullStack(Stack):
    """Fills all its seats at once: one by one would take far longer than their steps."""

    def open_chunked(self, engine_of: Callable[..., Engine], chunk_size: int) -> None:
        """The probe is so small that a whole batch would fit the chunk that a stack chooses."""
        self.open(_BLOCK)
        self._engine = engine_of(dataclasses.replace(self._engine.design, chunk_size=chunk_size))

    def runs(self, key: jax.Array) -> jax.Array:
        def seated(key: jax.Array) -> Any:
            self.seat(0, StackedRun(key, self._plan))
            return self._progress, self._dials

        self._progress, self._dials = jax.vmap(seated)(jax.random.split(key, self.width))
        steps = self._plan.steps
        for count in (steps // 2, steps - steps // 2):  # keys must be fresh across calls too
            self.advance(np.full(self.width, steps), count, lambda: None)
        return self._progress.state.opt_state

    def _put(self, stacked: Any, seat: int, one: Any) -> Any:
        return one

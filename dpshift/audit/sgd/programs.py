"""The product's two ways into DP-SGD, each run on a block of keys at once.

One is `PrivateStep`. The other is the stages of the driver behind `train`, studies and releases.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dpshift.audit.sgd import probe
from dpshift.data.lazy import LazyRows
from dpshift.privacy.plan import Plan
from dpshift.training import loop, optimizers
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
    """A stack of runs as `train_stacked` takes it through its steps, with these options.

    The probe is so small that a whole batch would fit the usual chunk, hence `chunk_size`.
    """
    optimizer_of = optimizers.Constant(probe.recorder(plan.steps))

    def runs_on(data: tuple[np.ndarray, np.ndarray], owners: np.ndarray) -> Runs:
        x, y = data
        lazy = LazyRows(x.__getitem__, np.arange(len(x)), x.shape[1:], x.dtype)
        problem = Problem.of(
            probe.DictatedModel(),
            (lazy if is_streamed else x, y),
            loss=probe.weighted,
            variables=probe.variables(),
            units=owners if plan.unit else None,
            **options,
        )
        like = StackedRun(jax.random.key(0), plan)
        kernel = loop.build_kernel(problem, optimizer_of, like, _BLOCK, chunk_size)
        population = loop.place_data(problem)

        def runs(key: jax.Array) -> jax.Array:
            # Started one by one, the runs would take far longer than their steps.
            start = jax.vmap(lambda key: loop.start(problem, kernel, StackedRun(key, plan)))
            stack, half = start(jax.random.split(key, _BLOCK)), plan.steps // 2
            for count in (half, plan.steps - half):  # keys must be fresh across calls too
                stack = loop.advance(kernel, stack, population, count)
            return stack.state.opt_state

        return runs

    return runs_on

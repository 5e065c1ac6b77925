"""The product's DP-SGD programs, each run on a block of keys at once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from dpshift.audit.sgd import probe
from dpshift.privacy.plan import Plan
from dpshift.training import engine, mechanism
from dpshift.training.frozen import Frozen
from dpshift.training.roster import Roster
from dpshift.training.step import PrivateStep

_BLOCK = 1024

# (key, data) -> the (runs, steps, parameters) noisy gradients of independent runs
Program = Callable[[jax.Array, Any], jax.Array]


def private_step(
    plan: Plan, *, precision: str = "float32", rows: dict[str, Any] | None = None, **options: Any
) -> Program:
    """`options` go to `PrivateStep`, and `rows` to each of its calls."""
    loss, recorder = probe.example_loss(precision), probe.recorder(plan.steps)
    step = PrivateStep(loss, recorder, plan, has_key=True, **options)

    def run(key: jax.Array, data: Any) -> Any:
        def advance(_: Any, state: mechanism.TrainState) -> mechanism.TrainState:
            return step(key, state, data, **rows or {})[0]

        return jax.lax.fori_loop(0, plan.steps, advance, step.init(probe.parameters())).opt_state

    return jax.jit(lambda key, data: jax.vmap(run, (0, None))(jax.random.split(key, _BLOCK), data))


def stack(plan: Plan, like: Any, *, chunk_size: int, is_hosted: bool) -> Program:
    """The program of `train_stacked`, for data `like` this, with all its seats filled at once."""
    params, recorder = probe.parameters(), probe.recorder(plan.steps)
    frozen = Frozen.resolve(False, params)
    loss = probe.example_loss("float32")
    objective = mechanism.Objective.of(plan, loss, frozen, False, True, "auto")
    parts = (objective, mechanism.Constant(recorder), plan, params, like)
    design = engine.build(*parts, chunk_size=chunk_size, width=_BLOCK).design
    # The probe is too small for its chunks to be launched from Python unless that is asked for.
    runner = engine.Engine(dataclasses.replace(design, is_hosted=is_hosted))

    @jax.jit
    def seated(key: jax.Array) -> tuple[engine.Progress, mechanism.Dials]:
        def one(key: jax.Array) -> tuple[engine.Progress, mechanism.Dials]:
            state = mechanism.start(frozen, recorder, params)
            dials = mechanism.Dials.of(key, plan, frozen, None)
            progress = engine.Progress(state, None, jnp.zeros(3, jnp.float32))
            return progress, jax.tree.map(mechanism.strongly_typed, dials)

        return jax.vmap(one)(jax.random.split(key, _BLOCK))

    def run(key: jax.Array, data: Any) -> Any:
        return runner.steps(*seated(key), data, Roster(), plan.steps, lambda: None).state.opt_state

    return run

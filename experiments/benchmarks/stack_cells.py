"""Stacked runs: beside the same runs one after another, and beside Opacus."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import dpshift
import meters
from dpshift.training import loop
from dpshift.training.problem import Problem
from dpshift.training.state import put
from step_cells import Effort
from workload import MOMENTUM, ROWS, Workload

# (rows, features, classes, batch size): the sizes of the digits, of Adult and of Fashion-MNIST
LINEAR_TASKS = (
    (1_200, 64, 10, 16),
    (1_200, 64, 10, 128),
    (30_000, 108, 2, 128),
    (50_000, 784, 10, 128),
)
_STEPS = 200
_SGD = functools.partial(optax.sgd, momentum=MOMENTUM, nesterov=True)


def _grid(
    rows: int, batch: int, steps: int, *, is_private: bool = True
) -> list[dpshift.StackedRun]:
    """32 runs: four sigmas, two clip norms, two learning rates and two seeds."""
    levels = itertools.product((0.5, 1, 1.5, 4), (0.1, 1)) if is_private else [(0, math.inf)] * 8
    return [
        dpshift.StackedRun(
            jax.random.key(number),
            dpshift.Plan(
                num_examples=rows,
                batch_size=batch,
                steps=steps,
                noise_multiplier=sigma,
                clip_norm=clip,
            ),
            {"learning_rate": rate},
        )
        for number, ((sigma, clip), rate, _) in enumerate(
            itertools.product(levels, (0.001, 0.01), range(2))
        )
    ]


def linear(task: tuple[int, ...], rounds: int) -> dict[str, Any]:
    """Seconds for the whole grid through the public functions: at first, and once compiled."""
    rows, features, classes, batch = task
    rng, model = np.random.default_rng(0), dpshift.models.LogisticRegression(classes)
    x = rng.integers(256, size=(rows, features), dtype=np.uint8)
    data, runs = jax.device_put((x, rng.integers(classes, size=rows))), _grid(rows, batch, _STEPS)
    optimizer, start = functools.cache(_SGD), model.init(runs[0].key, np.zeros((1, features)))

    def loss(variables: Any, example: Any) -> jax.Array:
        logits: Any = model.apply(variables, example[0][None] / 255)
        return optax.softmax_cross_entropy_with_integer_labels(logits[0], example[1])

    def stacked() -> Any:
        return [t.variables for t in dpshift.train_stacked(runs, model, data, optimizer=_SGD)]

    def by_train() -> Any:
        return [
            dpshift.train(
                r.key, model, data, plan=r.plan, optimizer=optimizer(**r.settings)
            ).variables
            for r in runs
        ]

    def by_step() -> Any:
        found = []
        for run in runs:
            step = dpshift.PrivateStep(loss, optimizer(**run.settings), run.plan)
            key, state = jax.random.split(run.key)[1], step.init(start)
            for _ in range(_STEPS):
                state, _ = step(key, state, data)
            found.append(state.params)
        return found

    ways, first, models = {"stacked": stacked, "train": by_train, "step": by_step}, {}, []
    for name, way in ways.items():
        jax.clear_caches()
        first[name], found = meters.timed(lambda: jax.device_get(way()))  # noqa: B023
        models.append(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(found)]))
    if not all(np.allclose(other, models[0], atol=1e-4) for other in models):
        raise SystemExit(f"stacked runs differ from the same runs alone on {task}")

    def whole_grids(way: Callable[[], Any], count: int) -> int:
        return len(jax.block_until_ready([way() for _ in range(count)]))

    timed = [functools.partial(whole_grids, way) for way in ways.values()]
    for way in ways.values():
        way()
    return {
        "first_s": first,
        "warm_s": dict(zip(ways, meters.seconds_a_row(timed, rounds, 0), strict=True)),
    }


class Stacked:
    """One stack of a grid of `runs` runs, as `train_stacked` and the studies size it."""

    def __init__(self, workload: Workload, batch: int, runs: int, is_private: bool = True) -> None:
        grid = _grid(ROWS, batch, 10**9, is_private=is_private)
        problem = Problem.of(workload.model, workload.on_device)
        self.width = width = loop.default_width(problem, grid[0], runs)
        self._kernel = loop.build_kernel(problem, _SGD, grid[0], width)
        self._data = loop.place_data(problem)
        self._stack: Any = None
        for slot, like in zip(range(width), itertools.cycle(grid)):
            run = dpshift.StackedRun(jax.random.key(slot), like.plan, like.settings)
            self._stack = put(self._stack, slot, loop.start(problem, self._kernel, run), width)
        self.steps(1)

    def steps(self, count: int) -> int:
        stack = loop.advance(self._kernel, self._stack, self._data, count)
        totals = np.array(stack.state.totals)
        zeros = jax.device_put(np.zeros_like(totals))
        self._stack = stack._replace(state=stack.state._replace(totals=zeros))
        return int(totals[..., 1].sum())


def beside_opacus(workload: Workload, batch: int, effort: Effort) -> dict[str, Any]:
    """Examples a second."""
    import opacus_contenders

    stacked = Stacked(workload, batch, 315)
    contenders: dict[str, Any] = {"dpshift": stacked}
    for mode in ("hooks", "ew", "ghost"):
        contenders[f"Opacus {mode}"] = opacus_contenders.Opacus(mode, workload, batch, 2 * batch)
        contenders[f"Opacus {mode}"].steps(2)
    steps = [contender.steps for contender in contenders.values()]
    times = meters.seconds_a_row(steps, effort.rounds, effort.turn_seconds)
    return {
        "width": stacked.width,
        "rates": {n: 1 / t for n, t in zip(contenders, times, strict=True)},
    }

"""How long a study will take on this machine, from a few timed steps of each kind of run."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from dpshift import hardware
from dpshift.data import lazy
from dpshift.data.dataset import Split
from dpshift.data.lazy import LazyRows
from dpshift.studies import schedule
from dpshift.studies.base import PlannedRun
from dpshift.studies.shift import grid, scoring
from dpshift.studies.shift.run import ShiftRun
from dpshift.training import loop
from dpshift.training.state import put
from dpshift.training.trained import Trained

_LARGEST_CPU_BATCH = 128  # beyond it, time grows in proportion
_STEP_SECONDS, _OTHER_SECONDS = 0.3, 5.0
_SCORED_ROWS = 512


class _EnoughError(Exception):
    """Stops work that has been timed for long enough."""

    pass


def seconds(runs: Sequence[PlannedRun], stack_size: int | None = None) -> float:
    """Estimates the time that `runs` take on one device.

    It counts all planned epochs, so early stopping shortens it. Pretrained features are left out.
    """
    networks = [run.source for run in runs if isinstance(run.source, ShiftRun)]
    others = [run for run in runs if not isinstance(run.source, ShiftRun)]
    total = _other_seconds(others, networks) if others else 0.0
    step_seconds: dict[Any, float] = {}
    for numbers in schedule.by_kind(runs, range(len(runs))):
        if not isinstance(run := runs[numbers[0]].source, ShiftRun):
            continue
        batch = run.plan.batch_size
        timed = min(batch, _LARGEST_CPU_BATCH) if hardware.is_cpu() else batch
        is_clipped = run.point.is_clipped
        kind = (is_clipped, run.options.get("multiplicity"), timed, len(numbers))
        if kind not in step_seconds:
            start = monotonic()
            short = _stripped(run, timed, 10**6)
            step_seconds[kind] = _step_seconds(short, len(numbers), stack_size)
            total += monotonic() - start  # nearly all of it compilation
        total += len(numbers) * run.plan.steps * step_seconds[kind] * batch / timed
    if networks:
        a_pass, a_read = _row_seconds(networks[0])
        for run in networks:
            dataset, tested = run.scenario.dataset, scoring.scored_rows(run.scenario)
            held = len(dataset.validation or ())
            watched = held * grid.epochs(run.config, run.point.method) * bool(run.patience)
            total += a_pass * (watched + run.models_scored * (held + tested))
        total += a_read * sum(map(scoring.scored_rows, {run.scenario for run in networks}))
    return total


def _without_features(config: ConfigDict, split: Split) -> Split:
    """Zeros in place of features, which could take an hour to compute."""
    is_features = isinstance(split.x, LazyRows) and config.features.model
    return split.with_inputs(np.zeros(split.x.shape, split.x.dtype)) if is_features else split


def _stripped(run: ShiftRun, batch: float, steps: int) -> ShiftRun:
    """The run with this batch size and length, and with no validation, checkpoints or features."""
    dataset = dataclasses.replace(run.scenario.dataset, validation=None)
    dataset = dataset.changed(functools.partial(_without_features, run.config))
    config = run.config.copy_and_resolve_references()
    config.train.update(patience=0, checkpoints=0)
    return dataclasses.replace(
        run,
        config=config,
        scenario=dataclasses.replace(run.scenario, dataset=dataset),
        point=run.point._replace(
            nominal_plan=dataclasses.replace(run.point.nominal_plan, batch_size=batch, steps=steps)
        ),
    )


def _timed(work: Callable[[Callable[[float], None]], Any]) -> float:
    """Seconds for all of `work`, from the share that it reports within a few seconds."""
    start, done = monotonic(), 1.0

    def mark(share: float) -> None:
        nonlocal done
        if share and monotonic() - start > _OTHER_SECONDS:
            done = share
            raise _EnoughError

    with contextlib.suppress(_EnoughError):
        work(mark)
    return (monotonic() - start) / done


def _step_seconds(run: ShiftRun, count: int, stack_size: int | None) -> float:
    """The seconds a step takes for each of `count` such runs, when they are stacked."""
    problem = run.problem()
    width = min(stack_size or loop.default_width(problem, run.stacked, count), count)
    kernel = loop.build_kernel(problem, run.optimizer, run.stacked, width)
    stack = put(None, 0, loop.start(problem, kernel, run.stacked), width)
    data = loop.place_data(problem)

    def taking(steps: int) -> float:
        nonlocal stack
        start = monotonic()
        stack = jax.block_until_ready(loop.advance(kernel, stack, data, steps))
        return monotonic() - start

    taking(steps := 2)
    while (spent := taking(steps)) < _STEP_SECONDS / 2:
        steps *= 2
    return spent / steps / width


def _other_seconds(runs: Sequence[PlannedRun], networks: Sequence[ShiftRun]) -> float:
    """The seconds for the runs that train no network, scaled up from timing a small one."""
    if any(run.config.features.model for run in networks[:1]):
        return 0.0  # a linear fit is brief, and timing one would compute every feature
    least = min(runs[-10:], key=lambda run: run.work)
    assert least.execute
    return _timed(least.execute) * sum(run.work for run in runs) / least.work


def _row_seconds(run: ShiftRun) -> tuple[float, float]:
    """The seconds to put one row through the model, and to read or make one shifted row."""
    problem = _stripped(run, run.plan.batch_size, 1).problem()
    trained = Trained(problem.network, problem.start(run.stacked)[1], run.plan, ())
    tests = run.scenario.tests
    sample = _without_features(run.config, tests[len(tests) // 2].load()).x
    fitting = min(lazy.block_rows(x.shape[1:], x.dtype) for x in jax.tree.leaves(sample))
    size = min(lazy.count(sample), _SCORED_ROWS, 4 * fitting)
    trained.outputs(rows := lazy.read(sample, slice(size)))
    start = monotonic()
    trained.outputs(rows)
    passed = monotonic()
    # The other set is kept by now.
    lazy.read(_without_features(run.config, tests[len(tests) // 2 - 1].load()).x, slice(size))
    return (passed - start) / size, (monotonic() - passed) / size

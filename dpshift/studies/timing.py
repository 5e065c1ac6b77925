"""How long a study will take on this machine, from a few timed steps of each kind of run."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import jax
import numpy as np

from dpshift.data import lazy
from dpshift.data.dataset import Split
from dpshift.data.lazy import LazyRows
from dpshift.studies import shift_scores
from dpshift.studies.methods import METHODS
from dpshift.studies.runs import Run
from dpshift.studies.shift_run import ShiftRun

_LARGEST_CPU_BATCH = 128  # beyond it, time grows in proportion
_STEP_SECONDS, _OTHER_SECONDS = 0.3, 5.0
_SCORED_ROWS = 512


class _EnoughError(Exception):
    pass


def seconds(runs: Sequence[Run]) -> float:
    """Of all planned epochs, so early stopping shortens it. Pretrained features are left out."""
    networks = [run.source for run in runs if isinstance(run.source, ShiftRun)]
    others = [run for run in runs if not isinstance(run.source, ShiftRun)]
    total = _other_seconds(others, networks) if others else 0.0
    step_seconds: dict[Any, float] = {}
    for run in networks:
        batch = run.plan.batch_size
        timed = min(batch, _LARGEST_CPU_BATCH) if jax.default_backend() == "cpu" else batch
        kind = (METHODS[run.point.method].is_clipped, run.options.get("multiplicity"), timed)
        if kind not in step_seconds:
            start = monotonic()
            step_seconds[kind] = _step_seconds(_rehearsal(run, timed, 10**6))
            total += monotonic() - start  # nearly all of it compilation
        total += run.plan.steps * step_seconds[kind] * batch / timed
    if networks:
        a_pass, a_read = _row_seconds(networks[0])
        for run in networks:
            dataset, tested = run.scenario.dataset, shift_scores.scored_rows(run.scenario)
            held = len(dataset.validation or ())
            watched = held * run.config.train.epochs * bool(run.config.train.patience)
            total += a_pass * (watched + run.models_scored * (held + tested)) + a_read * tested
    return total


def _blank(split: Split) -> Split:
    """Zeros in place of features, which could take an hour to compute."""
    is_features = isinstance(split.x, LazyRows) and split.x.is_kept
    return split.with_inputs(np.zeros(split.x.shape, split.x.dtype)) if is_features else split


def _rehearsal(run: ShiftRun, batch: float, steps: int) -> ShiftRun:
    dataset = dataclasses.replace(run.scenario.dataset, validation=None).changed(_blank)
    config = run.config.copy_and_resolve_references()
    config.train.update(patience=0, checkpoints=0)
    return dataclasses.replace(
        run,
        config=config,
        scenario=dataclasses.replace(run.scenario, dataset=dataset),
        point=run.point._replace(
            twin=dataclasses.replace(run.point.twin, batch_size=batch, steps=steps)
        ),
    )


def _timed(work: Callable[[Callable[[float], None]], Any], skipped: int, limit: float) -> float:
    """Seconds for each unit of the progress that `work` reports, after its first few reports."""
    marks: list[tuple[float, float]] = [(monotonic(), 0)]

    def mark(done: float) -> None:
        marks.append((monotonic(), done))
        if len(marks) > 2 * skipped + 1 and done and marks[-1][0] - marks[skipped][0] > limit:
            raise _EnoughError

    with contextlib.suppress(_EnoughError):
        work(mark)
        marks.append((monotonic(), 1))
    (start, first), (end, last) = marks[skipped], marks[-1]
    return (end - start) / (last - first)


def _step_seconds(run: ShiftRun) -> float:
    return _timed(run.train, 3, _STEP_SECONDS)


def _other_seconds(runs: Sequence[Run], networks: Sequence[ShiftRun]) -> float:
    if any(run.config.features.model for run in networks[:1]):
        return 0.0  # a linear fit is brief, and timing one would compute every feature
    least = min(runs[-10:], key=lambda run: run.work)
    return _timed(least.execute, 0, _OTHER_SECONDS) * sum(run.work for run in runs) / least.work


def _row_seconds(run: ShiftRun) -> tuple[float, float]:
    """To put one row through the model, and to read or make one shifted row."""
    trained = _rehearsal(run, min(run.plan.batch_size, _LARGEST_CPU_BATCH), 1).train(lambda _: None)
    tests = run.scenario.tests
    sample = _blank(tests[len(tests) // 2].load()).x
    size = min(len(sample), _SCORED_ROWS, 4 * lazy.block_rows(sample.shape[1:], sample.dtype))
    trained.outputs(rows := sample[:size])
    start = monotonic()
    trained.outputs(rows)
    passed = monotonic()
    _blank(tests[len(tests) // 2].load()).x[:size]
    return (passed - start) / size, (monotonic() - passed) / size

"""Tells whether parts given from Python are those that an unfinished study began with."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import jax

from dpshift.studies.runs import OwnParts, Run
from dpshift.studies.shift_run import ShiftRun
from dpshift.studies.timing import without_features
from dpshift.training import mechanism, streaming
from dpshift.training.network import as_inputs


def digest(own: OwnParts, runs: Sequence[Run]) -> str:
    """Of the program that they make: initialisation, a gradient, an update and a prediction.

    It is empty where that says too little, as of the rows that the user's own shift makes.
    """
    run = next((run.source for run in runs if isinstance(run.source, ShiftRun)), None)
    if run is None or own.shift or not own.given():
        return ""
    dataset = run.scenario.dataset.changed(without_features)
    run = dataclasses.replace(run, scenario=dataclasses.replace(run.scenario, dataset=dataset))
    job, stacked = run.job(), run.stacked

    def program(example: Any, key: jax.Array) -> Any:
        _, start = job.begin(stacked)
        objective, optimizer = job.objective(run.plan, start), run.optimizer(**stacked.settings)
        frozen = objective.frozen
        state, params = mechanism.start(frozen, optimizer, start), frozen.trainable(start)
        grads = jax.grad(lambda p: objective.loss(frozen.merged(p, start), example, key)[0])(params)
        outputs = job.network.apply(start, as_inputs(jax.tree.leaves(example)[0][None]))
        return optimizer.update(grads, state.opt_state, params), outputs

    lowered = jax.jit(program).lower(streaming.example(job.rows), jax.random.key(0))
    return hashlib.sha256(lowered.as_text().encode()).hexdigest()

"""The adaptive-margin classifier as a method of the shift studies."""

import functools
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.lazy import Inputs
from dpshift.margin.fit import fit_linear
from dpshift.models.linear import is_linear
from dpshift.studies import inputs
from dpshift.studies.base import CustomParts, PlannedRun, Row, RunKey, Scenario, key_for
from dpshift.studies.margin import learners
from dpshift.studies.shift import corrections, scoring
from dpshift.studies.shift.methods import MARGIN
from dpshift.studies.shift.scoring import ScoredModel
from dpshift.training.network import Model

DEFAULTS = {"epsilons": (1.0, 8.0)}
_FIT_COST = 5  # about this many epochs of the training loop


def plan_runs(
    scenario: Scenario,
    model: Model,
    config: ConfigDict,
    custom: CustomParts,
    seed: int,
    draw: int = -1,
) -> list[PlannedRun]:
    """Plans one run for each epsilon. `model`, which the other methods train, must be linear."""
    if not is_linear(model):
        raise DpshiftError(
            f"{MARGIN} is linear, and cannot be compared with {type(model).__name__}; set "
            "model=logistic, or take it out of methods"
        )
    if scenario.dataset.is_regression:
        raise DpshiftError(
            f"{MARGIN} is a classifier, and this task is regression; take it out of methods"
        )
    work = _FIT_COST * len(scenario.dataset.train) + scoring.scoring_work(scenario)
    return [
        PlannedRun(
            f"{scenario.name}, adaptive margin epsilon {epsilon:g}, seed {seed}",
            work,
            functools.partial(
                _execute,
                scenario,
                config,
                custom,
                epsilon,
                inputs.mu_left(config, epsilon),
                seed,
                draw,
            ),
            key=RunKey(scenario.name, MARGIN, epsilon, seed=seed, draw=draw),
        )
        for epsilon in config[MARGIN].epsilons
    ]


def _execute(
    scenario: Scenario,
    config: ConfigDict,
    custom: CustomParts,
    epsilon: float,
    mu: float,
    seed: int,
    draw: int,
    on_share: Callable[[float], None],
) -> list[Row]:
    train = scenario.dataset.train
    units, person = inputs.protected(config, train)
    model = fit_linear(
        key_for(seed, scenario.name, MARGIN, epsilon, *[draw] * (draw >= 0)),
        _flat(train.x),
        train.y,
        classes=len(scenario.dataset.class_names),
        mu=mu,
        units=units,
    )
    rows: list[Row] = [{"split": "train", "metric": "margin", "value": model.margin}]

    def outputs(x: Inputs) -> np.ndarray:
        found = np.concatenate([model.probabilities(_flat(block)) for block in lazy.blocks(x)])
        return np.log(np.maximum(found, np.finfo(found.dtype).tiny))

    variants = corrections.corrected(key_for(seed), config, scenario.dataset, outputs)
    rows += scoring.score(
        MARGIN, [ScoredModel(outputs), *variants], scenario, config, custom, on_share
    )
    run = {"method": MARGIN, "seed": seed, "scenario": scenario.name, "target_epsilon": epsilon}
    run |= learners.guarantee("default", epsilon, config, person)
    run |= {"draw": draw} if draw >= 0 else {}
    return [run | row for row in rows]


def _flat(x: Inputs) -> np.ndarray:
    return np.asarray(x).reshape(len(x), -1)

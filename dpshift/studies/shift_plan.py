"""The runs of any shift study: every scenario, method, noise level, grid point and seed."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import numpy as np
import optax
from flax import nnx
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.models import MODELS
from dpshift.studies import metrics, shift_margin
from dpshift.studies.inputs import Featuriser
from dpshift.studies.methods import METHODS
from dpshift.studies.runs import OwnParts, PlannedStudy, Run
from dpshift.studies.scenario import Scenario, Shift
from dpshift.studies.seeding import rng_for
from dpshift.studies.shift_run import ShiftRun
from dpshift.training import network
from dpshift.training.network import Model


def plan_shift_study(
    shift: Shift, folds: Sequence[Dataset], config: ConfigDict, own: OwnParts
) -> PlannedStudy:
    _check_training(config)
    scenarios = [s for fold in folds for s in _scenarios(own.shift or shift, fold, config)]
    if len({scenario.name for scenario in scenarios}) < len(scenarios):
        raise DpshiftError("a shift must give each scenario its own name")
    first = scenarios[0].dataset
    names, featuriser = metrics.chosen_metrics(config.metrics, first), Featuriser.of(config)
    # Runs with one optimiser share their compiled update.
    optimizer = functools.cache(functools.partial(_optimizer, config, own))
    runs = []
    for scenario in map(featuriser.scenario, scenarios):
        model, n = _model(config, own, scenario.dataset), len(scenario.dataset.train)
        points = [(m, p) for m in config.methods if m in METHODS for p in METHODS[m](config, n)]
        rivals = collections.Counter((m, point.plan.noise_multiplier) for m, point in points)
        if max(rivals.values(), default=1) > 1 and scenario.dataset.validation is None:
            raise DpshiftError(
                "choosing among settings needs validation rows; raise train.validation_fraction, "
                "or give each method one learning_rate, batch_size and clip_norm"
            )
        for seed in config.seeds:
            for method, point in points:
                update = optimizer(point.learning_rate)
                run = ShiftRun(config, own, scenario, model, method, update, point, seed)
                runs.append(Run(run.label, run.work, run.execute))
            if shift_margin.METHOD in config.methods:
                runs += shift_margin.plan_runs(scenario, model, config, seed)
    return PlannedStudy(
        runs,
        own.given().get("model", config.model) + (" on features" if featuriser.extractor else ""),
        " against ".join(map(str, first.class_names)) if len(first.class_names) == 2 else "",
        max(len(s.dataset.train) for s in scenarios),
        " ".join(filter(None, [scenarios[0].about, first.about, featuriser.about])),
        metric=names[0],
    )


def _check_training(config: ConfigDict) -> None:
    checks.number("train.epochs", config.train.epochs, above=0)
    checks.integer("train.patience", config.train.patience, at_least=0)
    checks.number("train.momentum", config.train.momentum, at_least=0, below=1)
    checks.integer("train.scored_examples", config.train.scored_examples, at_least=0)
    for method in config.methods:
        checks.one_of("method", method, [*METHODS, shift_margin.METHOD])
    for severity in config.shift.severities:
        checks.integer("shift.severities", severity, at_least=1, at_most=5)


def _scenarios(shift: Shift, dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    scenarios = list(shift(_with_validation(dataset, config), config))
    if not scenarios:
        raise DpshiftError("a shift must return at least one scenario")
    for scenario in scenarios:
        if not scenario.tests:
            raise DpshiftError(f"scenario {scenario.name!r} has no test set; add one")
        _check_groups(scenario)
    if dataset.fold:
        names = [f"{dataset.fold}, {s.name}".removesuffix(", original") for s in scenarios]
        return [dataclasses.replace(s, name=name) for s, name in zip(scenarios, names, strict=True)]
    return scenarios


def _check_groups(scenario: Scenario) -> None:
    """An empty group would leave the worst group undefined, after all the training."""
    dataset = scenario.dataset
    splits = {"the test split": dataset.test} if dataset.test.groups is not None else {}
    splits |= {repr(t.name): t.load() for t in scenario.tests if t.origin == "natural"}
    for role, split in splits.items():
        dataset.check(role, split)
        for number, name in enumerate(scenario.group_names):
            if not split.in_group(number).any():
                raise DpshiftError(
                    f"{dataset}: the group {name!r} has no rows in {role}; add rows, test on more "
                    "of them, or leave the group out with data.min_group_rows or data.groups"
                )


def _with_validation(dataset: Dataset, config: ConfigDict) -> Dataset:
    train = dataset.train
    owners = np.arange(len(train)) if train.units is None else train.units
    people, index = np.unique(owners, return_inverse=True)
    size = round(config.train.validation_fraction * len(people))
    if dataset.validation is None and size:
        held = (rng_for(config.data.seed, "validation").permutation(len(people)) < size)[index]
        dataset = dataclasses.replace(dataset, train=train.take(~held), validation=train.take(held))
    if config.train.patience and dataset.validation is None:
        raise DpshiftError(
            "early stopping needs validation rows; raise train.validation_fraction, or set "
            "train.patience=0"
        )
    return dataset


def _optimizer(config: ConfigDict, own: OwnParts, rate: float) -> optax.GradientTransformation:
    if own.optimizer and not callable(own.optimizer):
        raise DpshiftError("optimizer must be a function of the learning rate, such as optax.adam")
    if own.optimizer:
        return own.optimizer(rate)
    return optax.sgd(rate, config.train.momentum, nesterov=config.train.nesterov)


def _model(config: ConfigDict, own: OwnParts, dataset: Dataset) -> Model:
    """Builds the model, and finds out now whether it fits the data."""
    wanted, x = len(dataset.class_names) or 1, dataset.train.x
    model = MODELS[checks.one_of("model", config.model, MODELS)] if own.model is None else own.model

    def first_output(model: Model, x: jax.Array) -> jax.Array:
        structure, variables = network.split(jax.random.key(0), model, x)
        return structure.apply(variables, network.as_inputs(x))

    built = _built(model, wanted)
    try:
        row = jax.ShapeDtypeStruct((1, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
        shape = jax.eval_shape(functools.partial(first_output, built), row).shape[1:]
    except (TypeError, AttributeError, flax.errors.FlaxError) as error:
        raise DpshiftError(
            f"the model cannot take inputs of shape {x.shape[1:]} ({type(error).__name__}: "
            f"{error}); fit its first layer to them"
        ) from error
    if shape != (wanted,):
        task = "is regression" if dataset.is_regression else f"has {wanted} classes"
        raise DpshiftError(
            f"the model's output has shape {shape}, but this study's task {task}; "
            "pass a function from the number of classes to a model"
        )
    return built


def _built(model: Any, outputs: int) -> Model:
    if isinstance(model, nn.Module | nnx.Module):
        return model
    try:
        builder = inspect.getattr_static(model, "__init__") if isinstance(model, type) else model
        takes_rngs = "rngs" in inspect.signature(builder).parameters
        return model(outputs, rngs=nnx.Rngs(0)) if takes_rngs else model(outputs)
    except TypeError as error:
        raise DpshiftError(
            f"cannot build the model from its number of outputs ({error}); give a Flax model, or "
            "a function such as `lambda outputs: Mine(64, outputs)`"
        ) from error

"""Plans a shift study: one run for every scenario, method, noise level, grid point and seed."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.models import MODELS
from dpshift.studies import inputs, metrics, results
from dpshift.studies.base import CustomParts, PlannedRun, PlannedStudy, Scenario, Shift, rng_for
from dpshift.studies.inputs import PretrainedInputs
from dpshift.studies.registry import STUDIES
from dpshift.studies.shift import adaptive_margin, corrections, grid, methods, tuning
from dpshift.studies.shift.methods import MARGIN, METHODS, TITLES
from dpshift.studies.shift.run import OptimizerFactory, ShiftRun, optimizer_factory
from dpshift.training import network
from dpshift.training.network import Model
from dpshift.training.objective import PRECISIONS


def plan_shift_study(
    folds: Sequence[Dataset], config: ConfigDict, custom: CustomParts
) -> PlannedStudy:
    """Checks the settings, applies the shift to each fold of the dataset, and lists the runs."""
    _check_training(config)
    shift = custom.shift or STUDIES[config.study].load().scenarios
    scenarios = [s for fold in folds for s in _scenarios(shift, fold, config)]
    if len({scenario.name for scenario in scenarios}) < len(scenarios):
        raise DpshiftError("a shift must give each scenario its own name")
    limits.check_runs(len(scenarios) * len(config.seeds) * _grid_size(config))
    first = scenarios[0].dataset
    metric = metrics.chosen_metrics(config.metrics, first, config.verdict_metric)[0]
    verdict_metric = _verdict_metric(config, scenarios[0], metric)
    pretrained = PretrainedInputs.of(config)
    optimizer = functools.cache(functools.partial(optimizer_factory, config, custom.optimizer))
    runs = [
        run
        for scenario in scenarios
        for run in _runs(pretrained.scenario(scenario), config, custom, optimizer, verdict_metric)
    ]
    return PlannedStudy(
        runs,
        custom.given().get("model", config.model)
        + (" on features" if pretrained.extractor else ""),
        " against ".join(map(str, first.class_names)) if len(first.class_names) == 2 else "",
        max(len(s.dataset.train) for s in scenarios),
        " ".join(filter(None, [scenarios[0].about, first.about, pretrained.about])),
        metric=metric,
        verdict_metric=verdict_metric,
        scenarios=scenarios,
        weights=pretrained.weights,
    )


def _check_training(config: ConfigDict) -> None:
    checks.number("train.epochs", config.train.epochs, above=0)
    checks.integer("train.patience", config.train.patience, at_least=0)
    checks.number("train.momentum", config.train.momentum, at_least=0, below=1)
    checks.integer("train.scored_examples", config.train.scored_examples, at_least=0)
    checks.one_of("train.precision", config.train.precision, PRECISIONS)
    for method in config.methods:
        if method in corrections.TITLES:
            raise DpshiftError(f"{method} follows training; move it from methods to corrections")
        checks.one_of("method", method, TITLES)
    checks.one_of("selection", config.selection, results.SELECTIONS)
    results.check_selection(
        config.selection, checks.one_of("tuning", config.tuning, tuning.TUNINGS)
    )
    if config.train.checkpoints:
        checks.integer("train.checkpoints", config.train.checkpoints, at_least=2, at_most=1000)
    for severity in config.shift.get("severities", ()):
        checks.integer("shift.severities", severity, at_least=1, at_most=5)


def _scenarios(shift: Shift, dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    """Holds out validation rows, applies the shift, and checks the scenarios that it returns."""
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


def _with_validation(dataset: Dataset, config: ConfigDict) -> Dataset:
    """Holds out a share of the training rows, by whole persons, unless the dataset has its own."""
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


def _verdict_metric(config: ConfigDict, scenario: Scenario, first: str) -> str:
    """The score that judges the study. By default it is the `first` metric, or its worst group."""
    has_groups = bool(scenario.group_names) and scenario.dataset.test.groups is not None
    by_worst_group = getattr(STUDIES[config.study].load(), "IS_JUDGED_BY_WORST_GROUP", False)
    usual = f"worst_group_{first}" if has_groups and by_worst_group else first
    chosen = config.verdict_metric or usual
    if chosen not in metrics.METRICS and not has_groups:
        raise DpshiftError(
            f"verdict_metric {chosen} needs groups; name their column in data.groups, or choose "
            f"{metrics.base_of(chosen)}"
        )
    return chosen


def _grid_size(config: ConfigDict) -> int:
    return sum(
        len(config[MARGIN].epsilons) if name == MARGIN else grid.size(config, name)
        for name in config.methods
    )


def _runs(
    scenario: Scenario,
    config: ConfigDict,
    custom: CustomParts,
    optimizer: Callable[[float], OptimizerFactory],
    verdict_metric: str,
) -> list[PlannedRun]:
    """One scenario's runs, a seed at a time."""
    model, params = checked_model(config, custom, scenario.dataset)
    corrections.check(config, scenario.dataset, params)
    points, is_private = _points(config, scenario.dataset), config.tuning == "private"
    if is_private and scenario.dataset.validation:
        tuning.check_noisy_score(config, scenario, verdict_metric)
    runs, slow = [], grid.slow_erm(points) if config.train.checkpoints else []
    for seed in config.seeds:
        for point in (*(tuning.trials(points, seed) if is_private else points), *slow):
            parts = (scenario, model, optimizer(point.learning_rate), point, seed)
            run = ShiftRun(config, custom, *parts, point in slow, verdict_metric)
            runs.append(PlannedRun(run.label, run.work, None, run, tuple(point.settings.values())))
        if MARGIN in config.methods:
            runs += adaptive_margin.plan_runs(scenario, model, config, seed)
    return runs


def _points(config: ConfigDict, dataset: Dataset) -> list[grid.GridPoint]:
    """The grid points of all the methods that train a network."""
    points, protected = [], inputs.protected(config, dataset.train)
    for name in filter(METHODS.__contains__, config.methods):
        drawn = protected if protected.person and METHODS[name].is_by_person else None
        units = drawn.units if drawn else None
        sizes = methods.balance_group_sizes(dataset, units) if METHODS[name].is_balanced else ()
        points += grid.points(config, name, len(dataset.train), sizes, drawn)
    rivals = collections.Counter((point.method, point.level) for point in points)
    if max(rivals.values(), default=1) > 1 and dataset.validation is None:
        raise DpshiftError(
            "choosing among settings needs validation rows; raise train.validation_fraction, "
            "or give each setting of a method one value"
        )
    return points


def checked_model(config: ConfigDict, custom: CustomParts, dataset: Dataset) -> tuple[Model, Any]:
    """Builds the model, checks it against the data, and returns it with its parameters' shapes."""
    wanted, x = len(dataset.class_names) or 1, dataset.train.x
    model = (
        MODELS[checks.one_of("model", config.model, MODELS)]
        if custom.model is None
        else custom.model
    )

    def first_output(model: Model, x: jax.Array) -> tuple[jax.Array, Any]:
        structure, variables = network.split(jax.random.key(0), model, x)
        return structure.apply(variables, network.as_inputs(x)), variables.get("params", {})

    built = _built(model, wanted)
    try:
        row = jax.ShapeDtypeStruct((1, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
        output, params = jax.eval_shape(functools.partial(first_output, built), row)
        shape = output.shape[1:]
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
    return built, params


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

"""Plans a shift study: one run for every scenario, method, noise level, grid point and seed."""

import collections
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import flax.errors
import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.dataset import Dataset
from dpshift.models import MODELS
from dpshift.models.linear import is_linear
from dpshift.studies import inputs, metrics, results
from dpshift.studies.base import CustomParts, PlannedRun, PlannedStudy, Scenario, Shift, rng_for
from dpshift.studies.inputs import PretrainedInputs
from dpshift.studies.registry import STUDIES
from dpshift.studies.shift import adaptive_margin, corrections, grid, methods, rounds, tuning
from dpshift.studies.shift.methods import MARGIN, TITLES
from dpshift.studies.shift.run import OptimizerFactory, ShiftRun, optimizer_factory, scored_output
from dpshift.training import network
from dpshift.training.network import Model
from dpshift.training.objective import PRECISIONS, Frozen

# The defaults of `max_steps`. A small model's step costs a hundredth of a CNN's.
_SMALL_MODEL_STEPS, _OTHER_STEPS, _FEW_PARAMETERS = 2_000_000, 100_000, 20_000


def plan_shift_study(
    folds: Sequence[Dataset], config: ConfigDict, custom: CustomParts
) -> PlannedStudy:
    """Checks the settings, applies the shift to each fold of the dataset, and lists the runs."""
    _check_training(config)
    shift = custom.shift or STUDIES[config.study].load().scenarios
    scenarios = [s for fold in folds for s in _scenarios(shift, fold, config)]
    if len({scenario.name for scenario in scenarios}) < len(scenarios):
        raise DpshiftError("a shift must give each scenario its own name")
    fewest = len(config.seeds) or min(rounds.FEWEST_SEEDS, config.max_seeds)
    limits.check_runs(len(scenarios) * fewest * _grid_size(config))
    first = scenarios[0].dataset
    metric = metrics.chosen_metrics(config.metrics, first, config.verdict_metric, custom.metrics)[0]
    verdict_metric = _verdict_metric(config, scenarios[0], metric)
    pretrained = PretrainedInputs.of(config)
    optimizer = functools.cache(
        lambda method, rate: optimizer_factory(config, custom.for_method(method).optimizer, rate)
    )
    planners = [
        _Planner(pretrained.scenario(scenario), config, custom, optimizer, verdict_metric)
        for scenario in scenarios
    ]
    seeds = config.seeds or tuple(range(_most_seeds(config, planners)))
    limits.check_runs(len(scenarios) * len(seeds) * _grid_size(config))
    runs = [run for planner in planners for run in planner.runs(seeds)]
    reserve = [run for planner in planners for run in planner.wider_runs(seeds)]
    for planner, draw in itertools.product(planners, range(config.training_draws)):
        again, few = planner.on_draw(draw), seeds[: rounds.SEEDS_A_DRAW]
        reserve += [*again.runs(few), *again.wider_runs(few)]
    runs += [run._replace(is_reserve=True) for run in reserve]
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
        rounds=functools.partial(rounds.rounds, runs, config, seeds),
        seeds=seeds,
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
        if method not in methods.known(config):
            checks.one_of("method", method, TITLES)
    checks.integer("max_seeds", config.max_seeds, at_least=2)
    checks.number("equal_within", config.equal_within, above=0)
    if config.training_draws:
        checks.integer("training_draws", config.training_draws, at_least=2, at_most=1000)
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
    if chosen != metrics.base_of(chosen) and not has_groups:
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


@dataclasses.dataclass(frozen=True)
class _Planner:
    """Lists the runs on one training set: a scenario's own, or a bootstrap `draw` of it."""

    scenario: Scenario
    config: ConfigDict
    custom: CustomParts
    optimizer: Callable[[str, float], OptimizerFactory]
    verdict_metric: str
    draw: int = -1

    @functools.cached_property
    def models(self) -> dict[str, tuple[Model, int]]:
        """Each method's model, checked against the data, and its number of parameters."""
        config, dataset, built = self.config, self.scenario.dataset, {}
        parts = {name: self.custom.for_method(name) for name in config.methods}
        for custom in {id(custom.model): custom for custom in parts.values()}.values():
            model, params = checked_model(config, custom, dataset)
            built[id(custom.model)] = model, sum(leaf.size for leaf in jax.tree.leaves(params))
            corrections.check(config, dataset, params)
        if not lazy.is_single(dataset.train.x) and MARGIN in config.methods:
            raise DpshiftError(f"{MARGIN} needs one array of inputs; take it out of methods")
        return {name: built[id(custom.model)] for name, custom in parts.items()}

    @functools.cached_property
    def points(self) -> list[grid.GridPoint]:
        """The first grid of every method that trains a network."""
        return _points(self.config, self.scenario)

    @functools.cached_property
    def slow(self) -> list[grid.GridPoint]:
        """ERM's slow run, if one is needed."""
        return grid.slow_erm(self.points) if self.config.train.checkpoints else []

    def runs(self, seeds: Sequence[int]) -> list[PlannedRun]:
        """The runs of the first grid, a seed at a time."""
        config, scenario, models, found = self.config, self.scenario, self.models, []
        is_private = config.tuning == "private"
        if is_private and scenario.dataset.validation:
            tuning.check_noisy_score(config, scenario, self.verdict_metric)
        for seed in seeds:
            points = tuning.trials(config, self.points, seed) if is_private else self.points
            found += [self._run(point, seed) for point in (*points, *self.slow)]
            if MARGIN in config.methods:
                parts = (config, self.custom, seed, self.draw)
                found += adaptive_margin.plan_runs(scenario, models[MARGIN][0], *parts)
        return found

    def wider_runs(self, seeds: Sequence[int]) -> list[PlannedRun]:
        """The runs to which its default grids may be widened."""
        if not self.config.widen:
            return []
        widest, first = _points(self.config, self.scenario, is_widest=True), {*self.points}
        return [self._run(point, seed) for seed in seeds for point in widest if point not in first]

    def on_draw(self, draw: int) -> "_Planner":
        """The same for a draw with replacement of the training rows, or of their persons."""
        dataset, rng = self.scenario.dataset, rng_for(self.config.data.seed, "training draw", draw)
        train = dataset.train
        owners = np.arange(len(train)) if train.units is None else train.units
        order, sizes = np.argsort(owners, kind="stable"), np.unique_counts(owners).counts
        drawn = rng.integers(len(sizes), size=len(sizes))
        copy = np.repeat(np.arange(len(drawn)), sizes[drawn])
        within = np.arange(len(copy)) - (np.cumsum(sizes[drawn]) - sizes[drawn])[copy]
        train = train.take(order[(np.cumsum(sizes) - sizes)[drawn][copy] + within])
        if train.units is not None:  # each copy is a person of its own, and no test row's
            train = dataclasses.replace(train, units=-(2**62) - copy)
        scenario = dataclasses.replace(
            self.scenario, dataset=dataclasses.replace(dataset, train=train)
        )
        return dataclasses.replace(self, scenario=scenario, draw=draw)

    def _run(self, point: grid.GridPoint, seed: int) -> PlannedRun:
        method = point.method
        run = ShiftRun(
            self.config,
            self.custom.for_method(method),
            self.scenario,
            self.models[method][0],
            self.optimizer(method, point.learning_rate),
            point,
            seed,
            point in self.slow,
            self.verdict_metric,
            self.draw,
        )
        return PlannedRun(run.label, run.work, None, run, tuple(point.settings.values()), run.key)


def _most_seeds(config: ConfigDict, planners: Sequence[_Planner]) -> int:
    """As many as `max_seeds` and `max_steps` allow; or the fewest, if there can be no verdict."""
    is_flat = getattr(planners[0].scenario.dataset.train.x, "ndim", 0) == 2
    are_small = all(
        is_linear(model) or (is_flat and parameters <= _FEW_PARAMETERS)
        for model, parameters in planners[0].models.values()
    )
    budget = config.max_steps or (_SMALL_MODEL_STEPS if are_small else _OTHER_STEPS)
    steps = sum(point.plan.steps for one in planners for point in (*one.points, *one.slow))
    is_judged = "erm" in config.methods and (len(config.methods) > 1 or config.corrections)
    affordable = budget // steps if is_judged and config.train.checkpoints else 0
    return min(max(affordable, rounds.FEWEST_SEEDS), config.max_seeds)


def _points(
    config: ConfigDict, scenario: Scenario, *, is_widest: bool = False
) -> list[grid.GridPoint]:
    """The grid points of all the methods that train a network."""
    dataset = scenario.dataset
    points, protected, known = [], inputs.protected(config, dataset.train), methods.known(config)
    for name in filter(known.__contains__, config.methods):
        drawn = protected if protected.person and known[name].is_by_person else None
        units = drawn.units if drawn else None
        sizes = methods.balance_group_sizes(dataset, units) if known[name].is_balanced else ()
        count = methods.listed_groups(scenario)[1] if known[name].counts_groups else 0
        points += grid.points(
            config, name, len(dataset.train), sizes, drawn, num_groups=count, is_widest=is_widest
        )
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

    built = _built(model, wanted, custom.variables)
    try:
        _, variables, output = network.trace(built, x)
        params, shape = variables.get("params", {}), scored_output(output).shape
    except (TypeError, AttributeError, flax.errors.FlaxError) as error:
        shapes = jax.tree.map(lambda array: array.shape[1:], x)
        raise DpshiftError(
            f"the model cannot take inputs of shape {shapes} ({type(error).__name__}: "
            f"{error}); fit its first layer to them"
        ) from error
    if not (custom.loss or lazy.is_single(output)):
        raise DpshiftError("the model has several outputs; pass a loss that takes them all")
    Frozen.resolve(custom.frozen, params)
    if shape != (wanted,):
        task = "is regression" if dataset.is_regression else f"has {wanted} classes"
        raise DpshiftError(
            f"the model's output has shape {shape}, but this study's task {task}; "
            "pass a function from the number of classes to a model"
        )
    return built, params


def _built(model: Any, outputs: int, variables: Any) -> Model:
    """The model itself, or what a function of the number of `outputs` makes, with `variables`."""
    if variables is not None:
        is_ready = network.is_model(model) or _takes_variables(model)
        model, start = network.with_variables(
            model if is_ready else _built(model, outputs, None), variables
        )
        return model if start is None else (model, start)
    if network.is_model(model):
        return model
    try:
        builder = inspect.getattr_static(model, "__init__") if isinstance(model, type) else model
        names = inspect.signature(builder).parameters
        sources = {"rngs": lambda: nnx.Rngs(0), "key": lambda: jax.random.key(0)}
        return model(outputs, **{name: make() for name, make in sources.items() if name in names})
    except TypeError as error:
        raise DpshiftError(
            f"cannot build the model from its number of outputs ({error}); give a model, or a "
            "function such as `lambda outputs: Mine(64, outputs)`"
        ) from error


def _takes_variables(f: Any) -> bool:
    """Whether a function is a model, `f(variables, batch)`, where a builder needs one argument."""
    if isinstance(f, type) or not callable(f):
        return False
    given = inspect.signature(f).parameters.values()
    return sum(p.default is p.empty and p.name not in ("rngs", "key") for p in given) > 1

"""The runs of any shift study: every scenario, method, noise level and seed."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import optax
from flax import nnx
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.models import MODELS
from dpshift.privacy.plan import Plan
from dpshift.studies import shift_margin, shift_scores
from dpshift.studies.methods import METHODS
from dpshift.studies.metrics import Row
from dpshift.studies.runs import OwnParts, PlannedStudy, Run
from dpshift.studies.scenario import Scenario, Shift
from dpshift.studies.seeding import key_for, rng_for
from dpshift.training import loop, network
from dpshift.training.network import Model
from dpshift.training.trained import Trained


def plan_shift_study(
    shift: Shift, about: str, dataset: Dataset, config: ConfigDict, own: OwnParts
) -> PlannedStudy:
    _check_training(config)
    scenarios = (own.shift or shift)(_with_validation(dataset, config), config)
    if not scenarios or len({s.name for s in scenarios}) < len(scenarios):
        raise DpshiftError("a shift must return at least one scenario, each with its own name")
    trained = [method for method in config.methods if method in METHODS]
    optimizers = {method: _optimizer(config, method, own) for method in trained}
    runs = []
    for scenario in scenarios:
        if not scenario.tests:
            raise DpshiftError(f"scenario {scenario.name!r} has no test set; add one")
        model, n = _model(config, own, scenario.dataset), len(scenario.dataset.train)
        plans = [(method, plan) for method in trained for plan in METHODS[method](config, n)]
        for seed in config.seeds:
            for name, plan in plans:
                run = _ShiftRun(config, own, scenario, model, name, optimizers[name], plan, seed)
                runs.append(Run(run.label, run.work, run.execute))
            if shift_margin.METHOD in config.methods:
                runs += shift_margin.plan_runs(scenario, model, config, seed)
    first = scenarios[0].dataset
    return PlannedStudy(
        runs,
        own.given().get("model", config.model),
        " against ".join(map(str, first.class_names)) if len(first.class_names) == 2 else "",
        max(len(s.dataset.train) for s in scenarios),
        "The shift was supplied from Python." if own.shift else about,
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


def _with_validation(dataset: Dataset, config: ConfigDict) -> Dataset:
    fraction = config.train.validation_fraction
    checks.number("train.validation_fraction", fraction, at_least=0, below=1)
    size = round(fraction * len(dataset.train))
    if dataset.validation is None and size:
        held = rng_for(config.data.seed, "validation").permutation(len(dataset.train)) < size
        train, validation = dataset.train.take(~held), dataset.train.take(held)
        dataset = dataclasses.replace(dataset, train=train, validation=validation)
    if config.train.patience and dataset.validation is None:
        raise DpshiftError(
            "early stopping needs validation rows; raise train.validation_fraction, or set "
            "train.patience=0"
        )
    return dataset


def _optimizer(config: ConfigDict, method: str, own: OwnParts) -> optax.GradientTransformation:
    rate = checks.number(f"{method}.learning_rate", config[method].learning_rate, above=0)
    if own.optimizer and not callable(own.optimizer):
        raise DpshiftError("optimizer must be a function of the learning rate, such as optax.adam")
    if own.optimizer:
        return own.optimizer(rate)
    return optax.sgd(rate, config.train.momentum, nesterov=config.train.nesterov)


def _model(config: ConfigDict, own: OwnParts, dataset: Dataset) -> Model:
    """Builds the model, and finds out now whether it fits the data."""
    classes, x = len(dataset.class_names), dataset.train.x[:1]
    model = MODELS[checks.one_of("model", config.model, MODELS)] if own.model is None else own.model
    if not isinstance(model, nn.Module | nnx.Module):
        model = model(classes)
    structure, variables = network.split(jax.random.key(0), model, x)
    shape = jax.eval_shape(structure.apply, variables, network.as_inputs(x)).shape[1:]
    if shape != (classes,):
        raise DpshiftError(
            f"the model's output has shape {shape}, but this study's task has {classes} classes; "
            "pass a function from the number of classes to a model"
        )
    return model


@functools.lru_cache(maxsize=256)
def _privacy_columns(plan: Plan) -> Row:
    return dataclasses.asdict(plan.guarantee()) | {
        "noise_multiplier": plan.noise_multiplier,
        "tv_add_remove": plan.total_variation(),
        "tv_replace_one": plan.total_variation(relation="replace-one"),
    }


@dataclasses.dataclass(frozen=True)
class _ShiftRun:
    config: ConfigDict
    own: OwnParts
    scenario: Scenario
    model: Model
    method: str
    optimizer: optax.GradientTransformation
    plan: Plan
    seed: int

    @property
    def label(self) -> str:
        sigma = f" sigma {self.plan.noise_multiplier:g}" if self.plan.noise_multiplier else ""
        return f"{self.scenario.name}, {self.method.upper()}{sigma}, seed {self.seed}"

    @property
    def training_work(self) -> float:
        return self.plan.steps * self.plan.batch_size

    @property
    def work(self) -> float:
        return self.training_work + shift_scores.scoring_work(self.scenario)

    def execute(self, on_share: Callable[[float], None]) -> list[Row]:
        training = self.training_work / self.work
        trained = self._train(lambda done: on_share(training * done / self.plan.steps))
        rows: list[Row] = [{"split": "train", "metric": "steps", "value": trained.history[-1].step}]
        rows += shift_scores.score(
            trained.outputs,
            self.scenario,
            self.config,
            lambda share: on_share(training + (1 - training) * share),
        )
        run = {"method": self.method, "seed": self.seed, "scenario": self.scenario.name}
        return [run | _privacy_columns(self.plan) | row for row in rows]

    def _train(self, on_step: Callable[[int], None]) -> Trained:
        train, validation = self.scenario.dataset.train, self.scenario.dataset.validation
        patience = self.config.train.patience or None
        return loop.train(
            # Runs of one seed start alike, but share neither batches nor noise.
            key_for(self.seed, self.scenario.name, self.method, self.plan.noise_multiplier),
            self.model,
            (train.x, train.y),
            plan=self.plan,
            optimizer=self.optimizer,
            loss=self.own.loss or loop.cross_entropy,
            augment=self.own.augment,
            validation=(validation.x, validation.y) if validation and patience else None,
            patience=patience,
            init_key=key_for(self.seed, "initial parameters"),
            on_step=on_step,
        )

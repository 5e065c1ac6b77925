"""One run of a shift study: its optimiser, what it trains, and the rows that it measures."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.privacy.noise import add_noise
from dpshift.privacy.plan import Plan
from dpshift.privacy.search import Search
from dpshift.studies import metrics
from dpshift.studies.base import CustomParts, Row, RunKey, Scenario, key_for, rng_for
from dpshift.studies.shift import corrections, methods, scoring, tuning
from dpshift.studies.shift.grid import GridPoint
from dpshift.studies.shift.methods import name_at
from dpshift.studies.shift.scoring import ScoredModel
from dpshift.training import objective
from dpshift.training.network import Model, Network
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.trained import Trained

Builder = Callable[[float], optax.GradientTransformation]


@dataclasses.dataclass(frozen=True)
class OptimizerFactory:
    """Builds a run's optimiser from the hyperparameters in which the runs of a stack may differ.

    Attributes:
      momentum: of the default optimiser, SGD.
      nesterov: whether that momentum is Nesterov's.
      custom: the user's function from a learning rate to an optimiser, in place of SGD.
      fixed_rate: set if `custom` needs a plain number, so that only runs of this rate are stacked.
    """

    momentum: float
    nesterov: bool
    custom: Builder | None = dataclasses.field(hash=False)
    fixed_rate: float | None = None

    def __call__(
        self, learning_rate: Any, weight_decay: Any = None, noise: Any = None
    ) -> optax.GradientTransformation:
        """`noise` is a key and a standard deviation, for the noise-only control."""
        sgd = functools.partial(optax.sgd, momentum=self.momentum, nesterov=self.nesterov)
        optimizer = (self.custom or sgd)(self.fixed_rate or learning_rate)
        if weight_decay is not None:
            optimizer = optax.chain(optax.add_decayed_weights(weight_decay), optimizer)
        return optimizer if noise is None else _after_noise(noise[0], noise[1], optimizer)


def optimizer_factory(config: ConfigDict, custom: Builder | None, rate: float) -> OptimizerFactory:
    """The factory for the runs whose learning rate is `rate`."""
    if custom and not callable(custom):
        raise DpshiftError("optimizer must be a function of the learning rate, such as optax.adam")
    fixed_rate = rate if custom and not _takes_a_traced_rate(custom) else None
    return OptimizerFactory(config.train.momentum, config.train.nesterov, custom, fixed_rate)


def _takes_a_traced_rate(custom: Builder) -> bool:
    def one_update(rate: Any, params: jax.Array) -> Any:
        optimizer = custom(rate)
        return optimizer.update(params, optimizer.init(params), params)

    try:
        jax.eval_shape(one_update, 0.1, jnp.zeros((2, 2)))
    except Exception:  # a fault that is not about tracing comes again with the plain number
        return False
    return True


def _after_noise(
    key: jax.Array, stddev: float, optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Adds noise to the unclipped gradient. That gives no privacy, so it is no part of any plan."""

    def update(
        grads: optax.Updates, key: jax.Array, params: optax.Params | None = None
    ) -> tuple[optax.Updates, jax.Array]:
        noise_key, key = jax.random.split(key)
        return add_noise(noise_key, grads, stddev), key

    return optax.chain(optax.GradientTransformation(lambda _: key, update), optimizer)


def scored_output(outputs: Any) -> Any:
    """The one of a model's several outputs that metrics read: "logits", or else the first."""
    if isinstance(outputs, Mapping) and "logits" not in outputs and len(outputs) > 1:
        raise DpshiftError('a study scores one of the model\'s outputs; name that one "logits"')
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    return getattr(outputs, "logits", jax.tree.leaves(outputs)[0])


@dataclasses.dataclass(frozen=True)
class _Scored:
    network: Network

    def __call__(self, variables: Any, x: Any, key: jax.Array | None) -> jax.Array:
        return scored_output(self.network.apply(variables, x, key))


@dataclasses.dataclass(frozen=True)
class ShiftRun:
    """One network to train and score: a grid point of one method, on one scenario, with one seed.

    Attributes:
      is_slow: whether it is the extra ERM run at a low learning rate, which only adds checkpoints
        and is never selected.
      verdict_metric: the score of a trial in a private search.
      draw: the number of the bootstrap draw that its training rows are, or -1 for the real ones.
    """

    config: ConfigDict
    custom: CustomParts
    scenario: Scenario
    model: Model
    optimizer: OptimizerFactory
    point: GridPoint
    seed: int
    is_slow: bool = False
    verdict_metric: str = "accuracy"
    draw: int = -1

    @property
    def plan(self) -> Plan:
        """The plan that it trains by and is accounted by."""
        return self.point.plan

    @property
    def name(self) -> str:
        """Its method and noise level, in words."""
        return "Slow ERM" if self.is_slow else name_at(self.point.method, *self.point.level)

    @property
    def label(self) -> str:
        """Its scenario, name and seed, in words."""
        draw = f", draw {self.draw}" if self.draw >= 0 else ""
        return f"{self.scenario.name}{draw}, {self.name}, seed {self.seed}"

    @property
    def contest(self) -> tuple[str, str, float, float]:
        """What it shares with the other settings among which validation rows choose."""
        target, sigma = (-1 if value is None else value for value in self.point.level)
        return self.scenario.name, self.point.method, target, sigma

    @property
    def key(self) -> RunKey:
        """Finds its rows in a table of results."""
        trial = self.point.trial.number if self.point.trial else -1
        return RunKey(*self.contest, self.seed, self.draw, trial, *self.point.settings.values())

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        """The method's further arguments of `train`. The user's augmentation replaces its own."""
        name = self.point.method
        options = methods.known(self.config)[name].options(self.config[name], self.scenario.dataset)
        options["augment"] = self.custom.augment or options.get("augment")
        if "multiplicity" in options and not options["augment"]:
            raise DpshiftError(
                f"{name} moves and mirrors images, and these inputs are none; pass your own "
                "augment, or take it out of methods"
            )
        return options

    @property
    def checkpoint_steps(self) -> list[int]:
        """The steps at which ERM is also scored: 0, then evenly spaced on a log scale."""
        if self.point.method != "erm" or not self.config.train.checkpoints:
            return []
        steps = np.geomspace(1, self.plan.steps, self.config.train.checkpoints)
        return sorted({0, *steps.round().astype(int).tolist()})

    @property
    def patience(self) -> int | None:
        """None for a private trial, whose budget does not cover early stopping.

        Balanced DP-SGD does without it too, and keeps an average of its iterates instead.
        """
        is_whole = self.point.trial or self.plan.num_groups
        return None if is_whole else self.config.train.patience or None

    @property
    def models_scored(self) -> int:
        """How many models go through the test sets: its own, checkpoints and a retrained one."""
        return 1 + len(self.checkpoint_steps) + ("last_layer" in self.config.corrections)

    @property
    def training_work(self) -> float:
        """The expected number of examples whose gradient it computes."""
        rows = self.plan.batch_size * (len(self.scenario.dataset.train) / self.plan.num_examples)
        return self.plan.steps * rows * self.options.get("multiplicity", 1)

    @property
    def work(self) -> float:
        """The cost of training and scoring, in the same units."""
        return self.training_work + scoring.scoring_work(self.scenario, self.models_scored)

    def measure(self, trained: Trained, on_share: Callable[[float], None]) -> list[Row]:
        """Scores the trained model, its corrections and its checkpoints, and returns the rows.

        `on_share` is called with the share of the whole run's work that is done.
        """
        training, dataset = self.training_work / self.work, self.scenario.dataset
        trained = dataclasses.replace(trained, network=Network(_Scored(trained.network)))
        variant = "slow" if self.is_slow else "checkpoint"
        models = [
            ScoredModel(trained.at(step).outputs, variant, step=step)
            for step in trained.checkpoints
        ]
        rows: list[Row] = [{"split": "train", "metric": "steps", "value": trained.history[-1].step}]
        rows += [{"split": "train", "metric": "diverged", "value": 1}] * trained.diverged
        if self.is_slow:
            last = {"method": f"erm+{variant}", "step": trained.history[-1].step}
            rows = [row | last for row in rows]
        else:
            key, outputs = self._key("correction"), trained.outputs
            corrected = corrections.corrected(key, self.config, dataset, outputs, trained)
            models = [ScoredModel(outputs), *corrected, *models]
        rows += scoring.score(
            self.point.method,
            models,
            self.scenario,
            self.config,
            self.custom,
            lambda share: on_share(training + (1 - training) * share),
        )
        run = {
            "method": self.point.method,
            "seed": self.seed,
            "scenario": self.scenario.name,
            "noise_multiplier": self.point.nominal_plan.noise_multiplier,
            "target_epsilon": self.point.target_epsilon,
            "draw": self.draw if self.draw >= 0 else None,
        }
        if trial := self.point.trial:
            whole = trial.search.guarantee
            run |= {"trial": trial.number, "search_epsilon": whole.epsilon}
            run |= {"search_accountant": whole.accountant}
            rows += (
                [self._noisy_score(trained, trial.search)] if len(trial.search.plans) > 1 else []
            )
        run |= self.point.settings | _privacy_columns(self.plan)
        return [run | row for row in rows]

    def _noisy_score(self, trained: Trained, search: Search) -> Row:
        value, held = math.nan, self.scenario.dataset.validation
        assert held
        if not trained.diverged:
            what = (self.config, self.scenario, self.verdict_metric, trained.outputs(held.x))
            value = tuning.measure_noisy_score(self._key("score"), *what, search.score_mu)
        return {"split": "validation", "metric": metrics.NOISY_SCORE, "value": value}

    def _key(self, *purpose: str) -> jax.Array:
        """A key of this run's own, so that no two runs share batches or noise."""
        settings = filter(None, (*self.point.settings.values(), self.point.target_epsilon))
        run = (
            self.seed,
            self.scenario.name,
            self.point.method,
            self.point.nominal_plan.noise_multiplier,
        )
        trial = [f"trial {self.point.trial.number}"] if self.point.trial else []
        draw = [f"draw {self.draw}"] if self.draw >= 0 else []
        return key_for(*run, *settings, *trial, *draw, *purpose)

    @functools.cached_property
    def stacked(self) -> StackedRun:
        """What sets it apart within a stack. Runs of one seed start from the same parameters."""
        settings: dict[str, Any] = {"learning_rate": self.point.learning_rate}
        if self.point.weight_decay:
            settings["weight_decay"] = self.point.weight_decay
        if stddev := self.point.unclipped_noise:
            settings["noise"] = (self._key("noise"), stddev)
        start, kept = key_for(self.seed, "initial parameters"), self.checkpoint_steps
        return StackedRun(self._key(), self.plan, settings, init_key=start, checkpoint_steps=kept)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Runs for which this is equal have the same `problem`, and can share a stack."""
        has_own_validation = self.plan.group_sizes and self.patience
        seed = self.seed if has_own_validation else None
        return self.scenario, self.point.method, self.optimizer, seed, self.stacked.kind

    def problem(self, devices: Sequence[jax.Device] | None = None) -> Problem:
        """The model, data and options that it shares with the other runs of its stack."""
        dataset, groups, patience = self.scenario.dataset, None, self.patience
        validation = dataset.validation if patience else None
        if self.plan.group_sizes:
            groups, rng = (
                methods.balance_groups(dataset, dataset.train),
                rng_for(self.seed, "evened"),
            )
            # Stopping watches the loss that the method lowers.
            validation = validation and methods.with_equal_groups(rng, dataset, validation)
        elif self.plan.num_groups:
            groups = methods.listed_groups(self.scenario)[0]
        usual_loss = objective.squared_error if dataset.is_regression else objective.cross_entropy
        options: dict[str, Any] = {"loss": self.custom.loss or usual_loss, **self.options}
        return Problem.of(
            self.model,
            (dataset.train.x, dataset.train.y),
            groups=groups,
            units=dataset.train.units if self.plan.unit else None,
            validation=(validation.x, validation.y) if validation else None,
            patience=patience,
            frozen=self.custom.frozen,
            precision=self.config.train.precision,
            devices=devices,
            **options,
        )


@functools.lru_cache(maxsize=256)
def _privacy_columns(plan: Plan) -> Row:
    return plan.guarantee().as_record() | {
        "tv_add_remove": plan.total_variation(),
        "tv_replace_one": plan.total_variation(relation="replace-one"),
    }

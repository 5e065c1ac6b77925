"""One run of a shift study: train a model by one plan, and score it."""

import dataclasses
import functools
from collections.abc import Callable

import optax
from ml_collections import ConfigDict

from dpshift.privacy.plan import Plan
from dpshift.studies import shift_scores
from dpshift.studies.methods import Point
from dpshift.studies.metrics import Row
from dpshift.studies.runs import OwnParts
from dpshift.studies.scenario import Scenario
from dpshift.studies.seeding import key_for
from dpshift.training import loop
from dpshift.training.network import Model
from dpshift.training.trained import Trained


@functools.lru_cache(maxsize=256)
def _privacy_columns(plan: Plan) -> Row:
    return dataclasses.asdict(plan.guarantee()) | {
        "noise_multiplier": plan.noise_multiplier,
        "tv_add_remove": plan.total_variation(),
        "tv_replace_one": plan.total_variation(relation="replace-one"),
    }


@dataclasses.dataclass(frozen=True)
class ShiftRun:
    config: ConfigDict
    own: OwnParts
    scenario: Scenario
    model: Model
    method: str
    optimizer: optax.GradientTransformation
    point: Point
    seed: int

    @property
    def plan(self) -> Plan:
        return self.point.plan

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
        return [run | self.point.settings | _privacy_columns(self.plan) | row for row in rows]

    def _train(self, on_step: Callable[[int], None]) -> Trained:
        train, validation = self.scenario.dataset.train, self.scenario.dataset.validation
        patience = self.config.train.patience or None
        usual_loss = (
            loop.squared_error if self.scenario.dataset.is_regression else loop.cross_entropy
        )
        setting = (self.method, self.plan.noise_multiplier, *self.point.settings.values())
        return loop.train(
            # Runs of one seed start alike, but share neither batches nor noise.
            key_for(self.seed, self.scenario.name, *setting),
            self.model,
            (train.x, train.y),
            plan=self.plan,
            optimizer=self.optimizer,
            loss=self.own.loss or usual_loss,
            augment=self.own.augment,
            validation=(validation.x, validation.y) if validation and patience else None,
            patience=patience,
            init_key=key_for(self.seed, "initial parameters"),
            on_step=on_step,
        )

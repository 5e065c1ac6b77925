"""Training a model to release: one run, or a private search among several."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.margin.fit import cautions
from dpshift.privacy import keys
from dpshift.privacy.search import COMPOSITION, Search
from dpshift.release import architectures, journal, network_model, tuning
from dpshift.release.account import CHACHA, THREEFRY, Account, Candidate, Selection
from dpshift.release.inputs import InputSpec
from dpshift.release.journal import Journal
from dpshift.release.network_model import ReleasedModel, classes_of, traced
from dpshift.release.rows import Label, PrivateRows, declared_classes
from dpshift.release.tuning import CandidateGrid, Optimizer, momentum_sgd
from dpshift.training import loop
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss, check_labels, cross_entropy
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.trained import Keys, Trained

EPOCHS = 20
_HELD_OUT_SHARE = 0.15
_MOST_DROPPED = 0.5


def release_model(
    model: Model,
    data: tuple[Any, Any],
    *,
    epsilon: float,
    delta: float = 1e-5,
    classes: Sequence[Label] | None = None,
    units: Any = None,
    unit: str | None = None,
    epochs: float = EPOCHS,
    batch_size: float | Sequence[float] | None = None,
    learning_rate: float | Sequence[float] | None = None,
    clip_norm: float | Sequence[float] = 1.0,
    optimizer: Optimizer | None = None,
    score: tuning.Score = "auto",
    loss: Loss = cross_entropy,
    augment: Augment | None = None,
    multiplicity: int = 1,
    averaging: float = 0.99,
    variables: Mapping[str, Any] | None = None,
    frozen: Callable[[str], bool] | None = None,
    precision: str = "float32",
    checkpoint: str | os.PathLike[str] | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> ReleasedModel:
    """Trains a Flax model (linen or NNX) by DP-SGD, under a key that nobody knows.

    Several values of `batch_size`, `learning_rate` or `clip_norm` start a private search among all
    their combinations. Every argument but `data` and `units` is taken to be public.

    Args:
      model: maps a batch of inputs to outputs. It is not changed.
      data: `(inputs, labels)`, as in `train`; inputs may also be a sparse matrix.
      epsilon: the whole budget, any search included.
      delta: well below 1 / units.
      classes: the label of each output. Without them, labels are the outputs' numbers.
      units: the id of each row's person, to protect all of a person's rows together.
      unit: what the statement calls such a person; by default "person".
      epochs: how often a unit is drawn, on average.
      batch_size: the expected units in a batch; by default a 25th of them, from 256 to 4,096.
      learning_rate: by default the highest that the plan's noise allows.
      clip_norm: the bound on one unit's gradient.
      optimizer: an optax optimiser, or a function from `learning_rate` to one; by default SGD
        with momentum 0.9.
      score: what a search maximises: "accuracy", "auc", or a function from one example's output
        and label to a merit between 0 and 1. "auto" is AUC for two classes, and else accuracy.
      loss: as in `train`, like `augment`, `multiplicity`, `averaging`, `variables`, `frozen` and
        `precision`.
      checkpoint: a folder from which the same call goes on, or returns the same model once it has
        finished. No guarantee covers it, so remove it when the model is saved.
      on_progress: called with the share that is done; of the present trial alone, where the number
        of trials is secret.
    """
    epsilon = checks.number("epsilon", epsilon, above=0, at_most=1e4)
    epochs = checks.number("epochs", epochs, above=0)
    if unit is not None and units is None:
        raise DpshiftError("unit only names a person; pass each row's id as units")
    grid = CandidateGrid.checked(learning_rate, clip_norm, batch_size, optimizer)
    classes = None if classes is None else declared_classes(classes)
    rows = PrivateRows.checked(data, units, classes)
    intake = InputSpec.of(rows.x)
    _, _, output = traced(model, intake)
    classes = _classes(classes, output, loss, rows.y)
    held_out = 0
    if len(grid) > 1:
        score = tuning.checked_score(score, len(classes) if classes else None, output, rows.y)
        if (held_out := round(_HELD_OUT_SHARE * rows.units.count)) == 0:
            raise DpshiftError(f"{rows.units} are too few to tune on; give each setting one value")
    person = None if units is None else unit or "person"
    candidates = grid.calibrated(epsilon, delta, epochs, rows.units.count - held_out, person)
    for caution in cautions(epsilon, candidates[0].plan.delta, rows.units):
        warnings.warn(caution, stacklevel=2)
    options = {
        "loss": loss,
        "augment": augment,
        "multiplicity": multiplicity,
        "averaging": averaging,
        "variables": variables,
        "frozen": frozen,
        "precision": precision,
    }
    trials = _Trials(model, candidates, optimizer, options, score, on_progress)

    folder = None if checkpoint is None else Path(checkpoint).expanduser()
    settings = {
        "data": folder and rows.digest,
        "epsilon or delta": (epsilon, candidates[0].plan.delta),
        "epochs": epochs,
        "batch size": grid.batch_sizes,
        "clip norm": grid.clip_norms,
        "learning rate": grid.learning_rates,
        "score": tuning.score_name(score) if held_out else None,
        "plans": [repr(candidate.plan) for candidate in candidates],
        "way of searching": trials.search.way,
    }
    rng = np.random.default_rng()  # seeded by the operating system
    # A fixed number of units, since the plan holds the number that are left.
    marks = rng.permutation(rows.units.count) < held_out
    with journal.kept(folder, Journal(settings, trials.search.trials(rng), marks)) as record:
        trained = trials.best(rows, record)
    if trained.diverged:
        raise DpshiftError(
            "training diverged, and its budget is spent; a new run needs a lower learning rate"
        )
    if trained.dropped > _MOST_DROPPED:
        raise DpshiftError(
            f"about {trained.dropped:.0%} of the examples had NaN or infinite gradients, and the "
            "budget is spent; check the model and the loss before a new run"
        )
    trained.warn_if_dropped()  # of the winner alone: the other trials may be secret
    assert record.best is not None
    selection = None
    if record.score is not None:
        selection = Selection(
            held_out, trials.search.score_mu, tuning.score_name(score), record.score
        )
    account = Account.of(candidates, record.trials[record.best], selection, trials.generator)
    weights = (trained.network, trained.variables)
    return ReleasedModel(account, architectures.described(model), intake, classes, weights)


def _classes(
    given: tuple[Label, ...] | None, output: jax.ShapeDtypeStruct, loss: Loss, y: np.ndarray
) -> tuple[Label, ...] | None:
    """From the user or the model's shape, and never from the labels."""
    if not hasattr(output, "shape") and (given or loss is cross_entropy):
        raise DpshiftError("a model with several outputs needs its own loss, and takes no classes")
    if loss is cross_entropy and (output.ndim != 1 or output.size < 2):
        raise DpshiftError("the model must give one logit for each class, or come with its loss")
    if given and len(given) != classes_of(output):
        raise DpshiftError(
            f"the model has {output.size} outputs for {len(given)} classes; give it one for each"
        )
    if loss is not cross_entropy:
        return given
    check_labels(y, output.size)  # of held-out rows too, which `train` never sees
    return given or tuple(range(output.size))


@dataclasses.dataclass(eq=False)
class _Trials:
    model: Model
    candidates: list[Candidate]
    optimizer: Optimizer | None
    options: dict[str, Any]
    score: tuning.Score
    on_progress: Callable[[float], None] | None
    generator: str = CHACHA

    def __post_init__(self) -> None:
        self.search = Search(tuple(candidate.plan for candidate in self.candidates))

    def best(self, rows: PrivateRows, record: Journal) -> Trained:
        """Runs those that `record` still lacks."""
        held_out = rows.of_units(record.held_out) if record.held_out.any() else None
        training = rows.of_units(~record.held_out) if held_out else rows
        # This takes no step, and refuses a changed model or loss before another trial starts.
        best = None if record.best is None else self._run(training, record, record.best)
        for trial in range(record.done, len(record.trials)):
            trained, score = self._run(training, record, trial), None
            if held_out and not trained.diverged:
                outputs = network_model.separate_outputs(
                    trained.network, trained.variables, held_out.x
                )
                score = tuning.noisy_score(self.score, outputs, held_out, self.search.score_mu)
            if record.finish_trial(score):
                best = trained
        assert best
        return best

    def _run(self, rows: PrivateRows, record: Journal, trial: int) -> Trained:
        plan, rate = self.candidates[record.trials[trial]]
        optimizer: Any = self.optimizer or momentum_sgd
        settings = {}
        if self.optimizer is None:
            settings["learning_rate"] = rate  # traced, so that all trials share one compilation
        elif rate is not None:
            optimizer = optimizer(rate)

        def report(_: int, done: int) -> None:
            share = done / plan.steps
            if self.search.way == COMPOSITION:
                share = (trial + share) / len(record.trials)
            if self.on_progress and trial == record.done:
                self.on_progress(share)

        # Starting values can be read off a model, so they come from a key that is no secret.
        run = StackedRun(
            keys.secret_key(),
            plan,
            settings,
            init_key=jax.random.key(0),
            checkpoint=record.file_of(trial),
        )
        problem = Problem.of(self.model, (rows.x, rows.y), units=rows.units.index, **self.options)
        ((_, trained),) = loop.run(problem, optimizer, [run], on_step=report)
        if trained.keys is Keys.UNKNOWN:  # a release never took a seed
            self.generator = THREEFRY
        return trained

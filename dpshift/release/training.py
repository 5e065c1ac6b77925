"""`release_model`: trains a model to a target epsilon, by one run or by a private search."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.margin.fit import cautions
from dpshift.privacy import keys
from dpshift.privacy.balancing import BALANCE
from dpshift.privacy.search import COMPOSITION, Search, SearchState
from dpshift.privacy.units import Units
from dpshift.release import journal, tuning
from dpshift.release.account import CHACHA, THREEFRY, Account, Candidate, Selection
from dpshift.release.defaults import EPOCHS, Defaults, Scale, momentum_sgd
from dpshift.release.groups import checked_groups
from dpshift.release.inputs import InputSpec, with_features
from dpshift.release.journal import ReleaseJournal
from dpshift.release.network_model import (
    ReleasedModel,
    class_count,
    describe_model,
    separate_outputs,
)
from dpshift.release.probe import Probe
from dpshift.release.rows import Label, PrivateRows, declared_classes
from dpshift.release.tuning import CandidateGrid, Optimizer, score_name
from dpshift.training import loop
from dpshift.training.network import Model, check_gives_logits, trace, with_variables
from dpshift.training.objective import Augment, Loss, check_labels, cross_entropy
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.trained import Keys, Trained

_HELD_OUT_SHARE = 0.15  # of the units, to score a search's trials
_MOST_DROPPED = 0.5  # the share of examples without a finite gradient, above which a run has failed


def release_model(
    model: Model,
    data: Any,
    *,
    epsilon: float,
    delta: float = 1e-5,
    classes: Sequence[Label] | None = None,
    units: Any = None,
    unit: str | None = None,
    groups: Any = None,
    group_names: Sequence[Label] | None = None,
    balance_by: str | None = None,
    balance: float | None = None,
    features: str | None = None,
    feature_size: int | None = None,
    epochs: float | None = None,
    batch_size: float | Sequence[float] | None = None,
    learning_rate: float | Sequence[float] | None = None,
    clip_norm: float | Sequence[float] | None = None,
    optimizer: Optimizer | None = None,
    score: tuning.Score = "auto",
    loss: Loss = cross_entropy,
    augment: Augment | None = None,
    multiplicity: int = 1,
    averaging: float = 0.99,
    variables: Any = None,
    frozen: Callable[[str], bool] | None = None,
    precision: str = "float32",
    checkpoint: str | os.PathLike[str] | None = None,
    on_progress: Callable[[float], None] | None = None,
) -> ReleasedModel:
    """Trains a model by DP-SGD to a target epsilon, as a model to hand to others.

    It needs no tuning. Unless `learning_rate` or `optimizer` is given, a probe of the gradients'
    size sets the learning rate and the clip norm, for a small part of the budget.

    Several values of `batch_size`, `learning_rate` or `clip_norm` start a private search among all
    their combinations. It trains on 85% of the units, and picks the winner by a noisy score on the
    rest. With `groups` or `balance_by`, training is Balanced DP-SGD, which favours the small and
    the hard groups, and pays for finding out which they are.

    The result is (epsilon, delta)-differentially private for each row, or with `units` for each
    person, with the probe and any search. A neighbouring dataset blanks one such unit. The number
    of units and every argument but `data`, `units` and `groups` are taken to be public, so do not
    choose them by looking at the rows. There is no seed: the key comes from the operating system,
    and is stored nowhere.

    Args:
      model: as in `train`: linen, NNX, Equinox, Keras, or a function with its parameters.
      data: as in `train`: `(inputs, labels)`, as arrays, pytrees or sources, or one source of both.
      epsilon: the whole privacy budget.
      delta: should be well below 1 / the number of units.
      classes: the label of each output. Without them, labels are the outputs' indices.
      units: the id of each row's person, to protect all of a person's rows together.
      unit: what the statement calls such a person; by default "person".
      groups: each row's group, which is as private as the rest of the row.
      group_names: every value that can occur in `groups`.
      balance_by: "groups" (the default with `groups`), "classes", or "both" for each class within
        each group.
      balance: from 0, where all units start with equal weight, to 1, where all groups do; by
        default 0.75.
      features: a frozen model, as in `pretrained_features`, such as "scatternet". `model` then
        takes the features of the images or texts in `data`, and the release takes raw inputs.
      feature_size: the side of its images, or the most tokens of a text.
      epochs: how often a unit is drawn, on average, by default 40; with balancing, a unit of the
        smallest group.
      batch_size: the expected number of units in a batch; by default that of 400 steps, kept
        between 256 and 8,192.
      learning_rate: by default the highest whose noise the model bears, by the probe.
      clip_norm: the bound on the norm of one unit's gradient; by default from the probe, or else 1.
      optimizer: an optax optimiser, or a function from `learning_rate` to one; by default SGD
        with momentum 0.9.
      score: what a search maximises: "accuracy", "auc", "worst_group_accuracy", or a function from
        one example's output and label to a merit between 0 and 1. "auto" is the worst group's
        accuracy with balancing, AUC for two classes, and else accuracy.
      loss: a function from one example's output and label to its loss.
      augment: a function from a key and one input to a random view of that input.
      multiplicity: how many views of each example are averaged before clipping.
      averaging: the decay of the moving average of the parameters that is released; 0 for none.
      variables: starting values, such as pretrained weights. They must not come from these rows.
      frozen: says of a parameter's path, such as "Dense_0/kernel", whether it is left untrained.
      precision: "float32" or "bfloat16", in which the model computes while it trains.
      checkpoint: a folder from which the same call resumes, or returns the same model once it has
        finished. No guarantee covers it, so remove it when the model is saved.
      on_progress: called with the share of the work that is done. Where the number of trials must
        stay secret, it is the share of the present trial.

    Returns:
      A `ReleasedModel`, with `predict`, `predict_proba`, `outputs`, `guarantee`, `statement` and
      `save`.

    Raises:
      DpshiftError: for bad input, before any budget is spent. Also, with the budget spent, if
        training diverged or most examples had no finite gradient.

    Example:
      >>> import numpy as np, dpshift
      >>> x = np.random.default_rng(0).normal(size=(200, 4)).astype("float32")
      >>> y = np.where(x[:, 0] > 0, "yes", "no")
      >>> network = dpshift.models.LogisticRegression(2)
      >>> released = dpshift.release_model(
      ...     network, (x, y), classes=["no", "yes"], epsilon=8, epochs=10
      ... )
      >>> round(released.guarantee.epsilon), released.guarantee.unit
      (8, 'one row')
      >>> released.predict(x).shape
      (200,)
      >>> released.save("model.npz")
      >>> sites = {"groups": np.where(x[:, 1] > 1, "b", "a"), "group_names": ["a", "b"]}
      >>> balanced = dpshift.release_model(
      ...     network, (x, y), classes=["no", "yes"], epsilon=8, epochs=10, **sites
      ... )
      >>> list(balanced.groups)
      ['a', 'b']
    """
    epsilon = checks.number("epsilon", epsilon, above=0, at_most=1e4)
    delta = checks.number("delta", delta, above=0, below=1)
    epochs = None if epochs is None else checks.number("epochs", epochs, above=0)
    if unit is not None and units is None:
        raise DpshiftError("unit only names a person; pass each row's id as units")
    grid = CandidateGrid.checked(learning_rate, clip_norm, batch_size, optimizer)
    classes = None if classes is None else declared_classes(classes)
    model, variables = with_variables(model, variables)
    data, input_spec = with_features(data, features, feature_size)
    rows = PrivateRows.checked(data, units, classes)
    input_spec = input_spec or InputSpec.of(rows.x)
    _, _, output = trace(model, input_spec.batch)
    classes = _classes(classes, output, loss, rows.y)
    if classes:
        check_gives_logits(model)
    grouping = checked_groups(groups, group_names, balance_by, rows.y, classes)
    rows, names = dataclasses.replace(rows, groups=grouping), grouping.names if grouping else ()
    if balance is not None and not grouping:
        raise DpshiftError("balance needs something to balance; give groups, or balance_by")
    held_out = 0
    if len(grid) > 1:
        score = tuning.checked_score(score, len(classes) if classes else None, output, rows)
        if (held_out := round(_HELD_OUT_SHARE * rows.units.count)) == 0:
            raise DpshiftError(f"{rows.units} are too few to tune on; give each setting one value")
    folder = None if checkpoint is None else Path(checkpoint).expanduser()
    count, probe = rows.units.count - held_out, None
    if grid.needs_scale:
        probe = Probe.of(count, epochs or EPOCHS, epsilon, delta, len(grid))
    defaults = journal.defaults_at(folder) or Defaults.of(count, epochs, probe)
    epochs = epochs or float(defaults.epochs)
    search = grid.search(
        epsilon,
        epochs,
        count,
        defaults,
        delta=delta,
        unit=None if units is None else unit or "person",
        num_groups=len(names),
        balance=BALANCE if balance is None else balance,
    )
    for caution in cautions(epsilon, delta, rows.units):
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
    trials = _Trials(model, grid, search, len(classes or ()), options, score, on_progress)

    settings = {
        "data": folder and rows.digest,
        "epsilon or delta": (epsilon, delta),
        "epochs": epochs,
        "batch size": grid.batch_sizes,
        "clip norm": [norm or (None if defaults.probe else 1.0) for norm in grid.clip_norms],
        "learning rate": grid.learning_rates,
        "score": score_name(score) if held_out else None,
        "plans": [repr(plan) for plan in search.plans],
        "way of searching": search.way,
    }
    rng = np.random.default_rng()  # seeded by the operating system
    # An exact number of units is held out, since the plans state how many are left to train on.
    is_held_out = rng.permutation(rows.units.count) < held_out
    fresh = ReleaseJournal(settings, defaults, is_held_out, SearchState(search.trials(rng)))
    with journal.opened(folder, fresh) as record:
        trained, state = trials.run(rows, record)
    _check_winner(trained)
    trained.warn_if_dropped()  # of the winner alone: the other trials may be secret

    assert state.best is not None
    selection = None
    if state.score is not None:
        selection = Selection(held_out, search.score_mu, score_name(score), state.score)
    winner, settled = state.trials[state.best], tuple(zip(names, trained.groups, strict=True))
    account = Account.of(trials.candidates, winner, selection, trials.generator, settled)
    weights = (trained.network, trained.variables)
    return ReleasedModel(account, describe_model(model), input_spec, classes, weights)


def _check_winner(trained: Trained) -> None:
    if trained.diverged:
        raise DpshiftError(
            "training diverged, and its budget is spent; a new run needs a lower learning rate"
        )
    if trained.dropped > _MOST_DROPPED:
        raise DpshiftError(
            f"about {trained.dropped:.0%} of the examples had NaN or infinite gradients, and the "
            "budget is spent; check the model and the loss before a new run"
        )


def _classes(
    given: tuple[Label, ...] | None, output: jax.ShapeDtypeStruct, loss: Loss, y: Any
) -> tuple[Label, ...] | None:
    """Returns the declared classes or the outputs' indices. They never come from the labels."""
    if not hasattr(output, "shape") and (given or loss is cross_entropy):
        raise DpshiftError("a model with several outputs needs its own loss, and takes no classes")
    if loss is cross_entropy and (output.ndim != 1 or output.size < 2):
        raise DpshiftError("the model must give one logit for each class, or come with its loss")
    if given and len(given) != class_count(output):
        raise DpshiftError(
            f"the model has {output.size} outputs for {len(given)} classes; give it one for each"
        )
    if loss is not cross_entropy:
        return given
    check_labels(y, output.size)  # of held-out rows too, which `train` never sees
    return given or tuple(range(output.size))


@dataclasses.dataclass(eq=False)
class _Trials:
    """Trains and scores the trials of one release. Without a search there is a single trial.

    Attributes:
      classes: their number, or 0 if the model has none.
      options: the arguments of the trainer that all trials share.
      generator: the weakest random generator that a trial has used so far.
      candidates: the grid's, once the probe has set their defaults.
    """

    model: Model
    grid: CandidateGrid
    search: Search
    classes: int
    options: dict[str, Any]
    score: tuning.Score
    on_progress: Callable[[float], None] | None
    generator: str = CHACHA
    candidates: list[Candidate] = dataclasses.field(default_factory=list)

    def run(self, rows: PrivateRows, record: ReleaseJournal) -> tuple[Trained, SearchState]:
        """Runs the trials that `record` still lacks, and returns the winner and the final state."""
        held_out = rows.of_units(record.held_out) if record.held_out.any() else None
        training = rows.of_units(~record.held_out) if held_out else rows
        groups = training.groups and training.groups.numbers
        members: Any = {"units": training.units.index, "groups": groups}
        problem = Problem.of(self.model, (training.x, training.y), **members, **self.options)
        scale = record.defaults.scale
        # Only a trial's checkpoint shows that the model is still the one that was probed.
        if not scale or (record.defaults.probe and not record.has_trained):
            scale = self._probed(problem, training.units, record)
        self.candidates = self.grid.candidates(self.search, scale)

        def score(trained: Trained, mu: float) -> float:
            assert held_out
            if trained.diverged:
                return math.nan
            outputs = separate_outputs(trained.network, trained.variables, held_out.x)
            return tuning.noisy_score(self.score, outputs, held_out, mu)

        train = functools.partial(self._train, problem, record)
        return self.search.run(record.state, train, score, record.save)

    def _probed(self, problem: Problem, units: Units, record: ReleaseJournal) -> Scale:
        """Runs the probe, and records its answer: once that is used, no second one is paid for."""
        probe, plan = record.defaults.probe, self.search.plans[0]
        assert probe
        scale = Scale.probed(keys.secret_key(), probe, problem, units, plan, self.classes)
        record.defaults = record.defaults._replace(scale=scale)
        record.save(record.state)
        return scale

    def _train(self, problem: Problem, record: ReleaseJournal, trial: int) -> Trained:
        """Trains one trial, or resumes it from its checkpoint. A finished one takes no step."""
        plan, rate = self.candidates[record.state.trials[trial]]
        optimizer: Any = self.grid.optimizer or momentum_sgd
        settings = {}
        if self.grid.optimizer is None:
            settings["learning_rate"] = rate  # traced, so that all trials share one compilation
        elif rate is not None:
            optimizer = optimizer(rate)

        def report(_: int, done: int) -> None:
            share = done / plan.steps
            if self.search.way == COMPOSITION:
                share = (trial + share) / len(record.state.trials)
            if self.on_progress and trial == record.state.done:
                self.on_progress(share)

        # Starting values can be read off a model, so they come from a key that is no secret.
        run = StackedRun(
            keys.secret_key(),
            plan,
            settings,
            init_key=jax.random.key(0),
            checkpoint=record.file_of(trial),
        )
        ((_, trained),) = loop.run(problem, optimizer, [run], on_step=report)
        if trained.keys is Keys.UNKNOWN:  # an old checkpoint; its key was secret, as in any release
            self.generator = THREEFRY
        return trained

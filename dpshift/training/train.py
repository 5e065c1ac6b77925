"""The public ways to train a model: one run, or many together."""

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.plan import Plan
from dpshift.training import fingerprints, loop, optimizers
from dpshift.training.logs import MetricsLog, OnMetrics
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss, cross_entropy
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.trained import Trained


def train(
    key: jax.Array,
    model: Model,
    data: Any,
    *,
    plan: Plan,
    optimizer: optax.GradientTransformation,
    loss: Loss = cross_entropy,
    augment: Augment | None = None,
    multiplicity: int = 1,
    averaging: float = 0.0,
    groups: Any = None,
    units: Any = None,
    group_step_size: float = 0.0,
    variables: Any = None,
    frozen: Callable[[str], bool] | None = None,
    validation: Any = None,
    patience: int | None = None,
    init_key: jax.Array | None = None,
    method: str = "auto",
    precision: str = "float32",
    devices: Sequence[jax.Device] | None = None,
    checkpoint_steps: Collection[int] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    on_step: Callable[[int], None] | None = None,
    on_metrics: Callable[[int, dict[str, float]], None] | None = None,
    log_every: int | None = None,
) -> Trained:
    """Trains a model by DP-SGD, or by ordinary SGD if the plan has no noise.

    Guarantee: under a `secret_key()`, the model and its `checkpoints` are differentially private
    at `plan.guarantee()`, for one row or, with `units`, one person. The validation rows and the
    losses in `history` are not covered.

    Args:
      key: draws the batches and the noise. Only a `secret_key()` gives a guarantee; a seeded key
        repeats its run.
      model: a linen, NNX, Equinox or Keras model, or a pair of a function `f(parameters, batch)`
        and its parameters. Its inputs and outputs may be pytrees. It is not changed.
      data: `(inputs, labels)`, each an array, a pytree of arrays, or a source with `__len__` and
        `__getitem__`; or one source of such pairs. uint8 inputs are scaled to [0, 1]. Of a source
        or a memory-mapped array, a step reads only its own rows.
      plan: with `noise_multiplier=0, clip_norm=inf` this is ordinary SGD on the same sampler.
      optimizer: an optax optimiser. It sees `variables["params"]`, and no loss.
      loss: of one example's output and label.
      augment: `augment(key, x)`, applied to one input.
      multiplicity: the augmented views of an example whose mean gradient is clipped as one.
      averaging: the decay of a moving average of the parameters, which is then the result.
      groups: each row's number among the plan's `num_groups` or `group_sizes`, from 0.
      units: the id of each row's person, for a plan with a `unit`.
      group_step_size: above 0 this is GroupDRO, whose weights move to the worst group that fast.
      variables: where to start, such as pretrained linen variables; by default the model's own, or
        a fresh `init`. If `model` is a function alone, these are its parameters.
      frozen: whether a parameter stays fixed, from its path, such as "Dense_0/kernel".
      validation: like `data`, and scored after each epoch. No guarantee covers these rows.
      patience: stop after this many epochs without a lower validation loss, and keep the best.
      init_key: initialises a linen model; by default it is derived from `key`.
      method: as in `clipped_grad_sum`.
      precision: "bfloat16" runs the model in it; parameters, norms, sums and noise stay float32.
      devices: split each batch over these. Over several processes, the first one's keys count.
      checkpoint_steps: the numbers of steps after which to keep the model, in `checkpoints`.
      checkpoint: a file that the run is saved to, and goes on from. Keep it as secret as the data.
      on_step: called with the number of steps done, for a progress display.
      on_metrics: called after each epoch with the steps done and a dict, for a logger: the epsilon
        so far, and losses. Names that start with "not_private/" are exact, and not covered.
      log_every: also call it after every so many steps, with their mean loss.

    Returns:
      A `Trained` model, with its `variables`, `predict`, `history` and `guarantee`.

    >>> import dpshift, numpy as np, optax
    >>> x = np.random.default_rng(0).normal(size=(400, 2)).astype("float32")
    >>> y = (x[:, 0] > 0).astype(int)
    >>> plan = dpshift.Plan(
    ...     num_examples=400, batch_size=400, steps=20, noise_multiplier=8.0, clip_norm=1.0
    ... )
    >>> model = dpshift.models.LogisticRegression(2)
    >>> key, sgd = dpshift.secret_key(), optax.sgd(2.0)
    >>> trained = dpshift.train(key, model, (x, y), plan=plan, optimizer=sgd)
    >>> bool((trained.predict(x) == y).mean() > 0.8)
    True
    >>> round(trained.guarantee.epsilon, 1)
    2.3
    """
    optimizers.check_optimizer(optimizer)
    run = StackedRun(
        key, plan, init_key=init_key, checkpoint_steps=checkpoint_steps, checkpoint=checkpoint
    )
    logger = (lambda _, done, metrics: on_metrics(done, metrics)) if on_metrics else None
    log = MetricsLog.of(logger, log_every)
    problem = Problem.of(
        model,
        data,
        loss=loss,
        augment=augment,
        multiplicity=multiplicity,
        averaging=averaging,
        groups=groups,
        units=units,
        group_step_size=group_step_size,
        variables=variables,
        frozen=frozen,
        validation=validation,
        patience=patience,
        method=method,
        precision=precision,
        devices=devices,
    )
    report = (lambda _, done: on_step(done)) if on_step else None
    ((_, trained),) = loop.run(problem, optimizer, [run], stack_size=1, on_step=report, log=log)
    trained.warn_if_dropped()
    return trained


def train_stacked(
    runs: Sequence[StackedRun],
    model: Model,
    data: Any,
    *,
    optimizer: OptimizerOf | optax.GradientTransformation,
    stack_size: int | None = None,
    on_step: loop.OnStep | None = None,
    on_metrics: OnMetrics | None = None,
    log_every: int | None = None,
    **options: Any,
) -> list[Trained]:
    """Trains many runs together. Each equals the same run under `train`, up to rounding.

    Runs that differ only in their keys, sigma, clip norm, steps and settings share one compiled
    program. Each has its own batches, noise and early stopping, and a guarantee for itself alone:
    releasing several, or the best of them, costs more.

    Args:
      runs: each with a secret key, or with a seeded one that no other has.
      model: as in `train`.
      data: as in `train`.
      optimizer: a function of a run's `settings`, such as `optax.sgd`; or one optimiser for all.
      stack_size: how many runs train at once; by default as many as suit the device's memory.
      on_step: called with a run's place in `runs` and the number of steps that it has taken.
      on_metrics: as in `train`, with a run's place in `runs` as its first argument.
      log_every: as in `train`.
      **options: any other options of `train`, which hold for every run.

    Returns:
      The models, in the order of `runs`.

    >>> import dpshift, numpy as np, optax
    >>> x = np.random.default_rng(0).normal(size=(400, 2)).astype("float32")
    >>> y = (x[:, 0] > 0).astype(int)
    >>> plan = dpshift.Plan(
    ...     num_examples=400, batch_size=400, steps=20, noise_multiplier=8.0, clip_norm=1.0
    ... )
    >>> model = dpshift.models.LogisticRegression(2)
    >>> rates = [{"learning_rate": rate} for rate in (0.1, 1.0)]
    >>> runs = [dpshift.StackedRun(dpshift.secret_key(), plan, rate) for rate in rates]
    >>> models = dpshift.train_stacked(runs, model, (x, y), optimizer=optax.sgd)
    >>> [trained.history[-1].step for trained in models]
    [20, 20]
    """
    runs = list(runs) if isinstance(runs, Collection) and not hasattr(runs, "dtype") else []
    if not runs or not all(isinstance(run, StackedRun) for run in runs):
        raise DpshiftError("runs must be a list of one or more dpshift.StackedRun")
    seeds = [seed for run in runs if (seed := fingerprints.of_seed(run.key))]
    if len(set(seeds)) < len(seeds):
        raise DpshiftError(
            "two runs have the same key, and could share their noise; give each a secret_key()"
        )
    if stack_size is not None:
        stack_size = checks.integer("stack_size", stack_size, at_least=1)
    log, problem = MetricsLog.of(on_metrics, log_every), Problem.of(model, data, **options)
    finished = dict(
        loop.run(problem, optimizer, runs, stack_size=stack_size, on_step=on_step, log=log)
    )
    models = [finished[number] for number in range(len(runs))]
    for trained in models:
        trained.warn_if_dropped()
    return models

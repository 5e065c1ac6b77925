"""Training one run, or many together. ERM is the plan with no clipping and no noise."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.keys import is_secret
from dpshift.privacy.plan import Plan
from dpshift.storage import files
from dpshift.training import loop, optimizers
from dpshift.training.checkpoint import Checkpoint, of_job, of_run, of_seed, programs
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss, cross_entropy
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.trained import Keys, Trained


def train(
    key: jax.Array,
    model: Model,
    data: tuple[Any, Any],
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
    variables: Mapping[str, Any] | None = None,
    frozen: Callable[[str], bool] | None = None,
    validation: tuple[Any, Any] | None = None,
    patience: int | None = None,
    init_key: jax.Array | None = None,
    method: str = "auto",
    precision: str = "float32",
    devices: Sequence[jax.Device] | None = None,
    checkpoint_steps: Collection[int] = (),
    checkpoint: str | os.PathLike[str] | None = None,
    on_step: Callable[[int], None] | None = None,
) -> Trained:
    """Trains a Flax model (linen or NNX) by the plan.

    Args:
      key: draws the batches and the noise. Only a `secret_key()` gives a guarantee; a seeded key
        repeats its run.
      model: maps a batch of inputs to outputs, which may be a pytree. It is not changed.
      data: `(inputs, labels)`; uint8 inputs are scaled to [0, 1]. Memory-mapped inputs stream.
      plan: with `noise_multiplier=0, clip_norm=inf` this is ordinary SGD on the same sampler.
      optimizer: an optax optimiser. It sees `variables["params"]`, and no loss.
      loss: of one example's output and label.
      augment: `augment(key, x)`, applied to one input.
      multiplicity: the augmented views of an example whose mean gradient is clipped as one.
      averaging: the decay of a moving average of the parameters, which is then the result.
      groups: each row's number among the plan's `group_sizes`.
      units: the id of each row's person, for a plan with a `unit`.
      group_step_size: above 0 this is GroupDRO, whose weights move to the worst group that fast.
      variables: where to start, such as pretrained linen variables; by default a fresh `init`.
      frozen: whether a parameter stays fixed, from its path, such as "Dense_0/kernel".
      validation: `(inputs, labels)`, scored after each epoch. No guarantee covers these rows.
      patience: stop after this many epochs without a lower validation loss, and keep the best.
      init_key: initialises a linen model; by default it is derived from `key`.
      method: as in `clipped_grad_sum`.
      precision: "bfloat16" runs the model in it; parameters, norms, sums and noise stay float32.
      devices: split each batch over these. Over several processes, the first one's keys count.
      checkpoint_steps: the numbers of steps after which to keep the model, in `checkpoints`.
      checkpoint: a file that the run is saved to, and goes on from. Keep it as secret as the data.
      on_step: called with the number of steps done, for a progress display.
    """
    optimizers.check_optimizer(optimizer)
    run = StackedRun(
        key, plan, init_key=init_key, checkpoint_steps=checkpoint_steps, checkpoint=checkpoint
    )
    job = Problem(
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
    (trained,) = trained_runs(job, optimizer, [run], 1, report)
    trained.warn_if_dropped()
    return trained


def train_stacked(
    runs: Sequence[StackedRun],
    model: Model,
    data: tuple[Any, Any],
    *,
    optimizer: optimizers.OptimizerOf | optax.GradientTransformation,
    stack_size: int | None = None,
    on_step: loop.OnStep | None = None,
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
      **options: any other options of `train`, which hold for every run.

    Returns:
      The models, in the order of `runs`.
    """
    runs = list(runs) if isinstance(runs, Collection) and not hasattr(runs, "dtype") else []
    if not runs or not all(isinstance(run, StackedRun) for run in runs):
        raise DpshiftError("runs must be a list of one or more dpshift.StackedRun")
    seeds = [seed for run in runs if (seed := of_seed(run.key))]
    if len(set(seeds)) < len(seeds):
        raise DpshiftError(
            "two runs have the same key, and could share their noise; give each a secret_key()"
        )
    if stack_size is not None:
        stack_size = checks.integer("stack_size", stack_size, at_least=1)
    models = trained_runs(Problem(model, data, **options), optimizer, runs, stack_size, on_step)
    for trained in models:
        trained.warn_if_dropped()
    return models


def trained_runs(
    job: Problem,
    optimizer: optimizers.OptimizerOf | optax.GradientTransformation,
    runs: Sequence[StackedRun],
    stack_size: int | None,
    on_step: loop.OnStep | None,
) -> list[Trained]:
    """Makes every check before any run takes a step."""
    optimizer_of = _checked_optimizer(optimizer, runs)
    kinds, found = collections.defaultdict(list), {}
    for number, run in enumerate(runs):
        job.check(run.plan)
        for step in run.checkpoint_steps:
            checks.integer("each of checkpoint_steps", step, at_least=0, at_most=run.plan.steps)
        kinds[run.kind].append(number)
    for first, *_ in kinds.values():
        job.check_optimizer(optimizer_of, runs[first])
        job.check_loss(runs[first])
    with contextlib.ExitStack() as locks:
        checkpoints = _checkpoints(job, optimizer_of, runs, locks)
        if job.patience and any(map(functools.partial(_has_guarantee, job), runs, checkpoints)):
            job.check_held_out()
        for numbers in kinds.values():

            def report(place: int, done: int, numbers: list[int] = numbers) -> None:
                if on_step:
                    on_step(numbers[place], done)

            alike, own = [runs[n] for n in numbers], [checkpoints[n] for n in numbers]
            width = stack_size and min(stack_size, len(alike))
            for place, trained in loop.finishing(job, optimizer_of, alike, width, report, own):
                found[numbers[place]] = trained
    return [found[number] for number in range(len(runs))]


def _has_guarantee(job: Problem, run: StackedRun, checkpoint: Checkpoint | None) -> bool:
    stored = checkpoint and checkpoint.load(job.mesh)
    was_secret = not stored or Keys[stored.header["keys"]] is Keys.SECRET
    return was_secret and is_secret(run.key) and run.plan.noise_multiplier > 0


def _checkpoints(
    job: Problem,
    optimizer_of: optimizers.OptimizerOf,
    runs: Sequence[StackedRun],
    locks: contextlib.ExitStack,
) -> list[Checkpoint | None]:
    """Each is locked, and known to fit its run, before any run spends a step."""
    named = {n: Path(r.checkpoint).expanduser() for n, r in enumerate(runs) if r.checkpoint}
    if len({path.resolve() for path in named.values()}) < len(named):
        raise DpshiftError("two runs have the same checkpoint; give each a file of its own")
    is_writer = not (job.mesh and job.mesh.is_multi_process and jax.process_index())
    shared, found = of_job(job) if named else {}, {}
    for number, path in named.items():
        if path.is_dir():
            raise DpshiftError(f"checkpoint {path} is a folder; name a file, such as run.npz")
        if is_writer:
            path.parent.mkdir(parents=True, exist_ok=True)
            locks.enter_context(files.locked(path))
        run = runs[number]
        found[number] = Checkpoint(
            path,
            shared | of_run(job, optimizer_of, run),
            of_seed(run.key),
            programs(job, optimizer_of, run),
            is_final=True,
            is_writer=is_writer,
        )
        found[number].load(job.mesh)
    return [found.get(number) for number in range(len(runs))]


def _checked_optimizer(optimizer: Any, runs: Sequence[StackedRun]) -> optimizers.OptimizerOf:
    of = optimizers.Constant(optimizer) if hasattr(optimizer, "update") else optimizer
    for run in {run.kind: run for run in runs}.values():
        try:
            jax.eval_shape(lambda s: optimizers.check_optimizer(of(**s)), dict(run.settings))
        except TypeError as error:
            raise DpshiftError(
                f"cannot build an optimiser from the settings {sorted(run.settings)} "
                f"({str(error).splitlines()[0]}); optimizer must take them by name as traced "
                "numbers, so fix any other argument with functools.partial"
            ) from error
    return of

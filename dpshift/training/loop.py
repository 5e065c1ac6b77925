"""The one driver of training. It has the effects: callbacks, checkpoints, locks and the clock.

`train`, `train_stacked`, releases and studies all call `run`. It keeps a stack of runs on the
device and takes them through their epochs; a run that has finished leaves its slot to the next.

`run` is made of four stages, which the audit and the timers call in the same order, without the
bookkeeping between them: `build_kernel`, `place_data`, `start` and `advance`.
"""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift.privacy import balancing
from dpshift.privacy.balancing import GroupWeights
from dpshift.privacy.clipping.terms import widen
from dpshift.privacy.keys import is_secret, of_counts
from dpshift.training import batches, devices, dp_sgd, group_dro, optimizers, sizing
from dpshift.training.batches import Population
from dpshift.training.checkpoint import Checkpoint, Clock, open_checkpoints
from dpshift.training.kernel import Kernel, build, take_steps
from dpshift.training.logs import MetricsLog
from dpshift.training.network import Network, as_inputs
from dpshift.training.objective import Frozen, Loss
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.progress import Progress
from dpshift.training.state import Hyperparameters, Stack, TrainState, put, take, where
from dpshift.training.trained import Epoch, Keys, Trained, dropped_share, in_batches

# (a run's place in the list, the steps that it has taken)
OnStep = Callable[[int, int], None]
# The runs that are training, by their slots in the stack.
_Slots = dict[int, Progress]
_CALLS_PER_COMPILATION = 32  # with less work left, a narrower stack is not worth compiling


def run(
    problem: Problem,
    optimizer: OptimizerOf | optax.GradientTransformation,
    runs: Sequence[StackedRun],
    *,
    stack_size: int | None = None,
    is_padded: bool = False,
    on_step: OnStep | None = None,
    log: MetricsLog | None = None,
    checkpoints: Sequence[Checkpoint | None] | None = None,
) -> Iterator[tuple[int, Trained]]:
    """Trains the runs. Every check is made before any of them takes a step.

    Args:
      problem: the model, data and options that the runs share.
      optimizer: a function of a run's `settings`, or one optimiser for all.
      runs: those of one kind share a stack.
      stack_size: the most runs in a stack; by default as many as suit the device.
      is_padded: keeps `stack_size` slots even for fewer runs. The width decides the rounding, so a
        study that is resumed with few runs left then gives the same numbers.
      on_step: called after each step of each run.
      log: gets each run's losses and epsilon.
      checkpoints: one for each run, in place of the files that the runs name. The caller then
        answers for their locks, and for their being these runs'.

    Yields:
      A run's place in `runs` and its model, as soon as it has finished.
    """
    kinds = collections.defaultdict(list)
    for number, one in enumerate(runs):
        problem.check_run(one)
        kinds[one.kind].append(Progress(number, one))
    for first, *_ in kinds.values():
        optimizer_of = optimizers.checked(optimizer, first.run.settings)
        problem.check_step(optimizer_of, first.run)
    with contextlib.ExitStack() as locks:
        if checkpoints is None:
            checkpoints = open_checkpoints(problem, optimizer_of, runs, locks)
        checkpoints = [one and dataclasses.replace(one, mesh=problem.mesh) for one in checkpoints]
        if problem.patience and any(map(_has_guarantee, runs, checkpoints)):
            problem.check_held_out()
        for alike in kinds.values():
            width = stack_size or default_width(problem, alike[0].run, len(alike))
            width = width if is_padded else min(width, len(alike))
            yield from _run_stack(problem, optimizer_of, alike, width, checkpoints, on_step, log)


def default_width(problem: Problem, like: StackedRun, count: int) -> int:
    """How many of `count` runs of the same kind as `like` should train at once."""
    cost, rows = _footprint(problem, like), problem.batch_rows(like.plan)
    return sizing.stack_width(cost, rows, count, devices=problem.mesh.size if problem.mesh else 1)


def build_kernel(
    problem: Problem,
    optimizer_of: OptimizerOf,
    like: StackedRun,
    width: int,
    chunk_size: int | None = None,
) -> Kernel:
    """The compiled step of a stack of `width` runs of the same kind as `like`."""
    objective, shapes = problem.objective(like)
    return build(
        objective,
        problem.optimizer(optimizer_of),
        like.plan,
        shapes,
        problem.rows,
        settings=like.settings,
        chunk_size=chunk_size,
        width=width,
        averaging=problem.averaging,
        mesh=problem.mesh,
    )


def place_data(problem: Problem) -> Population:
    """The training data on every device. Processes that hold different data are refused."""
    membership = jax.tree.map(jnp.asarray, problem.membership.indexed())
    if problem.mesh and problem.mesh.is_multi_process:
        arrays = jax.tree.leaves((problem.data, membership))
        devices.check_same(problem.mesh, "their data", *map(batches.sample, arrays))
    return devices.spread(problem.mesh, Population(problem.rows, membership))


def start(problem: Problem, kernel: Kernel, one: StackedRun) -> Stack:
    """A run before its first step, as a stack of one. With a secret key, each call is a new run."""
    config, (key, variables) = kernel.config, problem.start(one)
    frozen, kept = config.objective.frozen, (bool(config.averaging), bool(problem.patience))
    hyper = Hyperparameters.of(one.plan, frozen, **one.settings)
    if (stddev := one.plan.count_stddev) is not None:
        groups, owners, _ = problem.membership
        exact = balancing.exact_counts(groups, owners, one.plan.num_groups)
        counts = balancing.noisy_counts(of_counts(key, hyper.stream), exact, stddev)
        hyper = hyper.balanced(one.plan, GroupWeights(counts, jnp.zeros_like(counts)))
    key, variables, hyper = devices.agreed(problem.mesh, (key, variables, hyper))
    return _init(key, variables, hyper, config.optimizer_of, frozen, *kept)


def advance(
    kernel: Kernel,
    stack: Stack,
    data: Population,
    count: int,
    on_step: Callable[[int], None] = lambda _: None,
) -> Stack:
    """The stack `count` steps later, in the same memory. A run waits at its `hyper.stop`."""
    mesh = kernel.config.mesh
    key, state, hyper = devices.spread(mesh, stack)
    state = take_steps(kernel, key, state, data, hyper, count, on_step)
    return stack._replace(state=devices.gathered(mesh, state))


def _run_stack(
    problem: Problem,
    optimizer_of: OptimizerOf,
    alike: Sequence[Progress],
    width: int,
    checkpoints: Sequence[Checkpoint | None],
    on_step: OnStep | None,
    log: MetricsLog | None,
) -> Iterator[tuple[int, Trained]]:
    """Takes runs of one kind through their epochs, `width` of them at a time."""
    like, waiting, clock = alike[0].run, collections.deque(alike), Clock()
    if "rbg" in str(jax.random.key_impl(like.key)):
        width = 1  # under `vmap` these generators read the first key alone
    steps_per_call = functools.partial(
        sizing.steps_per_call, _footprint(problem, like), problem.batch_rows(like.plan)
    )
    kernel = build_kernel(problem, optimizer_of, like, width)
    for progress in alike:
        layout = f"{progress.run.plan} {width} {kernel.layout}"
        devices.check_same(problem.mesh, "their plans or chunks", layout)
    data, slots = place_data(problem), _Slots()
    stack: Any = None

    while slots or waiting:
        for slot in range(width):
            if slot not in slots and waiting:
                new = waiting.popleft()
                one, slots[slot] = _resume(problem, kernel, new, checkpoints[new.number])
                stack = put(stack, slot, one, width)

        if not any(progress.is_finished(problem.patience) for progress in slots.values()):
            steps_left = max(
                progress.run.plan.steps - progress.steps for progress in slots.values()
            )
            is_long = steps_left > _CALLS_PER_COMPILATION * steps_per_call(width)
            if 2 * len(slots) <= width and is_long:  # drop the empty slots
                stack = take(stack, np.squeeze(list(slots)), width)
                slots, width = dict(enumerate(slots.values())), len(slots)
                kernel = build_kernel(problem, optimizer_of, like, width)

            stack, slots = _stopping_at_epoch_end(stack, slots), _with_snapshots(stack, slots)
            while count := min(_steps_to_pause(slots, log), steps_per_call(width)):
                stack = advance(kernel, stack, data, count, _reporter(slots, on_step))
                slots = {slot: progress.after_steps(count) for slot, progress in slots.items()}
                slots = _with_snapshots(stack, slots)
                if log and log.every:
                    totals = np.array(stack.state.totals).reshape(width, -1)
                    for slot, progress in slots.items():
                        log.after_steps(progress, *totals[slot, :2].tolist())
                if any(checkpoints) and clock.is_due():
                    for slot, progress in slots.items():
                        if checkpoint := checkpoints[progress.number]:
                            checkpoint.save(take(stack.state, slot, width), progress)
                    clock.saved()
            stack, slots = _end_epoch(problem, kernel, stack, slots)
            if log:
                for progress in slots.values():
                    log.after_epoch(progress, stops_early=bool(problem.patience))

        for slot in [slot for slot in slots if slots[slot].is_finished(problem.patience)]:
            state, progress = take(stack.state, slot, width), slots.pop(slot)
            if (checkpoint := checkpoints[progress.number]) and checkpoint.keeps_result:
                checkpoint.save(state, progress, is_finished=True)
            yield progress.number, _result(problem, kernel, state, progress)


def _has_guarantee(one: StackedRun, checkpoint: Checkpoint | None) -> bool:
    if not (is_secret(one.key) and one.plan.noise_multiplier > 0):
        return False
    return not checkpoint or checkpoint.stored_keys() is Keys.SECRET


def _footprint(problem: Problem, like: StackedRun) -> sizing.Footprint:
    return sizing.footprint(*problem.objective(like), batches.example(problem.rows))


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _init(
    key: jax.Array,
    variables: dict[str, Any],
    hyper: Hyperparameters,
    optimizer_of: OptimizerOf,
    frozen: Frozen,
    has_average: bool,
    has_best: bool,
) -> Stack:
    """`dp_sgd.init`, with the fields of the state that the driver needs."""
    hyper = jax.tree.map(dp_sgd.strongly_typed, hyper)
    state = dp_sgd.init(variables, optimizer_of(**hyper.settings), frozen)
    state = state._replace(
        average=jax.tree.map(widen, state.params["params"]) if has_average else None,
        best=group_dro.without_weights(state.params) if has_best else None,
        totals=jnp.zeros(3 + 2 * (len(hyper.groups.counts) if hyper.groups else 0), jnp.float32),
    )
    # Copied, since steps reuse this memory and the caller may still hold `variables`.
    return Stack(key, jax.tree.map(jnp.copy, state), hyper)


def _resume(
    problem: Problem, kernel: Kernel, progress: Progress, checkpoint: Checkpoint | None
) -> tuple[Stack, Progress]:
    """Starts a run, and puts it where its checkpoint left it."""
    one = start(problem, kernel, progress.run)
    if one.hyper.groups:
        counts = np.asarray(one.hyper.groups.counts).tolist()
        progress = progress._replace(weights=GroupWeights(counts, [0.0] * len(counts)))
    if checkpoint:
        state, progress = checkpoint.restore(one.state, progress)
        one = one._replace(state=state)
        if progress.weights:  # the stored counts, since new ones would be a second release
            one = one._replace(hyper=one.hyper.balanced(progress.run.plan, progress.weights))
    if not is_secret(progress.run.key) and not progress.is_finished(problem.patience):
        progress = progress._replace(keys=Keys.SEEDED)
    return one, progress


def _stopping_at_epoch_end(stack: Stack, slots: _Slots) -> Stack:
    """Runs whose epochs are shorter wait for the others, and an empty slot takes no step."""
    ends = [slots[slot].epoch_end if slot in slots else 0 for slot in range(stack.width)]
    stop = np.array(ends, stack.hyper.stop.dtype).reshape(stack.state.step.shape)
    return stack._replace(hyper=stack.hyper._replace(stop=stop))


def _steps_to_pause(slots: _Slots, log: MetricsLog | None) -> int:
    """Until some run wants a snapshot or has to report, or all have finished their epochs."""
    to_end = max(progress.epoch_end - progress.steps for progress in slots.values())
    to_report = map(log.steps_to_next, slots.values()) if log else ()
    return int(min(to_end, *to_report, *(p.next_snapshot - p.steps for p in slots.values())))


def _reporter(slots: _Slots, on_step: OnStep | None) -> Callable[[int], None]:
    """Turns the steps of one call into those of each run."""
    spans = [(p.number, p.steps, p.epoch_end) for p in slots.values()]

    def report(taken: int) -> None:
        for number, before, end in spans:
            if on_step and before + taken <= end:
                on_step(number, before + taken)

    return report


def _with_snapshots(stack: Stack, slots: _Slots) -> _Slots:
    """Keeps the variables of each run that stands at one of its `checkpoint_steps`."""

    def updated(slot: int, progress: Progress) -> Progress:
        steps, snapshots = progress.steps, progress.snapshots
        if steps not in progress.run.checkpoint_steps or steps in snapshots:
            return progress
        variables = take(_variables(stack.state), slot, stack.width)
        return progress._replace(snapshots={**snapshots, steps: variables})

    return {slot: updated(slot, progress) for slot, progress in slots.items()}


def _end_epoch(
    problem: Problem, kernel: Kernel, stack: Stack, slots: _Slots
) -> tuple[Stack, _Slots]:
    """Moves each run's totals into its history, scores it, and keeps its best variables."""
    state, totals = stack.state, np.array(stack.state.totals)
    scores: Any = [None] * stack.width
    if problem.validation:
        scores = _validation_losses(problem, _network(problem, kernel), stack).tolist()
    is_best, later = np.zeros(stack.width, bool), _Slots()
    for slot, progress in slots.items():
        loss, rows, dropped, *errors = totals.reshape(stack.width, -1)[slot].tolist()
        is_best[slot] = bool(problem.patience) and scores[slot] < progress.best_loss
        epoch = Epoch(progress.steps, loss / max(rows, 1), scores[slot], dropped)
        later[slot] = progress.after_epoch(epoch, is_best[slot], np.array(errors))
    if is_best.any():
        now = _variables(state)
        state = state._replace(best=_chosen(is_best, now, state.best) if stack.width > 1 else now)
    stack = stack._replace(state=state._replace(totals=jnp.asarray(np.zeros_like(totals))))
    return _with_clip_shares(problem, stack, later), later


def _with_clip_shares(problem: Problem, stack: Stack, slots: _Slots) -> Stack:
    """Gives each group of Balanced DP-SGD the clip norm that its weight asks for now."""
    if not (groups := stack.hyper.groups):
        return stack
    shares = np.array(groups.clip_shares)
    for slot, progress in slots.items():
        assert progress.weights
        shares.reshape(stack.width, -1)[slot] = progress.run.plan.group_factors(progress.weights)[1]
    groups = groups._replace(clip_shares=devices.agreed(problem.mesh, jnp.asarray(shares)))
    return stack._replace(hyper=stack.hyper._replace(groups=groups))


def _validation_losses(problem: Problem, network: Network, stack: Stack) -> np.ndarray:
    """The mean loss of each slot's model."""
    assert problem.validation
    parts = (network, problem.loss.loss, stack.width > 1, _variables(stack.state))
    of_rows = in_batches(functools.partial(_losses, *parts), problem.validation, models=stack.width)
    losses = of_rows.mean(axis=0, dtype=float).astype(np.float32)
    # Processes that disagreed in the last digit could stop apart, and wait for ever.
    return np.asarray(devices.agreed(problem.mesh, losses), float)


def _result(problem: Problem, kernel: Kernel, state: TrainState, progress: Progress) -> Trained:
    last, plan = _variables(state), progress.run.plan
    leaves = jax.tree.leaves(last["params"])
    groups = plan.group_settings(progress.weights) if progress.weights else ()
    return Trained(
        _network(problem, kernel),
        state.best if progress.has_best else last,
        plan,
        progress.history,
        checkpoints=dict(progress.snapshots),
        diverged=not all(np.isfinite(np.asarray(leaf, np.float64)).all() for leaf in leaves),
        dropped=dropped_share(plan, progress.history, groups),
        keys=progress.keys,
        has_validation=bool(problem.validation),
        groups=groups,
    )


def _network(problem: Problem, kernel: Kernel) -> Network:
    """With the kernel's fingerprint, so that a changed model gets no stale compiled predictions."""
    return dataclasses.replace(problem.network, fingerprint=kernel.fingerprint)


@jax.jit
def _variables(state: TrainState) -> dict[str, Any]:
    """A copy of the model as users get it: averaged if asked, and without GroupDRO's weights."""
    variables = group_dro.without_weights(state.params)
    if state.average is not None:
        variables["params"] = jax.tree.map(
            lambda mean, param: mean.astype(param.dtype), state.average, variables["params"]
        )
    return jax.tree.map(jnp.copy, variables)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _losses(network: Network, loss: Loss, is_stacked: bool, variables: Any, rows: Any) -> jax.Array:
    """Each row's loss under each slot's model."""

    def of_model(variables: Any) -> jax.Array:
        return jax.vmap(loss)(network.of_each(variables, as_inputs(rows[0])), rows[1]).ravel()

    return jax.vmap(of_model, out_axes=1)(variables) if is_stacked else of_model(variables)[:, None]


_chosen = jax.jit(jax.vmap(where))

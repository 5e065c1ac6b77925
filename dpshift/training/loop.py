"""The training loop. ERM is the plan with no clipping and no noise."""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy import keys
from dpshift.privacy.clipping import count_rows
from dpshift.privacy.plan import Plan
from dpshift.training import averaging as averages
from dpshift.training import group_dro, streaming
from dpshift.training import network as networks
from dpshift.training.frozen import Frozen
from dpshift.training.losses import Augment, ExampleLoss, Loss, check_labels, cross_entropy
from dpshift.training.network import Model, Network
from dpshift.training.step import PrivateStep
from dpshift.training.trained import Epoch, Trained, batched_outputs

_DROPPED = "some examples had NaN or infinite gradients and were left out; check inputs and loss"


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
    group_step_size: float = 0.0,
    variables: Mapping[str, Any] | None = None,
    frozen: Callable[[str], bool] | None = None,
    validation: tuple[Any, Any] | None = None,
    patience: int | None = None,
    init_key: jax.Array | None = None,
    method: str = "auto",
    checkpoint_steps: Collection[int] = (),
    on_step: Callable[[int], None] | None = None,
) -> Trained:
    """Trains a Flax model (linen or NNX) by the plan.

    Args:
      key: draws the batches and the noise. It must stay secret, and serve no other run.
      model: maps a batch of inputs to outputs. It is not changed.
      data: `(inputs, labels)`; uint8 inputs are scaled to [0, 1]. Memory-mapped inputs stream.
      plan: with `noise_multiplier=0, clip_norm=inf` this is ordinary SGD on the same sampler.
      optimizer: any optax optimiser.
      loss: of one example's output and label.
      augment: `augment(key, x)`, applied to one input.
      multiplicity: the augmented views of an example whose mean gradient is clipped as one.
      averaging: the decay of a moving average of the parameters, which is then the result.
      groups: each row's number among the plan's `group_sizes`.
      group_step_size: above 0 this is GroupDRO, whose weights move to the worst group that fast.
      variables: where to start, such as pretrained linen variables; by default a fresh `init`.
      frozen: whether a parameter stays fixed, from its path, such as "Dense_0/kernel".
      validation: `(inputs, labels)`, scored after each epoch. No guarantee covers these rows.
      patience: stop after this many epochs without a lower validation loss, and keep the best.
      init_key: initialises a linen model; by default it is derived from `key`.
      method: as in `clipped_grad_sum`.
      checkpoint_steps: the numbers of steps after which to keep the model, in `checkpoints`.
      on_step: called with the number of steps done, for a progress display.
    """
    if patience is not None:
        checks.integer("patience", patience, at_least=1)
        if validation is None:
            raise DpshiftError("early stopping needs validation data; pass it, or drop patience")
    if checks.integer("multiplicity", multiplicity, at_least=1) > 1 and augment is None:
        raise DpshiftError("multiplicity repeats an augmentation; pass augment, or leave it at 1")
    checks.number("averaging", averaging, at_least=0, below=1)
    if checks.number("group_step_size", group_step_size, at_least=0) and groups is None:
        raise DpshiftError("GroupDRO needs groups, and their sizes in the plan; pass both")
    keys.check_key(key)
    groups = _checked_groups(groups, plan)
    data = _as_arrays("data", data)
    validation = validation and _as_arrays("validation", validation)
    default_init_key, run_key = jax.random.split(key)
    init_key = default_init_key if init_key is None else init_key
    network, initial = networks.split(init_key, model, jnp.zeros_like(data[0][:1]))
    variables = initial if variables is None else dict(variables)
    if jax.tree.map(jnp.shape, variables) != jax.tree.map(jnp.shape, initial):
        raise DpshiftError("variables must be shaped like the result of model.init")
    if loss is cross_entropy:
        first = networks.as_inputs(data[0][:1])
        classes = jax.eval_shape(network.apply, variables, first).shape[-1]
        for _, labels in filter(None, (data, validation)):
            check_labels(np.asarray(labels), classes)

    params = variables.get("params", {})
    flags = jax.tree.unflatten(jax.tree.structure(params), Frozen.resolve(frozen, params).flags)
    fixed = dict.fromkeys(variables, True) | {"params": flags}
    example_loss: Callable[..., jax.Array] = ExampleLoss(network, loss, augment, multiplicity)
    start, rows = variables, tuple(data)
    if group_step_size:
        example_loss, rows = group_dro.WeightedLoss(example_loss), (*data, groups)
        optimizer = group_dro.with_weight_updates(optimizer, group_step_size)
        start = variables | {group_dro.WEIGHTS: jnp.zeros(len(plan.group_sizes))}
        fixed |= {group_dro.WEIGHTS: False}
    step = PrivateStep(example_loss, optimizer, plan, frozen=fixed, has_key=True, method=method)
    state = step.init(start)
    average = state.params["params"]

    def so_far() -> dict[str, Any]:
        kept = {name: state.params[name] for name in variables}
        return kept | {"params": averages.like(average, kept["params"])} if averaging else kept

    checkpoints = {0: so_far()} if 0 in checkpoint_steps else {}
    history: list[Epoch] = []
    best, best_loss, best_epoch = None, math.inf, 0
    for epoch, end in enumerate(_epoch_ends(plan)):
        infos = []
        for done in range(int(state.step) + 1, end + 1):
            state, info = step(run_key, state, rows, groups=groups)
            if averaging:
                average = averages.updated(average, state.params["params"], averaging, done)
            if done in checkpoint_steps:
                checkpoints[done] = so_far()
            infos.append((info.loss, info.batch_size, info.dropped))
            if on_step:
                on_step(done)
        losses, sizes, dropped = np.array(jax.device_get(infos), float).T
        if dropped.any():
            warnings.warn(_DROPPED, stacklevel=2)
        score = _mean_loss(network, loss, so_far(), *validation) if validation else None
        history.append(Epoch(end, float(losses @ sizes / max(sizes.sum(), 1)), score))
        if patience is not None and score is not None:
            if score < best_loss:
                best, best_loss, best_epoch = so_far(), score, epoch
            elif epoch - best_epoch >= patience:
                break
    return Trained(network, best or so_far(), plan, tuple(history), checkpoints)


def _checked_groups(groups: Any, plan: Plan) -> jax.Array | None:
    numbers = None if groups is None else np.asarray(groups)
    plan.thresholds(numbers)
    if numbers is not None and not np.isin(numbers, range(len(plan.group_sizes))).all():
        raise DpshiftError(
            f"groups run from {numbers.min()} to {numbers.max()}, but the plan has "
            f"{len(plan.group_sizes)} group_sizes; number them from 0"
        )
    return None if numbers is None else jnp.asarray(numbers)


def _as_arrays(name: str, pair: Any) -> tuple[Any, jax.Array]:
    try:
        x, y = pair
        arrays = (
            streaming.placed_for_a_run(x),
            jnp.asarray(y if isinstance(y, jax.Array) else np.asarray(y)),
        )
    except DpshiftError:
        raise
    except (TypeError, ValueError) as error:
        raise DpshiftError(f"{name} must be a pair (inputs, labels) of numeric arrays") from error
    if count_rows(arrays, name) == 0:
        raise DpshiftError(f"{name} has no rows")
    return arrays


def steps_for(epochs: float, num_examples: int, batch_size: float) -> int:
    return math.ceil(epochs * num_examples / batch_size)


def _epoch_ends(plan: Plan) -> list[int]:
    ends = (steps_for(epoch, plan.num_examples, plan.batch_size) for epoch in itertools.count(1))
    return [*itertools.takewhile(lambda end: end < plan.steps, ends), plan.steps]


@functools.partial(jax.jit, static_argnums=0)
def _mean_over_rows(loss: Loss, outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jax.vmap(loss)(outputs, y).mean()


def _mean_loss(network: Network, loss: Loss, variables: Any, x: Any, y: Any) -> float:
    return float(_mean_over_rows(loss, batched_outputs(network, variables, x), y))

"""The training loop. ERM is the plan with no clipping and no noise."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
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
from dpshift.training import network as networks
from dpshift.training import streaming
from dpshift.training.frozen import Frozen
from dpshift.training.network import Model, Network
from dpshift.training.step import PrivateStep
from dpshift.training.trained import Epoch, Trained, batched_outputs

# (one example's output, its label) -> scalar
Loss = Callable[[jax.Array, jax.Array], jax.Array]
# (key, one input) -> input
Augment = Callable[[jax.Array, jax.Array], jax.Array]


_DROPPED = "some examples had NaN or infinite gradients and were left out; check inputs and loss"


def cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), label)


def squared_error(output: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.square(output.astype(jnp.float32).reshape(()) - target) / 2


@dataclasses.dataclass(frozen=True)
class ExampleLoss:
    """Equal for equal parts, so that runs of one model share their compiled step."""

    network: Network
    loss: Loss
    augment: Augment | None

    def __call__(self, variables: Any, example: Any, key: jax.Array) -> jax.Array:
        x, y = networks.as_inputs(example[0]), example[1]
        augment_key, model_key = jax.random.split(key)
        if self.augment:
            x = self.augment(augment_key, x)
        return self.loss(self.network.apply(variables, x[None], model_key)[0], y)


def train(
    key: jax.Array,
    model: Model,
    data: tuple[Any, Any],
    *,
    plan: Plan,
    optimizer: optax.GradientTransformation,
    loss: Loss = cross_entropy,
    augment: Augment | None = None,
    variables: Mapping[str, Any] | None = None,
    frozen: Callable[[str], bool] | None = None,
    validation: tuple[Any, Any] | None = None,
    patience: int | None = None,
    init_key: jax.Array | None = None,
    method: str = "auto",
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
      variables: where to start, such as pretrained linen variables; by default a fresh `init`.
      frozen: whether a parameter stays fixed, from its path, such as "Dense_0/kernel".
      validation: `(inputs, labels)`, scored after each epoch. No guarantee covers these rows.
      patience: stop after this many epochs without a lower validation loss, and keep the best.
      init_key: initialises a linen model; by default it is derived from `key`.
      method: as in `clipped_grad_sum`.
      on_step: called with the number of steps done, for a progress display.
    """
    if patience is not None:
        checks.integer("patience", patience, at_least=1)
        if validation is None:
            raise DpshiftError("early stopping needs validation data; pass it, or drop patience")
    keys.check_key(key)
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
            _check_labels(np.asarray(labels), classes)

    params = variables.get("params", {})
    flags = jax.tree.unflatten(jax.tree.structure(params), Frozen.resolve(frozen, params).flags)
    fixed = dict.fromkeys(variables, True) | {"params": flags}
    example_loss = ExampleLoss(network, loss, augment)
    step = PrivateStep(example_loss, optimizer, plan, frozen=fixed, has_key=True, method=method)
    state = step.init(variables)
    history: list[Epoch] = []
    best, best_loss, best_epoch = None, math.inf, 0
    for epoch, end in enumerate(_epoch_ends(plan)):
        infos = []
        for done in range(int(state.step) + 1, end + 1):
            state, info = step(run_key, state, data)
            infos.append((info.loss, info.batch_size, info.dropped))
            if on_step:
                on_step(done)
        losses, sizes, dropped = np.array(jax.device_get(infos), float).T
        if dropped.any():
            warnings.warn(_DROPPED, stacklevel=2)
        score = _mean_loss(network, loss, state.params, *validation) if validation else None
        history.append(Epoch(end, float(losses @ sizes / max(sizes.sum(), 1)), score))
        if patience is not None and score is not None:
            if score < best_loss:
                best, best_loss, best_epoch = state.params, score, epoch
            elif epoch - best_epoch >= patience:
                break
    return Trained(network, state.params if best is None else best, plan, tuple(history))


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


def _check_labels(y: np.ndarray, classes: int) -> None:
    if y.ndim != 1 or y.dtype.kind not in "iu" or not np.all((y >= 0) & (y < classes)):
        raise DpshiftError(
            f"the model has {classes} outputs, so each label must be one integer from 0 to "
            f"{classes - 1}; recode the labels, or pass your own loss"
        )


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

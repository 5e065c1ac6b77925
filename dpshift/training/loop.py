"""The training loop. ERM is the plan with no clipping and no noise."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.clipping import count_rows
from dpshift.privacy.guarantee import Guarantee
from dpshift.privacy.plan import Plan
from dpshift.training import network as networks
from dpshift.training.network import Model, Network
from dpshift.training.step import PrivateStep

# (one example's output, its label) -> scalar
Loss = Callable[[jax.Array, jax.Array], jax.Array]
# (key, one input) -> input
Augment = Callable[[jax.Array, jax.Array], jax.Array]

_PREDICT_VALUES = 2**17  # input values in one evaluation batch on a CPU


def cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), label)


class Epoch(NamedTuple):
    """Diagnostics at the end of an epoch. No guarantee covers them."""

    step: int
    train_loss: float
    validation_loss: float | None


@dataclasses.dataclass(frozen=True)
class Trained:
    """A trained model. `variables` is what the guarantee covers; `history` is not covered."""

    network: Network
    variables: dict[str, Any]
    plan: Plan
    history: tuple[Epoch, ...]

    @property
    def guarantee(self) -> Guarantee:
        """That of all planned steps, even after early stopping, since stopping reads data."""
        return self.plan.guarantee()

    def outputs(self, x: Any) -> np.ndarray:
        """The model's outputs (logits, for a classifier) for any number of rows."""
        return _outputs(self.network, self.variables, x)

    def predict(self, x: Any) -> np.ndarray:
        """The most likely class of each row."""
        return self.outputs(x).argmax(axis=-1)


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
    frozen: Callable[[str], bool] | None = None,
    validation: tuple[Any, Any] | None = None,
    patience: int | None = None,
    init_key: jax.Array | None = None,
    on_step: Callable[[int], None] | None = None,
) -> Trained:
    """Trains a Flax model (linen or NNX) by the plan.

    Args:
      key: draws the batches and the noise. The guarantee holds only while it stays secret.
      model: maps a batch of inputs to outputs. It is not changed.
      data: `(inputs, labels)`; uint8 inputs are scaled to [0, 1].
      plan: with `noise_multiplier=0, clip_norm=inf` this is ordinary SGD on the same sampler.
      optimizer: any optax optimiser.
      loss: of one example's output and label.
      augment: `augment(key, x)`, applied to one input.
      frozen: whether a parameter stays fixed, from its path, such as "Dense_0/kernel".
      validation: `(inputs, labels)`, scored after each epoch. No guarantee covers these rows.
      patience: stop after this many epochs without a lower validation loss, and keep the best.
      init_key: initialises a linen model; by default it is derived from `key`.
      on_step: called with the number of steps done, for a progress display.
    """
    if patience is not None:
        checks.integer("patience", patience, at_least=1)
        if validation is None:
            raise DpshiftError("early stopping needs validation data; pass it, or drop patience")
    data = (jnp.asarray(data[0]), jnp.asarray(data[1]))
    count_rows(data, "data")
    if validation and count_rows(tuple(map(np.asarray, validation)), "validation") == 0:
        raise DpshiftError("validation has no rows; pass some, or None")
    default_init_key, run_key = jax.random.split(key)
    init_key = default_init_key if init_key is None else init_key
    network, variables = networks.split(init_key, model, jnp.zeros_like(data[0][:1]))

    if loss is cross_entropy:
        classes = _apply.eval_shape(network, variables, data[0][:1]).shape[-1]
        for _, labels in filter(None, (data, validation)):
            _check_labels(np.asarray(labels), classes)

    def is_fixed(path: str) -> bool:
        collection, _, name = path.partition("/")
        return collection != "params" or bool(frozen and frozen(name))

    example_loss = ExampleLoss(network, loss, augment)
    step = PrivateStep(example_loss, optimizer, plan, frozen=is_fixed, has_key=True)
    state = step.init(variables)
    history: list[Epoch] = []
    best, best_loss, best_epoch = None, math.inf, 0
    for epoch, end in enumerate(_epoch_ends(plan)):
        infos = []
        for done in range(int(state.step) + 1, end + 1):
            state, info = step(run_key, state, data)
            infos.append((info.loss, info.batch_size))
            if on_step:
                on_step(done)
        losses, sizes = np.array(jax.device_get(infos), float).T
        score = _mean_loss(network, loss, state.params, *validation) if validation else None
        history.append(Epoch(end, float(losses @ sizes / max(sizes.sum(), 1)), score))
        if patience is not None and score is not None:
            if score < best_loss:
                best, best_loss, best_epoch = state.params, score, epoch
            elif epoch - best_epoch >= patience:
                break
    return Trained(network, state.params if best is None else best, plan, tuple(history))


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
def _apply(network: Network, variables: Any, x: jax.Array) -> jax.Array:
    return network.apply(variables, networks.as_inputs(x))


def _outputs(network: Network, variables: Any, x: Any) -> np.ndarray:
    """Pads the last batch, so that sets of any size share one compiled function."""
    x = np.asarray(x)
    budget = _PREDICT_VALUES * (1 if jax.default_backend() == "cpu" else 32)
    size = min(max(budget // math.prod(x.shape[1:]), 1), 1024)
    parts = []
    for start in range(0, max(len(x), 1), size):
        part = x[start : start + size]
        padding = np.zeros((size - len(part), *x.shape[1:]), x.dtype)
        parts.append(_apply(network, variables, np.concatenate([part, padding])))
    return np.concatenate(parts)[: len(x)]


@functools.partial(jax.jit, static_argnums=0)
def _mean_over_rows(loss: Loss, outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jax.vmap(loss)(outputs, y).mean()


def _mean_loss(network: Network, loss: Loss, variables: Any, x: Any, y: Any) -> float:
    return float(_mean_over_rows(loss, _outputs(network, variables, x), y))

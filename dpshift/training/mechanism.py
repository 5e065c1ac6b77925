"""One run's step in three pure parts: draw a batch, add up its chunks, add noise and update."""

import dataclasses
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift import hardware
from dpshift.checks import DpshiftError
from dpshift.privacy import clipping, noise, sampling
from dpshift.privacy.onepass.factors import widen
from dpshift.privacy.plan import Plan
from dpshift.training import streaming
from dpshift.training.frozen import Frozen
from dpshift.training.roster import Roster, Shared

# From a run's settings, by name, to its optimiser.
OptimizerOf = Callable[..., optax.GradientTransformation]


class TrainState(NamedTuple):
    """What a run carries from step to step. The plan's guarantee covers all of it."""

    params: Any
    opt_state: optax.OptState
    step: jax.Array


class StepInfo(NamedTuple):
    """Diagnostics of one step. They carry no noise: no guarantee covers them.

    Attributes:
      loss: the mean over the drawn examples; 0 for an empty draw.
      aux: the mean of the loss's aux output likewise; None without `has_aux`.
      batch_size: how many rows were drawn.
      dropped: how many of them contributed zero because their gradient was not finite.
    """

    loss: jax.Array
    aux: Any
    batch_size: jax.Array
    dropped: jax.Array


@dataclasses.dataclass(frozen=True)
class Constant:
    """An optimiser with no settings, equal for equal optimisers so that they share a program."""

    optimizer: optax.GradientTransformation

    def __call__(self) -> optax.GradientTransformation:
        return self.optimizer


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is differentiated, and how. Plans that differ in sigma or clip norm share it."""

    loss_fn: Callable[..., Any]
    frozen: Frozen
    has_aux: bool
    has_key: bool
    method: str | None  # None leaves clipping out
    is_for_cpu: bool = dataclasses.field(default_factory=hardware.is_cpu)  # keeps programs apart

    @classmethod
    def of(
        cls, plan: Plan, loss_fn: Any, frozen: Frozen, has_aux: bool, has_key: bool, method: str
    ) -> Self:
        return cls(
            loss_fn, frozen, has_aux, has_key, None if math.isinf(plan.clip_norm) else method
        )

    def loss(self, params: Any, example: Any, key: jax.Array) -> tuple[jax.Array, Any]:
        """The loss and its aux output, whichever form `loss_fn` has."""
        checked = clipping.checked_loss(self.loss_fn, self.has_aux)
        example = example.example if isinstance(example, Shared) else example
        return checked(params, example, key) if self.has_key else checked(params, example)


class Dials(NamedTuple):
    """The values in which runs of one compiled program may differ.

    Attributes:
      stream: keeps a sweep that reuses its key from drawing the same noise at two scales.
      until: the run stands still once it has taken this many steps.
      settings: the arguments of its optimiser.
    """

    key: jax.Array
    stream: Any
    rates: sampling.Rates
    clip_norm: Any
    stddev: Any
    batch_size: Any
    until: Any
    settings: Mapping[str, Any]

    @classmethod
    def of(cls, key: jax.Array, plan: Plan, frozen: Frozen, /, **settings: Any) -> Self:
        rates = plan.sampler_rates()
        named: tuple[Any, ...] = (
            plan.batch_size,
            plan.noise_multiplier,
            plan.clip_norm,
            frozen.flags,
        )
        named += (*plan.group_sizes, *filter(None, [plan.unit, len(rates.counts)]))
        stream = np.uint32(zlib.crc32(repr(named).encode()))
        numbers = (plan.clip_norm, plan.noise_stddev, plan.batch_size, plan.steps)
        return cls(key, stream, rates, *numbers, settings)


class Drawn(NamedTuple):
    """All the randomness of one step."""

    marks: sampling.Batch
    loss_key: jax.Array
    noise_key: jax.Array


class Sums(NamedTuple):
    """Over the chunks so far: the clipped gradients, (loss, aux), and the examples left out."""

    grads: Any
    outputs: Any
    dropped: jax.Array


def check_optimizer(optimizer: Any) -> None:
    if not hasattr(optimizer, "update"):
        raise DpshiftError("optimizer must be an optax optimiser, such as optax.adam(1e-3)")


def strongly_typed(x: Any) -> jax.Array:
    return jnp.asarray(x, jnp.result_type(x))


def start(frozen: Frozen, optimizer: optax.GradientTransformation, params: Any) -> TrainState:
    params = jax.tree.map(strongly_typed, params)
    # Noisy gradients are float32, so the optimiser's state must be from the start.
    opt_state = optimizer.init(jax.tree.map(widen, frozen.trainable(params)))
    return TrainState(params, opt_state, jnp.zeros((), jnp.int32))


def draw(num_examples: int, roster: Roster, dials: Dials, step: jax.Array) -> Drawn:
    key = jax.random.fold_in(jax.random.fold_in(dials.key, dials.stream), step)
    sampling_key, loss_key, noise_key = jax.random.split(key, 3)
    marks = sampling.draw(sampling_key, num_examples, dials.rates, *roster)
    return Drawn(marks._replace(ends=marks.ends * (step < dials.until)), loss_key, noise_key)


def chunk_rows(size: int, number: Any, drawn: Drawn) -> tuple[jax.Array, jax.Array]:
    """The row numbers of one chunk, and a mask that is False on padding."""
    return drawn.marks.rows(number * size + jnp.arange(size))


def zero_sums(objective: Objective, example: Any, params: Any) -> Sums:
    arguments = (params, example, jax.eval_shape(jax.random.key, 0))
    shapes = (objective.frozen.trainable(params), jax.eval_shape(objective.loss, *arguments))
    grads, outputs = jax.tree.map(lambda x: widen(jnp.zeros(x.shape, x.dtype)), shapes)
    return Sums(grads, outputs, jnp.int32(0))


def add_chunk(
    objective: Objective,
    size: int,
    number: Any,
    data: Any,
    fetched: Any,
    sums: Sums,
    params: Any,
    drawn: Drawn,
    dials: Dials,
) -> Sums:
    """`fetched` holds this chunk's rows of each array that is None in `data`."""
    rows, mask = chunk_rows(size, number, drawn)
    batch = streaming.batch(data, fetched, rows)
    # Keyed by row, so that an example's dropout depends on neither its chunk nor its neighbours.
    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(drawn.loss_key, rows)
    trainable = objective.frozen.trainable(params)

    def share_of(rows: Any, whole: Any) -> Any:
        """Each of a person's k rows has 1/k of the loss and of the clip norm, in any chunk."""
        return whole * rows.share if isinstance(rows, Shared) else whole

    def loss(trainable: Any, keyed_example: Any) -> tuple[jax.Array, Any]:
        outputs = objective.loss(objective.frozen.merged(trainable, params), *keyed_example)
        return share_of(keyed_example[0], outputs[0]), outputs

    def masked_sum(x: jax.Array) -> jax.Array:
        return jnp.where(mask.reshape(-1, *[1] * (x.ndim - 1)), widen(x), 0).sum(axis=0)

    def summed_loss(trainable: Any) -> tuple[jax.Array, Any]:
        losses, outputs = jax.vmap(loss, (None, 0))(trainable, (batch, row_keys))
        return masked_sum(losses), outputs

    if objective.method is None:
        grads, outputs = jax.grad(summed_loss, has_aux=True)(trainable)
        dropped = jnp.int32(0)
    else:
        grads, info = clipping.clipped_grad_sum(
            loss,
            trainable,
            (batch, row_keys),
            clip_norm=share_of(batch, jnp.asarray(dials.clip_norm)),
            mask=mask,
            method=objective.method,
            has_aux=True,
        )
        outputs, dropped = info.aux, jnp.sum(mask & (info.weights == 0))
    # A chunk of padding alone repeats a row that was not drawn, and zero times NaN is NaN.
    grads = grads if objective.method else jax.tree.map(lambda g: jnp.where(mask[0], g, 0), grads)
    addends = Sums(grads, jax.tree.map(masked_sum, outputs), dropped)
    return jax.tree.map(lambda total, x: total + x.astype(total.dtype), sums, addends)


def update(
    objective: Objective,
    optimizer_of: OptimizerOf,
    state: TrainState,
    sums: Sums,
    drawn: Drawn,
    dials: Dials,
) -> tuple[TrainState, StepInfo]:
    """`sums` must be over the whole batch, on every device: this is where noise is added."""
    grads = sums.grads
    if objective.method is not None:
        grads = noise.add_noise(drawn.noise_key, grads, dials.stddev)
    grads = jax.tree.map(lambda g, s: (g / dials.batch_size).astype(s.dtype), grads, sums.grads)
    trainable = objective.frozen.trainable(state.params)
    updates, opt_state = optimizer_of(**dials.settings).update(grads, state.opt_state, trainable)
    params = objective.frozen.merged(optax.apply_updates(trainable, updates), state.params)
    stepped = where(state.step < dials.until, TrainState(params, opt_state, state.step + 1), state)
    size = drawn.marks.size
    loss, aux = jax.tree.map(lambda x: x / jnp.maximum(size, 1), sums.outputs)
    return stepped, StepInfo(loss, aux, size, sums.dropped)


def where(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)

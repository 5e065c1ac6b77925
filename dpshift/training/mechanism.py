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
from dpshift.privacy import clipping, keys, noise, sampling
from dpshift.privacy.onepass.factors import widen
from dpshift.privacy.plan import Plan
from dpshift.privacy.summation import BLOCK_ROWS, Total
from dpshift.training import streaming
from dpshift.training.frozen import Frozen
from dpshift.training.roster import Roster, Shared

# From a run's settings, by name, to its optimiser.
OptimizerOf = Callable[..., optax.GradientTransformation]
# A seeded run has no guarantee to keep. On a grid this much finer, it gives the same model in any
# chunks, stack or devices.
_SEEDED_BITS = 8


class TrainState(NamedTuple):
    """What a run carries from step to step. The plan's guarantee covers all of it.

    Attributes:
      nonce: random bits from `PrivateStep.init`, which keep runs under one secret key apart.
    """

    params: Any
    opt_state: optax.OptState
    step: jax.Array
    nonce: Any = None


class StepInfo(NamedTuple):
    """Diagnostics of one step. All but the last carry no noise: no guarantee covers them.

    Attributes:
      loss: the mean over the drawn examples; 0 for an empty draw.
      aux: the mean of the loss's aux output likewise; None without `has_aux`.
      batch_size: how many rows were drawn.
      dropped: how many of them contributed zero because their gradient was not finite.
      noisy_dropped: the same in units, with noise of deviation sigma. The guarantee covers it.
    """

    loss: jax.Array
    aux: Any
    batch_size: jax.Array
    dropped: jax.Array
    noisy_dropped: jax.Array


@dataclasses.dataclass(frozen=True)
class Constant:
    """An optimiser with no settings, equal for equal optimisers so that they share a program."""

    optimizer: optax.GradientTransformation

    def __call__(self) -> optax.GradientTransformation:
        return self.optimizer


@dataclasses.dataclass(frozen=True)
class OnParams:
    """Shows an optimiser the "params" entry of a model's variables, which its masks name."""

    optimizer_of: OptimizerOf

    def __call__(self, **settings: Any) -> optax.GradientTransformation:
        inner = self.optimizer_of(**settings)

        def update(grads: Any, state: Any, variables: Any = None) -> Any:
            updates, state = inner.update(grads["params"], state, variables["params"])
            return grads | {"params": updates}, state

        return optax.GradientTransformation(lambda held: inner.init(held["params"]), update)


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

    marks: sampling.Batch | sampling.Cells
    loss_key: jax.Array
    noise_key: jax.Array


class Sums(NamedTuple):
    """Over the chunks so far.

    Attributes:
      clipped: the clipped gradients, and the clip norms of the rows that were left out. A row adds
        to one or the other, so the same noise hides both.
      outputs: the losses and aux outputs.
      dropped: how many rows were left out.
    """

    clipped: Total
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


def check_updates(optimizer: optax.GradientTransformation, trainable: Any) -> None:
    """Traces one update, and explains why an optimiser cannot take it."""

    def update(params: Any) -> Any:
        grads = jax.tree.map(widen, params)
        return optimizer.update(grads, optimizer.init(grads), params)

    try:
        jax.eval_shape(update, trainable)
    except (TypeError, ValueError) as error:
        problem = str(error).strip().partition("\n")[0][:200]
        if "missing" in problem and "argument" in problem:
            raise DpshiftError(
                "the optimiser needs more than gradients, such as the loss, and the loss is not "
                f"private ({problem}); use a schedule that is fixed beforehand"
            ) from error
        raise DpshiftError(
            f"the optimiser cannot update these parameters ({problem}); the paths of its masks "
            f"and labels must look like {clipping.leaf_paths(trainable)[0]!r}"
        ) from error


def draw(num_examples: int, roster: Roster, dials: Dials, step: jax.Array) -> Drawn:
    sampling_key, loss_key, noise_key = keys.of_step(dials.key, dials.stream, step)
    marks = sampling.draw(sampling_key, num_examples, dials.rates, *roster)
    marks = marks._replace(ends=marks.ends * (step < dials.until))
    return Drawn(marks, loss_key, noise_key)


def in_cells(num_examples: int, cells: int, block: int, roster: Roster, drawn: Drawn) -> Drawn:
    assert not isinstance(drawn.marks, sampling.Cells)
    layout = (num_examples, cells, block, roster.owners, roster.members)
    return drawn._replace(marks=sampling.in_cells(drawn.marks, *layout))


def chunk_rows(size: int, number: Any, drawn: Drawn) -> tuple[jax.Array, jax.Array]:
    """The row numbers of one chunk, and a mask that is False on padding."""
    return drawn.marks.rows(number * size + jnp.arange(size))


def zero_sums(objective: Objective, size: int, example: Any, params: Any) -> Sums:
    arguments = (params, example, jax.eval_shape(jax.random.key, 0))
    shapes = (objective.frozen.trainable(params), jax.eval_shape(objective.loss, *arguments))
    grads, outputs = jax.tree.map(lambda x: widen(jnp.zeros(x.shape, x.dtype)), shapes)
    sums = Sums(Total((grads, jnp.float32(0))), outputs, jnp.int32(0))
    return with_low_part(sums) if objective.method and size > BLOCK_ROWS else sums


def joined(is_compensated: bool, total: Sums, block: Sums) -> Sums:
    """Adds the plain sums of some more chunks."""
    if not is_compensated:
        return jax.tree.map(jnp.add, total, block)
    rest = jax.tree.map(jnp.add, total[1:], block[1:])
    return Sums(total.clipped.plus(block.clipped), *rest)


def with_low_part(sums: Sums) -> Sums:
    high = sums.clipped.high
    return sums._replace(clipped=Total(high, jax.tree.map(jnp.zeros_like, high)))


def over_devices(objective: Objective, sums: Sums, axis: str) -> Sums:
    if objective.method is None:
        return jax.lax.psum(sums, axis)
    return Sums(sums.clipped.over_devices(axis), *jax.lax.psum(sums[1:], axis))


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
        # A chunk of padding alone repeats a row that was not drawn, and zero times NaN is NaN.
        grads = jax.tree.map(lambda g: jnp.where(mask[0], g, 0), grads)
        clipped, dropped = Total((grads, jnp.float32(0))), jnp.int32(0)
    else:
        clip_norm = share_of(batch, jnp.asarray(dials.clip_norm))
        total, info = clipping.clipped_total(
            loss, trainable, (batch, row_keys), clip_norm, mask, objective.method, None, True
        )
        is_dropped = mask & ~jnp.isfinite(info.norms)
        outputs, dropped = info.aux, jnp.sum(is_dropped)
        unused = Total(jnp.where(is_dropped, clip_norm, 0.0)).over_blocks()
        if total.low is None:
            clipped = Total((total.high, unused.rounded()))
        else:
            clipped = Total((total.high, unused.high), (total.low, unused.low))
    addends = Sums(clipped, jax.tree.map(masked_sum, outputs), dropped)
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
    grads, unused = sums.clipped.high
    if objective.method is not None:
        finer = 0 if keys.is_secret(drawn.noise_key) else _SEEDED_BITS
        grads, unused = noise.noisy_total(drawn.noise_key, sums.clipped, dials.stddev, finer)
    grads = jax.tree.map(lambda g: (g / dials.batch_size).astype(g.dtype), grads)
    trainable = objective.frozen.trainable(state.params)
    updates, opt_state = optimizer_of(**dials.settings).update(grads, state.opt_state, trainable)
    params = objective.frozen.merged(optax.apply_updates(trainable, updates), state.params)
    stepped = where(state.step < dials.until, TrainState(params, opt_state, state.step + 1), state)
    size = drawn.marks.size
    loss, aux = jax.tree.map(lambda x: x / jnp.maximum(size, 1), sums.outputs)
    return stepped, StepInfo(loss, aux, size, sums.dropped, unused / dials.clip_norm)


def where(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)

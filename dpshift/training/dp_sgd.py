"""One run's step in three pure parts: draw a batch, add up its chunks, add noise and update."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from dpshift.privacy import clipping, keys, noise, sampling
from dpshift.privacy.clipping.summation import BLOCK_ROWS, Total
from dpshift.privacy.clipping.terms import widen
from dpshift.training import batches
from dpshift.training.batches import Membership, WeightedRows
from dpshift.training.objective import Frozen, Objective
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.state import Hyperparameters, StepInfo, TrainState

# A seeded run has no guarantee to keep. On a grid this much finer, it gives the same model in any
# chunks, stack or devices.
_SEEDED_BITS = 8


class StepDraw(NamedTuple):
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


def strongly_typed(x: Any) -> jax.Array:
    return jnp.asarray(x, jnp.result_type(x))


def start(frozen: Frozen, optimizer: optax.GradientTransformation, params: Any) -> TrainState:
    params = jax.tree.map(strongly_typed, params)
    # Noisy gradients are float32, so the optimiser's state must be from the start.
    opt_state = optimizer.init(jax.tree.map(widen, frozen.trainable(params)))
    return TrainState(params, opt_state, jnp.zeros((), jnp.int32))


def draw(
    num_examples: int, roster: Membership, dials: Hyperparameters, step: jax.Array
) -> StepDraw:
    sampling_key, loss_key, noise_key = keys.of_step(dials.key, dials.stream, step)
    marks = sampling.draw(sampling_key, num_examples, dials.rates, *roster)
    marks = marks._replace(ends=marks.ends * (step < dials.until))
    return StepDraw(marks, loss_key, noise_key)


def in_cells(
    num_examples: int, cells: int, block: int, roster: Membership, drawn: StepDraw
) -> StepDraw:
    assert not isinstance(drawn.marks, sampling.Cells)
    layout = (num_examples, cells, block, roster.owners, roster.members)
    return drawn._replace(marks=sampling.in_cells(drawn.marks, *layout))


def chunk_rows(size: int, number: Any, drawn: StepDraw) -> tuple[jax.Array, jax.Array]:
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
    drawn: StepDraw,
    dials: Hyperparameters,
) -> Sums:
    """`fetched` holds this chunk's rows of each array that is None in `data`."""
    rows, mask = chunk_rows(size, number, drawn)
    batch = batches.batch(data, fetched, rows)
    # Keyed by row, so that an example's dropout depends on neither its chunk nor its neighbours.
    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(drawn.loss_key, rows)
    trainable = objective.frozen.trainable(params)

    def share_of(rows: Any, whole: Any) -> Any:
        """Each of a person's k rows has 1/k of the loss and of the clip norm, in any chunk."""
        return whole * rows.share if isinstance(rows, WeightedRows) else whole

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
    drawn: StepDraw,
    dials: Hyperparameters,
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


def updated(average: Any, params: Any, decay: float, step: jax.Array) -> Any:
    # Early on it decays faster, or a short run would end near its initial parameters.
    decay_now = jnp.minimum(decay, (1 + step) / (10 + step))
    return optax.incremental_update(*jax.tree.map(widen, (params, average)), 1 - decay_now)


def like(average: Any, params: Any) -> Any:
    """The average, which is kept in float32 or better, in the parameters' own types."""
    return jax.tree.map(lambda mean, param: mean.astype(param.dtype), average, params)

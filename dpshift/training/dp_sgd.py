"""DP-SGD (Abadi et al., 2016) as pure functions: `init`, and a `step` from state to state.

A step has three parts:

1. `draw` a Poisson batch.
2. `add_chunk` clips each unit's gradient and adds it to the sums, one chunk of rows at a time. The
   batch's size is random, while a chunk's is fixed, so the step compiles once.
3. `update` adds noise once, divides by the expected batch size, and applies the optimiser.

Each part serves one run or a stack of them, on one device or many, as its `StepConfig` says.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from dpshift.privacy import balancing, clipping, keys, noise, sampling
from dpshift.privacy.clipping import summation
from dpshift.privacy.clipping.summation import Total
from dpshift.privacy.clipping.terms import widen
from dpshift.training import batches
from dpshift.training.batches import Membership, Population, WeightedRows
from dpshift.training.devices import AXIS
from dpshift.training.objective import Frozen, Objective
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.state import GroupNumbers, Hyperparameters, StepInfo, TrainState, where

# A seeded run has no guarantee to keep, so its noisy sums are rounded to a grid that is finer by
# this many bits. It then gives the same model in any chunks, stack or devices.
_SEEDED_BITS = 8


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """All that is fixed when a step is compiled. `kernel.build` chooses it.

    Attributes:
      objective: the loss of one example, what is frozen, and how gradients are clipped.
      optimizer_of: makes the optimiser from a run's settings.
      num_examples: the number of units that batches are drawn from.
      chunk_size: the rows that one device differentiates at once for each run.
      cells: into how many fixed ranges of units a batch is cut; see `privacy.clipping.summation`.
      plain_chunks: how many chunks are added in plain float32 before their sum joins the lossless
        total; 0 where the whole batch is one plain sum.
      averaging: the decay of the parameters' moving average, or 0 for none.
      is_stacked: whether keys, states and hyperparameters have a leading axis of runs.
      mesh: the devices over which each batch is split, if several.
      num_groups: of Balanced DP-SGD; 0 for any other run.
    """

    objective: Objective
    optimizer_of: OptimizerOf
    num_examples: int
    chunk_size: int
    cells: int
    plain_chunks: int
    averaging: float
    is_stacked: bool
    mesh: Mesh | None
    num_groups: int = 0


class StepDraw(NamedTuple):
    """All the randomness of one step."""

    batch: sampling.Batch | sampling.Cells
    loss_key: jax.Array
    noise_key: jax.Array


class Sums(NamedTuple):
    """The sums over a batch's chunks so far.

    Attributes:
      clipped: the clipped gradients, and the clip norms of the rows that were left out. A row adds
        to one or the other, so the same noise hides both. Third come the groups' errors, in
        Balanced DP-SGD, whose plan adds noise for them.
      outputs: the losses and aux outputs.
      dropped: how many rows were left out because their gradient was not finite.
    """

    clipped: Total
    outputs: Any
    dropped: jax.Array


def init(params: Any, optimizer: optax.GradientTransformation, frozen: Frozen) -> TrainState:
    """The state before the first step, in the types that every later state has."""
    params = jax.tree.map(strongly_typed, params)
    trainable = frozen.trainable(params)
    grads = jax.tree.map(widen, trainable)  # noisy gradients are float32 or better
    opt_state = optimizer.init(grads)
    _, later = jax.eval_shape(optimizer.update, grads, opt_state, trainable)
    return TrainState(params, jax.tree.map(_promoted, opt_state, later), jnp.zeros((), jnp.int32))


def step(
    key: jax.Array, state: TrainState, data: Population, hyper: Hyperparameters, config: StepConfig
) -> tuple[TrainState, StepInfo]:
    """Takes one step. One key serves a whole run, since the step's number is mixed into it."""
    drawn = draw(key, state.step, data.membership, hyper, config)
    resident, unread = batches.split(data.rows)

    def add(number: jax.Array, sums: Sums) -> Sums:
        return add_chunk(sums, number, state.params, resident, unread, drawn, hyper, config)

    zeros = zero_sums(state.params, batches.example(data.rows), config)
    sums = _sum_chunks(add, zeros, count_chunks(drawn, config), config)
    return update(state, sums, drawn, hyper, config)


def draw(
    key: jax.Array,
    number: jax.Array,
    membership: Membership,
    hyper: Hyperparameters,
    config: StepConfig,
) -> StepDraw:
    """The batch and the keys of the step with that `number`. A run that has stopped draws none."""

    def of_run(key: jax.Array, number: jax.Array, hyper: Hyperparameters) -> StepDraw:
        sampling_key, loss_key, noise_key = keys.of_step(key, hyper.stream, number)
        batch: Any = sampling.draw(sampling_key, config.num_examples, hyper.rates, *membership)
        batch = batch._replace(ends=batch.ends * (number < hyper.stop))
        if config.cells > 1:
            layout = (config.num_examples, config.cells, summation.block_rows(config.chunk_size))
            batch = sampling.in_cells(batch, *layout, membership.owners, membership.members)
        return StepDraw(batch, loss_key, noise_key)

    return _each_run(of_run, config)(key, number, hyper)


def count_chunks(drawn: StepDraw, config: StepConfig) -> jax.Array:
    """How many chunks each device works through. In a stack the largest batch decides."""
    rows_at_once = config.chunk_size * (config.mesh.size if config.mesh else 1)
    return -(-drawn.batch.ends[..., -1].max() // rows_at_once)


def chunk_rows(number: Any, drawn: StepDraw, config: StepConfig) -> tuple[jax.Array, jax.Array]:
    """The row numbers in this device's chunk with that `number`, and a mask for padding."""
    places = _number_in_batch(number, config.mesh) * config.chunk_size + jnp.arange(
        config.chunk_size
    )
    return _each_run(lambda drawn: drawn.batch.rows(places), config)(drawn)


def zero_sums(params: Any, example: Any, config: StepConfig) -> Sums:
    """The sums of no chunk. `example` gives the shapes of one row."""
    objective = config.objective

    def of_run(params: Any) -> Sums:
        outputs = jax.eval_shape(objective.loss, params, example, jax.eval_shape(jax.random.key, 0))
        shapes = (objective.frozen.trainable(params), outputs)
        grads, outputs = jax.tree.map(lambda x: widen(jnp.zeros(x.shape, x.dtype)), shapes)
        errors = jnp.zeros(2 * config.num_groups, jnp.float32) if config.num_groups else None
        sums = Sums(Total((grads, jnp.float32(0), errors)), outputs, jnp.int32(0))
        has_blocks = objective.method and config.chunk_size > summation.BLOCK_ROWS
        return _lossless(sums) if has_blocks else sums

    return _each_run(of_run, config)(params)


def add_chunk(
    sums: Sums,
    number: Any,
    params: Any,
    resident: Any,
    fetched: Any,
    drawn: StepDraw,
    hyper: Hyperparameters,
    config: StepConfig,
) -> Sums:
    """Adds the clipped gradients of the batch's chunk with that `number`.

    `resident` holds the whole of each array that is on the device, and None for one that streams
    from disk. Of those, `fetched` holds this chunk's rows.
    """

    def of_run(
        rows: jax.Array, mask: jax.Array, fetched: Any, params: Any, key: jax.Array, hyper: Any
    ) -> Sums:
        # Keyed by row, so an example's dropout depends on neither its chunk nor its neighbours.
        row_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
        chunk = batches.gather(resident, fetched, rows)
        return _gradient_sums(
            config.objective, params, chunk, row_keys, mask, hyper.clip_norm, hyper.groups
        )

    rows, mask = chunk_rows(number, drawn, config)
    more = _each_run(of_run, config)(rows, mask, fetched, params, drawn.loss_key, hyper)
    return jax.tree.map(lambda total, x: total + x.astype(total.dtype), sums, more)


def join(total: Sums, more: Sums, is_lossless: bool) -> Sums:
    """Adds the sums of some more chunks: the gradients without rounding, if `is_lossless`."""
    if not is_lossless:
        return jax.tree.map(jnp.add, total, more)
    return Sums(total.clipped.plus(more.clipped), *jax.tree.map(jnp.add, total[1:], more[1:]))


def update(
    state: TrainState, sums: Sums, drawn: StepDraw, hyper: Hyperparameters, config: StepConfig
) -> tuple[TrainState, StepInfo]:
    """Adds noise to the sums of a whole batch, and lets the optimiser take the noisy mean.

    The devices' sums are added up first. Each then draws the same noise from the one key.
    """
    objective, frozen = config.objective, config.objective.frozen

    def of_run(
        state: TrainState, sums: Sums, drawn: StepDraw, hyper: Hyperparameters
    ) -> tuple[TrainState, StepInfo]:
        grads, left_out, errors = sums.clipped.high
        if objective.method is not None:
            finer = 0 if keys.is_secret(drawn.noise_key) else _SEEDED_BITS
            noisy = noise.noisy_total(drawn.noise_key, sums.clipped, hyper.stddev, finer)
            grads, left_out, errors = noisy
        grads = jax.tree.map(lambda g: (g / hyper.batch_size).astype(g.dtype), grads)

        trainable, optimizer = frozen.trainable(state.params), config.optimizer_of(**hyper.settings)
        updates, opt_state = optimizer.update(grads, state.opt_state, trainable)
        params = frozen.merged(optax.apply_updates(trainable, updates), state.params)

        size = drawn.batch.size
        loss, aux = jax.tree.map(lambda x: x / jnp.maximum(size, 1), sums.outputs)
        info = StepInfo(loss, aux, size, sums.dropped, left_out / hyper.clip_norm)
        new = {"params": params, "opt_state": opt_state, "step": state.step + 1}
        if config.averaging:
            new["average"] = _averaged(state.average, params["params"], new["step"], config)
        if state.totals is not None:
            counts = jnp.array([loss * size, size, info.noisy_dropped], jnp.float32)
            new["totals"] = state.totals + (
                counts if errors is None else jnp.append(counts, errors)
            )
        old = {name: getattr(state, name) for name in new}
        return state._replace(**where(state.step < hyper.stop, new, old)), info

    if config.mesh and objective.method is None:
        sums = jax.lax.psum(sums, AXIS)
    elif config.mesh:
        sums = Sums(sums.clipped.over_devices(AXIS), *jax.lax.psum(sums[1:], AXIS))
    return _each_run(of_run, config)(state, sums, drawn, hyper)


def strongly_typed(x: Any) -> jax.Array:
    """An array that is not weakly typed, as a Python number is. A step then compiles only once."""
    return jnp.asarray(x, jnp.result_type(x))


def _number_in_batch(number: Any, mesh: Mesh | None) -> Any:
    """Devices take a batch's chunks in turn: chunk k of device d among D is the batch's k D + d."""
    return number * mesh.size + jax.lax.axis_index(AXIS) if mesh else number


def _gradient_sums(
    objective: Objective,
    params: Any,
    chunk: Any,
    row_keys: jax.Array,
    mask: jax.Array,
    clip_norm: Any,
    groups: GroupNumbers | None,
) -> Sums:
    """The sums of one run over one chunk. Ordinary SGD takes the plain gradient."""
    trainable = objective.frozen.trainable(params)

    def share_of(rows: Any, whole: Any) -> Any:
        """Each of a person's k rows has 1/k of the loss and of the clip norm, in any chunk."""
        is_weighted = isinstance(rows, WeightedRows) and rows.share is not None
        return whole * rows.share if is_weighted else whole

    def scaled(rows: Any, whole: Any) -> Any:
        """A group with half the clip norm has half the loss too, so the same rows are clipped."""
        part = share_of(rows, whole)
        return part * jnp.take(groups.clip_shares, rows.group, mode="clip") if groups else part

    def loss(trainable: Any, keyed_example: Any) -> tuple[jax.Array, Any]:
        outputs = objective.loss(objective.frozen.merged(trainable, params), *keyed_example)
        return scaled(keyed_example[0], outputs[0]), outputs

    def masked_sum(x: jax.Array) -> jax.Array:
        return jnp.where(mask.reshape(-1, *[1] * (x.ndim - 1)), widen(x), 0).sum(axis=0)

    def summed_loss(trainable: Any) -> tuple[jax.Array, Any]:
        losses, outputs = jax.vmap(loss, (None, 0))(trainable, (chunk, row_keys))
        return masked_sum(losses), outputs

    if objective.method is None:
        grads, outputs = jax.grad(summed_loss, has_aux=True)(trainable)
        # A chunk of padding alone repeats a row that was not drawn, and zero times NaN is NaN.
        grads = jax.tree.map(lambda g: jnp.where(mask[0], g, 0), grads)
        plain = Total((grads, jnp.float32(0), None))
        return Sums(plain, jax.tree.map(masked_sum, outputs), jnp.int32(0))

    clip_norm = scaled(chunk, jnp.asarray(clip_norm))
    total, info = clipping.clipped_total(
        loss, trainable, (chunk, row_keys), clip_norm, mask, objective.method, None, True
    )
    is_dropped = mask & ~jnp.isfinite(info.norms)
    left_out = Total(jnp.where(is_dropped, clip_norm, 0.0)).over_blocks()
    errors = Total(None)
    if groups:
        norms = jnp.where(mask, share_of(chunk, groups.error_norm), 0.0)
        tallies = balancing.tallies(info.aux[0], chunk.group, len(groups.counts))
        errors = Total(norms[:, None] * tallies).over_blocks()
    if total.low is None:
        clipped = Total((total.high, left_out.rounded(), errors.rounded()))
    else:
        clipped = Total(*zip(total, left_out, errors, strict=True))
    return Sums(clipped, jax.tree.map(masked_sum, info.aux), jnp.sum(is_dropped))


def _sum_chunks(
    add: Callable[[jax.Array, Sums], Sums], zeros: Sums, count: jax.Array, config: StepConfig
) -> Sums:
    """Adds `count` chunks in a compiled loop, with no more rounding than the noise pays for."""
    if not (length := config.plain_chunks):
        return jax.lax.fori_loop(0, count, add, zeros)

    def add_several(number: jax.Array, total: Sums) -> Sums:
        first, end = number * length, jnp.minimum((number + 1) * length, count)
        return join(total, jax.lax.fori_loop(first, end, add, zeros), True)

    return jax.lax.fori_loop(0, -(-count // length), add_several, _lossless(zeros))


def _lossless(zeros: Sums) -> Sums:
    """Zeros with a low part, which collects what float32 additions round away."""
    high = zeros.clipped.high
    return zeros._replace(clipped=Total(high, jax.tree.map(jnp.zeros_like, high)))


def _averaged(average: Any, params: Any, steps: jax.Array, config: StepConfig) -> Any:
    """The next moving average. It reads only noisy iterates, and so costs no privacy."""
    # Early on it decays faster, or a short run would end near its initial parameters.
    decay = jnp.minimum(config.averaging, (1 + steps) / (10 + steps))
    return optax.incremental_update(*jax.tree.map(widen, (params, average)), 1 - decay)


def _promoted(x: Any, later: jax.ShapeDtypeStruct) -> Any:
    """A compiled loop needs the optimiser's state in the types that its updates will give it."""
    now = jax.typeof(x)
    if (now.shape, now.dtype, now.weak_type) == (later.shape, later.dtype, later.weak_type):
        return x
    return jnp.where(True, x, jnp.zeros_like(later))


def _each_run(f: Callable[..., Any], config: StepConfig) -> Callable[..., Any]:
    return jax.vmap(f) if config.is_stacked else f

"""One update of DP-SGD: sample, clip, sum, add noise once, divide by the expected batch size."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy import batchnorm, clipping, keys, noise, sampling
from dpshift.privacy.onepass.gradients import one_example
from dpshift.privacy.onepass.norms import widen
from dpshift.privacy.plan import Plan
from dpshift.training import chunking, streaming
from dpshift.training.frozen import Frozen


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
      batch_size: how many examples were drawn.
      dropped: how many of them contributed zero because their gradient was not finite.
    """

    loss: jax.Array
    aux: Any
    batch_size: jax.Array
    dropped: jax.Array


@dataclasses.dataclass(frozen=True)
class _Objective:
    """All that compilation depends on. Plans that differ in sigma or clip norm share it."""

    loss_fn: Callable[..., Any]
    frozen: Frozen
    has_aux: bool
    has_key: bool
    method: str | None  # None leaves clipping out

    @property
    def loss(self) -> Callable[..., tuple[jax.Array, Any]]:
        """Takes (params, example, key) and gives (loss, aux), whichever form `loss_fn` has."""
        checked = clipping.checked_loss(self.loss_fn, self.has_aux)
        return checked if self.has_key else lambda params, example, key: checked(params, example)


@dataclasses.dataclass(frozen=True)
class PrivateStep:
    """DP-SGD with any optax optimiser, as a pure function of a key, a state and the whole dataset.

    The step draws its own Poisson batch, so the sampler cannot disagree with the accountant.
    Call it as it is, or under `jit`; on a CPU the direct call is faster for convolutions.

    Attributes:
      loss_fn: `loss_fn(params, example)`, the loss of one example.
      optimizer: it sees only the noisy mean gradient of the parameters that are not frozen.
      plan: the run's sampling, clipping and noise.
      frozen: booleans shaped like the parameters or a prefix of them, or a function from a
        parameter's path ("Dense_0/kernel") to a boolean. Frozen ones get no gradient or noise.
      has_aux: whether the loss returns `(loss, aux)`.
      has_key: whether the loss takes a third argument, a fresh key for each example and step.
      chunk_size: the examples differentiated at once. It bounds memory and changes no guarantee.
      method: as in `clipped_grad_sum`.
    """

    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformation
    plan: Plan
    _: dataclasses.KW_ONLY
    frozen: Any = dataclasses.field(default=False, hash=False)
    has_aux: bool = False
    has_key: bool = False
    chunk_size: int | None = None
    method: str = "auto"

    def __post_init__(self) -> None:
        checks.one_of("method", self.method, clipping.METHODS)
        if not hasattr(self.optimizer, "update"):
            raise DpshiftError("optimizer must be an optax optimiser, such as optax.adam(1e-3)")
        if self.chunk_size is not None:
            checks.integer("chunk_size", self.chunk_size, at_least=1)

    def init(self, params: Any) -> TrainState:
        params = jax.tree.map(_strongly_typed, params)
        # Noisy gradients are float32, so the optimiser's state must be from the start.
        trainable = jax.tree.map(widen, Frozen.resolve(self.frozen, params).trainable(params))
        return TrainState(params, self.optimizer.init(trainable), jnp.zeros((), jnp.int32))

    def __call__(
        self, key: jax.Array, state: TrainState, data: Any, *, groups: Any = None
    ) -> tuple[TrainState, StepInfo]:
        """Takes the next step. One secret key serves a whole run, and must serve no other.

        A step beyond the plan is refused. Under `jit`, where nothing can be raised, it returns the
        state unchanged. A plan with `group_sizes` needs `groups`, each row's number among them.
        """
        keys.check_key(key)
        plan, objective = self.plan, self._objective(state.params)
        if (rows := clipping.count_rows(data, "data")) != plan.num_examples:
            raise DpshiftError(
                f"the plan is for {plan.num_examples} examples but data has {rows}; pass the "
                "whole training set, since the step draws its own batch"
            )
        data = jax.tree.map(streaming.placed, data)
        is_streamed, shaped = streaming.is_streamed(data), streaming.blank(data)
        stream = _stream(plan, objective.frozen)
        sampler = (plan.num_examples, plan.thresholds(groups), groups)
        draw, loss_key, noise_key = _draw(key, stream, state.step, *sampler)
        sums = _zero_sums(objective, state.params, shaped, loss_key)
        chunk_size = int(self.chunk_size or self._default_chunk_size(objective, state, shaped))

        def add_chunk(number: Any, sums: Any) -> Any:
            at_hand = data
            if is_streamed:
                # Chunks that wait their turn would pile up in memory.
                jax.block_until_ready(sums)
                at_hand = streaming.fetch(data, np.asarray(_chunk_rows(draw, number, chunk_size)))
            arguments = (state.params, at_hand, draw, number, loss_key, plan.clip_norm)
            return _add_chunk(objective, chunk_size, sums, *arguments)

        if isinstance(draw.size, jax.core.Tracer):
            if is_streamed:
                raise DpshiftError("streamed data cannot be read under jit; call the step as it is")
            sums = jax.lax.fori_loop(0, draw.num_chunks(chunk_size), add_chunk, sums)
        elif int(state.step) >= plan.steps:
            raise DpshiftError(f"the plan's {plan.steps} steps are spent; more would cost privacy")
        else:
            # XLA's CPU convolutions are much slower inside a compiled loop.
            sums = chunking.sum_chunks(add_chunk, sums, math.ceil(int(draw.size) / chunk_size))
        scalars = (plan.noise_stddev, plan.batch_size, plan.steps)
        return _update(objective, self.optimizer, state, sums, draw.size, noise_key, *scalars)

    def _objective(self, params: Any) -> _Objective:
        frozen = Frozen.resolve(self.frozen, params)
        method = None if math.isinf(self.plan.clip_norm) else self.method
        return _Objective(self.loss_fn, frozen, self.has_aux, self.has_key, method)

    def _default_chunk_size(self, objective: _Objective, state: TrainState, data: Any) -> int:
        leaves, structure = jax.tree.flatten((state.params, data))
        cost = _example_bytes(objective, structure, tuple((x.shape, x.dtype) for x in leaves))
        return chunking.choose_chunk_size(cost, self.plan.batch_size, self.plan.num_examples)


def _strongly_typed(x: Any) -> jax.Array:
    return jnp.asarray(x, jnp.result_type(x))


@functools.lru_cache(maxsize=32)
def _example_bytes(objective: _Objective, structure: Any, types: tuple[Any, ...]) -> int:
    params, data = jax.tree.unflatten(structure, [jax.ShapeDtypeStruct(*t) for t in types])
    arguments = (params, one_example(data), jax.eval_shape(jax.random.key, 0))
    return chunking.bytes_per_example(objective.loss, *arguments)


def _stream(plan: Plan, frozen: Frozen) -> np.uint32:
    """Keeps a sweep that reuses its key from drawing the same noise at two scales."""
    settings = (
        plan.batch_size,
        plan.noise_multiplier,
        plan.clip_norm,
        frozen.flags,
        *plan.group_sizes,
    )
    return np.uint32(zlib.crc32(repr(settings).encode()))


@functools.partial(jax.jit, static_argnums=3)
def _draw(
    key: jax.Array,
    stream: jax.Array,
    step: jax.Array,
    num_examples: int,
    thresholds: Any,
    groups: Any,
) -> tuple[sampling.Draw, jax.Array, jax.Array]:
    key = jax.random.fold_in(jax.random.fold_in(key, stream), step)
    sampling_key, loss_key, noise_key = jax.random.split(key, 3)
    return sampling.draw_rows(sampling_key, num_examples, thresholds, groups), loss_key, noise_key


@functools.partial(jax.jit, static_argnums=2)
def _chunk_rows(draw: sampling.Draw, number: jax.Array, chunk_size: int) -> jax.Array:
    return draw.chunk(number, chunk_size)[0]


@functools.partial(jax.jit, static_argnums=0)
def _zero_sums(objective: _Objective, params: Any, data: Any, key: jax.Array) -> Any:
    arguments = (params, one_example(data), key)
    batchnorm.refuse_updates(objective.loss, *arguments)
    outputs = jax.eval_shape(objective.loss, *arguments)
    shapes = (objective.frozen.trainable(params), outputs)
    return *jax.tree.map(lambda x: widen(jnp.zeros(x.shape, x.dtype)), shapes), jnp.int32(0)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _add_chunk(
    objective: _Objective,
    chunk_size: int,
    sums: Any,
    params: Any,
    data: Any,
    draw: sampling.Draw,
    number: jax.Array,
    key: jax.Array,
    clip_norm: jax.Array,
) -> Any:
    """Adds one chunk's gradients, losses and aux outputs to their running sums."""
    rows, mask = draw.chunk(number, chunk_size)
    batch = streaming.batch(data, rows)
    # Keyed by row, so that an example's dropout depends on neither its chunk nor its neighbours.
    row_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, rows)
    trainable = objective.frozen.trainable(params)

    def loss(trainable: Any, keyed_example: Any) -> tuple[jax.Array, Any]:
        return objective.loss(objective.frozen.merged(trainable, params), *keyed_example)

    def masked_sum(x: jax.Array) -> jax.Array:
        return jnp.where(mask.reshape(-1, *[1] * (x.ndim - 1)), widen(x), 0).sum(axis=0)

    def summed_loss(trainable: Any) -> tuple[jax.Array, Any]:
        outputs = jax.vmap(loss, (None, 0))(trainable, (batch, row_keys))
        return masked_sum(outputs[0]), outputs

    if objective.method is None:
        grads, outputs = jax.grad(summed_loss, has_aux=True)(trainable)
        dropped = jnp.int32(0)
    else:
        grads, info = clipping.clipped_grad_sum(
            loss,
            trainable,
            (batch, row_keys),
            clip_norm=clip_norm,
            mask=mask,
            method=objective.method,
            has_aux=True,
        )
        outputs, dropped = (info.losses, info.aux), jnp.sum(mask & (info.weights == 0))
    addends = (grads, jax.tree.map(masked_sum, outputs), dropped)
    return jax.tree.map(lambda total, x: total + x.astype(total.dtype), sums, addends)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(
    objective: _Objective,
    optimizer: optax.GradientTransformation,
    state: TrainState,
    sums: Any,
    drawn: jax.Array,
    key: jax.Array,
    stddev: jax.Array,
    batch_size: jax.Array,
    planned_steps: jax.Array,
) -> tuple[TrainState, StepInfo]:
    grads, outputs, dropped = sums
    if objective.method is not None:
        grads = noise.add_noise(key, grads, stddev)
    grads = jax.tree.map(lambda g: g / batch_size, grads)
    trainable = objective.frozen.trainable(state.params)
    updates, opt_state = optimizer.update(grads, state.opt_state, trainable)
    params = objective.frozen.merged(optax.apply_updates(trainable, updates), state.params)
    stepped = TrainState(params, opt_state, state.step + 1)
    in_plan = state.step < planned_steps
    stepped = jax.tree.map(lambda new, old: jnp.where(in_plan, new, old), stepped, state)
    loss, aux = jax.tree.map(lambda x: x / jnp.maximum(drawn, 1), outputs)
    return stepped, StepInfo(loss, aux, drawn, dropped)

"""dpshift, and the other ways to take the step in JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpshift
from dpshift.privacy import keys, sampling
from dpshift.training.network import as_inputs
from dpshift.training.objective import Frozen
from dpshift.training.state import Hyperparameters
from workload import CLIP_NORM, LEARNING_RATE, MOMENTUM, SIGMA, Workload

PLAIN = "JAX, not private"
_OPTIMIZER = optax.sgd(LEARNING_RATE, MOMENTUM, nesterov=True)
_KEY = jax.random.key(0)


def _losses(workload: Workload, dtype: Any, variables: Any, batch: Any) -> jax.Array:
    params, x = workload.merged(optax.tree.cast(variables, dtype)), as_inputs(batch[0])
    x = x.astype(dtype) if x.dtype == jnp.float32 else x
    logits = workload.model.apply({"params": params}, x).astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
    return losses.reshape(len(losses), -1).mean(axis=1)


@functools.cache
def example_loss(workload: Workload, dtype: Any) -> Callable[[Any, Any], jax.Array]:
    return lambda params, row: _losses(workload, dtype, params, [x[None] for x in row])[0]


class Dpshift:
    """The public step, as a user calls it."""

    def __init__(
        self,
        workload: Workload,
        batch_size: int,
        chunk_size: int | None = None,
        *,
        dtype: Any = jnp.float32,
        is_private: bool = True,
        is_secret: bool = True,
    ) -> None:
        sigma, clip = (SIGMA, CLIP_NORM) if is_private else (0, math.inf)
        plan = dpshift.Plan(
            num_examples=workload.rows,
            batch_size=batch_size,
            steps=10**9,
            noise_multiplier=sigma,
            clip_norm=clip,
        )
        loss = example_loss(workload, dtype)
        frozen = {"trained": False, "frozen": True}
        self._step = dpshift.PrivateStep(
            loss, _OPTIMIZER, plan, frozen=frozen, chunk_size=chunk_size, donate=True
        )
        self._key = dpshift.secret_key() if is_secret else _KEY
        self._noiseless = dataclasses.replace(plan, noise_multiplier=0)
        self._state, self._data = self._step.init(workload.variables), workload.on_device

    def first_rows(self) -> np.ndarray:
        """The batch that `first_gradient` draws for itself."""
        plan, frozen = self._noiseless, Frozen.resolve(self._step.frozen, self._state.params)
        hyper = Hyperparameters.of(plan, frozen)
        key, _, _ = keys.of_step(_KEY, hyper.stream, self._state.step)
        draw = sampling.as_draw(
            sampling.draw(key, plan.num_examples, hyper.rates), plan.num_examples
        )
        return np.asarray(draw.indices[: draw.size])

    def first_gradient(self, rows: np.ndarray) -> Any:
        step = dataclasses.replace(self._step, plan=self._noiseless)
        state, _ = step(_KEY, step.init(self._state.params), self._data)
        return jax.device_get(optax.tree.get(state.opt_state, "trace")["trained"])

    def steps(self, count: int) -> int:
        sizes = []
        for _ in range(count):
            self._state, info = self._step(self._key, self._state, self._data)
            sizes.append(info.batch_size)
        jax.block_until_ready(self._state)
        return sum(map(int, sizes))


def _grad_sum(losses: Any, name: str, params: Any, batch: Any, mask: jax.Array) -> Any:
    if name == PLAIN:
        return jax.grad(lambda params: losses(params, batch) @ mask.astype(jnp.float32))(params)
    if name == "jax_privacy":
        import jax_privacy

        clipped = jax_privacy.clipped_grad(lambda *a: losses(*a).sum(), l2_clip_norm=CLIP_NORM)
        return clipped(params, batch, is_padding_example=~mask)
    one_grad = jax.grad(lambda params, row: losses(params, [x[None] for x in row])[0])
    grads = jax.vmap(one_grad, (None, 0))(params, batch)
    weights = mask / jnp.maximum(1, jax.vmap(optax.tree.norm)(grads) / CLIP_NORM)
    return jax.tree.map(lambda g: jnp.tensordot(weights, g, 1), grads)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _add(kind: Any, total: Any, params: Any, frozen: Any, data: Any, rows: Any) -> Any:
    workload, name, dtype = kind

    def losses(params: Any, batch: Any) -> jax.Array:
        return _losses(workload, dtype, {"trained": params, "frozen": frozen}, batch)

    batch = jax.tree.map(lambda x: x[rows], data)
    return optax.tree.add(total, _grad_sum(losses, name, params, batch, rows >= 0))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _update(adds_noise: bool, state: Any, stddev: float, batch_size: float) -> Any:
    total, params, opt_state, key = state
    if adds_noise:
        key, noise_key = jax.random.split(key)
        total = optax.tree.add_scale(total, stddev, optax.tree.random_like(noise_key, total))
    updates, opt_state = _OPTIMIZER.update(optax.tree.scale(1 / batch_size, total), opt_state)
    return optax.tree.zeros_like(total), optax.apply_updates(params, updates), opt_state, key


class Peer:
    """Draws on the host, pads to whole chunks and adds them up, with its buffers donated."""

    def __init__(
        self,
        name: str,
        workload: Workload,
        batch_size: int,
        chunk_size: int,
        dtype: Any = jnp.float32,
    ) -> None:
        self._name, self._workload, self._kind = name, workload, (workload, name, dtype)
        self._fixed = jax.device_put(workload.variables["frozen"]), workload.on_device
        self._batch_size, self._chunk_size = batch_size, chunk_size
        self._rng, params = np.random.default_rng(0), jax.tree.map(jnp.array, workload.params)
        zeros = jax.tree.map(lambda p: jnp.array(np.zeros_like(p)), workload.params)
        self._state = (zeros, params, _OPTIMIZER.init(params), jax.random.key(0))

    def _step(self, rows: np.ndarray, sigma: float) -> None:
        total, params, *rest = self._state
        padded = np.append(rows, np.full(-len(rows) % self._chunk_size, -1)).astype(np.int32)
        for chunk in padded.reshape(-1, self._chunk_size):
            total = _add(self._kind, total, params, *self._fixed, chunk)
        scalars = (sigma * CLIP_NORM, self._batch_size)
        self._state = _update(self._name != PLAIN, (total, params, *rest), *scalars)

    def first_gradient(self, rows: np.ndarray) -> Any:
        self._step(rows, 0.0)
        return jax.tree.map(np.array, optax.tree.get(self._state[2], "trace"))

    def steps(self, count: int) -> int:
        drawn = 0
        for _ in range(count):
            # The quickest Poisson draw that NumPy has: a size, and then that many rows.
            size = self._rng.binomial(self._workload.rows, self._batch_size / self._workload.rows)
            rows = self._rng.choice(self._workload.rows, size, replace=False)
            self._step(rows, SIGMA)
            drawn += len(rows)
        jax.block_until_ready(self._state)
        return drawn

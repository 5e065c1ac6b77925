"""dpshift, and the other ways to take the step in JAX."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import jax_privacy
import numpy as np
import optax

import dpshift
from dpshift.models import CifarCNN
from workload import CLIP_NORM, LEARNING_RATE, MOMENTUM, Contender, Workload

_OPTIMIZER = optax.sgd(LEARNING_RATE, MOMENTUM, nesterov=True)
_KEY = jax.random.key(0)


def _batch_loss(params: Any, batch: Any) -> jax.Array:
    logits: Any = CifarCNN().apply(params, batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).sum()


def _example_loss(params: Any, example: Any) -> jax.Array:
    return _batch_loss(params, jax.tree.map(lambda x: x[None], example))


def _change(params: Any, workload: Workload) -> np.ndarray:
    new, old = (p["params"]["Dense_1"]["kernel"] for p in (params, workload.params))
    jax.block_until_ready(params)
    return np.asarray(new) - np.asarray(old)


def _dpshift(workload: Workload, copies: int) -> Callable[[float], np.ndarray]:
    """The public step. With one copy of the batch as its dataset, it draws all of it."""
    size = len(workload.labels)
    data = tuple(jnp.concatenate([x] * copies) for x in (workload.images, workload.labels))
    state = None

    def step(sigma: float) -> np.ndarray:
        nonlocal state
        plan = dpshift.Plan(
            num_examples=size * copies,
            batch_size=size,
            steps=10**6,
            noise_multiplier=sigma,
            clip_norm=CLIP_NORM,
        )
        private_step = dpshift.PrivateStep(_example_loss, _OPTIMIZER, plan)
        state, _ = private_step(_KEY, state or private_step.init(workload.params), data)
        return _change(state.params, workload)

    return step


def _by_vmap(params: Any, batch: Any) -> Any:
    grads = jax.vmap(jax.grad(_example_loss), (None, 0))(params, batch)
    weights = 1 / jnp.maximum(1, jax.vmap(optax.tree.norm)(grads) / CLIP_NORM)
    return jax.tree.map(lambda g: jnp.tensordot(weights, g, 1), grads)


def _accumulating(
    workload: Workload, grad_sum: Callable[[Any, Any], Any], chunk_size: int, adds_noise: bool
) -> Callable[[float], np.ndarray]:
    size = len(workload.labels)
    chunks = [
        jax.device_put((workload.images[i : i + chunk_size], workload.labels[i : i + chunk_size]))
        for i in range(0, size, chunk_size)
    ]
    zeros = jax.jit(optax.tree.zeros_like)
    params, opt_state = workload.params, _OPTIMIZER.init(workload.params)

    @functools.partial(jax.jit, donate_argnums=0)
    def add(total: Any, params: Any, chunk: Any) -> Any:
        return optax.tree.add(total, grad_sum(params, chunk))

    @jax.jit
    def update(total: Any, params: Any, opt_state: Any, stddev: float) -> Any:
        if adds_noise:
            total = optax.tree.add_scale(total, stddev, optax.tree.random_like(_KEY, total))
        updates, opt_state = _OPTIMIZER.update(optax.tree.scale(1 / size, total), opt_state)
        return optax.apply_updates(params, updates), opt_state

    def step(sigma: float) -> np.ndarray:
        nonlocal params, opt_state
        total = zeros(params)
        for chunk in chunks:
            total = add(total, params, chunk)
        params, opt_state = update(total, params, opt_state, sigma * CLIP_NORM)
        return _change(params, workload)

    return step


def build(workload: Workload, chunk_sizes: list[int]) -> Iterator[Contender]:
    yield Contender("dpshift", None, _dpshift(workload, 1))
    yield Contender("dpshift, Poisson batches", None, _dpshift(workload, 16), has_fixed_batch=False)
    peer = jax_privacy.clipped_grad(_batch_loss, l2_clip_norm=CLIP_NORM, batch_argnums=1)
    for name, grad_sum, is_private in (
        ("JAX, not private", jax.grad(_batch_loss), False),
        ("vmap(grad)", _by_vmap, True),
        ("jax_privacy", peer, True),
    ):
        for size in chunk_sizes:
            yield Contender(
                name, size, _accumulating(workload, grad_sum, size, is_private), is_private
            )

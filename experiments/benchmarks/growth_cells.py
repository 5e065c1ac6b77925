"""What it costs to compile a clipped sum and to draw a batch, as the job grows."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpshift
import meters
from jax_contenders import example_loss
from workload import Workload


def _compile_seconds(loss: Callable[..., Any], *arguments: Any) -> list[float]:
    """Of the plain gradient and of the clipped sum, tracing included."""

    def plain(params: Any, frozen: Any, batch: Any) -> Any:
        return jax.grad(lambda p: jax.vmap(loss, (None, None, 0))(p, frozen, batch).sum())(params)

    def clipped(params: Any, frozen: Any, batch: Any) -> Any:
        return dpshift.clipped_grad_sum(lambda p, row: loss(p, frozen, row), params, batch)[0]

    def seconds(f: Callable[..., Any]) -> float:
        jax.clear_caches()
        return meters.timed(lambda: jax.jit(f).lower(*arguments).compile())[0]

    return [seconds(plain), seconds(clipped)]


def of_model(w: Workload) -> list[float]:
    def loss(trained: Any, frozen: Any, row: Any) -> jax.Array:
        return example_loss(w, jnp.float32)({"trained": trained, "frozen": frozen}, row)

    return _compile_seconds(loss, w.params, w.variables["frozen"], [x[:8] for x in w.data])


def of_kernel(taps: int) -> list[float]:
    """Two 1-D convolutions."""
    model: Any = nn.Sequential([nn.Conv(8, (taps,)), nn.tanh, nn.Conv(8, (taps,))])
    x = np.zeros((8, 4000, 1), np.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), x[0])
    return _compile_seconds(lambda p, _, x: jnp.sum(jnp.square(model.apply(p, x))), params, {}, x)


def of_sampling(rows: int) -> float:
    """Seconds for 400 steps of 256 rows, of a model so small that the draw shows."""
    plan = dpshift.Plan(num_examples=rows, batch_size=256, steps=401, noise_multiplier=1.0)
    step = dpshift.PrivateStep(jnp.dot, optax.sgd(0.1), plan)
    take = functools.partial(step, jax.random.key(0), data=jnp.ones((rows, 4)))
    first = jax.block_until_ready(take(step.init(jnp.ones(4)))[0])
    rest = functools.partial(functools.reduce, lambda state, _: take(state)[0], range(400), first)
    return meters.timed(lambda: jax.block_until_ready(rest()))[0]

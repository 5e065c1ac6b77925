"""A model whose gradients the data dictates, and an optimiser that keeps all it is given.

The guarantee holds for any loss and covers the optimiser's state, so an attacker may choose both.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift.training.losses import ExampleLoss
from dpshift.training.network import Network

_FEATURES = 47
# Every row's input: of norm 1, in numbers that half precision rounds. The bias gets as much of a
# gradient as the kernel, which would show if each were clipped by itself.
INPUT = np.cos(np.arange(_FEATURES), dtype=np.float32)
INPUT /= np.linalg.norm(INPUT)
GRADIENT = np.append(1, INPUT)  # of a row whose label is (1, 0): the bias's, then the kernel's


def parameters() -> dict[str, jax.Array]:
    return {"bias": jnp.zeros(1, jnp.float32), "kernel": jnp.zeros((_FEATURES, 1), jnp.float32)}


def example_loss(precision: str) -> ExampleLoss:
    """At step t, the label (a, b) has a + b (-1)^t times `GRADIENT`."""
    return ExampleLoss(Network(_outputs), _weighted, None, precision=precision)


def _outputs(params: Any, x: jax.Array, key: jax.Array | None) -> jax.Array:
    output = x @ params["kernel"] + params["bias"]
    turn = 1 - 2 * (jax.lax.stop_gradient(params["bias"]) % 2)
    return jnp.concatenate([output, turn * output], axis=1)


def _weighted(outputs: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.sum(outputs * label)


def recorder(steps: int) -> optax.GradientTransformation:
    """Its state is the (steps, parameters) noisy gradients. It counts the steps in the bias.

    No two recorders are equal, so an audit never meets a program that was compiled before it.
    """

    def init(params: Any) -> jax.Array:
        return jnp.zeros((steps, len(GRADIENT)), jnp.float32)

    def update(grads: Any, seen: Any, params: Any = None) -> tuple[Any, jax.Array]:
        latest = jnp.concatenate([grads["bias"], grads["kernel"][:, 0]])
        tick = {"bias": jnp.ones_like(grads["bias"]), "kernel": jnp.zeros_like(grads["kernel"])}
        return tick, jnp.vstack([seen[1:], latest])

    return optax.GradientTransformation(init, update)

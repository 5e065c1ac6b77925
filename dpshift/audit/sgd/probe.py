"""A model whose gradients the data dictates, and an optimiser that keeps all it is given.

The guarantee holds for any loss and covers the optimiser's state, so an attacker may choose both.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift.training import network
from dpshift.training.objective import ExampleLoss

_FEATURES = 47
# Every row's input: of norm 1, in numbers that half precision rounds. The bias gets as much of a
# gradient as the kernel, which would show if each were clipped by itself.
INPUT = np.cos(np.arange(_FEATURES), dtype=np.float32)
INPUT /= np.linalg.norm(INPUT)
GRADIENT = np.append(1, INPUT)  # of a row whose label is (1, 0): the bias's, then the kernel's


class DictatedModel(nn.Module):
    """Under `weighted` at step t, the label (a, b) has a + b (-1)^t times `GRADIENT`."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        bias = self.param("bias", nn.initializers.zeros, (1,))
        output = x @ self.param("kernel", nn.initializers.zeros, (_FEATURES, 1)) + bias
        turn = 1 - 2 * (jax.lax.stop_gradient(bias) % 2)
        return jnp.concatenate([output, turn * output], axis=1)


def weighted(outputs: jax.Array, label: jax.Array) -> jax.Array:
    return jnp.sum(outputs * label)


def variables() -> dict[str, Any]:
    shapes = {"bias": (1,), "kernel": (_FEATURES, 1)}
    return {"params": {name: jnp.zeros(shape) for name, shape in shapes.items()}}


def example_loss() -> ExampleLoss:
    return ExampleLoss(
        network.split(jax.random.key(0), DictatedModel(), INPUT[None])[0], weighted, None
    )


def recorder(steps: int) -> optax.GradientTransformation:
    """Its state is the (steps, parameters) noisy gradients. It counts the steps in the bias.

    No two recorders are equal, so an audit never meets a program that was compiled before it.
    """

    def init(params: Any) -> jax.Array:
        return jnp.zeros((steps, len(GRADIENT)), jax.tree.leaves(params)[0].dtype)

    def update(grads: Any, seen: Any, params: Any = None) -> tuple[Any, jax.Array]:
        bias, kernel = jax.tree.leaves(grads)
        tick = jax.tree.unflatten(
            jax.tree.structure(grads), [jnp.ones_like(bias), jnp.zeros_like(kernel)]
        )
        return tick, jnp.vstack([seen[1:], jnp.append(bias, kernel)])

    return optax.GradientTransformation(init, update)

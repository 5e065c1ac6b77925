"""The loss of one example under a network."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from dpshift.checks import DpshiftError
from dpshift.training.network import Network, as_inputs

PRECISIONS = ("float32", "bfloat16")
# (one example's output or pytree of outputs, its label) -> scalar
Loss = Callable[[Any, jax.Array], jax.Array]
# (key, one input) -> input
Augment = Callable[[jax.Array, jax.Array], jax.Array]


def cross_entropy(logits: jax.Array, label: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), label)


def check_labels(y: np.ndarray, classes: int) -> None:
    if y.ndim != 1 or y.dtype.kind not in "iu" or not np.all((y >= 0) & (y < classes)):
        raise DpshiftError(
            f"the model has {classes} outputs, so each label must be one integer from 0 to "
            f"{classes - 1}; recode the labels, or pass your own loss"
        )


def squared_error(output: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.square(output.astype(jnp.float32).reshape(()) - target) / 2


@dataclasses.dataclass(frozen=True)
class ExampleLoss:
    """Equal for equal parts, so that runs of one model share their compiled step."""

    network: Network
    loss: Loss
    augment: Augment | None
    multiplicity: int = 1
    precision: str = "float32"

    def __call__(self, variables: Any, example: Any, key: jax.Array) -> jax.Array:
        x, y = as_inputs(example[0]), example[1]
        augment_key, model_key = jax.random.split(key)
        if self.augment and self.multiplicity > 1:
            view_keys = jax.random.split(augment_key, self.multiplicity)
            views = jax.vmap(self.augment, (0, None))(view_keys, x)
            outputs = self._outputs(self.network.of_each, variables, views, model_key)
            return jax.vmap(self.loss, (0, None))(outputs, y).mean()
        if self.augment:
            x = self.augment(augment_key, x)
        return self.loss(self._outputs(self.network.of_one, variables, x, model_key), y)

    def _outputs(
        self, apply: Callable[..., Any], variables: Any, x: jax.Array, key: jax.Array
    ) -> Any:
        if self.precision == "float32":
            return apply(variables, x, key)
        # Flax layers compute in the type that their inputs and parameters share.
        variables, x = _cast((variables, x), self.precision)
        return _cast(apply(variables, x, key), "float32")


def _cast(tree: Any, dtype: str) -> Any:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )

"""Multinomial logistic regression."""

import flax.linen as nn
import jax
from flax import nnx


class LogisticRegression(nn.Module):
    """Logistic regression: one dense layer on the flattened input, with weights that start at zero.

    Args:
      num_classes: the number of logits for each row; 1 gives linear regression.

    Example:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from dpshift import models
      >>> model, x = models.LogisticRegression(3), jnp.ones((1, 5))
      >>> model.apply(model.init(jax.random.key(0), x), x).tolist()
      [[0.0, 0.0, 0.0]]
    """

    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        """Returns (n, num_classes) logits for a batch of n inputs of any shape."""
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros)(x.reshape(len(x), -1))


def is_linear(model: object) -> bool:
    """Whether a model is known to be a single linear layer."""
    return isinstance(model, LogisticRegression | nn.Dense | nnx.Linear)

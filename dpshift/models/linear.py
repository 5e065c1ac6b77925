"""Multinomial logistic regression."""

import flax.linen as nn
import jax


class LogisticRegression(nn.Module):
    """One dense layer on the flattened input, starting from zero."""

    num_classes: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros)(x.reshape(len(x), -1))

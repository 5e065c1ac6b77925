"""A small transformer that classifies sequences of token numbers."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from dpshift.checks import DpshiftError


class Transformer(nn.Module):
    """A transformer encoder that classifies sequences of token numbers.

    It has learned token and position embeddings, pre-norm blocks and a mean over positions. There
    is no attention mask, so padding counts as a token.

    Args:
      num_classes: the number of logits for each sequence.
      vocabulary: the number of different tokens.
      width: the size of the embeddings, a multiple of `heads`.
      heads: the number of attention heads.
      blocks: the number of encoder blocks.

    Example:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> from dpshift import models
      >>> model, x = models.Transformer(3, blocks=1), jnp.zeros((2, 16), jnp.int32)
      >>> logits, variables = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
      >>> logits.shape
      (2, 3)
    """

    num_classes: int
    vocabulary: int = 8192
    width: int = 128
    heads: int = 4
    blocks: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns (n, num_classes) logits for (n, length) token numbers."""
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise DpshiftError(
                f"the transformer needs rows of token numbers, not {tokens.dtype} inputs of shape "
                f"{tokens.shape[1:]}; cast them to int32, since uint8 is read as pixels"
            )
        length = tokens.shape[1]
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += self.param("positions", nn.initializers.normal(0.02), (length, self.width))
        for _ in range(self.blocks):
            attended = self._attend(nn.Dense(3 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(attended)
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return nn.Dense(self.num_classes)(nn.LayerNorm()(x).mean(axis=1))

    def _attend(self, projected: jax.Array) -> jax.Array:
        rows, length, _ = projected.shape
        by_head = projected.reshape(rows, length, 3, self.heads, -1).transpose(2, 0, 3, 1, 4)
        queries, keys, values = by_head
        weights = nn.softmax(queries @ keys.swapaxes(-1, -2) * queries.shape[-1] ** -0.5)
        return (weights @ values).swapaxes(1, 2).reshape(rows, length, -1)

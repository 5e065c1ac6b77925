"""The benchmark's models that dpshift does not ship, written as their users write them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

HEAD_WIDTH, PATCH, CLASSES = 64, 16, 10


class Attention(nn.Module):
    """A pre-norm transformer block."""

    is_causal: bool

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        projected = jnp.split(nn.Dense(3 * width)(nn.LayerNorm()(x)), 3, axis=-1)
        heads = [part.reshape(*x.shape[:2], -1, HEAD_WIDTH) for part in projected]
        attended = jax.nn.dot_product_attention(*heads, is_causal=self.is_causal)
        x += nn.Dense(width)(attended.reshape(x.shape))
        hidden = nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x)))
        return x + nn.Dense(width)(hidden), None


class Residual(nn.Module):
    is_weight_normed: bool

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        dense: Any = nn.Dense(x.shape[-1])
        return x + nn.tanh((nn.WeightNorm(dense) if self.is_weight_normed else dense)(x)), None


def _blocks(kind: Any, option: bool, depth: int, layout: str, x: jax.Array) -> jax.Array:
    """`layout` is "unrolled", "scanned", or "repeated" for one block's weights throughout."""
    if layout == "scanned":
        scan = nn.scan(kind, {"params": 0}, split_rngs={"params": True}, length=depth)
        return scan(option, name="Blocks")(x, None)[0]
    own = [kind(option, name=f"Block_{i}") for i in range(1 if layout == "repeated" else depth)]
    for number in range(depth):
        x = own[number % len(own)](x)[0]
    return x


class GPT2(nn.Module):
    """The table of tokens is also the output layer."""

    vocabulary: int
    width: int
    depth: int
    layout: str = "unrolled"

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        table, length = nn.Embed(self.vocabulary, self.width), tokens.shape[1]
        x = table(tokens) + nn.Embed(length, self.width)(jnp.arange(length))
        return table.attend(nn.LayerNorm()(_blocks(Attention, True, self.depth, self.layout, x)))


class ViT(nn.Module):
    """The first position's embedding is the class token."""

    width: int
    depth: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (PATCH, PATCH), PATCH)(images).reshape(len(images), -1, self.width)
        x = jnp.pad(x, ((0, 0), (1, 0), (0, 0)))
        x += nn.Embed(x.shape[1], self.width)(jnp.arange(x.shape[1]))
        x = _blocks(Attention, False, self.depth, "unrolled", x)
        return nn.Dense(CLASSES)(nn.LayerNorm()(x[:, 0]))


class MLP(nn.Module):
    width: int
    depth: int
    layout: str = "unrolled"
    is_weight_normed: bool = False

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Dense(self.width)(images.reshape(len(images), -1))
        x = _blocks(Residual, self.is_weight_normed, self.depth, self.layout, x)
        return nn.Dense(CLASSES)(x)


class Recurrent(nn.Module):
    """Classifies a sequence by the last state of one of Flax's cells."""

    cell: Any
    vocabulary: int
    width: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        cell = self.cell(self.width, param_dtype=x.dtype, name="Cell")
        states: Any = nn.RNN(cell)(x)
        return nn.Dense(CLASSES)(states[:, -1])

"""Constants by level, 8-bit values, and colour for images of any number of channels."""

from typing import Any

import jax
import jax.numpy as jnp

LUMA = (0.299, 0.587, 0.114)


def pick(level: jax.Array, *by_level: Any) -> jax.Array:
    return jnp.asarray(by_level, jnp.float32)[level]


def to_bytes(x: jax.Array) -> jax.Array:
    """Whole numbers from 0 to 255. The benchmark truncates; the nudge absorbs round-off."""
    return jnp.floor(jnp.clip(x, 0, 1) * 255 + 1e-3)


def is_rgb(x: jax.Array) -> bool:
    return x.shape[-1] == 3


def luma(x: jax.Array) -> jax.Array:
    """Where there are not three channels, each is a grey image of its own."""
    return (x * jnp.array(LUMA, jnp.float32)).sum(axis=-1, keepdims=True) if is_rgb(x) else x


def colour_for(x: jax.Array, rgb: Any) -> jax.Array:
    rgb = jnp.asarray(rgb, jnp.float32)
    return rgb if is_rgb(x) else luma(rgb)

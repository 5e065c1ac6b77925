"""Data augmentation of one training image, shaped (height, width, channels)."""

import jax
import jax.numpy as jnp


def random_translation(key: jax.Array, image: jax.Array) -> jax.Array:
    """Moves an image by up to a sixteenth of its side, or one pixel, and reflects its edges."""
    reach = max(round(min(image.shape[:2]) / 16), 1)
    padded = jnp.pad(image, ((reach, reach), (reach, reach), (0, 0)), mode="reflect")
    top, left = jax.random.randint(key, (2,), 0, 2 * reach + 1)
    return jax.lax.dynamic_slice(padded, (top, left, 0 * top), image.shape)


def random_translation_and_flip(key: jax.Array, image: jax.Array) -> jax.Array:
    """Flips an image left to right half of the time, then applies `random_translation`."""
    translation_key, flip_key = jax.random.split(key)
    return random_translation(
        translation_key, jnp.where(jax.random.bernoulli(flip_key), image[:, ::-1], image)
    )

"""The usual random views of one training image, shaped (height, width, channels)."""

import jax
import jax.numpy as jnp


def random_translation(key: jax.Array, image: jax.Array) -> jax.Array:
    """Moved by up to a sixteenth of its side, and at least one pixel, with its edges reflected."""
    reach = max(round(min(image.shape[:2]) / 16), 1)
    padded = jnp.pad(image, ((reach, reach), (reach, reach), (0, 0)), mode="reflect")
    top, left = jax.random.randint(key, (2,), 0, 2 * reach + 1)
    return jax.lax.dynamic_slice(padded, (top, left, 0 * top), image.shape)


def random_translation_and_flip(key: jax.Array, image: jax.Array) -> jax.Array:
    nudge_key, mirror_key = jax.random.split(key)
    return random_translation(
        nudge_key, jnp.where(jax.random.bernoulli(mirror_key), image[:, ::-1], image)
    )

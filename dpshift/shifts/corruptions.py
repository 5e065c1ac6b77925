"""Corruptions as CIFAR-10-C defines them (Hendrycks and Dietterich, 2019), for any images.

Each takes a key, float images in [0, 1] and the constant of one severity.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpshift import checks
from dpshift.shifts.images import check_images, check_severity


def _gaussian_noise(key: jax.Array, x: jax.Array, stddev: jax.Array) -> jax.Array:
    return x + stddev * jax.random.normal(key, x.shape)


def _speckle_noise(key: jax.Array, x: jax.Array, stddev: jax.Array) -> jax.Array:
    return x * (1 + stddev * jax.random.normal(key, x.shape))


def _impulse_noise(key: jax.Array, x: jax.Array, share: jax.Array) -> jax.Array:
    u = jax.random.uniform(key, x.shape)
    return jnp.where(u < share, u < share / 2, x)


def _gaussian_blur(key: jax.Array, x: jax.Array, stddev: jax.Array) -> jax.Array:
    reach = 4  # four deviations of the widest blur
    offsets = jnp.arange(-reach, reach + 1)
    taps = jnp.exp(-0.5 * (offsets / stddev) ** 2) * (jnp.abs(offsets) <= 4 * stddev + 0.5)
    for axis in (1, 2):
        side = x.shape[axis]
        sources = jnp.clip(jnp.arange(side)[:, None] + offsets, 0, side - 1)
        matrix = (jax.nn.one_hot(sources, side) * taps[:, None]).sum(axis=1) / taps.sum()
        x = jnp.moveaxis(jnp.tensordot(matrix, x, (1, axis), precision="highest"), 0, axis)
    return x


def _contrast(key: jax.Array, x: jax.Array, factor: jax.Array) -> jax.Array:
    mean = x.mean(axis=(1, 2), keepdims=True)
    return mean + factor * (x - mean)


def _brightness(key: jax.Array, x: jax.Array, lift: jax.Array) -> jax.Array:
    # Raising HSV's value at fixed hue and saturation scales all channels alike.
    value = x.max(axis=-1, keepdims=True)
    return jnp.minimum(value + lift, 1) * jnp.where(value > 0, x / value, 1)


class Corruption(NamedTuple):
    apply: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
    levels: tuple[float, ...]


CORRUPTIONS = {
    "gaussian_noise": Corruption(_gaussian_noise, (0.04, 0.06, 0.08, 0.09, 0.10)),
    "impulse_noise": Corruption(_impulse_noise, (0.01, 0.02, 0.03, 0.05, 0.07)),
    "speckle_noise": Corruption(_speckle_noise, (0.06, 0.10, 0.12, 0.16, 0.20)),
    "gaussian_blur": Corruption(_gaussian_blur, (0.4, 0.6, 0.7, 0.8, 1.0)),
    "contrast": Corruption(_contrast, (0.75, 0.5, 0.4, 0.3, 0.15)),
    "brightness": Corruption(_brightness, (0.05, 0.1, 0.15, 0.2, 0.3)),
}


def corrupt(key: jax.Array, images: ArrayLike, name: str, severity: int | jax.Array) -> jax.Array:
    """Corrupts uint8 NHWC images at a severity from 1 to 5. Under `jit`, `name` is static."""
    checks.one_of("corruption", name, CORRUPTIONS)
    check_images(images)
    if not isinstance(severity, jax.core.Tracer):
        severity = check_severity(severity)
    return _corrupt(key, images, name, severity)


@functools.partial(jax.jit, static_argnums=2)
def _corrupt(key: jax.Array, images: jax.Array, name: str, severity: jax.Array) -> jax.Array:
    apply, levels = CORRUPTIONS[name]
    x = apply(key, images.astype(jnp.float32) / 255, jnp.array(levels)[severity - 1])
    # The benchmark truncates. The nudge keeps round-off from darkening an untouched pixel.
    return jnp.floor(jnp.clip(x, 0, 1) * 255 + 1e-3).astype(jnp.uint8)

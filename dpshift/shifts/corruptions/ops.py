"""Spatial operations on NHWC batches, written as shifts and gathers, which a CPU runs fastest."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def neighbours(x: jax.Array, reach: tuple[int, int], mode: str) -> dict[tuple[int, int], jax.Array]:
    """The images moved by each (down, right) offset within reach. `mode` is `np.pad`'s."""
    (_, height, width, _), (tall, wide) = x.shape, reach
    padded = jnp.pad(x, ((0, 0), (tall, tall), (wide, wide), (0, 0)), mode)
    # XLA would otherwise compute each value of `x` again for every offset that reads it.
    padded = jax.lax.optimization_barrier(padded)
    return {
        (i - tall, j - wide): padded[:, i : i + height, j : j + width]
        for i, j in np.ndindex(2 * tall + 1, 2 * wide + 1)
    }


def correlate(x: jax.Array, kernel: Any, mode: str) -> jax.Array:
    tall, wide = (side // 2 for side in kernel.shape)
    moved = neighbours(x, (tall, wide), mode)
    return total(kernel[i + tall, j + wide] * part for (i, j), part in moved.items())


def gaussian_filter(x: jax.Array, stddev: jax.Array, widest: float = 1.0) -> jax.Array:
    """Cut at four deviations, with edges replicated. `widest` bounds `stddev`."""
    reach = int(4 * widest + 0.5)
    offsets = np.arange(-reach, reach + 1, dtype=np.float32)
    taps = jnp.exp(-0.5 * (offsets / stddev) ** 2) * (np.abs(offsets) <= 4 * stddev + 0.5)
    taps /= taps.sum()
    return correlate(correlate(x, taps[:, None], "edge"), taps[None], "edge")


def take_pixels(x: jax.Array, rows: Any, columns: Any) -> jax.Array:
    """Each image at its own places, which must lie within it."""
    n, height, width, channels = x.shape
    places = (jnp.arange(n)[:, None, None] * height + rows) * width + columns
    return x.reshape(-1, channels).at[places].get(mode="promise_in_bounds")


def smear(x: jax.Array, degrees: jax.Array, radius: Any, stddev: Any, longest: int) -> jax.Array:
    """ImageMagick's motion blur: one-sided and Gaussian, over 2 * radius <= `longest` steps."""
    _, height, width, _ = x.shape
    steps = jnp.arange(longest + 1, dtype=jnp.float32)
    weights = jnp.exp(-0.5 * (steps / stddev) ** 2) * (steps <= 2 * radius)
    angle = jnp.deg2rad(degrees)[:, None, None, None]

    def moved(side: int, along: jax.Array) -> jax.Array:
        offsets = jnp.ceil(steps[:, None] * along[:, 0] - 0.5).astype(jnp.int32)
        return jnp.clip(jnp.arange(side) + offsets, 0, side - 1)

    rows, columns = moved(height, jnp.sin(angle)), moved(width, jnp.cos(angle))

    def add(step: Any, blurred: jax.Array) -> jax.Array:
        part = take_pixels(x, rows[:, step, :, None], columns[:, step, None])
        return blurred + weights[step] * part

    # Steps beyond 4.5 deviations would change no 8-bit value.
    count = jnp.minimum(2 * radius, jnp.ceil(4.5 * stddev)).astype(jnp.int32) + 1
    return jax.lax.fori_loop(1, count, add, weights[0] * x) / weights.sum()


def zoom_matrix(side: int, factor: float) -> np.ndarray:
    """Crops the centre, enlarges it bilinearly by `factor`, and crops the centre again."""
    crop = math.ceil(side / factor)
    enlarged = round(crop * factor)
    kept = np.arange(side) + (enlarged - side) // 2
    places = (side - crop) // 2 + kept * (crop - 1) / max(enlarged - 1, 1)
    return np.maximum(1 - np.abs(places[:, None] - np.arange(side)), 0).astype(np.float32)


def to_planes(x: jax.Array) -> jax.Array:
    """(height, n * channels, width), where either axis can be mixed by one matrix product."""
    return x.transpose(1, 0, 3, 2).reshape(x.shape[1], -1, x.shape[2])


def from_planes(planes: jax.Array, n: int) -> jax.Array:
    return planes.reshape(len(planes), n, -1, planes.shape[-1]).transpose(1, 0, 3, 2)


def mix_planes(planes: jax.Array, down: jax.Array, across: jax.Array) -> jax.Array:
    mixed = jnp.tensordot(down, planes, 1, precision="highest")
    return jnp.tensordot(mixed, across.T, 1, precision="highest")


def mix(x: jax.Array, down: jax.Array, across: jax.Array) -> jax.Array:
    """Applies one matrix along the height and another along the width."""
    return from_planes(mix_planes(to_planes(x), down, across), len(x))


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

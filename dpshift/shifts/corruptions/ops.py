"""What the corruptions share: constants by level, colour, and spatial filters on NHWC batches.

The filters are written as shifts and gathers, which a CPU runs fastest.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

LUMA = (0.299, 0.587, 0.114)


def pick(level: jax.Array, *by_level: Any) -> jax.Array:
    """Returns the one of five constants that belongs to a traced `level`."""
    return jnp.asarray(by_level, jnp.float32)[level]


def to_bytes(x: jax.Array) -> jax.Array:
    """Turns [0, 1] into whole numbers from 0 to 255, as floats.

    It truncates, as the benchmark does, after a small nudge that absorbs round-off.
    """
    return jnp.floor(jnp.clip(x, 0, 1) * 255 + 1e-3)


def is_rgb(x: jax.Array) -> bool:
    """Returns whether the images have three channels."""
    return x.shape[-1] == 3


def luma(x: jax.Array) -> jax.Array:
    """Returns the grey version of RGB images. Other images are grey already."""
    return (x * jnp.array(LUMA, jnp.float32)).sum(axis=-1, keepdims=True) if is_rgb(x) else x


def colour_for(x: jax.Array, rgb: Any) -> jax.Array:
    """Returns the colour `rgb` for RGB images, and its grey for others."""
    rgb = jnp.asarray(rgb, jnp.float32)
    return rgb if is_rgb(x) else luma(rgb)


def total(terms: Iterable[jax.Array]) -> jax.Array:
    """Adds up arrays, without stacking them first."""
    return functools.reduce(operator.add, terms)


def neighbours(x: jax.Array, reach: tuple[int, int], mode: str) -> dict[tuple[int, int], jax.Array]:
    """Returns the images moved by each (down, right) offset in reach. `mode` is `np.pad`'s."""
    (_, height, width, _), (tall, wide) = x.shape, reach
    padded = jnp.pad(x, ((0, 0), (tall, tall), (wide, wide), (0, 0)), mode)
    # XLA would otherwise compute each value of `x` again for every offset that reads it.
    padded = jax.lax.optimization_barrier(padded)
    return {
        (i - tall, j - wide): padded[:, i : i + height, j : j + width]
        for i, j in np.ndindex(2 * tall + 1, 2 * wide + 1)
    }


def correlate(x: jax.Array, kernel: Any, mode: str) -> jax.Array:
    """Filters each channel with a small 2-D kernel. `mode` is `np.pad`'s."""
    tall, wide = (side // 2 for side in kernel.shape)
    moved = neighbours(x, (tall, wide), mode)
    return total(kernel[i + tall, j + wide] * part for (i, j), part in moved.items())


def gaussian_filter(x: jax.Array, stddev: jax.Array, widest: float = 1.0) -> jax.Array:
    """Blurs with a Gaussian that is cut at four deviations, with edges replicated.

    `stddev` may be traced, and must be at most `widest`.
    """
    reach = int(4 * widest + 0.5)
    offsets = np.arange(-reach, reach + 1, dtype=np.float32)
    taps = jnp.exp(-0.5 * (offsets / stddev) ** 2) * (np.abs(offsets) <= 4 * stddev + 0.5)
    taps /= taps.sum()
    return correlate(correlate(x, taps[:, None], "edge"), taps[None], "edge")


def take_pixels(x: jax.Array, rows: Any, columns: Any) -> jax.Array:
    """Gathers each image's pixels at its own `rows` and `columns`, which must lie within it."""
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
    """Returns the matrix that zooms one axis about its centre, bilinearly and at the same size."""
    crop = math.ceil(side / factor)
    enlarged = round(crop * factor)
    kept = np.arange(side) + (enlarged - side) // 2
    places = (side - crop) // 2 + kept * (crop - 1) / max(enlarged - 1, 1)
    return np.maximum(1 - np.abs(places[:, None] - np.arange(side)), 0).astype(np.float32)


def mix(x: jax.Array, down: jax.Array, across: jax.Array) -> jax.Array:
    """Applies one matrix along the height and another along the width."""
    return from_planes(mix_planes(to_planes(x), down, across), len(x))


def to_planes(x: jax.Array) -> jax.Array:
    """Rearranges to (height, n * channels, width), where one product can mix either axis."""
    return x.transpose(1, 0, 3, 2).reshape(x.shape[1], -1, x.shape[2])


def from_planes(planes: jax.Array, n: int) -> jax.Array:
    """Undoes `to_planes` for a batch of `n` images."""
    return planes.reshape(len(planes), n, -1, planes.shape[-1]).transpose(1, 0, 3, 2)


def mix_planes(planes: jax.Array, down: jax.Array, across: jax.Array) -> jax.Array:
    """`mix`, for images that `to_planes` has rearranged."""
    mixed = jnp.tensordot(down, planes, 1, precision="highest")
    return jnp.tensordot(mixed, across.T, 1, precision="highest")

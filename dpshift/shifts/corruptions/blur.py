"""Five kinds of blur."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.shifts.corruptions import draws, ops
from dpshift.shifts.corruptions.ops import pick, to_bytes

_LAST_ZOOM = (6, 11, 15, 20, 25)  # in hundredths above 1


def gaussian(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Blurs with a Gaussian kernel."""
    return ops.gaussian_filter(x, pick(level, 0.4, 0.6, 0.7, 0.8, 1.0))


def _soft_disc(radius: float, stddev: float) -> np.ndarray:
    offsets = np.arange(-2, 3)
    disc = offsets[:, None] ** 2 + offsets**2 <= radius**2
    taps = np.exp(-0.5 * (np.arange(-1, 2) / stddev) ** 2)
    soften = sum(tap * np.eye(5, k=k) for k, tap in enumerate(taps / taps.sum(), start=-1))
    return soften @ (disc / disc.sum()) @ soften


def defocus(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Blurs with a disc, as a lens that is out of focus does."""
    discs = ((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1))
    return ops.correlate(x, pick(level, *(_soft_disc(*disc) for disc in discs)), "reflect")


def glass(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Blurs, replaces pixels by random neighbours, and blurs again, as frosted glass does."""
    stddev, passes = pick(level, (0.05, 1), (0.25, 1), (0.4, 1), (0.25, 2), (0.4, 2))
    n, height, width, _ = x.shape
    rows, columns = np.indices((height, width))
    moves = draws.integers(key, (2, n, height, width), 4)
    x = to_bytes(ops.gaussian_filter(x, stddev, 0.4)) / 255
    # The published loop reads only pixels that it has yet to visit, so a pass is one gather.
    for number, move in enumerate(moves):
        move = jnp.where((rows > 1) & (columns > 1) & (number < passes), move, 0)
        x = ops.take_pixels(x, rows - move // 2, columns - move % 2)
    return ops.gaussian_filter(x, stddev, 0.4)


def motion(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Smears each image in a random direction."""
    radius, stddev = pick(level, (6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5))
    degrees = draws.uniform(key, (len(x),), -45, 45)
    return ops.smear(x, degrees, radius, stddev, longest=18)


def zoom(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Averages each image with its own zooms about the centre."""
    factors = 1 + np.arange(_LAST_ZOOM[-1] + 1) / 100
    down, across = (
        jnp.array([ops.zoom_matrix(side, factor) for factor in factors]) for side in x.shape[1:3]
    )
    planes, last = ops.to_planes(x), jnp.array(_LAST_ZOOM)[level]

    def add(step: Any, zoomed: jax.Array) -> jax.Array:
        return zoomed + ops.mix_planes(planes, down[step], across[step])

    # The image counts twice: as itself, and as its zoom by 1.
    return ops.from_planes(jax.lax.fori_loop(1, last + 1, add, 2 * planes), len(x)) / (last + 2)

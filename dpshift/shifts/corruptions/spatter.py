"""Drops of water at severities 1 to 3, and of mud at 4 and 5."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.shifts.corruptions import draws, filters
from dpshift.shifts.corruptions.pixels import colour_for, pick, to_bytes

_WATER, _MUD = np.array([175, 238, 238]) / 255, np.array([63, 42, 20]) / 255
_SOBEL = np.outer([1, 2, 1], [-1, 0, 1])
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])
_FARTHEST = 20
# The usual 5x5 stand-in for Euclidean distance, by the squared length of a step.
_STEP_COSTS = {1: 1.0, 2: 1.4, 5: 2.1969}


def spatter(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    mean, spread, stddev, threshold, strength = pick(
        level,
        (0.62, 0.1, 0.7, 0.7, 0.5),
        (0.65, 0.1, 0.8, 0.7, 0.5),
        (0.65, 0.3, 1, 0.69, 0.5),
        (0.65, 0.1, 0.7, 0.69, 0.6),
        (0.65, 0.1, 0.5, 0.68, 0.6),
    )
    field = mean + spread * draws.normal(key, (*x.shape[:3], 1))
    # The masks have one channel, so the batch takes its place as the axis that is vectorised.
    liquid = filters.gaussian_filter(field.swapaxes(0, 3), stddev)
    liquid = jnp.where(liquid < threshold, 0, liquid)

    def water() -> jax.Array:
        return x + strength * _shine(to_bytes(liquid)).swapaxes(0, 3) * colour_for(x, _WATER)

    def mud() -> jax.Array:
        cover = filters.gaussian_filter((liquid > threshold).astype(x.dtype), strength, 0.6)
        cover = jnp.where(cover < 0.8, 0, cover).swapaxes(0, 3)
        return (1 - cover) * x + cover * colour_for(x, _MUD)

    return jax.lax.cond(level < 3, water, mud)


def _shine(liquid: jax.Array) -> jax.Array:
    """The drops, lit from one side, with a peak of 1."""
    depth = jnp.floor(_box_blur(_distance_to(_edges(liquid))) + 1e-4)
    lit = jnp.clip(filters.correlate(_equalised(depth), _EMBOSS, "reflect"), 0, 255)
    shine = liquid * jnp.round(_box_blur(lit))
    return shine / jnp.maximum(shine.max(axis=(1, 2), keepdims=True), 1)


def _box_blur(x: jax.Array) -> jax.Array:
    return filters.correlate(x, np.ones((3, 3), np.float32), "reflect") / 9


def _settled(update: Callable[[jax.Array], jax.Array], start: jax.Array) -> jax.Array:
    """Applies `update` until nothing changes."""

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        updated = update(state[0])
        return updated, (updated != state[0]).any()

    return jax.lax.while_loop(lambda state: state[1], step, (start, jnp.array(True)))[0]


def _edges(x: jax.Array) -> jax.Array:
    """Canny's detector, with thresholds of 50 and 150 on the gradient's L1 norm."""
    dx, dy = filters.correlate(x, _SOBEL, "edge"), filters.correlate(x, _SOBEL.T, "edge")
    size = jnp.abs(dx) + jnp.abs(dy)
    near = filters.neighbours(size, (1, 1), "constant")
    slope = np.tan(np.pi / 8, dtype=np.float32)
    is_ridge = jnp.select(
        [jnp.abs(dy) < slope * jnp.abs(dx), jnp.abs(dx) < slope * jnp.abs(dy), dx * dy < 0],
        [
            (size > near[0, -1]) & (size >= near[0, 1]),
            (size > near[-1, 0]) & (size >= near[1, 0]),
            (size > near[-1, 1]) & (size > near[1, -1]),
        ],
        (size > near[-1, -1]) & (size > near[1, 1]),
    )
    return _settled(functools.partial(_grown, is_ridge & (size > 50)), is_ridge & (size > 150))


def _grown(allowed: jax.Array, edges: jax.Array) -> jax.Array:
    near = filters.neighbours(edges, (1, 1), "constant")
    return allowed & functools.reduce(jnp.logical_or, near.values())


def _distance_to(edges: jax.Array) -> jax.Array:
    # Nearness, unlike distance, is zero beyond the border.
    nearness = _settled(_spread, edges * jnp.float32(_FARTHEST))
    return _FARTHEST - nearness


def _spread(nearness: jax.Array) -> jax.Array:
    reached = [
        moved - cost
        for (i, j), moved in filters.neighbours(nearness, (2, 2), "constant").items()
        if (cost := _STEP_COSTS.get(i * i + j * j))
    ]
    return functools.reduce(jnp.maximum, reached, nearness)


def _equalised(depth: jax.Array) -> jax.Array:
    """Spreads whole numbers over 0 to 255 by their ranks. A constant image stays as it is."""
    counts = [(depth == value).sum(axis=(1, 2), keepdims=True) for value in range(_FARTHEST + 1)]
    rank = filters.total(count * (depth >= value) for value, count in enumerate(counts))
    lowest = rank.min(axis=(1, 2), keepdims=True)
    others = depth.shape[1] * depth.shape[2] - lowest
    scale = 255 / jnp.maximum(others, 1).astype(depth.dtype)
    return jnp.where(others > 0, jnp.round((rank - lowest) * scale), depth)

"""Snow, frost, fog, and drops of water or mud."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from dpshift.shifts.corruptions import draws, ops
from dpshift.shifts.corruptions.ops import colour_for, luma, pick, to_bytes

_SNOW_ZOOMS = (1, 1, 1.75, 2.25, 1.25)
_PANE = 256
_THIN_ICE, _THICK_ICE = (0.20, 0.33, 0.42), (0.93, 0.96, 0.99)
_WATER, _MUD = np.array([175, 238, 238]) / 255, np.array([63, 42, 20]) / 255
_SOBEL = np.outer([1, 2, 1], [-1, 0, 1])
_EMBOSS = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]])
_FARTHEST = 20
# The usual 5x5 stand-in for Euclidean distance, by the squared length of a step.
_STEP_COSTS = {1: 1.0, 2: 1.4, 5: 2.1969}


def snow(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Whitens each image, and adds streaked flakes."""
    mean, spread, threshold, radius, stddev, kept = pick(
        level,
        (0.1, 0.2, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 0.65, 14, 12, 0.8),
    )
    field = mean + spread * draws.normal(key, (*x.shape[:3], 1))
    down, across = (
        pick(level, *(ops.zoom_matrix(side, factor) for factor in _SNOW_ZOOMS))
        for side in x.shape[1:3]
    )
    field = ops.mix(field, down, across)
    flakes = to_bytes(jnp.where(field < threshold, 0, field)) / 255
    degrees = draws.uniform(key, (len(x),), -135, -45, use=1)
    flakes = to_bytes(ops.smear(flakes, degrees, radius, stddev, longest=28)) / 255
    whitened = kept * x + (1 - kept) * jnp.maximum(x, 1.5 * luma(x) + 0.5)
    return whitened + flakes + flakes[:, ::-1, ::-1]


def frost(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Blends in a random part of a generated pane of ice."""
    kept, added = pick(level, (1, 0.2), (1, 0.3), (0.9, 0.4), (0.85, 0.4), (0.75, 0.45))
    _, height, width, _ = x.shape
    top, left = draws.integers(key, (2, len(x), 1, 1), _PANE)
    rows, columns = (top + np.arange(height)[:, None]) % _PANE, (left + np.arange(width)) % _PANE
    ice = jnp.asarray(_frosted_pane())[rows, columns][..., None]
    thin, thick = colour_for(x, _THIN_ICE), colour_for(x, _THICK_ICE)
    return kept * x + added * (thin + ice * (thick - thin))


@functools.cache
def _frosted_pane() -> np.ndarray:
    """The thickness of ice, from 0 to 1, on a pane that tiles: feathery crystals over a haze."""
    rng = np.random.default_rng(0)

    def smooth_noise(stddev: float) -> np.ndarray:
        field = ndimage.gaussian_filter(rng.normal(size=(_PANE, _PANE)), stddev, mode="wrap")
        return field / field.std()

    crystals = np.zeros((_PANE, _PANE))
    starts, angles = rng.uniform(0, _PANE, (500, 2)), rng.uniform(0, 2 * np.pi, 500)
    for length, branches in ((14, 4), (5, 0)):
        heading = np.stack([np.sin(angles), np.cos(angles)], axis=1)
        points = starts[:, None] + np.arange(0, length, 0.5)[:, None] * heading[:, None]
        np.add.at(crystals, tuple(np.round(points).astype(int).T % _PANE), 0.5)
        # Ice branches at 60 degrees.
        starts = points[:, rng.integers(points.shape[1], size=branches)].reshape(-1, 2)
        angles = np.repeat(angles, branches) + rng.choice([-1, 1], len(starts)) * np.pi / 3
    crystals = np.tanh(1.5 * ndimage.gaussian_filter(crystals, 0.5, mode="wrap"))
    haze = 0.38 + 0.17 * smooth_noise(16) + 0.05 * smooth_noise(2)
    return np.clip(haze + 0.3 * crystals, 0, 1).astype(np.float32)


def fog(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Adds a random plasma fractal."""
    density, decay = pick(level, (0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75))
    n, height, width, _ = x.shape
    plasma = _plasma(key, n, max((max(height, width) - 1).bit_length(), 1), decay)
    peak = x.max(axis=(1, 2, 3), keepdims=True)
    return (x + density * plasma[:, :height, :width, None]) * peak / (peak + density)


def _plasma(key: jax.Array, n: int, rounds: int, decay: jax.Array) -> jax.Array:
    """Wrapping diamond-square maps of side 2 ** rounds, each scaled to [0, 1]."""
    # The batch is the last axis, so that the first rounds' tiny grids still fill a vector.
    noise = draws.uniform(key, (2**rounds, 2**rounds, n), -1, 1)
    grid = jnp.zeros((1, 1, n), jnp.float32)
    for number in range(rounds):
        half = 2 ** (rounds - number - 1)
        jitter = noise[::half, ::half] * (100 / decay**number) ** 2
        down, across = grid + jnp.roll(grid, -1, 0), grid + jnp.roll(grid, -1, 1)
        centres = (down + jnp.roll(down, -1, 1)) / 4 + jitter[1::2, 1::2]
        tops = (across + centres + jnp.roll(centres, 1, 0)) / 4 + jitter[::2, 1::2]
        lefts = (down + centres + jnp.roll(centres, 1, 1)) / 4 + jitter[1::2, ::2]
        halves = [jnp.stack(pair, axis=2) for pair in ((grid, tops), (lefts, centres))]
        grid = jnp.stack(halves, axis=1).reshape(2 * len(grid), 2 * len(grid), n)
    grid -= grid.min(axis=(0, 1))
    return (grid / grid.max(axis=(0, 1))).transpose(2, 0, 1)


def spatter(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Adds drops of water at severities 1 to 3, and of mud at 4 and 5."""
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
    liquid = ops.gaussian_filter(field.swapaxes(0, 3), stddev)
    liquid = jnp.where(liquid < threshold, 0, liquid)

    def water() -> jax.Array:
        return x + strength * _shine(to_bytes(liquid)).swapaxes(0, 3) * colour_for(x, _WATER)

    def mud() -> jax.Array:
        cover = ops.gaussian_filter((liquid > threshold).astype(x.dtype), strength, 0.6)
        cover = jnp.where(cover < 0.8, 0, cover).swapaxes(0, 3)
        return (1 - cover) * x + cover * colour_for(x, _MUD)

    return jax.lax.cond(level < 3, water, mud)


def _shine(liquid: jax.Array) -> jax.Array:
    """The drops, lit from one side, with a peak of 1."""
    depth = jnp.floor(_box_blur(_distance_to(_edges(liquid))) + 1e-4)
    lit = jnp.clip(ops.correlate(_equalised(depth), _EMBOSS, "reflect"), 0, 255)
    shine = liquid * jnp.round(_box_blur(lit))
    return shine / jnp.maximum(shine.max(axis=(1, 2), keepdims=True), 1)


def _box_blur(x: jax.Array) -> jax.Array:
    return ops.correlate(x, np.ones((3, 3), np.float32), "reflect") / 9


def _settled(update: Callable[[jax.Array], jax.Array], start: jax.Array) -> jax.Array:
    """Applies `update` until nothing changes."""

    def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        updated = update(state[0])
        return updated, (updated != state[0]).any()

    return jax.lax.while_loop(lambda state: state[1], step, (start, jnp.array(True)))[0]


def _edges(x: jax.Array) -> jax.Array:
    """Canny's detector, with thresholds of 50 and 150 on the gradient's L1 norm."""
    dx, dy = ops.correlate(x, _SOBEL, "edge"), ops.correlate(x, _SOBEL.T, "edge")
    size = jnp.abs(dx) + jnp.abs(dy)
    near = ops.neighbours(size, (1, 1), "constant")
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
    near = ops.neighbours(edges, (1, 1), "constant")
    return allowed & functools.reduce(jnp.logical_or, near.values())


def _distance_to(edges: jax.Array) -> jax.Array:
    # Nearness, unlike distance, is zero beyond the border.
    nearness = _settled(_spread, edges * jnp.float32(_FARTHEST))
    return _FARTHEST - nearness


def _spread(nearness: jax.Array) -> jax.Array:
    reached = [
        moved - cost
        for (i, j), moved in ops.neighbours(nearness, (2, 2), "constant").items()
        if (cost := _STEP_COSTS.get(i * i + j * j))
    ]
    return functools.reduce(jnp.maximum, reached, nearness)


def _equalised(depth: jax.Array) -> jax.Array:
    """Spreads whole numbers over 0 to 255 by their ranks. A constant image stays as it is."""
    counts = [(depth == value).sum(axis=(1, 2), keepdims=True) for value in range(_FARTHEST + 1)]
    rank = ops.total(count * (depth >= value) for value, count in enumerate(counts))
    lowest = rank.min(axis=(1, 2), keepdims=True)
    others = depth.shape[1] * depth.shape[2] - lowest
    scale = 255 / jnp.maximum(others, 1).astype(depth.dtype)
    return jnp.where(others > 0, jnp.round((rank - lowest) * scale), depth)

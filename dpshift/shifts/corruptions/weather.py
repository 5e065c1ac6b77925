"""Snow, frost and fog."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage

from dpshift.shifts.corruptions import draws, filters
from dpshift.shifts.corruptions.pixels import colour_for, luma, pick, to_bytes

_SNOW_ZOOMS = (1, 1, 1.75, 2.25, 1.25)
_PANE = 256
_THIN_ICE, _THICK_ICE = (0.20, 0.33, 0.42), (0.93, 0.96, 0.99)


def snow(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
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
        pick(level, *(filters.zoom_matrix(side, factor) for factor in _SNOW_ZOOMS))
        for side in x.shape[1:3]
    )
    field = filters.mix(field, down, across)
    flakes = to_bytes(jnp.where(field < threshold, 0, field)) / 255
    degrees = draws.uniform(key, (len(x),), -135, -45, use=1)
    flakes = to_bytes(filters.smear(flakes, degrees, radius, stddev, longest=28)) / 255
    whitened = kept * x + (1 - kept) * jnp.maximum(x, 1.5 * luma(x) + 0.5)
    return whitened + flakes + flakes[:, ::-1, ::-1]


def frost(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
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

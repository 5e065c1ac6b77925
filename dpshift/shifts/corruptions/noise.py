"""Noise that is drawn for each value on its own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from dpshift.shifts.corruptions import draws
from dpshift.shifts.corruptions.ops import pick, to_bytes

_PHOTONS = (500, 250, 100, 75, 50)


def gaussian(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Adds Gaussian noise."""
    stddev = pick(level, 0.04, 0.06, 0.08, 0.09, 0.10)
    return x + stddev * draws.normal(key, x.shape)


def speckle(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Adds Gaussian noise in proportion to each value."""
    stddev = pick(level, 0.06, 0.10, 0.12, 0.16, 0.20)
    return x * (1 + stddev * draws.normal(key, x.shape))


def impulse(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Sets a random share of the values to 0 or 1: salt-and-pepper noise."""
    share = pick(level, 0.01, 0.02, 0.03, 0.05, 0.07)
    u = draws.uniform(key, x.shape, 0, 1)
    return jnp.where(u < share, u < share / 2, x)


def shot(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Replaces each value by a Poisson count of photons, drawn by one look-up in an alias table."""
    thresholds, aliases = (pick(level, *table).ravel() for table in _shot_tables())
    bits = draws.bits(key, x.shape)
    slot, u = (bits & 255).astype(jnp.int32), (bits >> 8).astype(jnp.float32) / 2**24
    entry = to_bytes(x).astype(jnp.int32) * 256 + slot
    return jnp.where(u < thresholds[entry], slot, aliases[entry]) / 255


@functools.cache
def _shot_tables() -> tuple[np.ndarray, np.ndarray]:
    """Walker's alias tables, by level, input value and output value."""
    photons, value = np.array(_PHOTONS)[:, None, None], np.arange(256)
    # An output is at most v where the count is below (v + 1) * photons / 255.
    largest_count = -(-(value + 1) * photons // 255) - 1
    at_most = special.pdtr(largest_count, photons * value[:, None] / 255)
    at_most[..., -1] = 1
    mass = 256 * np.diff(at_most, prepend=0).reshape(-1, 256)
    aliases, rows = np.zeros(mass.shape), np.arange(len(mass))
    is_open = np.ones(mass.shape, bool)
    for _ in range(256):
        least = np.where(is_open, mass, np.inf).argmin(axis=1)
        most = np.where(is_open, mass, -np.inf).argmax(axis=1)
        aliases[rows, least], is_open[rows, least] = most, False
        mass[rows, most] -= 1 - mass[rows, least]
    return mass.reshape(len(_PHOTONS), -1), aliases.reshape(len(_PHOTONS), -1)

"""Private scores of a model on validation units. Each function is mu-GDP."""

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.privacy import noise
from dpshift.privacy.noise import add_noise
from dpshift.privacy.units import Units

# Finer near zero, since the scale of a model's log-odds is not known.
_EDGES = 0.1 * np.sinh(np.linspace(-5.5, 5.5, 47))
_SEEN = 3  # deviations of noise, below which a cell may well be empty


def _noisy_counts(
    key: jax.Array, bins: np.ndarray, amounts: np.ndarray, size: int, units: Units, mu: float
) -> np.ndarray:
    """Each row's `amounts` add up to 1, and a person's rows share the weight of one."""
    weighted = amounts * units.counted(1)[:, None]
    return noise.release(key, np.bincount(bins.ravel(), weighted.ravel(), size), mu)


def noisy_mean(
    key: jax.Array,
    merits: np.ndarray,
    units: Units,
    mu: float,
    cells: np.ndarray | None = None,
    num_cells: int = 1,
) -> np.ndarray:
    """The mean of each row's merit, from 0 to 1, where one that is undefined counts as 0.

    With `cells`, each row's number below the public `num_cells`, there is a mean for each cell. It
    is NaN where noise hides the cell.
    """
    merits = np.clip(np.nan_to_num(np.asarray(merits, float)), 0, 1)
    places = np.zeros(len(merits), int) if cells is None else np.clip(cells, 0, num_cells - 1)
    bins, amounts = 2 * places[:, None] + [0, 1], np.stack([merits, 1 - merits], axis=1)
    good, bad = _noisy_counts(key, bins, amounts, 2 * num_cells, units, mu).reshape(-1, 2).T
    if cells is None:
        return 0.5 + (good - bad)[0] / (2 * units.count)
    total = good + bad
    return good / np.where(total > _SEEN * np.sqrt(2) / mu, total, np.nan)


def noisy_auc(key: jax.Array, scores: np.ndarray, y: np.ndarray, units: Units, mu: float) -> float:
    """From histograms of the log-odds of classes 0 and 1. Rows of one bin count as ties."""
    return float(np.nan_to_num(noisy_aucs(key, scores, y, units, mu, 0, 1)[0], nan=0.5))


def noisy_aucs(
    key: jax.Array,
    scores: np.ndarray,
    y: np.ndarray,
    units: Units,
    mu: float,
    cells: np.ndarray | int,
    num_cells: int,
) -> np.ndarray:
    """The same in each cell, as in `noisy_mean`. It is NaN where noise hides a class."""
    size, places = len(_EDGES) + 1, 2 * np.clip(cells, 0, num_cells - 1) + (np.asarray(y) == 1)
    bins = np.searchsorted(_EDGES, np.nan_to_num(scores)) + size * places
    counts = _noisy_counts(key, bins, np.ones((len(bins), 1)), 2 * size * num_cells, units, mu)
    kept = np.where(counts > 1 / mu, counts, 0).reshape(num_cells, 2, size)
    negative, positive = kept[:, 0], kept[:, 1]
    pairs = negative.sum(axis=1) * positive.sum(axis=1)
    above = np.sum(positive * (np.cumsum(negative, axis=1) - negative / 2), axis=1)
    return above / np.where(pairs > 0, pairs, np.nan)


def noisy_argmin(
    key: jax.Array, scores: jax.Array, mu: float | jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Picks the lowest noisy score, and returns its index and all the noisy scores.

    Where one example moves each score by at most 1, each noisy score is mu-GDP.
    """
    noisy = add_noise(key, scores.astype(jnp.float32), 1 / mu)
    return jnp.argmin(noisy), noisy

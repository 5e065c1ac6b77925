"""Noisy scores for choosing among models: means, AUCs and the least of several errors.

Each mean or AUC comes from one histogram with Gaussian noise, and is mu-GDP for the given units.
"""

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.privacy import noise
from dpshift.privacy.noise import add_noise
from dpshift.privacy.units import Units

# The bins of the log-odds. They are finer near zero, since a model's scale is not known.
_EDGES = 0.1 * np.sinh(np.linspace(-5.5, 5.5, 47))
_VISIBLE = 3  # a cell whose count is under this many deviations of noise may well be empty


def _noisy_counts(
    key: jax.Array, bins: np.ndarray, amounts: np.ndarray, size: int, units: Units, mu: float
) -> np.ndarray:
    """A mu-GDP histogram of `size` bins, to whose `bins` each row adds its `amounts`.

    A row's amounts add up to 1, and a person's rows share the weight of one row.
    """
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
    """Returns a mu-GDP mean of `merits`, which holds a value from 0 to 1 for each row.

    NaN counts as 0. With `cells`, each row's group as a number below the public `num_cells`, the
    result has a mean for each group. That is NaN for a group too small to show in the noise.
    """
    merits = np.clip(np.nan_to_num(np.asarray(merits, float)), 0, 1)
    places = np.zeros(len(merits), int) if cells is None else np.clip(cells, 0, num_cells - 1)
    bins, amounts = 2 * places[:, None] + [0, 1], np.stack([merits, 1 - merits], axis=1)
    good, bad = _noisy_counts(key, bins, amounts, 2 * num_cells, units, mu).reshape(-1, 2).T
    if cells is None:
        return 0.5 + (good - bad)[0] / (2 * units.count)
    total = good + bad
    return good / np.where(total > _VISIBLE * np.sqrt(2) / mu, total, np.nan)


def noisy_auc(key: jax.Array, scores: np.ndarray, y: np.ndarray, units: Units, mu: float) -> float:
    """Returns a mu-GDP AUC of the log-odds `scores`, for labels `y` of 0 and 1.

    It is read off a histogram for each class, so rows in one bin count as ties. It is 0.5 where a
    class is too small to show in the noise.
    """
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
    """As `noisy_auc`, for each group of `cells` (see `noisy_mean`); NaN where a class is hidden."""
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
    """Adds noise to `scores`, and returns the index of the lowest and all the noisy scores.

    If one unit moves each score by at most 1, each noisy score is mu-GDP.
    """
    noisy = add_noise(key, scores.astype(jnp.float32), 1 / mu)
    return jnp.argmin(noisy), noisy

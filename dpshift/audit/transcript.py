"""An attacker who sees every noisy release of a fit, as the privacy proofs allow.

A fit runs on one neighbouring dataset, and its releases are recorded. It then runs on the other
neighbour, and is handed the recorded values in place of its own. That gives both neighbours' true
totals at every release, and so the exact likelihood ratio. `noise.releases_through` is the only
hook that this needs: the fit itself is the code that users run.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from dpshift.audit.target import Game, Scores
from dpshift.privacy import noise

# (key, whether the canary is in the data) -> all the numbers of the result
Fit = Callable[[jax.Array, bool], np.ndarray]
_Release = Callable[[jax.Array, np.ndarray, float], np.ndarray]
RATIO, DIFFERENCE = _ATTACKS = ("likelihood ratio", "difference of two releases")


class _Record(NamedTuple):
    """One release: its value, its mu, and its noise in standard deviations."""

    noisy: np.ndarray
    mu: float
    error: np.ndarray


class _DivergedError(Exception):
    """Given the same noisy values, the two neighbours' fits did different things."""


def game(fit: Fit, attacks: Sequence[str] = _ATTACKS) -> Game:
    """Makes a game against `fit`, each call of which is one trial.

    Args:
      fit: takes a key and whether the canary is in the data, and returns all the fitted numbers.
      attacks: which scores to give. `RATIO` is the log-likelihood ratio if all noise is fresh, and
        `DIFFERENCE` looks for noise that two successive releases share.
    """

    def play(key: jax.Array, has_canary: bool) -> Scores:
        records, result = _recorded(lambda: fit(key, has_canary))
        try:
            others = _replayed(lambda: fit(key, not has_canary), records, result)
            odds = _misfits(others) - _misfits([release.error for release in records])
        except _DivergedError:  # only the true neighbour can explain what was seen
            odds = np.full(len(_ATTACKS), np.inf)
        scores = dict(zip(_ATTACKS, odds[:, None] * (1 if has_canary else -1), strict=True))
        return {name: scores[name] for name in attacks}

    return play


def _misfits(errors: list[np.ndarray]) -> np.ndarray:
    """How badly a neighbour explains the releases: with fresh noise, and with noise used twice."""
    changes = [b - a for a, b in itertools.pairwise(errors) if a.shape == b.shape]
    fresh = sum(np.sum(error**2) for error in errors) / 2
    return np.array([fresh, sum(np.log(np.sum(change**2) + 1e-12) for change in changes)])


def _recorded(fit: Callable[[], np.ndarray]) -> tuple[list[_Record], np.ndarray]:
    """Runs a fit with real noise, and returns its releases and its result."""
    records = []

    def record(draw: _Release, key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
        noisy = draw(key, total, mu)
        records.append(_Record(noisy.copy(), mu, (noisy - total) * mu))
        return noisy

    with noise.releases_through(record):
        return records, fit()


def _replayed(
    fit: Callable[[], np.ndarray], records: list[_Record], result: np.ndarray
) -> list[np.ndarray]:
    """Runs a fit on recorded releases, and returns the noise that each would need on its data."""
    errors, waiting = [], iter(records)

    def repeat(draw: _Release, key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
        release = next(waiting, None)
        if release is None or (release.mu, release.noisy.shape) != (mu, total.shape):
            raise _DivergedError
        errors.append((release.noisy - total) * mu)
        return release.noisy.copy()

    with noise.releases_through(repeat):
        again = fit()
    is_alike = again.shape == result.shape and np.allclose(again, result, 1e-5, 0, equal_nan=True)
    if len(errors) < len(records) or not is_alike:
        raise _DivergedError
    return errors

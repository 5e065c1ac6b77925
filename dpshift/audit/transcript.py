"""An attacker who sees every noisy release of a fit, as the proofs allow.

A fit runs on one neighbour, and again on the other while it is handed the first one's noisy values.
That gives both neighbours' true totals at every release, and so the exact likelihood ratio.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from dpshift.audit.target import Game, Scores
from dpshift.privacy import noise

# (key, whether the canary is in the data) -> all the numbers of the result
Fit = Callable[[jax.Array, bool], np.ndarray]
_Release = Callable[[jax.Array, np.ndarray, float], np.ndarray]
RATIO, DIFFERENCE = _ATTACKS = ("likelihood ratio", "difference of two releases")
_LISTENING = threading.Lock()


class _Heard(NamedTuple):
    """A release, and its noise in deviations if the data was the one it ran on."""

    noisy: np.ndarray
    mu: float
    error: np.ndarray


class _DivergedError(Exception):
    """The same noisy values led the neighbours to different things."""


def game(fit: Fit, attacks: Sequence[str] = _ATTACKS) -> Game:
    """Its blocks are of one trial."""

    def play(key: jax.Array, has_canary: bool) -> Scores:
        heard, result = _recorded(lambda: fit(key, has_canary))
        try:
            others = _replayed(lambda: fit(key, not has_canary), heard, result)
            odds = _misfits(others) - _misfits([release.error for release in heard])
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


def _recorded(fit: Callable[[], np.ndarray]) -> tuple[list[_Heard], np.ndarray]:
    heard = []

    def record(real: _Release, key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
        noisy = real(key, total, mu)
        heard.append(_Heard(noisy.copy(), mu, (noisy - total) * mu))
        return noisy

    with _releases_through(record):
        return heard, fit()


def _replayed(
    fit: Callable[[], np.ndarray], heard: list[_Heard], result: np.ndarray
) -> list[np.ndarray]:
    """The noise that each release would have needed on this fit's data."""
    errors, waiting = [], iter(heard)

    def repeat(real: _Release, key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
        release = next(waiting, None)
        if release is None or (release.mu, release.noisy.shape) != (mu, total.shape):
            raise _DivergedError
        errors.append((release.noisy - total) * mu)
        return release.noisy.copy()

    with _releases_through(repeat):
        again = fit()
    is_alike = again.shape == result.shape and np.allclose(again, result, 1e-5, 0, equal_nan=True)
    if len(errors) < len(heard) or not is_alike:
        raise _DivergedError
    return errors


@contextlib.contextmanager
def _releases_through(listener: Callable[..., np.ndarray]) -> Iterator[None]:
    """Diverts this thread's releases alone: another thread may be fitting real data."""
    with _LISTENING:
        real, thread = noise.release, threading.get_ident()

        def release(key: jax.Array, total: np.ndarray, mu: float) -> np.ndarray:
            if threading.get_ident() != thread:
                return real(key, total, mu)
            return listener(real, key, total, mu)

        noise.release = release
        try:
            yield
        finally:
            noise.release = real

"""Attacks on the classifier's two methods, through `fit_linear`."""

from collections.abc import Callable

import jax
import numpy as np

from dpshift.audit import transcript
from dpshift.audit.target import DELTA, EPSILON, AuditTarget, Game, Scores, gaussian_target
from dpshift.margin.fit import fit_linear
from dpshift.margin.model import LinearModel
from dpshift.margin.search import MarginFit
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.guarantee import Guarantee, unit_name
from dpshift.privacy.ledger import Ledger
from dpshift.privacy.units import Units

_HUGE = 1000  # row lengths, so that only clipping bounds the canary
_ROWS = 200  # enough for the default method to scale, centre and whiten
_CANARY_ROWS = 16
_PAPER_FEATURES = 64


def numbers_of(model: LinearModel) -> np.ndarray:
    return np.concatenate([model.weights.ravel(), model.intercept, model.cut, [model.margin]])


def default() -> AuditTarget:
    y = np.arange(_ROWS) % 2
    usual = np.stack([2.0 * y - 1, np.cos(np.arange(_ROWS))], axis=1)
    mu = gaussian_mu(EPSILON, DELTA)

    def fit(key: jax.Array, has_canary: bool, place: float) -> LinearModel:
        x = usual.copy()
        x[-1, 0] *= place
        rows = _ROWS if has_canary else _ROWS - 1
        return fit_linear(key, x[:rows], y[:rows], classes=2, mu=mu, units=Units(_ROWS, rows=rows))

    def game(attack: str, place: float) -> Game:
        return transcript.game(lambda key, has: numbers_of(fit(key, has, place)), [attack])

    return gaussian_target(
        _guarantee(fit(jax.random.key(0), True, 1), unit_name(None)),
        # Far on the wrong side, the canary pulls its hardest at every step.
        game(transcript.RATIO, -_HUGE),
        # A steady pull cancels in a difference. On the right side it fades as the model learns.
        game(transcript.DIFFERENCE, 1),
    )


def paper() -> AuditTarget:
    """Its noise is drawn inside a compiled search, so these attacks see only what it publishes.

    Half of mu squared pays for the descents and half for their error counts. A game tests each.
    """
    mu = gaussian_mu(EPSILON, DELTA)

    def fit(key: jax.Array, has_canary: bool, others: int) -> LinearModel:
        persons = np.append(np.arange(others), np.full(_CANARY_ROWS, others))
        x, is_canary = np.zeros((len(persons), _PAPER_FEATURES)), persons == others
        x[:, 0] = np.where(is_canary, _HUGE * has_canary, 1)  # to the search, zeros are blank
        units = Units(others + 1, persons)
        return fit_linear(key, x, is_canary, classes=2, mu=mu, units=units, method="paper")

    def game(attack: str, others: int, score: Callable[[MarginFit], float]) -> Game:
        def play(key: jax.Array, has_canary: bool) -> Scores:
            return {attack: np.array([score(fit(key, has_canary, others).searches[0])])}

        return play

    return gaussian_target(
        _guarantee(fit(jax.random.key(0), True, 0), unit_name("person")),
        # Alone, the canary meets a grid of one margin, whose descent is always published.
        game("canary direction", 0, lambda search: float(search.weights[0])),
        # Outvoted, it is an error at every margin.
        game("error counts", 7, lambda search: float(search.noisy_errors.sum())),
    )


def _guarantee(model: LinearModel, unit: str) -> Guarantee:
    return Ledger.of(model.charges, epsilon=EPSILON, delta=DELTA, unit=unit).guarantee

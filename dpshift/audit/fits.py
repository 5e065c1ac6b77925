"""Attacks on the margin classifier and on `dpshift fit`. Each trial is a whole fit.

On a table, the canary is a person with many equal rows, whose numbers lie in bins that the other
persons fill.
"""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from dpshift.audit import transcript
from dpshift.audit.target import DELTA, EPSILON, AuditTarget, Game, Scores, gaussian_target
from dpshift.data.readers.delimited import Dialect
from dpshift.margin.fit import fit_linear
from dpshift.margin.model import LinearModel
from dpshift.margin.search import MarginFit
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.guarantee import Guarantee, unit_name
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.privacy.units import Units
from dpshift.release.table_model import fit_table
from dpshift.release.tables import quantiles
from dpshift.release.tables.labelled import ColumnRoles, LabelSpec, TrainingTable

_HUGE = 1000  # row lengths, so that only clipping bounds the canary
_ROWS = 200  # enough for the default method to scale, centre and whiten
_CANARY_ROWS = 16
_PAPER_FEATURES = 64
_PERSONS = 200
_BUCKETS = 64  # few, since every step draws noise for each
_OTHERS = np.arange(_PERSONS - 1)


def _numbers_of(model: LinearModel) -> np.ndarray:
    return np.concatenate([model.weights.ravel(), model.intercept, model.cut, [model.margin]])


def default_method() -> AuditTarget:
    """The classifier's default method, against an attacker who sees every noisy release."""
    y = np.arange(_ROWS) % 2
    usual = np.stack([2.0 * y - 1, np.cos(np.arange(_ROWS))], axis=1)
    mu = gaussian_mu(EPSILON, DELTA)

    def fit(key: jax.Array, has_canary: bool, place: float) -> LinearModel:
        x = usual.copy()
        x[-1, 0] *= place
        rows = _ROWS if has_canary else _ROWS - 1
        return fit_linear(key, x[:rows], y[:rows], classes=2, mu=mu, units=Units(_ROWS, rows=rows))

    def game(attack: str, place: float) -> Game:
        return transcript.game(lambda key, has: _numbers_of(fit(key, has, place)), [attack])

    return gaussian_target(
        _guarantee(fit(jax.random.key(0), True, 1), unit_name(None)),
        # Far on the wrong side, the canary pulls its hardest at every step.
        game(transcript.RATIO, -_HUGE),
        # A steady pull cancels in a difference. On the right side it fades as the model learns.
        game(transcript.DIFFERENCE, 1),
    )


def paper_method() -> AuditTarget:
    """The classifier's published method, against an attacker who sees only its result.

    Its noise is drawn inside a compiled search. Half of mu squared pays for the descents and half
    for their error counts, and one game tests each half.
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


def featurizer() -> AuditTarget:
    """The private quantiles of a table's columns, given the whole budget."""
    charge = Charge("quantiles", gaussian_mu(EPSILON, DELTA))
    ledger = Ledger.of([charge], epsilon=EPSILON, delta=DELTA, unit=unit_name("person"))

    def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
        persons = _persons(has_canary)
        return quantiles.private_knots(key, _columns(persons), Units(_PERSONS, persons), charge.mu)

    return gaussian_target(ledger.guarantee, transcript.game(fit))


def whole_fit() -> AuditTarget:
    """All of `fit_table`: the quantiles, the column profile and the classifier."""
    tables = {has_canary: _training_set(has_canary) for has_canary in (True, False)}

    def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
        seed = int.from_bytes(np.asarray(jax.random.key_data(key)).tobytes())
        model = fit_table(tables[has_canary], epsilon=EPSILON, delta=DELTA, seed=seed)
        return np.append(model.table_spec.encoder.knots, _numbers_of(model.linear))

    ledger = fit_table(tables[True], epsilon=EPSILON, delta=DELTA).ledger
    return gaussian_target(ledger.guarantee, transcript.game(fit))


def _training_set(has_canary: bool) -> TrainingTable:
    """A table whose canary has the wrong label for its numbers, and a word of its own."""
    persons = _persons(has_canary)
    is_canary = persons == _PERSONS - 1
    wards, labels = np.where(is_canary, "rare", "usual"), np.where(is_canary, 0, persons % 2)
    rows = zip(persons, *_columns(persons), wards, labels, strict=True)
    lines = ["person,age,dose,ward,label", *(",".join(map(str, row)) for row in rows)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "table.csv")).write_text("\n".join(lines), encoding="utf-8")
        data = TrainingTable.read(
            path, ColumnRoles(LabelSpec("label", ("0", "1")), "person"), Dialect()
        )
    return dataclasses.replace(
        data,
        encoder=dataclasses.replace(data.encoder, buckets=_BUCKETS),
        units=Units(_PERSONS, data.units.index),
    )


def _persons(has_canary: bool) -> np.ndarray:
    return np.append(_OTHERS, np.full(_CANARY_ROWS * has_canary, _PERSONS - 1))


def _columns(persons: np.ndarray) -> list[np.ndarray]:
    return [np.where(persons % 2, 70.5, 20.5), np.where(persons % 2, 3.25, 900.25)]

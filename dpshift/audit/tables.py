"""Attacks on a table's private quantiles, and on the whole of `fit_table`.

The canary is a person with many equal rows, whose numbers lie in bins that the others fill.
"""

import dataclasses
import tempfile
from pathlib import Path

import jax
import numpy as np

from dpshift.audit import transcript
from dpshift.audit.margin import numbers_of
from dpshift.audit.target import DELTA, EPSILON, AuditTarget, gaussian_target
from dpshift.data.readers.delimited import Dialect
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.guarantee import unit_name
from dpshift.privacy.ledger import Charge, Ledger
from dpshift.privacy.units import Units
from dpshift.release.table_model import fit_table
from dpshift.release.tables import quantiles
from dpshift.release.tables.labelled import ColumnRoles, TrainingTable
from dpshift.release.tables.labelled import LabelSpec as Label

_PERSONS, _CANARY_ROWS = 200, 16
_BUCKETS = 64  # few, since every step draws noise for each
_OTHERS = np.arange(_PERSONS - 1)


def _persons(has_canary: bool) -> np.ndarray:
    return np.append(_OTHERS, np.full(_CANARY_ROWS * has_canary, _PERSONS - 1))


def _columns(persons: np.ndarray) -> list[np.ndarray]:
    return [np.where(persons % 2, 70.5, 20.5), np.where(persons % 2, 3.25, 900.25)]


def featurizer() -> AuditTarget:
    charge = Charge("quantiles", gaussian_mu(EPSILON, DELTA))
    ledger = Ledger.of([charge], epsilon=EPSILON, delta=DELTA, unit=unit_name("person"))

    def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
        persons = _persons(has_canary)
        return quantiles.private_knots(key, _columns(persons), Units(_PERSONS, persons), charge.mu)

    return gaussian_target(ledger.guarantee, transcript.game(fit))


def whole_fit() -> AuditTarget:
    tables = {has_canary: _training_set(has_canary) for has_canary in (True, False)}

    def fit(key: jax.Array, has_canary: bool) -> np.ndarray:
        seed = int.from_bytes(np.asarray(jax.random.key_data(key)).tobytes())
        model = fit_table(tables[has_canary], epsilon=EPSILON, delta=DELTA, seed=seed)
        return np.append(model.table_spec.encoder.knots, numbers_of(model.linear))

    ledger = fit_table(tables[True], epsilon=EPSILON, delta=DELTA).ledger
    return gaussian_target(ledger.guarantee, transcript.game(fit))


def _training_set(has_canary: bool) -> TrainingTable:
    """The canary has the wrong label for its numbers, and a word that nobody else has."""
    persons = _persons(has_canary)
    is_canary = persons == _PERSONS - 1
    wards, labels = np.where(is_canary, "rare", "usual"), np.where(is_canary, 0, persons % 2)
    rows = zip(persons, *_columns(persons), wards, labels, strict=True)
    lines = ["person,age,dose,ward,label", *(",".join(map(str, row)) for row in rows)]
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "table.csv")).write_text("\n".join(lines), encoding="utf-8")
        data = TrainingTable.read(
            path, ColumnRoles(Label("label", ("0", "1")), "person"), Dialect()
        )
    return dataclasses.replace(
        data,
        encoder=dataclasses.replace(data.encoder, buckets=_BUCKETS),
        units=Units(_PERSONS, data.units.index),
    )

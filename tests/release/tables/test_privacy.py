"""Neighbouring tables, through the real reader, encoder and classifier."""

import csv
import json
import math

import jax
import numpy as np
import pytest

from dpshift.data.readers.delimited import Dialect
from dpshift.privacy import noise
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.units import Units
from dpshift.release.table_model import fit_table
from dpshift.release.tables import profile, quantiles
from dpshift.release.tables.labelled import ColumnRoles, LabelSpec, TrainingTable

HOSTILE = [
    ["1e308", "-1e308", "1e-320"],
    ["41", "2012", "7"],
    ["inf", "nan", "secretword " * 50 + " ".join(f"w{i}" for i in range(5000))],
    ['a "b"\nc', "\x00", "2020-01-01"],
]
BLANK = ["", "", ""]


def training_set(path, victim_rows, unit):
    random = np.random.default_rng(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["a", "b", "c", "who", "label"])
        for person in range(400):
            cells = [
                random.integers(20, 70),
                random.integers(2009, 2017),
                random.choice(["x", "7"]),
            ]
            writer.writerow([*cells, f"person{person}", random.choice(["no", "yes"])])
        writer.writerows([*cells, "victim", "yes"] for cells in victim_rows)
    roles = ColumnRoles(LabelSpec("label", ("no", "yes")), unit=unit, drop=["who"])
    return TrainingTable.read(path, roles, Dialect())


NEIGHBOURS = [*(([cells], None) for cells in HOSTILE), (HOSTILE * 20, "who")]


@pytest.mark.parametrize(("rows", "unit"), NEIGHBOURS, ids=range(len(NEIGHBOURS)))
def test_a_unit_moves_each_histogram_by_at_most_one(rows, unit, tmp_path, monkeypatch):
    real, released, totals = noise.release, [], []

    def release(key, total, mu):
        totals.append(total)
        if len(released) < len(totals) <= 4:
            released.append(real(key, total, mu))
        # Each round is compared given the same earlier releases.
        return released[(len(totals) - 1) % 4]

    monkeypatch.setattr(noise, "release", release)
    for victim_rows in (rows, [BLANK]):
        data = training_set(tmp_path / "t.csv", victim_rows, unit)
        values = [column.numbers[column.codes] for column in data.columns]
        quantiles.private_knots(jax.random.key(0), values, data.units, 2.0)
    moves = [np.linalg.norm(a - b) for a, b in zip(totals[:4], totals[4:], strict=True)]
    assert max(moves) <= 1 + 1e-9
    assert moves[0] > 0.1 or rows == [HOSTILE[2]]  # the only row without a number


@pytest.mark.parametrize(("rows", "unit"), NEIGHBOURS, ids=range(len(NEIGHBOURS)))
def test_a_unit_moves_the_profile_by_at_most_one(rows, unit, tmp_path, monkeypatch):
    totals = []
    monkeypatch.setattr(noise, "release", lambda key, total, mu: totals.append(total) or total)
    for victim_rows in (rows, []):
        data = training_set(tmp_path / "t.csv", victim_rows, unit)
        profile.Profile.private(None, data.encoder, data.columns, data.units, 1.0)
    moved = np.linalg.norm(totals[0] - totals[1])
    assert moved == pytest.approx(1) if unit is None else 0.4 < moved < 1


def test_the_profile_s_noise_is_that_of_its_charge(tmp_path):
    model = fit_table(training_set(tmp_path / "t.csv", [], None), epsilon=1, delta=1e-5, seed=0)
    mu = dict(model.ledger.charges)[profile.PURPOSE]
    unfilled = model.table_spec.profile.shares[:2, profile.WORDS]
    assert unfilled.std() == pytest.approx(math.sqrt(3) / (400 * mu), rel=0.1)


def test_the_histograms_spend_their_charge_with_fresh_keys(monkeypatch):
    calls = []
    monkeypatch.setattr(noise, "release", lambda k, total, mu: calls.append((k, mu)) or total)
    quantiles.private_knots(jax.random.key(0), [np.arange(99.0)], Units(99), 0.7)
    assert math.hypot(*(mu for _, mu in calls)) == pytest.approx(0.7)
    assert len({jax.random.key_data(key).tobytes() for key, _ in calls}) == len(calls)


def test_other_rows_leave_a_row_s_features_alone(tmp_path):
    features = []
    for rows in ([], HOSTILE):
        data = training_set(tmp_path / "t.csv", rows, None)
        features.append(data.encoder.transform(data.columns))
    assert (features[0] != features[1][:400]).nnz == 0
    assert np.isfinite(features[1].data).all()


def test_the_file_shows_nothing_of_a_person(tmp_path):
    shapes = []
    for rows in (HOSTILE * 20, [BLANK]):
        model = fit_table(training_set(tmp_path / "t.csv", rows, "who"), epsilon=4, delta=1e-5)
        assert model.ledger.mu == pytest.approx(gaussian_mu(4, 1e-5))
        assert "histograms" in model.ledger.charges[0].purpose
        model.save(tmp_path / "model")
        text = (tmp_path / "model").read_text()
        assert not [word for word in ("secretword", "victim", "person1") if word in text]
        record = json.loads(text)
        record["profile"]["shares"] = np.shape(record["profile"]["shares"])
        noisy = ("weights", "knots", "intercept", "cut", "margin")
        shapes.append(record | {field: np.shape(record[field]) for field in noisy})
    assert shapes[0] == shapes[1]
    assert shapes[0]["columns"] == ["a", "b", "c"]
    assert "unit: all rows of one who" in shapes[0]["statement"]

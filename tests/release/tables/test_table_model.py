import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from dpshift import DpshiftError, explain, load_model
from dpshift.data.readers.delimited import Dialect
from dpshift.privacy.units import Units
from dpshift.release.tables.profile import Profile
from dpshift.release.tables.spec import read_like

# Made-up weights, and the probabilities that format version 1 gives for them. Never regenerate
# these: if the test fails, the change breaks users' model files and needs a new version.
MODEL, ROWS = (Path(__file__).parent / f"version_1.{suffix}" for suffix in ("json", "csv"))
RECORD = json.loads(MODEL.read_bytes())


def table_for(model, path):
    return read_like(path, model.table_spec.encoder.names, Dialect(), model.table_spec.dialect)


@pytest.mark.filterwarnings("ignore:.*version_1.csv")  # its cells are odd on purpose
def test_a_version_1_file_predicts_what_it_always_did(tmp_path):
    model = load_model(MODEL)
    expected = table_for(model, ROWS).columns["expected"].astype(float)
    assert model.predict_proba(ROWS)[:, 1] == pytest.approx(expected, abs=1e-6)
    is_positive = model.predict(str(ROWS)) == model.classes[1]
    assert is_positive.tolist() == (expected > 1 / (1 + math.e)).tolist()  # the cut is -1
    model.save(tmp_path / "again")
    again = json.loads((tmp_path / "again").read_bytes())
    assert "number of units is public" in again.pop("neighbours")  # for readers; never loaded
    assert again | {"dpshift_version": None} == RECORD | {"dpshift_version": None}


def test_version_1_keeps_its_rules_for_cells(tmp_path):
    model = load_model(MODEL)
    (tmp_path / "t.csv").write_text("any,code,note\n12 kg,x,x\n8/14/13,x,x\n$-5,x,x")
    with pytest.warns(UserWarning, match="words in place of numbers"):
        columns = model.table_spec.checked_columns(table_for(model, tmp_path / "t.csv"))
    assert all(map(math.isnan, columns[0].numbers))


def test_a_file_in_unicode_does_not_inherit_the_training_file_s_encoding(tmp_path):
    for encoding in ("cp1251", "utf-8", "utf-16"):
        (tmp_path / "t.csv").write_text("a\n" + "нет", encoding=encoding)
        table = read_like(tmp_path / "t.csv", ["a"], Dialect(), Dialect(encoding="cp1251"))
        assert table.columns["a"].tolist() == ["нет"]


@pytest.mark.filterwarnings("error")
def test_a_version_2_file_predicts_and_notices_what_it_always_did(tmp_path):
    model = load_model(path := MODEL.with_stem("version_2"))
    table, spec = table_for(model, rows := ROWS.with_stem("version_2")), model.table_spec
    expected = table.columns["expected"].astype(float)
    assert model.predict_proba(rows)[:, 1] == pytest.approx(expected, abs=1e-6)
    # The stored profile is that of these very rows.
    found = Profile.exact(spec.encoder, spec.checked_columns(table), Units(len(expected)))
    assert found.shares == pytest.approx(spec.profile.shares)
    model.save(tmp_path / "again")
    again, stored = (json.loads(file.read_bytes()) for file in (tmp_path / "again", path))
    assert (again["profile"], again["format_version"]) == (stored["profile"], 2)


@pytest.mark.filterwarnings("ignore:.*version_3.csv")  # its cells are odd on purpose
@pytest.mark.parametrize("task", ["classes", "number"])
def test_a_version_3_file_predicts_what_it_always_did(task, tmp_path):
    model, rows = (
        load_model(path := MODEL.with_stem(f"version_3_{task}")),
        ROWS.with_stem("version_3"),
    )
    predict = (
        model.predict if task == "number" else lambda *a, **k: model.predict_proba(*a, **k)[:, 1]
    )
    expected = table_for(model, rows).columns[task].astype(float)
    assert predict(rows, accept=model.table_spec.encoder.names) == pytest.approx(expected, abs=1e-6)
    assert {"age with ward", "seen (hour)", "note"} <= set(explain(model).effects)
    assert model.figures.scores[-1].group == "west"
    model.save(tmp_path / "again")
    again, stored = (json.loads(file.read_bytes()) for file in (tmp_path / "again", path))
    assert again | {"dpshift_version": None} == stored | {"dpshift_version": None}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda record: record["terms"][0]["knots"].reverse(), "out of order"),
        (lambda record: record["terms"].pop(0), "terms do not match"),
        (lambda record: record["terms"][-1]["levels"][0].pop(), "levels do not match"),
        (lambda record: record["terms"][0].update(buckets=0), "buckets"),
        (lambda record: record["shares"].pop(), "shares"),
        (lambda record: record["held_out_ledger"][0].update(mu=9), "exceed"),
        (lambda record: record.update(threshold_delta=9e-6), "exceed"),
        (lambda record: record["figures"]["scores"][0].update(low="x"), "damaged"),
    ],
)
def test_a_damaged_additive_model_is_refused(damage, message, tmp_path):
    damage(record := json.loads(MODEL.with_stem("version_3_classes").read_bytes()))
    (tmp_path / "model").write_text(json.dumps(record))
    with pytest.raises(DpshiftError, match=message):
        load_model(tmp_path / "model")


def test_the_training_file_s_decimal_mark_holds_for_files_like_it(tmp_path):
    training, path = Dialect(delimiter=";", decimal="comma"), tmp_path / "t.csv"
    for delimiter, decimal in ((";", "comma"), (",", None)):
        path.write_text(f"a{delimiter}b\n1.500{delimiter}x")
        assert read_like(path, ["a"], Dialect(), training).dialect.decimal == decimal


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x04pickle", "not a dpshift model"),
        (b'{"format_version": 1}', "not a dpshift model"),
        (MODEL.read_bytes()[:-200], "damaged.*cut short"),
        ({"format_version": 4}, "version 4; upgrade"),
        ({"cell_rules": 2, "profile": {"stddev": 0.1, "shares": [[0]]}}, "damaged.*shares"),
        ({"format_version": "one"}, "damaged.*format_version"),
        ({"weights": [RECORD["weights"][0][1:]]}, "damaged.*weights"),
        ({"intercept": [float("nan")]}, "damaged.*intercept"),
        ({"knots": [knots[::-1] for knots in RECORD["knots"]]}, "damaged.*out of order"),
        ({"kinds": ["auto"]}, "damaged.*kinds"),
        ({"target": {}}, "damaged.*no field 'classes'"),
        ({"guarantee": RECORD["guarantee"] | {"epsilon": 0.1}}, "damaged.*exceed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_trusted_is_refused(content, message, tmp_path):
    raw = content if isinstance(content, bytes) else json.dumps(RECORD | content).encode()
    (tmp_path / "model").write_bytes(raw)
    with pytest.raises(DpshiftError, match=message):
        load_model(tmp_path / "model")


def test_a_seeded_model_states_no_epsilon_however_often_it_is_saved(tmp_path):
    (path := tmp_path / "model").write_text(json.dumps(RECORD | {"seeded": True}))
    load_model(path).save(path)
    assert json.loads(path.read_text())["guarantee"]["epsilon"] is None
    assert load_model(path).guarantee.epsilon == math.inf
    assert "seed" in load_model(path).statement


def test_a_table_model_refuses_what_is_meant_for_a_network(tmp_path):
    model = load_model(MODEL)
    with pytest.raises(DpshiftError, match="give it the path of a CSV"):
        model.predict([[1, 2, 3]])
    with pytest.raises(DpshiftError, match="needs no Flax model"):
        load_model(MODEL, model=object())
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(DpshiftError, match="not a table model"):
        model.save(notes)
    assert notes.read_text() == "mine"


def test_predicting_with_a_table_model_does_not_import_flax():
    program = "import sys, dpshift; dpshift.load_model(sys.argv[1]).predict(sys.argv[2])"
    program += "; assert 'flax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, MODEL, ROWS], check=True)

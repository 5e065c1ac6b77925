import json
import math
from pathlib import Path

import pytest

from dpshift.checks import DpshiftError
from dpshift.data.readers.delimited import Dialect
from dpshift.privacy.units import Units
from dpshift.release import table_model
from dpshift.release.tables.profile import Profile
from dpshift.release.tables.spec import checked_columns, read_like

# Made-up weights, and the probabilities that format version 1 gives for them. Never regenerate
# these: if the test fails, the change breaks users' model files and needs a new version.
MODEL, ROWS = (Path(__file__).parent / f"version_1.{suffix}" for suffix in ("json", "csv"))
RECORD = json.loads(MODEL.read_bytes())


def test_a_version_1_file_predicts_what_it_always_did(tmp_path):
    model = table_model.load(MODEL)
    table = read_like(ROWS, model.featurizer.names, Dialect(), model.dialect)
    predicted, probabilities = model.predict(model.featurizer.parse(table))
    expected = table.columns["expected"].astype(float)
    assert probabilities[:, 1] == pytest.approx(expected, abs=1e-6)
    assert predicted.tolist() == (expected > 1 / (1 + math.e)).tolist()  # the cut is -1
    table_model.save(tmp_path / "again", model)
    again = json.loads((tmp_path / "again").read_bytes())
    assert "number of units is public" in again.pop("neighbours")  # for readers; never loaded
    assert again | {"dpshift_version": None} == RECORD | {"dpshift_version": None}


def test_version_1_keeps_its_rules_for_cells(tmp_path):
    model = table_model.load(MODEL)
    (tmp_path / "t.csv").write_text("any,code,note\n12 kg,x,x\n8/14/13,x,x\n$-5,x,x")
    table = read_like(tmp_path / "t.csv", model.featurizer.names, Dialect(), model.dialect)
    with pytest.warns(UserWarning, match="words in place of numbers"):
        columns = checked_columns(table, model.featurizer, model.profile)
    assert all(map(math.isnan, columns[0].numbers))


def test_a_file_in_unicode_does_not_inherit_the_training_file_s_encoding(tmp_path):
    for encoding in ("cp1251", "utf-8", "utf-16"):
        (tmp_path / "t.csv").write_text("a\n" + "нет", encoding=encoding)
        table = read_like(tmp_path / "t.csv", ["a"], Dialect(), Dialect(encoding="cp1251"))
        assert table.columns["a"].tolist() == ["нет"]


@pytest.mark.filterwarnings("error")
def test_a_version_2_file_predicts_and_notices_what_it_always_did(tmp_path):
    model = table_model.load(path := MODEL.with_stem("version_2"))
    table = read_like(ROWS.with_stem("version_2"), model.featurizer.names, Dialect(), model.dialect)
    columns = checked_columns(table, model.featurizer, model.profile)
    expected = table.columns["expected"].astype(float)
    assert model.predict(columns)[1][:, 1] == pytest.approx(expected, abs=1e-6)
    # The stored profile is that of these very rows.
    found = Profile.exact(model.featurizer, columns, Units(len(expected)))
    assert found.shares == pytest.approx(model.profile.shares)
    table_model.save(tmp_path / "again", model)
    again, stored = (json.loads(file.read_bytes()) for file in (tmp_path / "again", path))
    assert (again["profile"], again["format_version"]) == (stored["profile"], 2)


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
        ({"format_version": 3}, "version 3; upgrade"),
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
        table_model.load(tmp_path / "model")

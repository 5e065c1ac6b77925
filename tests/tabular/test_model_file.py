import json
import math
from pathlib import Path

import pytest

from dpshift.checks import DpshiftError
from dpshift.data.delimited import Dialect
from dpshift.tabular import model_file
from dpshift.tabular.model import read_like

# Made-up weights, and the probabilities that format version 1 gives for them. Never regenerate
# these: if the test fails, the change breaks users' model files and needs a new version.
MODEL, ROWS = (Path(__file__).parent / f"version_1.{suffix}" for suffix in ("json", "csv"))
RECORD = json.loads(MODEL.read_bytes())


def test_a_version_1_file_predicts_what_it_always_did(tmp_path):
    model = model_file.load(MODEL)
    table = read_like(ROWS, model.featurizer.names, Dialect(), model.dialect)
    predicted, probabilities = model.predict(model.featurizer.parse(table))
    expected = table.columns["expected"].astype(float)
    assert probabilities[:, 1] == pytest.approx(expected, abs=1e-6)
    assert predicted.tolist() == (expected > 1 / (1 + math.e)).tolist()  # the cut is -1
    model_file.save(tmp_path / "again", model)
    again = json.loads((tmp_path / "again").read_bytes())
    assert "number of units is public" in again.pop("neighbours")  # for readers; never loaded
    assert again | {"dpshift_version": None} == RECORD | {"dpshift_version": None}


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
        ({"format_version": 2}, "version 2; upgrade"),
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
        model_file.load(tmp_path / "model")

import csv
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import dpshift
from dpshift import DpshiftError, models
from dpshift.cli import main
from dpshift.data import cache
from dpshift.release.network_model import describe_model, rebuild_model

HERE = Path(__file__).parent
MODEL, TABLE = HERE / "version_1.npz", HERE / "version_1.csv"


@pytest.fixture
def edited(members, tmp_path):
    def edited(change=len, bias=None):
        header, weights = members(MODEL)
        change(header)
        with zipfile.ZipFile(tmp_path / "edited.npz", "w") as file:
            for name, content in ({"header.json": json.dumps(header)} | weights).items():
                if bias and "bias" in name:
                    file.writestr(name, bias, zipfile.ZIP_DEFLATED)
                else:
                    file.writestr(name, content)
        return tmp_path / "edited.npz"

    return edited


def test_a_version_1_file_predicts_as_it_did(capsys):
    expected = list(csv.DictReader(io.StringIO(TABLE.read_text(encoding="utf-8"))))
    assert main.run(["predict", str(MODEL), str(TABLE)]) == 0
    found = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [float(row["probability_yes"]) for row in found] == pytest.approx(
        [float(row["probability_yes"]) for row in expected], abs=1e-5
    )
    released = dpshift.load_model(MODEL)
    assert released.predict(TABLE).tolist() == [row["prediction"] for row in expected]
    assert released.guarantee.epsilon == pytest.approx(4, rel=0.02)
    assert released.guarantee.unit == "all rows of one patient"
    assert "not cryptographic" in released.statement  # as was true of its noise
    assert released.run_guarantee.epsilon < 3


def test_a_version_2_file_predicts_and_notices_as_it_did(tmp_path):
    released, rows = dpshift.load_model(HERE / "version_2.npz"), HERE / "version_2.csv"
    text = rows.read_text(encoding="utf-8")
    expected = [float(row["expected"]) for row in csv.DictReader(io.StringIO(text))]
    assert np.diff(released.outputs(rows)).ravel() == pytest.approx(expected, abs=1e-4)
    assert released.guarantee.epsilon == pytest.approx(4, rel=0.02)
    (tmp_path / "new.csv").write_text(text.replace(" kg", " lb"), encoding="utf-8")
    with pytest.raises(DpshiftError, match="'weight' has a new unit"):
        released.outputs(tmp_path / "new.csv")


def scale_noise(factor):
    def change(header):
        for candidate in header["candidates"]:
            candidate["plan"]["noise_multiplier"] *= factor

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h: h["guarantee"].update(epsilon=3.5), "states epsilon 3.5, but its plan gives"),
        (lambda h: h["guarantee"].update(epsilon=float("nan")), "states epsilon nan"),
        (lambda h: h.update(guarantee=h["run_guarantee"]), "states epsilon"),
        (lambda h: h["run_guarantee"].update(epsilon=1), "states epsilon 1,"),
        (lambda h: h.update(statement=["Guarantee: epsilon = 0.1 at"]), "states epsilon 0.1"),
        (scale_noise(0.9), "states epsilon"),
        (lambda h: h["guarantee"].update(delta=1e-9), "differ in delta"),
        (lambda h: h.update(selection=None), "selection does not match"),
        (lambda h: h.pop("classes"), "no field 'classes'"),
        (lambda h: h.update(classes=["a", "b", "c"], threshold=None), "classes do not match"),
        (lambda h: h["model"].update(name="os.system"), "unknown model"),
        (lambda h: h["inputs"]["table"].update(buckets=5), "columns do not match"),
        (lambda h: h.update(winner=-1), "winner must be"),
        (lambda h: h.update(candidates=h["candidates"] * 100), "candidates must be"),
        (lambda h: h["selection"].update(noisy_score="high"), "noisy_score must be"),
        (lambda h: h["candidates"][0].update(learning_rate="low"), "learning_rate must be"),
        (lambda h: h["inputs"].update(dtype="U3"), "its inputs are"),
        (lambda h: h["inputs"].update(shape=[10**5] * 2), "DPSHIFT_MAX_ROW_VALUES"),
        (lambda h: h["model"].update(name="CifarCNN"), "damaged.*needs images"),
        (lambda h: h["model"]["arguments"].update(blocks=10**9), "blocks must be"),
        (lambda h: h.update(threshold=0.2, classes=None), "threshold needs two"),
        (lambda h: h.update(format_version=5), "upgrade dpshift"),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(edited, change, message):
    with pytest.raises(DpshiftError, match=message):
        dpshift.load_model(edited(change))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_weights_must_be_finite_numbers_within_the_limits(edited, monkeypatch):
    monkeypatch.setenv("DPSHIFT_MAX_FILE_BYTES", "50000")
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**15,)}
    np.lib.format.write_array_header_1_0(petabytes := io.BytesIO(), claim)
    for bias, message in (
        (npy([np.nan, 0]), "bias is not finite numbers"),
        (npy(["a", "b"]), "bias is not finite numbers"),
        (npy(np.zeros(10_000)), "unpacks to .*DPSHIFT_MAX_FILE_BYTES"),
        (petabytes.getvalue(), "damaged"),
    ):
        with pytest.raises(DpshiftError, match=message):
            dpshift.load_model(edited(bias=bias))
    for variable in ("DPSHIFT_MAX_CONFIG_BYTES", "DPSHIFT_MAX_FILE_BYTES"):
        monkeypatch.setenv(variable, "100")
        with pytest.raises(DpshiftError, match=variable):
            dpshift.load_model(MODEL)


def test_a_slightly_different_accountant_gives_the_weaker_figure(edited, members):
    stated = members(MODEL)[0]["guarantee"]["epsilon"]
    assert dpshift.load_model(edited(scale_noise(1.01))).guarantee.epsilon == stated
    assert stated < dpshift.load_model(edited(scale_noise(0.99))).guarantee.epsilon < 1.02 * stated


def test_other_files_are_neither_opened_nor_replaced(tmp_path):
    (cut := tmp_path / "cut.npz").write_bytes(MODEL.read_bytes()[:-200])
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path, message in (
        (cut, "damaged"),
        (notes, "is not a"),
        (tmp_path / "absent", "no model file"),
    ):
        with pytest.raises(DpshiftError, match=message):
            dpshift.load_model(path)
    with pytest.raises(DpshiftError, match="not a released model"):
        dpshift.load_model(MODEL).save(notes)
    assert notes.read_text() == "mine"


def test_rows_unlike_the_training_rows_are_refused(release, data):
    released = release()
    for x, message in (
        (data[0][0], "rows of shape"),
        (data[0].astype(np.uint8), "read as pixels"),
        (data[0] * np.inf, "NaN, inf"),
    ):
        with pytest.raises(DpshiftError, match=message):
            released.predict(x)
    assert released.predict(data[0][:0]).shape == (0,)


def test_every_shipped_model_is_rebuilt_and_no_namesake():
    for model in (models.Transformer(3, width=8), *(build(3) for build in models.MODELS.values())):
        assert rebuild_model(describe_model(model), arrays=9) == model

    class GreyCNN(models.GreyCNN):
        pass

    for model in (GreyCNN(), models.Transformer(3, width=8.5)):
        assert rebuild_model(describe_model(model), arrays=9) is None


def test_many_rows_go_to_a_file_without_a_name(data, monkeypatch, tmp_path):
    monkeypatch.setenv("DPSHIFT_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_RESIDENT_BYTES", 100)
    rows = cache.temporary_rows(iter(np.split(data[0], 4)), 200)
    assert not isinstance(rows, np.ndarray)
    assert np.array_equal(rows[np.array([199, 3])], data[0][[199, 3]])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]

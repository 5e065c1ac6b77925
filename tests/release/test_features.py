"""A release on frozen features takes raw images and texts."""

import csv
import io
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dpshift
from dpshift import DpshiftError
from dpshift.cli import main
from dpshift.models import features

LABELS = np.array(["no", "yes"] * 100)
TEXTS = [f"{'AB'[n % 2]}{n}, she said" for n in range(200)]
NOISE = np.random.default_rng(0).integers(256, size=(200, 8, 1, 1), dtype=np.uint8).repeat(8, 2)
IMAGES = np.where((LABELS == "yes").reshape(-1, 1, 1, 1), NOISE, NOISE.swapaxes(1, 2))  # stripes
REST = "--classes no,yes --epsilon 8 --epochs 10 --out model.npz"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, known_keys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DPSHIFT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        found, printed = main.run(line.split()), capsys.readouterr()
        assert found == status, printed.err
        return printed.err if status else printed.out

    return run


def column(printed, name="prediction"):
    return np.array([row[name] for row in csv.DictReader(io.StringIO(printed))])


def write_table(path, **columns):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def test_a_release_on_images_loads_and_is_its_network_on_their_features(release):
    released = release((IMAGES, LABELS), features="scatternet")
    released.save("model.npz")
    loaded, layer = dpshift.load_model("model.npz"), released.variables["params"]["Dense_0"]
    wanted = (
        dpshift.pretrained_features(IMAGES, model="scatternet") @ layer["kernel"] + layer["bias"]
    )
    np.testing.assert_allclose(loaded.outputs(IMAGES), wanted, atol=1e-4)
    assert (loaded.predict(IMAGES[..., 0]) == LABELS).mean() > 0.95
    assert "Features: scatternet at size 32" in loaded.statement
    with pytest.raises(DpshiftError, match=r"rows of shape \(8, 8, 1\)"):
        loaded.predict(IMAGES[:, :4])


def test_a_search_on_an_indexed_source_computes_each_image_s_features_once(release, monkeypatch):
    counts, compute = [], features.FeatureExtractor._compute
    monkeypatch.setattr(
        features.FeatureExtractor,
        "_compute",
        lambda self, x: counts.append(len(x)) or compute(self, x),
    )
    rows = list(zip(IMAGES, LABELS, strict=True))
    with pytest.raises(DpshiftError, match="one for each"):
        release(rows, dpshift.models.LogisticRegression(3), features="scatternet")
    assert not counts
    release(rows, features="scatternet", learning_rate=[0.01, 0.1])
    assert sum(counts) == 200


def test_a_checkpoint_is_for_one_set_of_images(release):
    release((IMAGES, LABELS), features="scatternet", checkpoint="run")
    with pytest.raises(DpshiftError, match="data"):
        release((IMAGES[::-1], LABELS), features="scatternet", checkpoint="run")


def test_a_release_on_texts_predicts_from_lists_and_tables_and_caches_none(
    release, text_model, run
):
    released = release((TEXTS, LABELS), features=text_model)
    assert (released.predict(TEXTS) == LABELS).all()
    assert not list(Path("cache").rglob("*.sqlite"))
    assert "trained on is not covered" in released.statement
    released.save("model.npz")
    write_table("new.csv", id=range(200), text=TEXTS)
    chances = column(run("predict model.npz new.csv --keep id"), "probability_yes").astype(float)
    np.testing.assert_allclose(chances, released.predict_proba(TEXTS)[:, 1], atol=1e-6)
    spec = released.input_spec.features
    assert pickle.loads(pickle.dumps(spec)) == spec
    with pytest.raises(DpshiftError, match="give a list of texts") as error:
        released.predict("A private text")
    assert "private" not in str(error.value)
    with pytest.raises(DpshiftError, match="several parts"):
        released.predict({"text": TEXTS})


def test_an_encoder_s_folder_may_move_with_the_model_but_not_change(release, text_model, tmp_path):
    release((TEXTS, LABELS), features="encoder").save(path := tmp_path / "model.npz")
    assert str(tmp_path) not in dpshift.load_model(path).statement
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    with pytest.raises(DpshiftError, match="as encoder in the working folder"):
        dpshift.load_model(path).predict(TEXTS)
    shutil.move(text_model, "encoder")
    assert (dpshift.load_model(path).predict(TEXTS) == LABELS).all()
    Path("encoder/weights").write_text("2")
    with pytest.raises(DpshiftError, match="not those that this model was trained on"):
        dpshift.load_model(path).predict(TEXTS)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ({"image": IMAGES, "age": np.arange(200.0)}, {"features": "scatternet"}, "several parts"),
        ((IMAGES, IMAGES), {"features": "scatternet"}, "several parts"),
        ({"title": TEXTS, "body": TEXTS}, {"features": "encoder"}, "several parts"),
        ([None, *TEXTS[1:]], {"features": "encoder"}, "row 0 is a NoneType"),
        (IMAGES, {"features": "encoder"}, "reads texts"),
        (TEXTS, {"features": "scatternet"}, "name a text encoder"),
        (IMAGES * np.nan, {"features": "scatternet"}, "NaN"),
        (IMAGES, {"feature_size": 8}, "feature_size needs features"),
    ],
)
def test_inputs_that_have_no_such_features_are_named(release, text_model, x, options, message):
    with pytest.raises(DpshiftError, match=message):
        release((x, LABELS), **options)


def test_the_command_takes_a_folder_of_images_and_an_npz_file(run):
    for number, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        os.makedirs(f"images/{label}", exist_ok=True)
        Image.fromarray(image[..., 0]).save(f"images/{label}/{number}.png")
    run(f"train images --features scatternet --feature_size 8 --colour grey {REST}")
    assert (column(run("predict model.npz images/yes")) == "yes").mean() > 0.95
    np.savez("rows.npz", x=IMAGES[..., 0], y=LABELS)
    np.savez("test.npz", x=IMAGES[:20], y=LABELS[:20])
    printed = run(f"train rows.npz --features scatternet --test test.npz --overwrite {REST}")
    assert "Trained LogisticRegression" in printed
    assert "On 20 test rows" in printed
    assert (column(run("predict model.npz rows.npz")) == LABELS).mean() > 0.95


@pytest.mark.parametrize("telling", ["note", "ward"])
def test_the_command_encodes_a_table_s_texts_and_hashes_the_rest(run, text_model, telling):
    columns = {"note": ["the same"] * 200, "ward": ["east"] * 200, "sick": LABELS}
    columns[telling] = TEXTS if telling == "note" else ["east", "west"] * 100
    write_table("rows.csv", **columns)
    run(f"train rows.csv --label sick --text note --features encoder --buckets 16 {REST}")
    assert (column(run("predict model.npz rows.csv")) == LABELS).all()
    assert dpshift.load_model("model.npz").input_spec.shape == (8 + 3 + 16,)
    assert "clip norm 2," not in dpshift.load_model("model.npz").statement  # a plain table's


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rows.csv --label sick --features scatternet", "needs images, not a table"),
        ("rows.csv --label sick --features encoder", "needs --text"),
        ("rows.npz --features encoder", "needs a table with --text"),
        ("rows.npz --features scatternet --model grey_cnn", "leave --model out"),
        ("rows.npz --feature_size 8", "needs --features"),
        ("encoder --features scatternet --image_size 8", "--feature_size"),
    ],
)
def test_flags_that_do_not_suit_the_features_are_named(run, text_model, words, message):
    write_table("rows.csv", note=TEXTS, sick=LABELS)
    np.savez("rows.npz", x=IMAGES, y=LABELS)
    assert message in run(f"train {words} {REST}", status=2)

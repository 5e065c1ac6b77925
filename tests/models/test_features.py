import contextlib
import json
import shutil
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from dpshift import DpshiftError, pretrained_features, run_study
from dpshift.models import features, pretrained_resnet
from dpshift.models.feature_cache import FeatureCache
from dpshift.models.pretrained.hub import ModelFiles

IMAGES = np.random.default_rng(0).integers(256, size=(6, 9, 9, 3), dtype=np.uint8)


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A ResNet of one block, with random weights in timm's layout."""
    monkeypatch.setenv("DPSHIFT_CACHE", str(tmp_path / "cache"))
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in {
        "conv1": (24, 3, 7, 7),
        "layer1.0.conv1": (4, 24, 3, 3),
        "layer1.0.conv2": (24, 4, 3, 3),
    }.items():
        tensors[f"{name}.weight"] = rng.normal(0, 0.1, shape).astype(np.float32)
        for part in ("weight", "bias", "running_mean", "running_var"):
            tensors[f"{name.replace('conv', 'bn')}.{part}"] = rng.uniform(0.5, 1, shape[0]).astype(
                np.float32
            )
    save_file(tensors, tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.2] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


@pytest.fixture
def computed(monkeypatch):
    """The images that went through the network, call by call."""
    batches, compute = [], features.FeatureExtractor._compute

    def recording(self, images):
        batches.append(images)
        return compute(self, images)

    monkeypatch.setattr(features.FeatureExtractor, "_compute", recording)
    return batches


def test_no_image_goes_through_one_model_twice(model, computed):
    some = pretrained_features(IMAGES[[4, 1]], model=model, size=32)
    everything = pretrained_features(IMAGES, model=model, size=32)
    np.testing.assert_array_equal(everything[[4, 1]], some)
    assert not np.allclose(pretrained_features(IMAGES, model=model, size=40), everything)
    assert list(map(len, computed)) == [2, 4, 6]


def test_other_channels_are_grey_images_side_by_side(model):
    two = pretrained_features(IMAGES[..., :2], model=model, size=32)
    each = [pretrained_features(IMAGES[..., [c] * 3], model=model, size=32) for c in (0, 1)]
    np.testing.assert_allclose(two, np.hstack(each), atol=1e-5)


def test_a_study_shifts_images_before_their_features_are_taken(model, quick, computed):
    settings = quick | {"features": {"model": model, "size": 32}, "methods": "erm", "sl": {}}
    shift = {"corruptions": "contrast", "severities": 5}
    results = run_study(
        settings | {"study": "covariate", "shift": shift, "data.test_examples": 100}
    )
    assert sum(map(len, computed)) == 200 + 2 * 100
    clean, shifted = computed[-2:]
    assert shifted.std(axis=(1, 2, 3)) == pytest.approx(0.15 * clean.std(axis=(1, 2, 3)), abs=1)
    assert results.record["model"] == "logistic on features"


def test_the_outlier_experiment_takes_features(model):
    margin = {"experiment": "outliers", "outliers": {"pairs": "0-1", "shares": 0}}
    table = run_study(
        {"study": "margin", "margin": margin, "seeds": 0, "features": {"model": model, "size": 32}}
    ).table
    assert set(table.value[table.metric == "features"]) == {24 + 1}


def test_bad_models_are_named(model, tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DpshiftError, match=r"model\.safetensors is damaged"):
        pretrained_features(IMAGES, model=model)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(DpshiftError, match=r"dpshift\[pretrained\]"):
        pretrained_features(IMAGES, model=model)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18d"}')
    with pytest.raises(DpshiftError, match="not a plain ResNet"):
        pretrained_features(IMAGES, model=model)


def test_the_real_resnet_gives_timm_s_features():
    try:
        pretrained_resnet.load_weights(ModelFiles.of(features.DEFAULT_MODEL))
    except DpshiftError as error:
        if "cannot get" not in str(error):
            raise
        pytest.skip("needs Hugging Face, or a cached copy of the model")
    squares = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    pooled = pretrained_features(squares.repeat(8, 1).repeat(8, 2), size=64)
    # From timm 1.0.32 on PyTorch 2.13.
    assert pooled.argmax(axis=1).tolist() == [292, 292]
    np.testing.assert_allclose(pooled.sum(axis=1), [16.451, 16.3], rtol=1e-4)


def means(images):
    return images.mean(axis=(1, 2))


def never(images):
    pytest.fail("they were computed again")


def test_the_store_takes_no_lock_changes_no_file_and_outlives_a_damaged_one(tmp_path):
    one, other = (
        FeatureCache(tmp_path, "model-32"),
        FeatureCache(tmp_path, "model-32"),
    )
    one.get_or_compute(IMAGES[:2], means)
    (first,) = tmp_path.iterdir()
    before = first.read_bytes()
    with contextlib.closing(sqlite3.connect(first)) as stuck:
        stuck.execute("BEGIN EXCLUSIVE")
        other.get_or_compute(IMAGES[:2], never)
        other.get_or_compute(IMAGES, means)
    np.testing.assert_allclose(one.get_or_compute(IMAGES, never), means(IMAGES), rtol=1e-6)
    assert first.read_bytes() == before
    first.write_bytes(before[:100])
    found = FeatureCache(tmp_path, "model-32").get_or_compute(IMAGES, means)
    np.testing.assert_allclose(found, means(IMAGES), rtol=1e-6)


def test_a_store_of_one_file_is_still_read(tmp_path):
    shutil.copy(Path(__file__).with_name("version_1.sqlite"), tmp_path / "model-32.sqlite")
    images = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    assert (FeatureCache(tmp_path, "model-32").get_or_compute(images, never) == means(images)).all()


def test_the_whole_image_counts_where_timm_would_cut_its_edge_off(model):
    images = np.zeros((2, 200, 200, 3), np.uint8)
    images[1, 0] = 255
    plain, edged = pretrained_features(images, model=model, size=200)
    assert np.abs(plain - edged).max() > 1e-3


def test_other_weights_under_the_same_name_get_no_stale_results(model, tmp_path):
    settings = {"study": "label", "features": {"model": model, "size": 32}, "methods": "erm"}
    settings |= {"seeds": 0, "data": {"train_examples": 200, "test_examples": 100}}
    run_study(settings | {"train.epochs": 1}, tmp_path / "out")
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file(tensors | {"conv1.weight": -tensors["conv1.weight"]}, path)
    with pytest.raises(DpshiftError, match="differs in the features' weights"):
        run_study(settings | {"train.epochs": 1}, tmp_path / "out")

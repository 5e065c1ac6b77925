import json
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sklearn.datasets import load_sample_image

from dpshift import DpshiftError, features, pretrained_features, run_study
from dpshift.features import weights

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
    """How many images went through the network, call by call."""
    counts, compute = [], features.Extractor._compute

    def counting(self, images):
        counts.append(len(images))
        return compute(self, images)

    monkeypatch.setattr(features.Extractor, "_compute", counting)
    return counts


def test_no_image_goes_through_one_model_twice(model, computed):
    some = pretrained_features(IMAGES[[4, 1]], model=model, size=32)
    everything = pretrained_features(IMAGES, model=model, size=32)
    np.testing.assert_array_equal(everything[[4, 1]], some)
    assert not np.allclose(pretrained_features(IMAGES, model=model, size=40), everything)
    assert computed == [2, 4, 6]


def test_other_channels_are_grey_images_side_by_side(model):
    two = pretrained_features(IMAGES[..., :2], model=model, size=32)
    each = [pretrained_features(IMAGES[..., [c] * 3], model=model, size=32) for c in (0, 1)]
    np.testing.assert_allclose(two, np.hstack(each), atol=1e-5)


def test_a_study_shifts_images_before_their_features_are_taken(model, quick, computed):
    settings = quick | {"features": {"model": model, "size": 32}, "methods": "erm", "seeds": (0, 1)}
    shift = {"corruptions": "contrast", "severities": 5}
    results = run_study(
        settings | {"study": "covariate", "shift": shift, "data.test_examples": 100}
    )
    assert sum(computed) == 200 + 2 * 100
    clean, shifted = results.selected.query("split == 'test'").groupby("severity").value.mean()
    assert clean > shifted + 0.1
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
    with pytest.raises(DpshiftError, match=r"dpshift\[features\]"):
        pretrained_features(IMAGES, model=model)
    (tmp_path / "config.json").write_text('{"architecture": "resnet18d"}')
    with pytest.raises(DpshiftError, match="not a plain ResNet"):
        pretrained_features(IMAGES, model=model)


def test_the_real_resnet_s_own_head_recognises_a_flower():
    try:
        tensors = load_file(weights._file(features.DEFAULT_MODEL, "model.safetensors"))
    except DpshiftError:
        pytest.skip("needs Hugging Face, or a cached copy of the model")
    (pooled,) = pretrained_features(load_sample_image("flower.jpg")[None, :, 106:533])
    logits = tensors["fc.weight"] @ pooled + tensors["fc.bias"]
    assert 985 in np.argsort(logits)[-3:]  # ImageNet's daisy

"""ScatterNet's features, their private normalisation, and studies on them."""

import collections
import math
import runpy

import jax
import numpy as np
import pytest

import dpshift
from dpshift import DpshiftError, pretrained_features, run_study
from dpshift.models import features, scatternet
from dpshift.privacy import noise
from dpshift.privacy.accounting import gaussian_epsilon
from dpshift.privacy.units import Units
from dpshift.studies import config, inputs
from dpshift.studies.shift import adaptive_margin, grid

IMAGES = np.random.default_rng(0).integers(256, size=(6, 8, 8, 1), dtype=np.uint8)
STUDY = {"study": "label", "seeds": 0, "data.train_examples": 200, "features.model": "scatternet"}
PRIVATE = STUDY | {"features.normalization": "private"}


def scattered(images, **options):
    return pretrained_features(images, model="scatternet", **options)


def test_the_transform_is_kymatio_s():
    found = scatternet.scatter(np.random.default_rng(0).random((2, 13, 18, 2)).astype("f4"))
    # From Kymatio 0.3.0's Scattering2D(J=2).
    some = {0: 0.490564, 1: 0.069705, 6: 0.056705, 9: 0.0386, 15: 0.029172, 17: 0.008586}
    some |= {30: 0.003701, 80: 0.008472, 81: 0.547489, 161: 0.005004}
    assert found.shape == (2, 3, 4, 162)
    np.testing.assert_allclose(found[1, 2, 1, np.array([*some])], [*some.values()], rtol=3e-4)
    assert found.sum() == pytest.approx(75.212, rel=1e-4)


def test_an_image_is_normalised_by_itself_alone():
    found, others = scattered(IMAGES), np.concatenate([IMAGES[:1], 0 * IMAGES[1:]])
    np.testing.assert_array_equal(scattered(others)[0], found[0])
    assert np.isfinite(scattered(others)).all()
    groups = found.reshape(6, 4, 27, 3)
    np.testing.assert_allclose(groups.mean(axis=(1, 3)), 0, atol=1e-4)
    np.testing.assert_allclose(groups[:, :, 0].std(axis=(1, 2)), 1, atol=1e-2)


def test_grey_images_need_no_channel_and_large_ones_shrink():
    np.testing.assert_array_equal(scattered(IMAGES[..., 0]), scattered(IMAGES))
    assert scattered(IMAGES.repeat(2, axis=2), size=8).shape == (6, 4 * 81)
    assert scattered(IMAGES[:0]).shape == (0, 4 * 81)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (IMAGES.transpose(0, 3, 1, 2), "height, width, channels"),
        (IMAGES[0], "height, width, channels"),
        (IMAGES.astype(int), "uint8 or floats"),
        (["a text"], "name a text encoder"),
        ([IMAGES[0], IMAGES[0, :4]], "differ in shape"),
        (IMAGES * np.nan, "NaN"),
        ({"image": IMAGES, "age": np.arange(6)}, "several parts"),
        ((IMAGES, IMAGES), "several parts"),
        (collections.UserList({"image": x, "age": 1} for x in IMAGES), "several parts"),
    ],
)
def test_what_is_no_batch_of_images_is_named(x, message):
    with pytest.raises(DpshiftError, match=message):
        scattered(x)


def test_a_source_of_images_gives_the_features_of_their_array():
    np.testing.assert_array_equal(scattered(collections.UserList(IMAGES)), scattered(IMAGES))


def test_a_misspelt_name_is_not_looked_for_elsewhere():
    with pytest.raises(DpshiftError, match="did you mean scatternet"):
        pretrained_features(IMAGES, model="ScatterNet")


@pytest.mark.parametrize("resident", [0, 2**30])
def test_shared_rows_are_computed_once_in_memory_or_in_a_file(resident, monkeypatch):
    monkeypatch.setattr(features, "_RESIDENT_BYTES", resident)
    monkeypatch.setattr(features, "_COPIED_BYTES", resident)
    monkeypatch.setattr(features.cache, "_RESIDENT_BYTES", resident)
    extractor, finished = features.FeatureExtractor("scatternet"), []
    shared = features.SharedRows.of(
        extractor.features_of(IMAGES), lambda x: finished.append(x) or x
    )
    some = shared.subset(np.array([4, 1]))
    assert not finished
    np.testing.assert_array_equal(some[:], scattered(IMAGES)[[4, 1]])
    np.testing.assert_array_equal(shared[:], scattered(IMAGES))
    assert [isinstance(x, np.ndarray) for x in finished] == [some.is_kept] == [bool(resident)]


def moment_sums(rows, units):
    """The exact sums to which noise is added, each with its mu."""
    sums = []

    def listener(draw, key, total, mu):
        sums.append((total, mu))
        return total

    with noise.releases_through(listener):
        scatternet.private_moments(jax.random.key(0), rows, 81, units, 0.5)
    return sums


@pytest.mark.parametrize("value", [1e15, -3.0, np.nan])
def test_one_person_moves_the_moments_by_at_most_what_is_accounted(value):
    rows, persons = np.full((9, 4 * 81), 0.002, np.float32), np.array([0, 1, 2, *[3] * 6])
    rows[3:] = value
    with_them = moment_sums(rows, Units(4, persons))
    without = moment_sums(rows[:3], Units(4, persons[:3]))
    moves = [np.linalg.norm(a - b) for (a, _), (b, _) in zip(with_them, without, strict=True)]
    assert moves == pytest.approx([0, 0] if np.isnan(value) else [1, 1])
    assert math.hypot(*(mu for _, mu in with_them)) == pytest.approx(0.5)


@pytest.mark.parametrize(("sigma", "is_exact"), [(1e-3, True), (8, False)])
def test_every_split_is_standardised_by_the_training_rows_noisy_moments(sigma, is_exact):
    digits = dpshift.load_dataset("digits")
    digits = digits.changed(lambda split: split.with_inputs(split.x // 4))  # within the bounds
    dataset = dpshift.Dataset("", digits.train, digits.train.take(np.arange(5)), digits.class_names)
    settings = config.resolve(PRIVATE | {"features.noise_multiplier": sigma})
    found = inputs.PretrainedInputs.of(settings).dataset(dataset)
    np.testing.assert_allclose(found.test.x[:], found.train.x[:5], atol=1e-4)
    maps = found.train.x[:].reshape(-1, 81) / np.repeat([2, 1, 1 / 3], [1, 16, 64])
    assert np.allclose([maps.mean(axis=0), maps.std(axis=0) - 1], 0, atol=0.02) == is_exact


def test_training_sets_that_do_not_fit_in_memory_together_get_the_same_features(monkeypatch):
    monkeypatch.setattr(features, "_RESIDENT_BYTES", scattered(IMAGES).nbytes)
    monkeypatch.setattr(features.cache, "_RESIDENT_BYTES", 0)
    split = dpshift.Split(IMAGES, np.arange(6) % 2)
    dataset = dpshift.Dataset("", split, split.take(np.arange(2)), ("a", "b"))
    of_study = inputs.PretrainedInputs.of(config.resolve(PRIVATE))
    first, second = of_study.dataset(dataset), of_study.dataset(dataset)
    assert (first.train.x.is_kept, second.train.x.is_kept) == (True, False)
    for _ in range(2):  # standardising in place must not add up
        np.testing.assert_array_equal(second.test.x[:], first.train.x[:2])
        np.testing.assert_array_equal(second.train.x[:], first.train.x[:])


@pytest.mark.parametrize("pixels", [IMAGES.astype("f4"), IMAGES / 128 - 1])
def test_private_moments_refuse_pixels_on_another_scale(pixels):
    def features_of(x):
        split = dpshift.Split(x, np.arange(6) % 2)
        dataset = dpshift.Dataset("", split, split, ("a", "b"))
        return inputs.PretrainedInputs.of(config.resolve(PRIVATE)).dataset(dataset).train.x[:]

    np.testing.assert_allclose(features_of(IMAGES / 255), features_of(IMAGES), atol=1e-5)
    with pytest.raises(DpshiftError, match=r"float pixels in \[0, 1\]"):
        features_of(pixels)


def test_every_epsilon_of_a_study_covers_the_moments(monkeypatch):
    budgets, fit = [], adaptive_margin.fit_linear

    def recording(*arguments, mu, **options):
        budgets.append(mu)
        return fit(*arguments, mu=mu, **options)

    monkeypatch.setattr(adaptive_margin, "fit_linear", recording)
    settings = {"methods": "sl,adaptive_margin", "adaptive_margin.epsilons": 2, "train.epochs": 4}
    settings |= {"sl": {"batch_size": 180, "learning_rate": 0.1, "noise_multipliers": 5}}
    table, spent = run_study(PRIVATE | settings).table, math.sqrt(2) / 8
    stated = table.epsilon[table.method == "sl"].unique()
    assert stated == pytest.approx([gaussian_epsilon(math.hypot(2 / 5, spent), 1e-5)], rel=1e-3)
    assert [gaussian_epsilon(math.hypot(mu, spent), 1e-5) for mu in budgets] == pytest.approx([2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features.model": ""}, "is for a shift study with features.model=scatternet"),
        ({"tuning": "private"}, "tuning=free"),
        ({"study": "margin"}, "is for a shift study"),
        ({"sl.epsilons": 0.5}, "leaves too little"),
        ({"methods": "adaptive_margin", "adaptive_margin.epsilons": 0.5}, "spends all"),
    ],
)
def test_moments_that_nothing_would_pay_for_are_refused(settings, message):
    with pytest.raises(DpshiftError, match=message):
        run_study(PRIVATE | settings)


def test_a_study_scatters_the_corrupted_images():
    settings = {"study": "covariate", "methods": "erm", "erm.learning_rate": 0.03}
    settings |= {"shift": {"corruptions": "impulse_noise", "severities": 5}, "train.checkpoints": 0}
    table = run_study(STUDY | settings).table
    clean, shifted = table.value[(table.split == "test") & (table.metric == "accuracy")]
    assert clean > 0.85
    assert 0.2 < shifted < clean - 0.05


def test_a_study_names_inputs_of_several_parts():
    x, y = {"image": IMAGES.repeat(50, 0), "age": np.arange(300.0)}, np.arange(300) % 2
    dataset = dpshift.Dataset("parts", dpshift.Split(x, y), dpshift.Split(x, y), ("a", "b"))
    with pytest.raises(DpshiftError, match="several parts"):
        run_study(STUDY, dataset=dataset)


@pytest.mark.parametrize(("name", "rows"), [("fashion_mnist", 60_000), ("cifar10", 50_000)])
def test_the_presets_stay_within_the_published_epsilon(name, rows, request):
    path = request.config.rootpath / "configs" / f"{name}_scatternet.py"
    preset = config.resolve({"study": "label", **runpy.run_path(str(path))["get_config"]()})
    (point,) = grid.points(preset, "sl", rows, ())
    assert point.plan.guarantee().epsilon <= 3
    assert bool(point.plan.spent_mu) == (name == "cifar10")

import colorsys
import io
import runpy
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats
from sklearn.datasets import load_sample_image

import dpshift
from dpshift import DpshiftError
from dpshift.data.benchmarks import cifar10_c
from dpshift.shifts.corruptions import CORRUPTIONS, draws, ops
from dpshift.shifts.corruptions.ops import to_bytes

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(256, size=(6, 12, 10, 3), dtype=np.uint8)
GREY = np.full((50, 32, 32, 1), 128, np.uint8)
PHOTO = load_sample_image("china.jpg")[100:370:10, 100:480:10]
REFERENCE = runpy.run_path(
    str(Path(__file__).parents[2] / "experiments/benchmarks/per_image_corruptions.py")
)


def corrupt(images, name, severity):
    return np.array(dpshift.corrupt(KEY, images, name, severity), float)


@pytest.mark.parametrize(
    "name",
    ["gaussian_noise", "impulse_noise", "speckle_noise", "gaussian_blur", "contrast", "brightness"],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_damage_grows_with_severity_under_jit_and_vmap(name, channels):
    images = IMAGES[..., :channels]
    each = jax.jit(jax.vmap(lambda s: dpshift.corrupt(KEY, images, name, s)))(np.arange(1, 6))
    assert (each.dtype, each.shape[1:]) == (np.uint8, images.shape)
    damage = np.abs(np.array(each, float) - images).mean(axis=(1, 2, 3, 4))
    assert np.all(np.diff(damage, prepend=0) > 0)
    np.testing.assert_allclose(each[2], corrupt(images, name, 3), atol=1)


@pytest.mark.parametrize(("severity", "stddev"), [(1, 0.4), (3, 0.7), (5, 1.0)])
def test_blur_equals_scipy_s(severity, stddev):
    expected = ndimage.gaussian_filter(IMAGES / 1.0, (0, stddev, stddev, 0), mode="nearest")
    assert np.mean(corrupt(IMAGES, "gaussian_blur", severity) == np.floor(expected)) > 0.99


def test_brightness_lifts_the_hsv_value():
    pixels = np.vstack([IMAGES[0, 0], [[0, 0, 0], [255, 10, 0]]]).astype(np.uint8)
    hsv = [colorsys.rgb_to_hsv(*pixel / 255) for pixel in pixels]
    expected = [colorsys.hsv_to_rgb(h, s, min(v + 0.3, 1)) for h, s, v in hsv]
    lifted = corrupt(pixels[None, None], "brightness", 5)[0, 0]
    np.testing.assert_allclose(lifted + 0.5, 255 * np.array(expected), atol=0.51)


def test_contrast_and_noise_have_their_published_sizes():
    spread = corrupt(IMAGES, "contrast", 2).std(axis=(1, 2)) / IMAGES.std(axis=(1, 2))
    np.testing.assert_allclose(spread, 0.5, atol=0.01)
    assert corrupt(GREY, "gaussian_noise", 5).std() == pytest.approx(0.1 * 255, rel=0.02)
    assert corrupt(GREY, "speckle_noise", 5).std() == pytest.approx(0.2 * 128, rel=0.02)
    values, counts = np.unique(corrupt(GREY, "impulse_noise", 5), return_counts=True)
    assert values.tolist() == [0, 128, 255]
    np.testing.assert_allclose(counts / GREY.size, [0.035, 0.93, 0.035], atol=0.004)


@pytest.mark.parametrize(
    ("images", "name", "severity", "message"),
    [
        (IMAGES, "contrast", 0, "from 1 to 5"),
        (IMAGES, "contrast", 6, "from 1 to 5"),
        (IMAGES, "rain", 1, "choose from gaussian_noise"),
        (IMAGES / 255, "contrast", 1, "uint8"),
        (IMAGES[0], "contrast", 1, "height, width"),
    ],
)
def test_bad_corruptions_are_refused(images, name, severity, message):
    with pytest.raises(DpshiftError, match=message):
        corrupt(images, name, severity)


def test_the_generated_and_the_released_corruptions_have_the_same_19_names():
    assert tuple(CORRUPTIONS) == cifar10_c.NAMES
    assert len(CORRUPTIONS) == 19


@pytest.mark.parametrize(
    "name", sorted(set(CORRUPTIONS) - {"frost", "shot_noise", "jpeg_compression"})
)
def test_given_the_same_draws_it_equals_the_per_image_definition(name, monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(draws, "normal", lambda _, shape: jnp.array(rng.normal(size=shape)))
    monkeypatch.setattr(
        draws, "uniform", lambda _, shape, a, b, use=0: jnp.array(rng.uniform(a, b, shape))
    )
    monkeypatch.setattr(draws, "integers", lambda _, shape, n: jnp.array(rng.integers(0, n, shape)))
    # The draws are taken while tracing, so every level gets the same ones.
    apply = jax.jit(lambda x, level: to_bytes(CORRUPTIONS[name](KEY, x / 255, level)))
    for level in range(5):
        expected = REFERENCE["corrupt"](np.random.default_rng(0), PHOTO, name, level + 1)
        error = np.abs(apply(PHOTO[None].astype(np.float32), level)[0] - expected)
        assert error.max() <= 1
        assert error.mean() < 0.05


def has_imagemagick():
    """Other programs are called `convert` too."""
    if not shutil.which("convert"):
        return False
    answer = subprocess.run(["convert", "-version"], capture_output=True, check=False)
    return answer.stdout.startswith(b"Version: ImageMagick")


@pytest.mark.skipif(not has_imagemagick(), reason="needs ImageMagick to compare with")
@pytest.mark.parametrize(("radius", "stddev"), [(6, 1), (6, 2), (9, 2.5), (8, 3), (14, 12)])
def test_streaks_are_imagemagick_s(radius, stddev, tmp_path):
    Image.fromarray(PHOTO).save(path := tmp_path / "clean.png")
    for degrees in np.random.default_rng(radius).uniform(-135, 45, 4).round(2):
        command = ["convert", path, "-motion-blur", f"{radius}x{stddev}{degrees:+}", "ppm:-"]
        blurred = Image.open(io.BytesIO(subprocess.check_output(command)))
        ours = ops.smear(jnp.array(PHOTO[None] / 255), jnp.array([degrees]), radius, stddev, 28)
        assert np.abs(to_bytes(ours)[0] - np.asarray(blurred)).max() <= 1


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_jpeg_is_pillow_s_but_for_round_off(mode):
    image = Image.fromarray(load_sample_image("china.jpg")[:427:4, :640:4]).convert(mode)
    clean = np.atleast_3d(image)
    for severity, quality in enumerate((80, 65, 58, 50, 40), start=1):
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        expected = np.atleast_3d(Image.open(file)).astype(float)
        error = np.abs(corrupt(clean[None], "jpeg_compression", severity)[0] - expected).mean()
        assert error < 0.05 * np.abs(clean - expected).mean()


@pytest.mark.parametrize(("severity", "photons"), [(1, 500), (3, 100), (5, 50)])
@pytest.mark.parametrize("value", [0, 9, 128, 250])
def test_shot_noise_is_a_truncated_poisson_draw(severity, photons, value):
    counts = np.arange(2 * photons)
    mass = stats.poisson.pmf(counts, photons * value / 255)
    expected = np.bincount(np.minimum(counts * 255 // photons, 255), mass, 256).cumsum()
    noisy = corrupt(np.full_like(GREY, value), "shot_noise", severity).astype(int)
    found = np.bincount(noisy.ravel(), minlength=256).cumsum() / noisy.size
    assert np.abs(found - expected).max() < 2 / np.sqrt(noisy.size)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_other_channels_are_grey_images_and_each_image_is_on_its_own(name):
    images = np.tile(PHOTO[None, :9, :13, :1], (16, 1, 1, 2))
    first = corrupt(images, name, 5)
    assert first.shape == images.shape
    assert np.abs(first - images).mean() > 0.2
    is_random = len(np.unique(first, axis=0)) > 4
    fixed = ("gaussian_blur", "defocus_blur", "zoom_blur", "brightness", "contrast", "saturate")
    assert is_random != (name in (*fixed, "pixelate", "jpeg_compression"))
    images[1:] = 255 - images[1:]
    np.testing.assert_array_equal(corrupt(images, name, 5)[0], first[0])


def test_draws_are_independent_between_places_keys_and_uses():
    n = 100_000
    first = np.array(draws.normal(KEY, (n + 3072,)))
    assert stats.kstest(first, "norm").pvalue > 0.01
    others = [first[lag : n + lag] for lag in (0, 1, 3, 96, 3072)]
    others += [draws.normal(jax.random.key(1), (n,)), draws.uniform(KEY, (n,), 0, 1, use=1)]
    for values in (np.array(others), np.square(others)):
        assert np.abs(np.corrcoef(values) - np.eye(len(others))).max() < 4.5 / np.sqrt(n)

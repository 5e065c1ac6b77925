import colorsys

import jax
import numpy as np
import pytest
from scipy import ndimage

import dpshift
from dpshift import DpshiftError, Split
from dpshift.shifts import imbalance, spurious
from dpshift.shifts.corruptions import CORRUPTIONS

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).integers(256, size=(6, 12, 10, 3), dtype=np.uint8)
GREY = np.full((50, 32, 32, 1), 128, np.uint8)


def corrupt(images, name, severity):
    return np.array(dpshift.corrupt(KEY, images, name, severity), float)


@pytest.mark.parametrize("name", CORRUPTIONS)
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


def test_imbalance_keeps_a_tenth_to_all_and_is_ranked_by_total_variation():
    labels, distances = np.arange(1000) % 10, []
    for draws in imbalance.imbalances_by_severity(np.random.default_rng(0), labels, 4).values():
        assert len(draws) == 4
        for rows, distance in draws:
            counts = np.bincount(labels[np.unique(rows)])
            assert counts.sum() == len(rows)
            assert counts.min() >= 10
            assert distance == pytest.approx(np.abs(counts / len(rows) - 0.1).sum() / 2)
            distances.append(distance)
    assert distances == sorted(distances)


@pytest.mark.parametrize(("severity", "share"), [*enumerate([0.5, 0.4, 0.3, 0.2, 0.1, 0.05])])
def test_severity_sets_the_minority_and_keeps_the_class_sizes(severity, share):
    split = Split(np.zeros((300, 8, 8, 1), np.uint8), np.arange(300) >= 200)
    painted = spurious.correlated(
        np.random.default_rng(0), split, spurious.MINORITY_SHARES[severity], 0.2
    )
    expected = [200 * (1 - share), 200 * share, 100 * share, 100 * (1 - share)]
    np.testing.assert_allclose(np.bincount(painted.groups), expected)
    is_vertical = painted.x[:, 0, 1, 0] > painted.x[:, 1, 0, 0]
    np.testing.assert_array_equal(painted.groups, 2 * split.y + is_vertical)


def test_test_groups_are_equal():
    split = Split(IMAGES, np.array([0, 0, 0, 0, 1, 1]))
    test = spurious.balanced(np.random.default_rng(0), split, 0.2)
    assert np.bincount(test.groups).tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("strength", [0.01, 0.1, 0.5, 0.7, 0.99])
def test_stripes_never_wrap_around_white(strength):
    white = np.full((1, 5, 7, 2), 255, np.uint8)
    assert spurious.paint(white, np.array([1]), strength)[0, 0, 1, 0] >= 254

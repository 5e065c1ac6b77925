from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import dpshift
from dpshift.privacy import chacha, keys, noise
from dpshift.privacy.clipping.summation import Total
from dpshift.privacy.scores import noisy_argmin

KEY = jax.random.key(0)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_noise_is_gaussian_in_float32_and_independent_across_leaves(dtype):
    a, b = dpshift.add_noise(KEY, [jnp.ones(50_000, dtype), jnp.ones((2, 25_000), dtype)], 3.0)
    assert a.dtype == b.dtype == jnp.float32
    assert stats.kstest(a, stats.norm(1, 3).cdf).pvalue > 0.01
    assert abs(np.corrcoef(a, b.ravel())[0, 1]) < 0.02


@pytest.mark.default_compiler
def test_tails_are_true_far_beyond_jax_s_own():
    high = jnp.array([0, 1, 0, 0, 2**10, 2**31, 2**32 - 1], jnp.uint32)
    low = jnp.array([0, 0, 2**16, 2**32 - 1, 0, 0, 2**32 - 1], jnp.uint32)
    z = np.array(noise.normal_from_bits(high, low))
    tail = (np.array(high) // 2 + (np.array(low) + 0.5) / 2**32) / 2**32
    np.testing.assert_allclose(np.abs(z), stats.norm.isf(tail), rtol=1e-5, atol=1e-6)
    assert z[0] == -z[1] > 9


@pytest.mark.default_compiler
def test_the_quantiles_are_right_to_float32_s_last_digits():
    high, low = np.random.default_rng(0).integers(2**32, size=(2, 200_000), dtype=np.uint32)
    high >>= np.arange(len(high), dtype=np.uint32) % 32
    exact = np.where(high & 1, -1, 1) * stats.norm.isf((high // 2 + (low + 0.5) / 2**32) / 2**32)
    found = jax.jit(noise.normal_from_bits)(high, low)
    np.testing.assert_allclose(found, exact, rtol=4e-7, atol=3e-7)


@pytest.mark.parametrize(
    "key", [jax.random.key(2**31 - 1), jax.random.PRNGKey(3), jax.random.key(1, impl="rbg")]
)
def test_the_bits_are_jax_s_own(key):
    expected = jax.random.bits(key, (2, 1001), jnp.uint32)
    np.testing.assert_array_equal(keys.random_words(key, 2, 1001), expected)
    np.testing.assert_array_equal(
        keys.random_words(key, 2, 1001, range(7, 500)), expected[:, 7:500]
    )


@pytest.mark.parametrize("is_secret", [False, True])
def test_no_two_values_of_a_large_model_share_their_random_words(monkeypatch, is_secret):
    monkeypatch.setattr(noise, "_PIECE", 200)
    monkeypatch.setattr(noise, "_TILE", 128)
    tree = [
        jnp.full(size, n * 2.0**-20) for n, size in enumerate((0, 4, 7, 0, 300, 256, 150, 99, 3))
    ]
    draw = jax.jit(lambda key, tree: noise.noisy_total(key, Total(tree, tree), 1.0, finer=12))
    noisy = draw(secret(1) if is_secret else KEY, tree)
    values = np.concatenate([x - 2 * start for x, start in zip(noisy, tree, strict=True)])
    assert np.mean(np.diff(np.sort(values)) < 1e-6) < 0.003
    assert stats.kstest(values, stats.norm.cdf).pvalue > 0.01
    assert dpshift.add_noise(KEY, {}, 1.0) == {}


def test_jit_equals_eager_and_zero_noise_changes_nothing():
    tree = {"w": jnp.arange(4.0)}
    jitted = jax.jit(dpshift.add_noise)(KEY, tree, 2.0)
    np.testing.assert_allclose(jitted["w"], dpshift.add_noise(KEY, tree, 2.0)["w"], atol=1e-5)
    np.testing.assert_array_equal(dpshift.add_noise(KEY, tree, 0.0)["w"], tree["w"])


@pytest.mark.parametrize("stddev", [-1, np.nan, np.inf])
def test_a_bad_scale_is_refused(stddev):
    with pytest.raises(dpshift.DpshiftError, match="stddev"):
        dpshift.add_noise(KEY, jnp.zeros(2), stddev)


def test_selection_noise_has_deviation_one_over_mu():
    best, scores = noisy_argmin(KEY, jnp.zeros(20_000).at[7].set(-100), 0.25)
    assert best == 7
    assert np.std(scores[8:]) == pytest.approx(4, rel=0.03)


def secret(*words):
    """A secret key's kind with known words, so that a test repeats."""
    return jax.random.wrap_key_data(jnp.resize(jnp.uint32(words), 8), impl=chacha.KIND)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_noisy_value_is_on_one_grid_whatever_it_was_added_to(dtype):
    values = np.random.default_rng(0).normal(size=20_000) * np.geomspace(1e-9, 100, 20_000)
    with jax.enable_x64(dtype == "float64"):
        noisy = np.asarray(dpshift.add_noise(secret(1), values.astype(dtype), 3.0))
    assert noisy.dtype == dtype
    steps = noisy * 2.0**9
    assert (steps == np.round(steps)).all()
    assert np.mean(steps % 2) == pytest.approx(0.5, abs=0.02)
    assert not np.signbit(noisy[noisy == 0]).any()
    assert stats.kstest(noisy - values, stats.norm(0, 3).cdf).pvalue > 0.01


def test_a_release_on_the_host_is_on_its_grid_and_has_one_zero():
    noisy = noise.release(secret(1), np.full(100_000, -1e-7), 1 / 3)
    assert (noisy * 2**9 % 1 == 0).all()
    assert np.std(noisy) == pytest.approx(3, rel=0.01)
    assert (noisy == 0).any()
    assert not np.signbit(noisy[noisy == 0]).any()


def test_a_listener_gets_the_releases_of_its_own_thread_while_it_is_set():
    arguments = (KEY, np.zeros(3), 1.0)
    usual = noise.release(*arguments)
    with noise.releases_through(lambda draw, *given: draw(*given) + 1):
        np.testing.assert_array_equal(noise.release(*arguments), usual + 1)
        with ThreadPoolExecutor(1) as pool:
            np.testing.assert_array_equal(pool.submit(noise.release, *arguments).result(), usual)
    np.testing.assert_array_equal(noise.release(*arguments), usual)


@pytest.mark.default_compiler
@pytest.mark.parametrize("place", [0.3, 1.0, 2.5, 3.5])
def test_each_point_of_the_grid_has_the_gaussian_s_probability(place):
    """Counts every 31-bit draw that can reach a few neighbouring points, and their uniforms."""
    scale, points = 2.0**11 - 1, np.round(place * 2**11) + np.arange(1, 5)
    ends = stats.norm.sf((points[[-1, 0]] + [2, -2]) / scale) * 2**32
    high = 2 * np.arange(*ends.astype(int), dtype=np.uint32)
    low = np.random.default_rng(0).integers(2**16, size=len(high), dtype=np.uint32) << 16
    whole, rest = jax.jit(noise.in_steps)(scale, high, low, 0 * low)
    values = np.float64(whole) + np.float64(rest)
    for total in (0, 0.37):
        found = [np.maximum(1 - abs(values + total - point), 0).sum() for point in points]
        expected = stats.norm.pdf(points - total, scale=scale) * 2**32
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_noise_hides_a_sum_before_it_is_rounded_to_float32():
    total = Total(jnp.full(50_000, 2.0**26), jnp.full(50_000, 3.0))  # whose last digit is 8
    noisy = np.float64(noise.noisy_total(KEY, total, 8.0))
    assert np.mean(noisy - 2**26) == pytest.approx(3, abs=0.15)


def test_rounding_lets_gradients_and_infinities_through():
    slope = jax.grad(lambda x: dpshift.add_noise(KEY, 2 * x, 1.0).sum())(jnp.ones(3))
    np.testing.assert_array_equal(slope, 2)
    huge = jnp.array([jnp.inf, 3e38])
    np.testing.assert_array_equal(dpshift.add_noise(KEY, huge, 1e-9), huge)

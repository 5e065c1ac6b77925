import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpshift
from dpshift.margin import descent, search

KEY = jax.random.key(0)


def planted(n, features, margin, outliers=0, seed=0):
    rng = np.random.default_rng(seed)
    y, x = rng.choice([-1, 1], n), rng.normal(size=(n, features))
    x[:, 1:] *= np.sqrt(1 - margin**2) / np.linalg.norm(x[:, 1:], axis=1, keepdims=True)
    x[:, 0] = margin * y
    y[:outliers] *= -1
    return x.astype(np.float32), y


@pytest.mark.parametrize(
    ("n", "grid"),
    [(1, [1]), (8, [1 / 8, 1 / 4, 1 / 2, 1]), (10, [0.1, 0.2, 0.4, 0.8, 1])],
)
def test_the_grid_doubles_up_to_one_without_repeats(n, grid):
    np.testing.assert_allclose(dpshift.margin_grid(n), grid)


def test_both_conversions():
    assert search.search_mu(1, 1e-5, "exact") == pytest.approx(0.2681, abs=1e-4)
    assert search.search_mu(1, 1e-5, "poster") == pytest.approx(0.1042, abs=1e-4)
    with pytest.raises(dpshift.DpshiftError, match="poster"):
        search.search_mu(100, 1e-5, "poster")


@pytest.mark.parametrize("features", [20, 1200])
def test_it_learns_a_planted_margin_despite_outliers(features):
    x, y = planted(2000, features, 0.4, outliers=40)
    fit = dpshift.margin_search(KEY, x, y, epsilon=2.0, max_steps=100)
    fresh, labels = planted(1000, features, 0.4, seed=1)
    assert np.mean(np.sign(fresh @ fit.weights) == labels) > 0.99
    assert fit.margin == pytest.approx(dpshift.margin_grid(2000)[fit.noisy_errors.argmin()])


def test_a_projected_candidate_is_a_good_classifier_in_the_input_space():
    x, y = planted(500, 1200, 0.9)
    fit = dpshift.margin_search(KEY, x, y, epsilon=50.0, max_steps=30)
    assert search.projection.projection_dim(1, 500, 0.005) < 1200
    assert fit.noisy_errors[-1] < 5


def test_jit_equals_eager_and_label_codings_agree():
    x, y = planted(200, 5, 0.3)
    fit = functools.partial(dpshift.margin_search, epsilon=1.0)
    np.testing.assert_allclose(jax.jit(fit)(KEY, x, y > 0).weights, fit(KEY, x, y).weights, 1e-4)


def test_a_hostile_row_counts_as_a_blank_or_a_unit_row():
    x, y = planted(200, 5, 0.3)

    fit = jax.jit(functools.partial(dpshift.margin_search, epsilon=1.0))

    def weights(row, label=1):
        changed = np.vstack([row, x[1:]]), np.hstack([label, y[1:]])
        return fit(KEY, *changed).weights

    np.testing.assert_array_equal(weights(np.full(5, np.nan)), weights(np.zeros(5)))
    assert np.isfinite(weights(np.full(5, np.inf))).all()
    np.testing.assert_allclose(weights(1e6 * np.eye(5)[0], 1000), weights(np.eye(5)[0]), 1e-4)


def test_descent_adds_fresh_noise_of_the_accounted_size_to_each_column():
    # With blank rows the iterates are a random walk, too short to reach the ball's edge.
    n, dim, steps, mu = 2000, 4000, 4, 1.0
    w = descent.noisy_descent(KEY, jnp.zeros((n, dim)), jnp.ones(2), mu, steps)
    stddev = np.sqrt(steps) / mu
    step_size = 1 / np.sqrt(steps * (n**2 + dim * stddev**2))
    walk = np.linalg.norm(np.arange(1, steps + 1)) / steps
    np.testing.assert_allclose(w.std(axis=0), step_size * stddev * walk, rtol=0.04)
    assert abs(np.corrcoef(w.T)[0, 1]) < 0.06


def test_descents_and_scores_spend_exactly_the_budget(monkeypatch):
    spent = []

    def descend(key, z, hinges, mu, steps):
        spent.extend([mu] * len(hinges))
        return jnp.zeros((z.shape[1], len(hinges)))

    def select(key, scores, mu):
        spent.extend([mu] * len(scores))
        return 0, scores

    monkeypatch.setattr(descent, "noisy_descent", descend)
    monkeypatch.setattr(search, "noisy_argmin", select)
    with jax.disable_jit():
        dpshift.margin_search(KEY, *planted(20, 600, 0.3), epsilon=1.0)
    assert len(spent) == 2 * len(dpshift.margin_grid(20))
    sigma = 1 / np.linalg.norm(spent)
    eps = dpshift.epsilon(noise_multiplier=sigma, sampling_rate=1, steps=1, delta=1e-5)
    assert eps == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epsilon": 0}, "epsilon"),
        ({"delta": 1}, "delta"),
        ({"y": np.array([1, 2, 1, 2])}, "positive_class"),
        ({"y": np.ones(3)}, r"y \(n,\)"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"x": np.ones((4, 2)), "y": np.ones(4), "epsilon": 1} | changes
    with pytest.raises(dpshift.DpshiftError, match=message):
        dpshift.margin_search(KEY, **arguments)

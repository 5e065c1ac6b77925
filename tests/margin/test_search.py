import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import dpshift
from dpshift.margin import descent, search
from dpshift.privacy.clipping import summation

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
    assert not np.any(fit.noisy_errors % 2**-7)  # finer digits could show the true count
    assert fit.margin == pytest.approx(dpshift.margin_grid(2000)[fit.noisy_errors.argmin()])


def test_a_projected_choice_scores_alike_in_both_spaces_from_dense_or_sparse_rows():
    x, y = planted(30, 500, 0.9)
    fits = [
        search.margin_search_at_mu(jax.random.key(seed), x, y, mu=50, max_steps=9)
        for seed in range(40)
    ]
    seed, fit = next((seed, fit) for seed, fit in enumerate(fits) if fit.dim < 500)
    assert fit.projected_weights.shape == (fit.projection.dim,)
    scores = fit.projection.apply(x) @ fit.projected_weights
    np.testing.assert_allclose(x @ fit.weights, scores, atol=1e-5)
    np.testing.assert_array_equal(np.sign(scores), y)
    assert len({tuple(fit.projection.seed) for fit in fits}) == 40
    key = jax.random.key(seed)
    assert not np.isin(fit.projection.seed, jax.random.key_data(key)).any()
    from_sparse = search.margin_search_at_mu(key, sparse.csr_matrix(x), y, mu=50, max_steps=9)
    for ours, theirs in zip(from_sparse, fit, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_with_a_public_count_the_number_of_rows_changes_nothing(form):
    # Each of 200 persons has one row, or that row 23 times over; 4,600 rows take two chunks.
    x, y = planted(200, 5, 0.3, outliers=20)
    once = search.margin_search_at_mu(KEY, x, y, mu=0.3, max_steps=20)
    x, y = np.vstack([x.repeat(23, axis=0), np.zeros((1, 5))])[::-1], np.r_[y.repeat(23), 1][::-1]
    weights = np.full(len(y), 1 / 23)
    many = search.margin_search_at_mu(
        KEY, form(x), y, mu=0.3, max_steps=20, row_weights=weights, count=200
    )
    np.testing.assert_allclose(many.weights, once.weights, atol=1e-4)
    np.testing.assert_allclose(many.noisy_errors, once.noisy_errors, atol=1e-2)


def test_sparse_rows_too_many_to_project_are_refused_by_their_public_count():
    with pytest.raises(dpshift.DpshiftError, match='method="default"'):
        search.margin_search_at_mu(KEY, sparse.csr_array((2, 100_000)), [0, 1], mu=1, count=10**6)


@pytest.mark.parametrize("weights", [[1, 1.5], [1, -0.1], [1, np.nan], [1]])
def test_bad_row_weights_are_refused(weights):
    with pytest.raises(dpshift.DpshiftError, match="row_weights"):
        search.margin_search_at_mu(KEY, np.eye(2), [0, 1], mu=1, row_weights=weights)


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


def test_descents_and_scores_spend_exactly_the_budget(monkeypatch):
    spent = []

    def descend(key, z, row_weights, hinges, mu, steps, count):
        spent.extend([mu] * len(hinges))
        return jnp.zeros((len(hinges), z.shape[1]))

    def select(key, scores, mu):
        spent.extend([mu] * len(scores))
        return 0, scores

    monkeypatch.setattr(descent, "hinge_descent", descend)
    monkeypatch.setattr(search, "noisy_argmin", select)
    # Traced afresh and never run, with the budget as a plain number.
    monkeypatch.setattr(search, "_compiled_search", search._search)
    jax.eval_shape(
        functools.partial(dpshift.margin_search, epsilon=1.0), KEY, *planted(20, 600, 0.3)
    )
    assert len(spent) == 2 * len(dpshift.margin_grid(20))
    sigma = 1 / np.linalg.norm(spent) / summation.allowance(20)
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


def test_a_person_with_very_many_rows_moves_the_descent_s_sum_by_one(monkeypatch):
    sums = []

    def first_gradient(key, z, row_weights, hinges, mu, steps, count):
        start = jnp.zeros((len(hinges), z.shape[1]))
        sums.append(np.float64(descent.hinge_sum(z, row_weights, hinges, start).rounded()[-1]))
        return start

    monkeypatch.setattr(descent, "hinge_descent", first_gradient)
    is_one_s = np.random.default_rng(0).permutation(15_095) < 11_000
    x, weights = np.full((len(is_one_s), 1), 2.0), np.where(is_one_s, 1 / 11_000, 1)
    for kept in (weights, weights * ~is_one_s):
        search.margin_search_at_mu(KEY, x, np.ones(len(x)), mu=1.0, row_weights=kept, count=4096)
    assert np.linalg.norm(sums[0] - sums[1]) == pytest.approx(1, abs=2e-3)

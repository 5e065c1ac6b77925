import jax
import numpy as np
import pytest
from scipy import sparse

import dpshift
from dpshift.margin import projection

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def test_the_matrix_is_independent_scaled_signs():
    matrix = np.array(dpshift.jl_project(KEY, np.eye(1100), 64))
    np.testing.assert_array_equal(np.abs(matrix), 1 / 8)
    assert abs(matrix.mean()) < 0.002
    assert len(np.unique(matrix, axis=0)) == 1100
    # Signs that come from one word are no more alike than any others.
    assert np.abs(np.corrcoef(matrix.T) - np.eye(64)).max() < 4.5 / np.sqrt(1100)


@pytest.mark.parametrize(("dim", "distortion"), [(100, 0.5), (400, 0.25)])
def test_norms_are_kept_at_the_stated_rate(dim, distortion):
    x = unit(RNG.normal(size=(2000, 700)))
    squares = np.sum(np.square(dpshift.jl_project(KEY, x, dim)), axis=1)
    rate = 2 * np.exp(-dim * (distortion**2 / 4 - distortion**3 / 6))
    assert np.mean(np.abs(squares - 1) > distortion) <= rate < 0.06
    assert squares.std() == pytest.approx(np.sqrt(2 / dim), rel=0.15)


def test_a_third_of_the_margin_is_kept_at_the_stated_dimension():
    margin, n, features = 0.6, 50, 1500
    w = unit(RNG.normal(size=features))
    rest = RNG.normal(size=(n, features))
    x = margin * w + np.sqrt(1 - margin**2) * unit(rest - np.outer(rest @ w, w))
    dim = projection.projection_dim(margin, n, 0.05)
    assert dim < features

    def failures(dim):
        z = jax.vmap(lambda key: dpshift.jl_project(key, np.vstack([w, x]), dim))(keys)
        kept = np.einsum("knd,kd->kn", unit(z[:, 1:]), unit(z[:, 0])).min(axis=1)
        return np.mean(kept < margin / 3)

    keys = jax.random.split(KEY, 20)
    assert failures(dim) <= 0.05
    assert failures(dim // 100) > 0.5


def test_jit_vmap_and_back_projection_agree():
    x, w = RNG.normal(size=(3, 1030)).astype(np.float32), RNG.normal(size=20)
    z = dpshift.jl_project(KEY, x, 20)
    by_row = jax.jit(jax.vmap(lambda row: dpshift.jl_project(KEY, row, 20)))(x)
    np.testing.assert_allclose(by_row, z, atol=1e-4)
    back = projection.back_project(KEY, np.pad(w, (0, 1010)), 20)
    np.testing.assert_allclose(x @ back, z @ w, atol=1e-3)


@pytest.mark.parametrize("dim", [4, 9])
def test_no_reduction_is_the_identity(dim):
    np.testing.assert_array_equal(dpshift.jl_project(KEY, np.eye(4), dim), np.eye(4))


def test_sparse_rows_and_the_whole_matrix_give_the_dense_projection():
    x = sparse.random_array((5, 700), density=0.02, rng=RNG, format="csr")
    chosen = projection.Projection(np.array([1, 2]), 300, 700)
    dense = chosen.apply(x.toarray())
    assert dense.shape == (5, 300)
    np.testing.assert_allclose(chosen.apply(x), dense, atol=1e-6)
    np.testing.assert_allclose(x @ chosen.matrix(), dense, atol=1e-6)

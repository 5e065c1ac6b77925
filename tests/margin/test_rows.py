import numpy as np
import pytest
from scipy import sparse

from dpshift.margin import rows


@pytest.mark.parametrize("dim", [3, 100_000])
def test_no_rounding_or_overflow_leaves_a_row_longer_than_one(dim):
    rng = np.random.default_rng(0)
    x = rng.uniform(0.6, 1, (40, dim)) * np.geomspace(1, 3e38, 40)[:, None]
    x[0] = np.r_[1, np.full(dim - 1, 2e-4)]  # each small square is lost beside the first
    x = np.vstack([x, np.full(dim, np.nan), np.r_[np.inf, np.ones(dim - 1)]]).astype(np.float32)
    for clipped in (
        rows.clip_rows(x),
        rows.clip_sparse_rows(sparse.csr_array(x)).toarray(),
    ):
        norms = np.linalg.norm(np.asarray(clipped, np.float64), axis=1)
        assert 0.9999 < norms[:40].min() <= norms.max() <= 1
        assert not norms[40:].any()


def test_repeated_sparse_entries_are_added_before_clipping():
    x = sparse.csr_array((np.full(4, 0.5, np.float32), np.zeros(4, int), [0, 4]), (1, 2))
    assert 0.9999 < rows.clip_sparse_rows(x).toarray()[0, 0] <= 1
    assert x.nnz == 4


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_sum_over_a_million_rows_keeps_each_one(form):
    x = np.random.default_rng(0).uniform(0.6, 0.7, (10**6, 2)).astype(np.float32)
    whole, rest = (rows.sum_rows(form(part), np.ones((len(part), 1))) for part in (x, x[1:]))
    np.testing.assert_allclose((whole - rest)[:, 0], x[0], rtol=1e-6)

import numpy as np
import pytest

from dpshift.data.benchmarks.planted import planted
from dpshift.studies.margin.outliers import attained_margins, trimmed_separators


@pytest.mark.parametrize("dim", [1000, 100_000])
def test_planted_rows_have_their_margin_and_fill_the_dimension(dim):
    x, y, separator = planted(np.random.default_rng(0), 4000, dim, 0.05, outliers=7)
    assert np.linalg.norm(separator) == pytest.approx(1)
    np.testing.assert_allclose(x.multiply(x).sum(axis=1), 1, rtol=1e-5)
    margins = (2 * y - 1) * (x @ separator)
    np.testing.assert_allclose(margins, np.r_[[-0.05] * 7, [0.05] * 3993], rtol=1e-4)
    # No small set of features holds the rows: most are used, and none much more than its share.
    energy = x.multiply(x).sum(axis=0) / 4000
    assert np.mean(energy > 0) > 0.7
    assert energy[16:].sum() > 0.66
    assert energy[16:].max() < 10 / dim


def test_the_planted_margin_is_found_once_the_outliers_can_go():
    x, y, _ = planted(np.random.default_rng(0), 1500, 48, 0.2, outliers=30)
    z, removed = x.toarray() * (2 * y - 1)[:, None], [0, 10, 30, 300]
    separators = trimmed_separators(z, removed)
    margins = attained_margins(z, separators, removed).diagonal()
    np.testing.assert_allclose(margins, [0, 0, 0.2, 0.2], atol=0.01)
    kept = z @ separators[2] / np.linalg.norm(separators[2]) >= margins[2] - 1e-12
    np.testing.assert_array_equal(np.flatnonzero(~kept), np.arange(30))

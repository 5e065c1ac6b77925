import numpy as np
import pytest

from dpshift import Split
from dpshift.shifts import imbalance, subpopulation

IMAGES = np.random.default_rng(0).integers(256, size=(6, 12, 10, 3), dtype=np.uint8)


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
    painted = subpopulation.striped_training_set(
        np.random.default_rng(0), split, subpopulation.MINORITY_SHARES[severity], 0.2
    )
    expected = [200 * (1 - share), 200 * share, 100 * share, 100 * (1 - share)]
    np.testing.assert_allclose(np.bincount(painted.groups), expected)
    is_vertical = painted.x[:, 0, 1, 0] > painted.x[:, 1, 0, 0]
    np.testing.assert_array_equal(painted.groups, 2 * split.y + is_vertical)


def test_test_groups_are_equal():
    split = Split(IMAGES, np.array([0, 0, 0, 0, 1, 1]))
    test = subpopulation.striped_test_set(np.random.default_rng(0), split, 0.2)
    assert np.bincount(test.groups).tolist() == [2, 2, 2, 2]


@pytest.mark.parametrize("strength", [0.01, 0.1, 0.5, 0.7, 0.99])
def test_stripes_never_wrap_around_white(strength):
    white = np.full((1, 5, 7, 2), 255, np.uint8)
    assert subpopulation.paint_stripes(white, np.array([1]), strength)[0, 0, 1, 0] >= 254


def test_resampling_the_official_waterbirds_counts_keeps_class_sizes_at_exact_shares():
    cells, shares = (
        np.repeat(range(4), [3498, 184, 56, 1057]),
        subpopulation.MINORITY_SHARES.values(),
    )
    sizes = subpopulation.class_sizes(cells, shares)
    assert sizes == [360, 100]
    for share in shares:
        rows = subpopulation.rows_at_minority_share(np.random.default_rng(0), cells, share, sizes)
        expected = np.array([360, 360, 100, 100]) * [1 - share, share, share, 1 - share]
        np.testing.assert_allclose(np.bincount(cells[np.unique(rows)]), expected)
    assert (
        np.bincount(
            cells[subpopulation.rows_of_equal_groups(np.random.default_rng(0), cells)]
        ).tolist()
        == [56] * 4
    )

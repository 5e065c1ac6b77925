import numpy as np
import pytest

from dpshift import Split
from dpshift.studies import metrics


def test_three_means_each_under_its_own_name():
    summaries = metrics.group_summaries(np.array([1, 0, 0, 1]), np.array([3498, 184, 56, 1057]))
    assert summaries == {
        "train_weighted_accuracy": pytest.approx(0.94995, abs=1e-5),
        "group_mean_accuracy": 0.5,
        "worst_group_accuracy": 0,
    }


def test_an_empty_group_makes_the_worst_group_undefined():
    train = Split(np.ones((2, 1)), [0, 1], [0, 1])
    rows = metrics.accuracy_rows(np.ones(3), np.zeros(3, int), ["a", "b"], train)
    values = {row["metric"]: row["value"] for row in rows}
    assert values["accuracy"] == 1
    assert np.isnan(values["worst_group_accuracy"])


def test_a_diverged_output_is_not_a_vote_for_class_zero():
    outputs = np.array([[1, 0], [0, 1], [np.nan, np.nan]])
    np.testing.assert_array_equal(metrics.correctness(outputs, np.zeros(3)), [1, 0, np.nan])

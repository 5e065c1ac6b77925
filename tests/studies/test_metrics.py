import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

from dpshift import Split
from dpshift.studies import halves, metrics


def test_three_means_each_under_its_own_name():
    summaries = metrics.group_summaries(np.array([1, 0, 0, 1]), np.array([3498, 184, 56, 1057]))
    assert summaries == {
        "train_weighted_accuracy": pytest.approx(0.94995, abs=1e-5),
        "group_mean_accuracy": 0.5,
        "worst_group_accuracy": 0,
    }


def scores(names, outputs, y, groups, group_names=("a", "b")):
    split = Split(np.ones((len(y), 1)), y, groups)
    functions = {name: metrics.computed_by(name, {}) for name in names}
    rows = metrics.Scorer(functions, split, group_names, split)(np.array(outputs, float))
    return {(row["metric"], row.get("group")): row["value"] for row in rows}


def test_an_empty_group_makes_the_worst_group_undefined():
    values = scores(["accuracy"], [[1, 0]] * 3, [0, 0, 0], [0, 0, 0])
    assert values["accuracy", None] == 1
    assert np.isnan(values["worst_group_accuracy", None])


@pytest.mark.parametrize("name", metrics.METRICS)
def test_a_diverged_output_is_not_a_score(name):
    outputs, y = np.array([[1, 0], [0, 1], [np.nan, np.nan]]), np.array([0, 1, 0])
    assert np.isfinite(metrics.measure(name, outputs[:2], y[:2]))
    assert np.isnan(metrics.measure(name, outputs, y))


@pytest.mark.parametrize("name", metrics.METRICS)
def test_a_half_s_score_is_that_of_its_rows_and_is_stored_to_three_digits(name):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=3000)
    outputs = (rng.normal(size=(3000, 2)) + y[:, None] * [0.3, 1]).round(1)
    subsets = halves.Subsets(halves.blocks_of(np.arange(3000)))
    found = metrics.computed_by(name, {})(outputs, y, subsets)
    expected = np.array([metrics.measure(name, outputs[kept], y[kept]) for kept in subsets])
    assert found == pytest.approx(expected, abs=expected.std() / 5 if name == "auc" else 1e-12)
    stored = halves.from_text(["", halves.as_text(found)])
    assert np.isnan(stored[0]).all()
    assert stored[1] == pytest.approx(found[1:] - found[0], rel=2**-8)


def test_halves_keep_a_person_whole_and_their_hash_never_changes():
    """Twenty equal rows a person make the error of a mean the square root of 20 times as large."""
    values = np.random.default_rng(0).normal(size=1000).repeat(20)
    split = Split(values[:, None], values, units=np.arange(1000).repeat(20))
    means = halves.Subsets(halves.blocks_in(split)).mean(values)
    assert np.sqrt(np.mean((means[1:] - means[0]) ** 2)) == pytest.approx(1000**-0.5, rel=0.2)
    assert halves.blocks_of(np.arange(1)).item() == 0xE220A8397B1DCDAF >> 58  # SplitMix64's first


def test_calibration_error_by_hand():
    probabilities = np.array([[0.9, 0.1]] * 4 + [[0.3, 0.7]] * 2)
    error = metrics.measure(
        "calibration_error", np.log(probabilities) + 5, np.array([0, 0, 1, 1, 1, 1])
    )
    assert error == pytest.approx((4 * (0.9 - 0.5) + 2 * (1 - 0.7)) / 6)


def test_a_pooled_correlation_is_shown_beside_the_worst_group_s():
    y, predicted = [0.0, 1, 2, 10, 11, 12], [[0], [1], [2], [12], [11], [10]]
    values = scores(["pearson_r", "mse"], predicted, y, [0, 0, 0, 1, 1, 1])
    assert values["pearson_r", None] == pytest.approx(0.974, abs=5e-4)
    assert values["worst_group_pearson_r", None] == pytest.approx(-1)
    assert values["worst_group_mse", None] == pytest.approx(8 / 3)


def test_constant_predictions_leave_the_worst_group_undefined():
    y, predicted = [0.0, 1, 2, 0, 1, 2], [[0], [1], [2], *[[0.576]] * 3]
    values = scores(["pearson_r"], predicted, y, [0, 0, 0, 1, 1, 1])
    assert values["group_pearson_r", "a"] == pytest.approx(1)
    assert np.isnan([values["group_pearson_r", "b"], values["worst_group_pearson_r", None]]).all()


def test_scores_by_overlapping_groups_equal_scikit_learn_s():
    rng = np.random.default_rng(0)
    y, outputs = rng.random(300) < 0.2, rng.integers(5, size=(300, 2))
    groups = np.stack([rng.integers(0, 2, 300), rng.choice([-1, 2, 3], 300)], axis=1)
    values = scores(["auc", "balanced_accuracy", "accuracy"], outputs, y, groups, "abcd")
    members = [(groups == group).any(axis=1) for group in range(4)]
    aucs = [roc_auc_score(y[kept], (outputs @ [-1, 1])[kept]) for kept in members]
    assert [values["group_auc", name] for name in "abcd"] == pytest.approx(aucs)
    assert values["worst_group_auc", None] == pytest.approx(min(aucs))
    balanced = balanced_accuracy_score(y, outputs.argmax(axis=1))
    assert values["balanced_accuracy", None] == pytest.approx(balanced)
    assert values["accuracy", None] == pytest.approx(accuracy_score(y, outputs.argmax(axis=1)))


def test_poverty_metrics_of_the_published_predictions_equal_scipy_s(shared_data):
    table = pd.read_csv(shared_data / "povertymap/published_predictions.csv.gz")
    places = {None: table, "rural": table[~table.urban], "urban": table[table.urban]}
    found = {}
    for model in table.columns[6:]:
        values = scores(["pearson_r"], table[[model]], table.label, table.urban, ("rural", "urban"))
        found[model] = [values["group_pearson_r" if p else "pearson_r", p] for p in places]
        expected = [stats.pearsonr(rows.label, rows[model])[0] for rows in places.values()]
        assert found[model] == pytest.approx(expected, abs=1e-7)
        assert values["worst_group_pearson_r", None] == min(found[model][1:])
    assert len(found) == 12
    assert found["Resnet-18 MS+NL concat"] == pytest.approx([0.8173, 0.5614, 0.6288], abs=5e-5)

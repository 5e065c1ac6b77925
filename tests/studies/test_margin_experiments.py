import json
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import dpshift
from dpshift.data.benchmarks.planted import planted as planted_rows
from dpshift.data.dataset import Split
from dpshift.margin.model import LinearModel
from dpshift.report import sections
from dpshift.studies import config, store
from dpshift.studies.margin import baselines, comparison, learners, planted
from dpshift.studies.margin.baselines import BaselineSetting, TrainedGrid
from dpshift.studies.margin.outliers import attained_margins, trimmed_separators
from dpshift.studies.plan import prepare
from dpshift.studies.results import Results

# Four steps or fewer are full batches, which keeps the accountant quick.
COMPARISON = {
    "study": "margin",
    "seeds": (0, 1),
    "margin": {"experiment": "comparison", "epsilons": 8, "max_steps": 4},
    "margin.comparison": {"tasks": "digits", "sgd_steps": (2, 3, 4)},
}


def summary(results):
    shown = sections.describe(results).summary
    return pd.DataFrame(shown.rows, columns=shown.header).set_index(list(shown.header[:2]))


def test_the_comparison_learns_and_a_part_gives_the_numbers_of_the_whole(tmp_path):
    whole = dpshift.run_study(COMPARISON, tmp_path).table
    accuracy = whole[whole.metric == "accuracy"].groupby("method").value.mean()
    assert accuracy.drop("majority").min() > 0.65 > accuracy["majority"]
    assert len(accuracy) == 7
    alone = {"margin.comparison": {"tasks": "digits", "methods": "known_margin"}}
    part = dpshift.run_study(COMPARISON | alone).table
    pd.testing.assert_frame_equal(
        part, whole[whole.method == "known_margin"].reset_index(drop=True)
    )
    assert "diffprivlib was not run" in dpshift.write_report(tmp_path).read_text(encoding="utf-8")
    assert summary(store.load(tmp_path)).loc["diffprivlib *", "8"].Digits == "not run"


def test_a_sampled_plan_spends_its_epsilon():
    plan, stated = baselines.poisson_plan(1000, 16, 0.1, 1e-5)
    spent = dpshift.epsilon(
        noise_multiplier=plan.noise_multiplier, sampling_rate=0.5, steps=16, delta=1e-5
    )
    assert plan.batch_size == 500
    assert 0.099 < spent <= stated["epsilon"] == 0.1


def test_one_setting_serves_all_seeds_and_the_edge_s_gain_is_recorded():
    test = Split(np.eye(4), np.ones(4, int))
    settings = [BaselineSetting("a", {}), BaselineSetting("b", {}, is_edge=True)]

    def grid(*right):
        return TrainedGrid(
            settings, LinearModel.of_hyperplanes(np.arange(4) < np.array(right)[:, None])
        )

    rows = comparison.tuned_on_test({0: grid(4, 3), 1: grid(0, 3)}, test, ["accuracy"])
    assert [(row["group"], row["value"]) for row in rows] == [("b", 0.75), ("b", 0.75), ("b", 0.25)]


def test_auc_counts_ties_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    scores, y = rng.integers(0, 4, (2, 50)), rng.integers(0, 2, 50)
    np.testing.assert_allclose(
        [learners.measure("auc", s, y) for s in scores], [roc_auc_score(y, s) for s in scores]
    )


def test_an_average_needs_every_task():
    def run(method, task, values):
        shared = {"method": method, "scenario": task, "epsilon": 8, "count": 9}
        return [shared | {"metric": "features", "value": 3}] + [
            shared | {"metric": "accuracy", "seed": seed, "value": v}
            for seed, v in enumerate(values)
        ]

    rows = run("default", "adult", [0.8, 0.9]) + run("default", "digits", [0.6, 0.7])
    rows += run("dp_sgd", "adult", [0.9, 0.9]) + run("dp_sgd", "digits", [0.5, 0.5])
    rows += run("paper", "adult", [0.9, 0.9])
    settings = config.resolve(COMPARISON | {"margin.comparison.tasks": "adult,digits"}).to_dict()
    record = {"config": settings, "data": {"name": "", "train_examples": 9}, "model": ""}
    results = Results(store.as_table(rows), record | {"runs_done": 1, "runs_planned": 2})
    assert list(summary(results).Average[:3]) == ["75.0 ± 7.1", "not run", "70.0 ± 0.0"]
    leads = sections.describe(results).tables[0].rows
    assert leads[:2] == [("Paper", "not run"), ("DP-SGD *", "+5.00, ahead on 1 of 2")]


@pytest.mark.parametrize("dim", [1000, 100_000])
def test_planted_rows_have_their_margin_and_fill_the_dimension(dim):
    x, y, separator = planted_rows(np.random.default_rng(0), 4000, dim, 0.05, outliers=7)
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
    x, y, _ = planted_rows(np.random.default_rng(0), 1500, 48, 0.2, outliers=30)
    z, removed = x.toarray() * (2 * y - 1)[:, None], [0, 10, 30, 300]
    separators = trimmed_separators(z, removed)
    margins = attained_margins(z, separators, removed).diagonal()
    np.testing.assert_allclose(margins, [0, 0, 0.2, 0.2], atol=0.01)
    kept = z @ separators[2] / np.linalg.norm(separators[2]) >= margins[2] - 1e-12
    np.testing.assert_array_equal(np.flatnonzero(~kept), np.arange(30))


def test_planted_error_falls_as_the_margin_grows():
    settings = {"sweeps": "margin", "base.examples": 300, "base.dimension": 48, "base.epsilon": 4}
    settings |= {"base.outliers": 30, "tried.margin": (0.001, 0.8)}
    results = dpshift.run_study(
        {"study": "margin", "seeds": 0, "margin": {"experiment": "planted", "planted": settings}}
    )
    narrow, wide = summary(results).astype(float).to_numpy()
    assert narrow[[0, 2]].min() > 0.2
    np.testing.assert_allclose(wide, [0.1, 0.1, 0.1, 0.1, 0.130], atol=0.005)
    assert planted.stated_rate(planted.Point(4000, 0.5, 0.05, 10, 99)) == pytest.approx(0.25)


def test_real_labels_leave_a_wider_margin_than_shuffled_ones():
    settings = {"experiment": "outliers", "outliers": {"pairs": "3-8", "shares": (0.1, 0)}}
    shown = summary(dpshift.run_study({"study": "margin", "seeds": 0, "margin": settings}))
    # scikit-learn's hard-margin SVM attains 0.0721 on these rows.
    assert 0.070 < float(shown.Margin.iloc[0]) <= 0.0725 < float(shown.Margin.iloc[1])
    assert list(shown["With shuffled labels"]) == ["none found"] * 2


def test_a_folder_from_before_the_experiments_opens_and_can_be_run_into(tmp_path):
    study = prepare({"study": "margin"}, None)
    for name in ("experiment", "outliers", "planted", "comparison"):
        del study.record["config"]["margin"][name]
    run = {"study": "margin", "method": "adaptive_margin", "epsilon": 1, "tv_replace_one": 0.2}
    rows = [run | {"split": "test", "metric": "accuracy", "value": 0.8125}]
    store.save(tmp_path, Results(store.as_table(rows), study.record | {"runs_done": 1}))
    assert "experiment" not in json.loads((tmp_path / store.CONFIG).read_text())["config"]["margin"]
    assert summary(store.load(tmp_path)).Test.iloc[0] == "0.812"
    prepare({"study": "margin"}, tmp_path)
    with pytest.raises(dpshift.DpshiftError, match=r"differs in margin\.experiment"):
        prepare({"study": "margin", "margin.experiment": "outliers"}, tmp_path)


@pytest.mark.parametrize(
    ("experiment", "name", "value", "message"),
    [
        ("plant", "seeds", 0, "unknown experiment"),
        ("planted", "data.name", "cifar10", "its own data"),
        ("planted", "margin.classes", "1,2", "does not read"),
        ("planted", "margin.planted.sweeps", "n", "unknown sweep"),
        ("planted", "margin.planted.tried.margin", 2, "planted margin"),
        ("planted", "margin.planted.tried.epsilon", 0, "epsilon"),
        ("planted", "margin.planted.base.outliers", 999, "outlier count"),
        ("planted", "margin.planted.base.examples", 10**5, "too many"),
        ("outliers", "margin.outliers.pairs", "3-3", "two different"),
        ("outliers", "margin.outliers.pairs", "3-10", "from 0 to 9"),
        ("outliers", "margin.outliers.shares", 1, "below 0.5"),
        ("comparison", "seeds", 0, "found no adult.data"),
        ("comparison", "margin.comparison.tasks", "iris", "unknown task"),
        ("comparison", "margin.comparison.methods", "diffprivlib", "diffprivlib cannot run"),
        ("comparison", "margin.comparison.diffprivlib_python", "/no/python", "cannot run"),
        ("comparison", "margin.comparison.diffprivlib_python", sys.executable, "1.7.2"),
    ],
)
def test_a_bad_setting_is_named_before_any_run(experiment, name, value, message):
    with pytest.raises(dpshift.DpshiftError, match=message) as raised:
        prepare({"study": "margin", "margin.experiment": experiment, name: value}, None)
    assert "\n" not in str(raised.value)

"""The verdict on planted cases."""

import math

import numpy as np
import optax
import pandas as pd
import pytest
from scipy import stats

import dpshift
from dpshift import Dataset, Scenario, ShiftedSet, Split, run_study
from dpshift.report import sections
from dpshift.report.estimates import Estimate
from dpshift.report.shift import verdict
from dpshift.studies import store
from dpshift.studies.results import Results

SEVERITIES = (1, 2, 3, 4, 5)


def planted(rng, rivals, seeds=3, noise=0.004, rows=10_000, metric="accuracy", bend=0):
    """Every model's shifted score lies on one curve, but for a rival's `lift`.

    `rivals` holds (unshifted score, lift) by sigma. ERM ends at 0.9, and fits its rows whole.
    """
    table = []

    def add(run, unshifted, lift=0.0, train=None):
        unshifted += rng.normal(0, noise)
        run |= {"scenario": "original", "metric": "accuracy", "count": rows}
        table.append(run | {"split": "train", "value": train or unshifted})
        for severity in (0, *SEVERITIES):
            value = (
                unshifted
                - 0.08 * severity * (unshifted - 0.1)
                + bend * bool(severity) * (unshifted - 0.1) * (0.9 - unshifted)
            )
            value += (lift + rng.normal(0, noise)) * bool(severity)
            value = round(value * rows) / rows
            test = run | {"split": "test", "shift": f"s{severity}", "severity": severity}
            table.append(test | {"value": value})
            if metric != "accuracy":
                table.append(test | {"metric": metric, "value": 1 - value})

    for seed in range(seeds):
        erm = {"seed": seed, "epsilon": math.inf, "tv_replace_one": 1}
        add(erm | {"method": "erm"}, 0.9, train=1.0)
        for step, unshifted in enumerate((0.1, 0.4, 0.6, 0.75, 0.85)):
            add(erm | {"method": "erm+checkpoint", "step": step}, unshifted)
        for sigma, rival in rivals.items():
            private = {"noise_multiplier": sigma, "epsilon": 2.0, "tv_replace_one": 0.4}
            add(private | {"method": "sl", "seed": seed, "delta": 1e-5}, *rival)
    record = {
        "config": {"study": "label", "seeds": list(range(seeds)), "delta": 1e-5},
        "data": {"name": "planted", "train_examples": 1000},
        "verdict_metric": metric,
        "model": "none",
        "runs_done": 1,
        "runs_planned": 1,
    }
    return Results(store.as_table(table), record)


def verdicts(*arguments, **options):
    return dpshift.verdicts(planted(np.random.default_rng(0), *arguments, **options))


def test_the_interval_is_student_s_with_bonferroni_s_correction():
    differences = np.array([0.02, 0.05, 0.03])
    expected = stats.ttest_1samp(differences, 0).confidence_interval(1 - 0.05 / 5)
    found = Estimate(differences.mean(), differences.std(ddof=1), 3).interval(5, 10**6)
    assert found[1:] == pytest.approx(tuple(expected))


def test_seeds_that_agree_on_three_test_rows_make_no_finding():
    assert (
        Estimate(3 / 200, 0, 3).interval(1, 200).low < 0 < Estimate(0.1, 0, 3).interval(1, 200).low
    )


def test_identical_methods_are_called_different_in_at_most_5_percent_of_studies():
    """Each study is 15 differences of two accuracies, over three seeds."""
    first, second = np.random.default_rng(0).binomial(500, 0.8, (2, 5000, 15, 3)) / 500
    studies = np.stack(
        [(first - second).mean(axis=2), (first - second).std(axis=2, ddof=1)], axis=2
    )

    def rate(comparisons):
        ends = np.array([[Estimate(*e, 3).interval(comparisons, 500) for e in s] for s in studies])
        return ((ends[..., 1] > 0) | (ends[..., 2] < 0)).any(axis=1).mean()

    assert rate(15) <= 0.05 < 0.3 < rate(1)


def test_whole_studies_of_identical_methods_are_seldom_called_different():
    rng, same = np.random.default_rng(0), dict.fromkeys((0.1, 0.5, 1.5), (0.9, 0, 1.0))
    found = [set(dpshift.verdicts(planted(rng, same, rows=2000)).verdict) for _ in range(60)]
    assert sum(kinds != {"no detectable difference"} for kinds in found) <= 0.05 * 60


@pytest.mark.parametrize("sigmas", [(1,), (1, 2, 3)])
def test_the_correction_counts_shifts_and_noise_levels(sigmas):
    results = planted(np.random.default_rng(0), dict.fromkeys(sigmas, (0.7, 0)), noise=0.01)
    scores = results.table.query("severity == 1")
    erm, sl = scores.value[scores.method == "erm"], scores.value[scores.noise_multiplier == 1]
    expected = stats.ttest_rel(sl, erm).confidence_interval(1 - 0.05 / 5 / len(sigmas))
    found = dpshift.verdicts(results).iloc[0]
    assert (found.gain_low, found.gain_high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("metric", ["accuracy", "calibration_error"])
def test_a_lift_is_detected_in_either_direction_whichever_way_the_metric_runs(metric):
    found = verdicts({1: (0.7, 0.15), 2: (0.7, -0.15)}, metric=metric)
    assert found.groupby("noise_multiplier").verdict.agg(set).tolist() == [
        {"more robust"},
        {"less robust"},
    ]


def test_a_model_that_learns_nothing_has_a_large_delta_g_and_is_not_more_robust():
    section = sections.describe(planted(np.random.default_rng(0), {1: (0.1, 0)}))
    assert section.summary.rows[1][-1].values["low"] > 0.2
    assert [line[:50] for line in section.findings] == [
        f"At severity {s}, there is no detectable difference f" for s in SEVERITIES
    ]


def test_out_of_erm_s_reach_only_the_safe_verdict_is_given():
    found = verdicts({1: (0.99, 0.1), 2: (0.99, -0.3), 3: (0.02, -0.1)})
    assert found.groupby("noise_multiplier").verdict.agg(set).tolist() == [
        {"no verdict"},
        {"less robust"},
        {"no verdict"},
    ]


@pytest.mark.parametrize("bend", [-0.6, 0.6])
def test_a_bend_between_checkpoints_is_no_finding(bend):
    found = verdicts({1: (0.25, 0), 2: (0.5, 0)}, seeds=10, noise=0.0005, bend=bend)
    assert (found.effective.abs() > 0.004).all()
    assert set(found.verdict) == {"no detectable difference"}


def test_a_loss_is_matched_on_itself():
    """A better calibration with no shift at all is no robustness."""
    results = planted(np.random.default_rng(0), {1: (0.6, 0)}, metric="calibration_error")
    is_accuracy = (results.table.metric == "accuracy") & (results.table.method == "sl")
    results.table.loc[is_accuracy, "value"] = 0.15
    assert dpshift.verdicts(results).effective.abs().max() < 0.01


def test_a_score_over_classes_is_no_sharper_than_its_rarest_class():
    results = planted(np.random.default_rng(0), {1: (0.7, 0.05)}, noise=0.0001)
    table = results.table.assign(metric="auc")
    record = results.record | {"verdict_metric": "auc"}
    rare = table[table.step.isna()].assign(metric="rarest_class_rows", value=10)
    found = [
        dpshift.verdicts(Results(t, record))
        for t in (table, pd.concat([table, rare], ignore_index=True))
    ]
    assert [set(f.verdict) for f in found] == [{"more robust"}, {"no detectable difference"}]


def test_a_sentence_counts_the_noise_levels_of_each_verdict():
    rivals = dict.fromkeys((1, 2, 3), (0.8, 0)) | dict.fromkeys((4, 5, 6, 7), (0.95, 0))
    first = sections.describe(planted(np.random.default_rng(0), rivals)).findings[0]
    assert "no detectable difference from ERM for SL at 3 of its 7 noise levels" in first
    assert "no verdict on SL at 4 of its 7 noise levels, as a seed beats every ERM" in first


def test_one_seed_gives_no_verdict():
    results = planted(np.random.default_rng(0), {1: (0.7, 0.2)}, seeds=1)
    assert sections.describe(results).findings == ["No verdict: it takes two seeds or more."]


def test_the_curve_is_read_between_checkpoints_and_continued_a_little():
    xs, ys = np.array([0.8, 0.2, 0.6, 0.6]), np.array([0.4, 0.1, 0.25, 0.35])
    assert verdict.read_curve(xs, ys, 0.5) == pytest.approx((0.25, 0.25, 0.25, 0))
    assert verdict.read_curve(xs, ys, 0.81) == pytest.approx((0.405, 0.405, 0.405, 0.01))
    assert verdict.read_curve(xs, ys, 0.9) == pytest.approx((0.41, 0.41, 0.41, 0.1))


def rows_with_a_shortcut(rng, count, agreement, width=8):
    """Weak true features, and a last one that agrees with the label this often."""
    y = rng.integers(2, size=count)
    shortcut = np.where(rng.random(count) < agreement, y, 1 - y)
    x = np.column_stack(
        [rng.normal(0.45 * (2 * y - 1)[:, None], 1, (count, width)), 4 * shortcut - 2]
    )
    return Split(x.astype(np.float32), y)


def test_a_method_that_is_robust_by_construction_is_detected_after_real_training():
    rng = np.random.default_rng(0)
    train, test, flipped = (rows_with_a_shortcut(rng, 2000, a) for a in (0.9, 0.9, 0.1))
    grouped = Split(train.x, train.y, 2 * train.y + (train.x[:, -1] > 0))
    data = Dataset("shortcut", grouped, test, ["a", "b"], shifted={"flipped": flipped})
    settings = {"study": "covariate", "methods": "erm,reweighting", "erm.learning_rate": 0.03}
    found = dpshift.verdicts(run_study(settings | {"train.epochs": 10}, dataset=data))
    assert found.verdict.tolist() == ["more robust"]


def test_undertrained_erm_has_a_large_delta_g_and_is_not_called_more_robust():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2300, 250)).astype(np.float32)
    y = x[:, :20].sum(axis=1) + rng.normal(0, 2, len(x)) > 0
    train, test = Split(x[:300], y[:300]), Split(x[300:], y[300:])
    noisy = Split(test.x + rng.normal(0, 1, test.x.shape).astype(np.float32), test.y)

    def shift(dataset, config):
        sets = [ShiftedSet("none", 0, lambda: test), ShiftedSet("noise", 1, lambda: noisy)]
        return [Scenario(dataset, sets)]

    # With no noise and no clipping to speak of, this DP-SGD is ERM that has seen only a few rows.
    settings = {
        "study": "covariate",
        "train": {"epochs": 10, "patience": 0, "validation_fraction": 0},
        "erm": {"learning_rate": 0.05, "batch_size": 10},
        "sl": {
            "learning_rate": 0.050001,
            "batch_size": 10,
            "clip_norm": 1e6,
            "noise_multipliers": 0,
        },
    }

    def stops_early(rate):
        steps = 300 if rate == 0.05 else 6
        return optax.sgd(optax.piecewise_constant_schedule(rate, {steps: 0}))

    data = Dataset("overfit", train, test, ["a", "b"])
    results = run_study(settings, dataset=data, shift=shift, optimizer=stops_early)
    delta_g = sections.describe(results).summary.rows[1][-1].values
    assert delta_g["low"] > 0
    assert delta_g[""] > 0.15
    assert dpshift.verdicts(results).verdict.tolist() == ["no detectable difference"]


def test_erm_at_a_lower_learning_rate_is_not_called_more_robust():
    """It lies above the fast run's first checkpoints, which swing about, on every seed."""
    rival = {"weight_decay": 1e-12, "learning_rate": 0.003}
    settings = {"study": "subpopulation", "shift.severities": 5, "train.epochs": 10}
    settings |= {"methods": "erm,weight_decay", "weight_decay": rival, "seeds": range(10)}
    results = run_study(settings)
    fast_only = Results(results.table.query("method != 'erm+slow'"), results.record)
    assert dpshift.verdicts(fast_only).effective.item() > 0.04
    assert dpshift.verdicts(results).verdict.item() == "no detectable difference"

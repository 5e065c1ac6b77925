"""The verdict on planted cases."""

import math

import numpy as np
import optax
import pandas as pd
import pytest
from scipy import special, stats

import dpshift
from dpshift import Dataset, Scenario, ShiftedSet, Split, run_study
from dpshift.report import sections
from dpshift.studies import halves, store
from dpshift.studies.results import Results
from dpshift.studies.verdict import samples
from dpshift.studies.verdict.judge import Judge
from dpshift.studies.verdict.samples import Level, Sample

SEVERITIES = (1, 2, 3)
STEPS = {0: 0.1, 1: 0.4, 2: 0.6, 4: 0.75, 8: 0.85}


def planted(rng, rivals, seeds=3, noise=0.004, rows=4000, metric="accuracy", bend=0, steps=STEPS):
    """On endless rows, every model's shifted score lies on one curve, but for a rival's `lift`.

    `rivals` holds (unshifted score, lift) by sigma. ERM ends at 0.9, and fits its rows whole. Rows
    differ in how hard they are, and each method finds its own rows harder, whatever the seed.
    """
    table, subsets = [], halves.Subsets(halves.blocks_of(np.arange(rows)))
    common, *own = rng.normal(size=(3, 1 + len(SEVERITIES), rows))
    hardness = dict(zip("es", special.ndtr(0.96 * common + 0.28 * np.array(own)), strict=True))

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
            found = subsets.mean(hardness[run["method"][0]][severity] < value)
            test = run | {"split": "test", "shift": f"s{severity}", "severity": severity}
            for name, scores in {metric: 1 - found, "accuracy": found}.items():
                table.append(test | {"metric": name, "value": scores[0]})
                table[-1]["halves"] = halves.as_text(scores)

    for seed in range(seeds):
        erm = {"seed": seed, "epsilon": math.inf, "tv_replace_one": 1}
        add(erm | {"method": "erm"}, 0.9, train=1.0)
        for step, unshifted in steps.items():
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


def verdicts(*arguments, primary=False, **options):
    results = planted(np.random.default_rng(0), *arguments, **options)
    return dpshift.verdicts(results, primary=primary)


def sample(hits):
    """From each seed's result on each row."""
    subsets = halves.Subsets(halves.blocks_of(np.arange(hits.shape[1])))
    rows = [
        {"seed": seed, "metric": "accuracy", "count": hits.shape[1], "value": found[0]}
        | {"halves": halves.as_text(found)}
        for seed, found in enumerate(map(subsets.mean, hits))
    ]
    return Sample.of(samples.with_rows(store.as_table(rows)))


def test_with_rows_that_agree_the_interval_is_student_s_at_the_first_look_s_share():
    differences = np.array([0.02, 0.05, 0.03])
    expected = stats.ttest_1samp(differences, 0).confidence_interval(1 - 0.8 * 0.05 / 5)
    found = sample(differences[:, None] * np.ones(100_000)).interval(Level().among(5))
    assert found[1:] == pytest.approx(tuple(expected), abs=1e-6)


def test_with_seeds_that_agree_the_interval_is_that_of_the_paired_rows():
    rng = np.random.default_rng(0)
    first = rng.random(20_000) < 0.8
    second = first ^ (rng.random(20_000) < 0.02)
    found = sample(np.array([first] * 3)).minus(sample(np.array([second] * 3))).interval(Level())
    error = stats.sem(first.astype(float) - second)
    assert (found.high - found.mean) / error == pytest.approx(2, rel=0.2)  # 63 halves estimate it
    assert error < stats.sem(first) / 2


def test_seeds_that_agree_on_four_test_rows_make_no_finding():
    few, many = (sample(np.array([np.arange(200) < count] * 3)) for count in (4, 20))
    assert few.interval(Level()).low < 0 < many.interval(Level()).low


def test_a_study_that_is_extended_until_it_finds_something_still_errs_seldom():
    """Only seeds vary here, which is the worst case."""
    values = np.random.default_rng(0).normal(size=(40_000, 24))

    def rate(level_of):
        found = np.zeros(len(values), bool)
        for look, seeds in enumerate((3, 4, 6, 8, 12, 16, 24), start=1):
            t = values[:, :seeds].mean(axis=1) / stats.sem(values[:, :seeds], axis=1)
            found |= np.abs(t) > level_of(look).of_seeds(seeds - 1)
        return found.mean()

    assert rate(lambda look: Level(looks=look)) <= 0.05 < 0.12 < rate(lambda _: Level())


@pytest.mark.parametrize(("rows", "noise"), [(500, 0.001), (4000, 0.02)])
def test_whole_studies_of_methods_on_erm_s_curve_are_seldom_called_different(rows, noise):
    """First the test rows make the error, which all seeds share; then the seeds do."""
    rng, same, wrong = np.random.default_rng(0), {0.5: (0.85, 0), 1.5: (0.8, 0)}, np.zeros(2)
    for _ in range(20):
        results = planted(rng, same, rows=rows, noise=noise, steps={0: 0.1, 4: 0.75, 8: 0.85})
        judge = Judge.of(results)
        wrong += [min(row.p_value for row in judge.primary()) <= 0.05, 0]
        wrong += [0, any(low > 0 or high < 0 for _, low, high in judge.effects().values())]
    assert wrong.max() <= 1


def test_the_primary_result_is_one_for_each_method_and_narrower_than_its_parts():
    rivals = {1: (0.8, 0.03), 2: (0.75, 0.05)}
    whole, parts = (verdicts(rivals, primary=primary) for primary in (True, False))
    (row,) = whole.itertuples()
    assert (row.verdict, row.shift, len(parts)) == ("more robust", "all", 6)
    assert row.effective == pytest.approx(parts.effective.mean())
    assert row.effective_low < 0.04 < row.effective_high
    assert (
        row.effective_high - row.effective_low < (parts.effective_high - parts.effective_low).min()
    )
    assert ((parts.p_value <= 0.05) == (parts.verdict == "more robust")).all()
    assert 0 < (parts.verdict == "more robust").sum() < 6


@pytest.mark.parametrize("metric", ["accuracy", "calibration_error"])
def test_a_lift_is_detected_in_either_direction_whichever_way_the_metric_runs(metric):
    found = verdicts({1: (0.7, 0.15), 2: (0.7, -0.15)}, metric=metric)
    assert found.groupby("noise_multiplier").verdict.agg(set).tolist() == [
        {"more robust"},
        {"less robust"},
    ]
    assert (found.effective[:3] > 0).all() == (metric == "accuracy")


def test_equal_takes_an_interval_within_the_margin_and_a_small_sure_lead_is_still_a_lead():
    def primary(lift, **options):
        return verdicts({1: (0.85, lift)}, primary=True, seeds=8, **options).iloc[0]

    assert primary(0, rows=20_000).verdict == "equal"
    small = primary(0.012, rows=100_000, noise=0.0005)
    assert (small.verdict, small.effective_high < 0.02) == ("more robust", True)
    results = planted(np.random.default_rng(0), {1: (0.85, 0)}, seeds=8, rows=20_000)
    results.record["config"]["equal_within"] = 0.001
    assert dpshift.verdicts(results, primary=True).verdict.item() == "inconclusive"


@pytest.mark.parametrize(
    ("options", "lacking"),
    [
        ({"rows": 300, "noise": 0.001, "seeds": 8}, "rows"),
        ({"rows": 20_000, "noise": 0.02}, "seeds"),
    ],
)
def test_an_inconclusive_verdict_names_what_is_lacking_and_that_settles_it(options, lacking):
    row = verdicts({1: (0.85, 0)}, primary=True, **options).iloc[0]
    assert row.verdict == "inconclusive"
    assert ("seeds" in row.reason, "rows" in row.reason) == (lacking == "seeds", lacking == "rows")
    larger = options | {"seeds": int(row.seeds_needed), "rows": int(row.test_rows_needed)}
    after = verdicts({1: (0.85, 0)}, primary=True, **larger).iloc[0]
    assert (
        after.effective_high - after.effective_low < 0.05 < row.effective_high - row.effective_low
    )


@pytest.mark.parametrize(
    ("lift", "rows", "noise", "is_wanted"),
    [(0, 20_000, 0.02, True), (0.2, 20_000, 0.02, False), (0, 300, 0.001, False)],
)
def test_seeds_are_wanted_only_while_the_answer_is_open_and_they_help(lift, rows, noise, is_wanted):
    results = planted(np.random.default_rng(0), {1: (0.85, lift)}, 8, noise, rows)
    assert Judge.of(results).wants_more_seeds() == is_wanted


def test_by_worst_group_the_primary_question_of_a_covariate_study_leaves_out_the_home_set():
    results = planted(np.random.default_rng(0), {1: (0.85, 0.1)})
    table = results.table.assign(origin="natural")
    table = pd.concat([table, table.assign(metric="worst_group_accuracy")], ignore_index=True)
    results = Results(table, results.record).judged("worst_group_accuracy")
    assert dpshift.verdicts(results).severity.tolist() == [0, 1, 2, 3]
    assert dpshift.verdicts(results, primary=True).effective.item() == pytest.approx(0.1, abs=0.01)


def test_the_seeds_that_would_settle_it_allow_for_the_second_look_that_they_take():
    found = []
    for looks in (1, 1000):
        results = planted(np.random.default_rng(0), {1: (0.85, 0.04)}, 3, 0.02, 20_000)
        results.record["looks"] = looks
        row = dpshift.verdicts(results, primary=True).iloc[0]
        found.append((row.test_rows_needed, row.seeds_needed))
    assert found[0] == (20_000, 12)  # a new study would need 6
    assert found[1] > found[0]


def test_intervals_stay_within_what_the_metric_allows():
    found = verdicts({1: (0.5, 0)}, seeds=2, noise=0.1)
    ends = found[["effective_low", "effective_high", "gain_low", "gain_high"]].to_numpy()
    assert (ends.min(), ends.max()) == (-1, 1)


def test_a_model_that_learns_nothing_has_a_large_delta_g_and_is_not_more_robust():
    section = sections.describe(planted(np.random.default_rng(0), {1: (0.1, 0)}))
    assert section.paper.tables[0].rows[-1][2].values["low"] > 0.2
    assert "is more robust than ERM:" not in str(section.findings[0])
    assert "compares it with an ERM that scores 0.1" in section.findings[0].context


def test_past_erm_s_best_a_lead_must_beat_the_curve_at_slopes_0_and_1():
    """At 0.96 the curve could stand anywhere from ERM's 0.772 to 0.832."""
    found = [
        verdicts({1: (0.96, lift)}, primary=True, seeds=8, noise=0.001).iloc[0]
        for lift in (0.06, -0.02, -0.1)
    ]
    assert [row.verdict for row in found] == ["more robust", "inconclusive", "less robust"]
    assert "no ERM run reaches" in found[1].reason


@pytest.mark.parametrize("bend", [-0.6, 0.6])
def test_a_bend_between_checkpoints_is_no_finding(bend):
    options = {"seeds": 6, "noise": 0.0005, "bend": bend, "rows": 200_000}
    found = verdicts({1: (0.25, 0), 2: (0.5, 0)}, **options)
    assert (found.effective.abs() > 0.004).all()
    assert (found.p_value > 0.05).all()


def test_a_loss_is_matched_on_itself():
    """A better calibration with no shift at all is no robustness."""
    results = planted(np.random.default_rng(0), {1: (0.6, 0)}, metric="calibration_error")
    is_accuracy = (results.table.metric == "accuracy") & (results.table.method == "sl")
    results.table.loc[is_accuracy, "value"] = 0.15
    assert dpshift.verdicts(results).effective.abs().max() < 0.015


def without_halves(results, metric="accuracy", **data):
    record = results.record | {"verdict_metric": metric, "data": results.record["data"] | data}
    return Results(results.table.assign(halves="", metric=metric), record)


def test_scores_without_halves_get_only_the_verdict_that_holds_for_any_rows():
    def primary(results):
        return dpshift.verdicts(results, primary=True).iloc[0]

    small, large = (
        planted(np.random.default_rng(0), {1: (0.85, lift)}, 6) for lift in (0.03, 0.15)
    )
    assert primary(small).verdict == primary(without_halves(large)).verdict == "more robust"
    assert "not paired by row" in primary(without_halves(small)).reason
    assert primary(without_halves(large, rows_per_person=40)).verdict == "inconclusive"
    assert "do not show how this metric varies" in primary(without_halves(large, "mse")).reason


def test_a_score_over_classes_is_no_sharper_than_its_rarest_class():
    results = without_halves(planted(np.random.default_rng(0), {1: (0.7, 0.15)}), "auc")
    table, found = results.table, []
    for size in (2000, 10):
        rare = table[table.step.isna()].assign(metric="rarest_class_rows", value=size)
        found.append(Results(pd.concat([table, rare], ignore_index=True), results.record))
    assert [dpshift.verdicts(one, primary=True).verdict.item() for one in (*found, results)] == [
        "more robust",
        "inconclusive",
        "no verdict",
    ]


def test_the_first_sentence_has_the_estimate_its_interval_and_epsilon():
    results = planted(np.random.default_rng(0), {1: (0.8, 0.12), 2: (0.8, -0.12), 3: (0.8, 0)})
    row, section = dpshift.verdicts(results, primary=True).iloc[0], sections.describe(results)
    interval = f"{row.effective:+.3f} [{row.effective_low:+.3f}, {row.effective_high:+.3f}]"
    ((answer, context),) = section.findings
    assert "DP-SGD (epsilon 2)" in answer
    assert interval in answer
    assert interval in section.tables[0].rows[0]
    assert "more robust at sigma 1, severity 1 and at" in context
    assert "less robust at sigma 2" in context


def test_one_seed_gives_no_verdict():
    results = planted(np.random.default_rng(0), {1: (0.7, 0.2)}, seeds=1)
    (finding,) = sections.describe(results).findings
    assert str(finding) == "No verdict: it takes two seeds or more."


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
    found = dpshift.verdicts(
        run_study(settings | {"train.epochs": 10, "seeds": range(3)}, dataset=data)
    )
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
        "seeds": range(3),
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
    delta_g = sections.describe(results).paper.tables[0].rows[-1][2].values
    assert delta_g["low"] > 0
    assert delta_g[""] > 0.15
    assert dpshift.verdicts(results).p_value.item() > 0.05


def test_erm_at_a_lower_learning_rate_is_not_called_more_robust():
    """It lies above the fast run's first checkpoints, which swing about, on every seed."""
    rival = {"weight_decay": 1e-12, "learning_rate": 0.003}
    settings = {"study": "subpopulation", "shift.severities": 5, "train.epochs": 10}
    settings |= {"methods": "erm,weight_decay", "weight_decay": rival, "seeds": range(10)}
    results = run_study(settings)
    fast_only = Results(results.table.query("method != 'erm+slow'"), results.record)
    assert dpshift.verdicts(fast_only).effective.item() > 0.04
    assert dpshift.verdicts(results).p_value.item() > 0.05

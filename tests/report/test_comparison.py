import math

import pytest

from dpshift.report import sections
from dpshift.report.shift.comparison import ShiftResults
from dpshift.studies import results, store
from dpshift.studies.verdict.compared import ERM

PRIVATE = {"noise_multiplier": 1.5, "epsilon": 2.38711, "tv_replace_one": 0.3921, "delta": 1e-5}
RECORD = {
    "config": {"study": "label", "seeds": [0], "delta": 1e-5},
    "data": {"name": "made up", "train_examples": 200_000},
    "model": "logistic",
    "runs_done": 1,
    "runs_planned": 1,
}


def run(method, seed, train, tests, severity=1, scenario="original"):
    privacy = PRIVATE if method == "sl" else {"epsilon": math.inf, "tv_replace_one": 1}
    shared = privacy | {"method": method, "seed": seed, "scenario": scenario, "metric": "accuracy"}
    return [shared | {"split": "train", "value": train}] + [
        shared | {"split": "test", "shift": f"s{i}", "severity": severity, "value": v, "count": 9}
        for i, v in enumerate(tests)
    ]


def study(*runs):
    found = results.Results(store.as_table([row for rows in runs for row in rows]), RECORD)
    return ShiftResults.of(found, found.table)


def cells(*runs, severity=1):
    """Each sample's mean, and its deviation over seeds."""
    found = study(*runs)
    row = found.beside_erm(found.methods[-1], severity)
    return {name: (one.interval(found.level).mean, one.deviation) for name, one in row.items()}


def test_gain_and_delta_g_by_hand():
    row = cells(
        run("erm", 0, 1.0, [0.8, 0.6]),
        run("sl", 0, 0.7, [0.6, 0.6]),
        run("erm", 1, 0.9, [0.7, 0.5]),
        run("sl", 1, 0.6, [0.5, 0.5]),
    )
    assert row["erm_test"] == pytest.approx((0.65, 0.0707), abs=1e-4)
    assert row["gain"] == pytest.approx((-0.1, 0))  # paired by seed
    assert row["fit_lost"] == pytest.approx((0.3, 0))
    assert row["delta_g"] == pytest.approx((0.2, 0))


def test_a_test_set_is_set_against_its_own_training_set():
    runs = [run(m, 0, 0.8, [0.8], 0, "even") for m in ("erm", "sl")]
    runs += [run(m, 0, 0.99, [0.5], 5, "skewed") for m in ("erm", "sl")]
    assert [cells(*runs, severity=s)["erm_train"][0] for s in (0, 5)] == [0.8, 0.99]


def test_delta_g_net_of_its_value_with_no_shift():
    erm = [run("erm", 0, 1.0, [test], s, f"set {s}") for s, test in enumerate((0.9, 0.6))]
    sl = [run("sl", 0, 0.7, [test], s, f"set {s}") for s, test in enumerate((0.7, 0.45))]
    rows = sections.describe(study(*erm, *sl).results).paper.tables[0].rows
    assert [(row[2], row[-1]) for row in rows] == [("+0.100", ""), ("+0.150", "+0.050")]


def test_a_seed_that_only_one_method_finished_is_left_out_of_differences():
    row = cells(run("erm", 0, 1, [0.8]), run("sl", 0, 1, [0.7]), run("erm", 1, 1, [0.1]))
    assert row["gain"][0] == pytest.approx(-0.1)


def test_the_summary_pools_severities_within_a_seed_and_skips_unfinished_seeds():
    runs = [
        run("erm", seed, 1, [value], severity, f"scenario {severity}")
        for seed, values in enumerate([(0.9, 0.8, 0.6), (0.9, 0.6, 0.4), (0.9, 0.9)])
        for severity, value in enumerate(values)
    ]
    found = study(*runs)
    pooled, absent = (
        found.cell(found.sample(ERM, "accuracy", s), "accuracy") for s in ([1, 2], [3])
    )
    assert (pooled.values[""], pooled.values["sd"]) == pytest.approx((0.6, 0.1414), abs=1e-4)
    assert absent == "n/a"


def test_a_diverged_seed_is_not_averaged_away():
    row = cells(
        *(run("erm", seed, 1, [0.8, 0.8]) for seed in (0, 1)),
        run("sl", 0, 1, [0.7, 0.7]),
        run("sl", 1, 1, [0.7, math.nan]),
    )
    assert math.isnan(row["test"][0])
    assert math.isnan(row["gain"][0])


@pytest.mark.parametrize("methods", [("erm", "sl"), ("sl",), ("erm",)])
def test_epsilon_and_tv_stand_beside_every_sigma(methods):
    table = store.as_table([row for method in methods for row in run(method, 0, 0.9, [0.8])])
    section = sections.describe(results.Results(table, RECORD))
    lines = [
        " ".join(line)
        for shown in (section.summary, *section.tables)
        for line in ([shown.caption], shown.header, *shown.rows)
    ]
    with_sigma = [line for line in lines if "sigma 1.5" in line]
    assert bool(with_sigma) == ("sl" in methods)
    assert all("2.388" in line and "0.393" in line for line in with_sigma)
    assert [warning[:8] for warning in section.warnings] == ["One seed", "Delta is"]


def test_an_unfinished_fold_is_left_out_of_both_methods():
    rows = [
        *run("erm", 0, 1, [0.8], scenario="fold A"),
        *run("sl", 0, 1, [0.8], scenario="fold A"),
        *run("erm", 0, 1, [0.4], scenario="fold B"),
    ]
    rows += [row | {"metric": "steps"} for row in rows if row["split"] == "train"]
    section = sections.describe(results.Results(store.as_table(rows), RECORD | {"runs_planned": 4}))
    assert section.summary.rows[1][-1] == "+0.000"
    assert "fold B is unfinished, so scores are of fold A alone." in section.warnings
    # A balanced method can have fewer points on one fold, and a finished study loses none.
    section = sections.describe(results.Results(store.as_table(rows), RECORD))
    assert section.summary.rows[0][4] == "0.600"


def test_the_gap_beside_the_tv_bound_weighs_equal_test_groups_as_in_training():
    train, test = run("sl", 0, 0.9, [0.6], severity=0)
    test |= {"origin": "resampled"}
    rows = [train, test, test | {"metric": "train_weighted_accuracy", "value": 0.88}]
    tables = sections.describe(results.Results(store.as_table(rows), RECORD)).tables
    assert tables[1].rows[0][1:] == ("0.900", "0.880", "+0.020", "0.393")

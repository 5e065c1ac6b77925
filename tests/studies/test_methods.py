import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dpshift
from dpshift import Dataset, DpshiftError, Split, run_study
from dpshift.cli import main
from dpshift.privacy import accounting
from dpshift.report import sections
from dpshift.studies import config, plan, timing
from dpshift.studies.results import selected
from dpshift.studies.shift import methods, subpopulation
from dpshift.training import loop


def first_run(settings, **parts):
    return plan.prepare(settings, None, **parts).runs[0].source


def test_a_sweep_by_epsilon_replaces_the_sigmas_and_batch_sizes_compete_within_it(quick):
    sl = {"batch_size": (18, 180), "learning_rate": 0.5, "epsilons": "2,8"}
    short = {"train.epochs": 3, "shift.draws": 1}
    results = run_study(quick | {"study": "label", "methods": "sl", "sl": sl, "seeds": 0} | short)
    runs = results.table.query("metric == 'steps'")
    assert runs.noise_multiplier.nunique() == len(runs) == 4
    assert (runs.epsilon / runs.target_epsilon).between(0.99, 1).all()
    assert results.selected.query("metric == 'steps'").target_epsilon.tolist() == [2, 8]
    assert [row[0] for row in sections.describe(results).summary.rows] == [
        "DP-SGD, target epsilon 2",
        "DP-SGD, target epsilon 8",
    ]


def test_each_control_has_one_half_of_dp_sgd_and_claims_no_privacy(quick):
    sl = {"batch_size": 180, "clip_norm": 0.5, "noise_multipliers": 3}
    settings = quick | {"study": "label", "sl": sl, "seeds": 0, "methods": "clip_only,noise_only"}
    clipped, noised = (run.source for run in plan.prepare(settings, None).runs)
    assert (clipped.plan.clip_norm, clipped.plan.noise_stddev, clipped.point.unclipped_noise) == (
        0.5,
        0,
        0,
    )
    assert noised.plan.clip_norm == math.inf
    assert set(run_study(settings).table.epsilon) == {math.inf}


def test_a_control_cannot_tune_its_noise_or_clipping_away(quick):
    sl = {
        "batch_size": 180,
        "learning_rate": 0.5,
        "clip_norm": (0.001, 1, 100),
        "noise_multipliers": 4,
    }
    settings = {"study": "label", "methods": "sl,clip_only,noise_only", "sl": sl, "seeds": 0}
    results = run_study(quick | settings)
    for way in ("validation", "oracle"):
        assert set(results.judged(way=way).selected.query("method != 'sl'").clip_norm) == {1}
    alone = selected(results.table.query("method != 'sl'"), "accuracy")
    assert alone.groupby("method").clip_norm.max().to_dict() == {
        "clip_only": 0.001,
        "noise_only": 100,
    }


def test_a_slow_erm_run_is_added_unless_the_grid_has_one():
    def slow_rates(rates):
        runs = plan.prepare({"study": "label", "seeds": 0, "erm.learning_rate": rates}, None).runs
        return [run.source.point.learning_rate for run in runs if run.source.is_slow]

    assert (slow_rates((0.1, 0.3)), slow_rates((0.01, 0.3))) == ([0.01], [])


def trained(run):
    return next(loop.run(run.problem(), run.optimizer, [run.stacked]))[1]


def test_noise_only_moves_the_parameters_by_sl_s_noise(quick):
    rows = Split(np.zeros((200, 500), np.float32), np.arange(200) % 2)  # no gradient on the kernel
    train = {"epochs": 4, "momentum": 0, "patience": 0, "validation_fraction": 0}
    sl = {"batch_size": 50, "clip_norm": 0.5, "noise_multipliers": 3}
    settings = {
        "study": "label",
        "methods": "noise_only",
        "train": train,
        "sl": sl,
        "erm.learning_rate": 2,
    }
    run = first_run(settings, dataset=Dataset("blank", rows, rows, "ab"))
    kernel = trained(run).variables["params"]["Dense_0"]["kernel"]
    assert kernel.std() == pytest.approx(2 * 3 * 0.5 / 50 * math.sqrt(16), rel=0.07)


def test_weight_decay_shrinks_the_parameters(quick):
    def norm(method, **section):
        settings = {"study": "label", "methods": method, "sl": {}, method: section}
        variables = trained(first_run(quick | settings)).variables
        return sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(variables))

    assert norm("weight_decay", weight_decay=0.1) < norm("erm") / 4


def test_dp_is_sgd_lifts_the_worst_group_at_equal_epsilon_and_says_what_it_read():
    settings = {"study": "subpopulation", "methods": "sl,dp_is_sgd", "sl.epsilons": 8, "seeds": 0}
    settings |= {"shift.severities": 5, "sl.batch_size": 100, "train.epochs": 15}
    # The unshifted training set would double the calibration, and nothing here reads it.
    results = run_study(settings, shift=lambda *given: subpopulation.scenarios(*given)[1:])
    rows = results.table.query("severity == 5 and metric == 'worst_group_accuracy'").set_index(
        "method"
    )
    assert rows.value.dp_is_sgd > rows.value.sl + 0.1
    assert rows.epsilon.between(7.9, 8).all()
    smallest = results.table.query("scenario == 'minority 5%' and split == 'train'")["count"].min()
    mechanism = {"noise_multiplier": rows.noise_multiplier.dp_is_sgd, "steps": 182, "delta": 1e-5}
    assert rows.epsilon.dp_is_sgd == dpshift.epsilon(
        **mechanism, sampling_rate=100 / (4 * smallest)
    )
    assert "sizes of the groups, which epsilon does not" in " ".join(
        sections.describe(results).summary.notes
    )


def test_balanced_dp_sgd_stores_an_epsilon_that_covers_its_counts(quick, trainings):
    settings = {"study": "subpopulation", "methods": "dp_balanced", "seeds": 0}
    settings |= {"shift.severities": 5, "dp_balanced.balance": 1, "sl.noise_multipliers": 5}
    settings = config.flatten(quick) | settings
    table = run_study(settings, shift=lambda *given: subpopulation.scenarios(*given)[1:]).table
    ((problem, run),) = trainings
    assert (run.plan.balance, problem.averaging, problem.patience) == (1, 0.99, None)
    mu = math.hypot(math.sqrt(20) / 5, 1 / run.plan.count_stddev)
    assert table.epsilon.unique() == pytest.approx([accounting.gaussian_epsilon(mu, 1e-5)])


def test_no_row_has_a_say_in_the_groups_that_balanced_dp_sgd_counts():
    rows = Split(np.ones((4, 1)), np.array([0, 0, 1, 1]), np.array([2, 2, 0, -1]))
    dataset = Dataset("few", rows, rows, "ab", group_names=("x", "empty", "z"))
    numbers, count = methods.listed_groups(dpshift.Scenario(dataset, []))
    assert (numbers.tolist(), count) == ([2, 2, 0, 3], 4)


def test_a_balanced_batch_is_no_larger_than_the_smallest_group_allows(quick):
    rows = Split(np.ones((200, 1)), np.arange(200) < 5)
    settings = {"study": "label", "methods": "reweighting", "erm.batch_size": (8, 64, 128)}
    settings |= {"erm.learning_rate": 0.1, "seeds": 0}
    runs = plan.prepare(settings, None, Dataset("rare", rows, rows, "ab", rows)).runs
    assert [run.source.plan.batch_size for run in runs] == [8, 10]


def test_rows_of_no_group_count_with_the_largest():
    rows = Split(np.ones((5, 1)), [0, 1, 0, 1, 0], [[3, 0], [3, 1], [2, 0], [-1, 0], [3, -1]])
    assert methods.balance_group_sizes(Dataset("some", rows, rows, "ab")) == (1, 4)


def test_corrections_follow_their_run_and_store_no_validation_score(quick):
    settings = {"study": "label", "corrections": "label_shift,last_layer", "seeds": 0}
    settings |= {"methods": "sl", "sl.learning_rate": (1e-3, 0.5), "sl.noise_multipliers": 5}
    results = run_study(quick | settings)
    chosen = results.selected.groupby("method")
    assert list(chosen.groups) == ["sl", "sl+label_shift", "sl+last_layer"]
    assert results.selected.learning_rate.nunique() == 1
    assert chosen.split.nunique().tolist() == [3, 2, 2]
    epsilons = [row[1] for row in sections.describe(results).summary.rows]
    assert epsilons[1:] == [f"{epsilons[0]} for training rows only"] * 2


def test_a_correction_of_a_diverged_run_is_undefined(quick):
    settings = {"study": "label", "corrections": "label_shift,last_layer", "seeds": 0, "sl": {}}
    settings |= {"methods": "weight_decay", "weight_decay.weight_decay": 1e30, "train.patience": 0}
    assert run_study(quick | settings).table.query("metric == 'accuracy'").value.isna().all()


def test_augmentation_needs_images_or_the_user_s_own(quick):
    rows = Split(np.ones((200, 1)), np.arange(200) % 2)
    settings = quick | {"study": "label", "methods": "augmented", "seeds": 0, "train.epochs": 1}
    with pytest.raises(DpshiftError, match="pass your own augment"):
        run_study(settings, dataset=Dataset("table", rows, rows, "ab"))
    assert run_study(
        settings, dataset=Dataset("table", rows, rows, "ab"), augment=lambda _, x: x
    ).is_complete


def test_a_dry_run_prints_runs_epsilons_and_a_time_and_writes_nothing(tmp_path, capsys):
    flags = (
        "--config.sl.noise_multipliers=1.5 --config.sl.batch_size=1213,600 --config.train.epochs=2"
    )
    assert main.run(["label", "--dry_run", f"--out={tmp_path}/o", *flags.split()]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("label on digits: 32 runs, then more as needed, up to 32 seeds")
    for batch, steps in ((1213, 2), (600, 5)):
        epsilon = dpshift.epsilon(
            noise_multiplier=1.5, sampling_rate=batch / 1213, steps=steps, delta=1e-5
        )
        (shown,) = re.findall(rf"sigma 1.5 +{batch} +{steps} +1.5 +([\d.]+) by", printed)
        assert epsilon <= float(shown) < epsilon + 0.001
    assert re.search(r"Estimated time on this machine: about \d", printed)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_refuses_the_folder_that_the_run_would(tmp_path, capsys):
    (tmp_path / "results.csv").touch()
    assert main.run(["label", "--dry_run", f"--out={tmp_path}"]) == 2
    assert "someone else's results.csv" in capsys.readouterr().err


def test_the_estimate_adds_up_timed_steps(quick, monkeypatch):
    monkeypatch.setattr(timing, "monotonic", lambda: 0)
    monkeypatch.setattr(timing, "_step_seconds", lambda run, *_: run.plan.batch_size / 100)
    monkeypatch.setattr(timing, "_row_seconds", lambda run: (0, 0))
    runs = plan.prepare(quick | {"study": "label"}, None).runs
    assert timing.seconds(runs) == pytest.approx(2 * (2 * 29 * 128 + 2 * 20 * 180) / 100)


@pytest.mark.parametrize(
    "line", ["margin --config.margin.epsilons=4", "label --config.methods=adaptive_margin"]
)
def test_a_dry_run_covers_the_margin_classifier(line, capsys):
    assert main.run([*line.split(), "--dry_run"]) == 0
    assert re.search(r"(?s)epsilon \d: 3 runs.*Estimated time", capsys.readouterr().out)

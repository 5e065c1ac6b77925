"""Seeds until it is settled, widened grids, bootstrap draws, and extending a finished study."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import dpshift
from dpshift import Dataset, DpshiftError, Split, run_study
from dpshift.report import sections
from dpshift.studies import config as configs
from dpshift.studies import plan, run, schedule
from dpshift.studies.verdict.judge import Judge

# Full batches keep the accountant quick, and one width of stack is compiled once.
SETTINGS = {"study": "covariate", "train.epochs": 6, "train.checkpoints": 4, "metrics": "accuracy"}
SETTINGS |= {"erm.batch_size": 180, "sl.batch_size": 180, "sl.noise_multipliers": 20}
FIXED = SETTINGS | {"erm.learning_rate": (0.03, 0.3), "sl.learning_rate": (0.1, 0.3)}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)

    def rows(count, spread=1.0):
        y = rng.integers(2, size=count)
        return Split(rng.normal(0.5 * (2 * y - 1)[:, None], spread, (count, 4)).astype("f4"), y)

    return Dataset("made up", rows(200), rows(2000), "ab", shifted={"noisier": rows(2000, 1.5)})


def study(data, settings, out=None, **options):
    return run_study(settings, out, dataset=data, stack_size=4, **options)


def runs_of(results):
    return results.table.query("metric == 'steps' and draw.isna()")


@pytest.fixture
def wanting(monkeypatch):
    """Makes the rule want more seeds until there are so many."""

    def want(seeds):
        monkeypatch.setattr(
            Judge, "wants_more_seeds", lambda judge: len(judge.study.results.seeds) < seeds
        )

    return want


def test_seeds_are_added_up_to_the_limit_on_the_settings_that_count(data, tmp_path, wanting):
    wanting(99)
    results = study(data, FIXED | {"max_seeds": 12}, tmp_path)
    assert results.is_complete
    assert results.seeds == list(range(12))
    counts = runs_of(results).groupby(["method", "learning_rate"]).seed.nunique()
    assert (counts["erm"].tolist(), sorted(counts["sl"])) == ([12, 12], [8, 12])
    assert results.selected.query("method == 'sl'").seed.nunique() == 12
    assert dpshift.verdicts(results, primary=True).seeds.item() == 12
    pd.testing.assert_frame_equal(dpshift.load_results(tmp_path).table, results.table)


def test_a_settled_study_stops_at_its_first_look(data):
    results = study(data, FIXED | {"equal_within": 0.5})
    assert len(results.seeds) == 8
    assert dpshift.verdicts(results, primary=True).verdict.item() == "equal"


@pytest.mark.parametrize(
    ("settings", "seeds"),
    [
        ({}, 32),
        ({"max_steps": 24 * 10}, 10),
        ({"max_steps": 1}, 3),
        ({"methods": "sl"}, 3),
        ({"seeds": (5, 9)}, 2),
    ],
)
def test_the_most_seeds_follow_from_the_stated_limits(data, settings, seeds):
    given = {k: v for k, v in FIXED.items() if "methods" not in settings or k.startswith("s")}
    assert plan.prepare(given | settings, None, data).record["most_seeds"] == seeds


def test_a_study_that_dies_in_a_later_round_goes_on_to_the_same_results(data, tmp_path, wanting):
    wanting(10)
    settings = FIXED | {"max_seeds": 10}

    def die(label, share):
        if label.startswith("round 2") and share > 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study(data, settings, tmp_path, on_progress=die)
    partial = dpshift.load_results(tmp_path)
    assert not partial.is_complete
    assert 32 < partial.record["runs_done"] < partial.record["runs_planned"] == 38
    with pytest.raises(DpshiftError, match="finish it as it began before you extend it"):
        study(data, settings | {"max_seeds": 20}, tmp_path)
    pd.testing.assert_frame_equal(
        study(data, settings, tmp_path).table, study(data, settings).table
    )


def test_of_two_workers_the_last_to_finish_makes_the_later_rounds(data, tmp_path, wanting):
    wanting(10)
    settings, found = FIXED | {"max_seeds": 10}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "workers_sharing", lambda *_: [0, 1])
        # Both deal the first round before either has written a run.
        shares = schedule.deal(plan.prepare(settings, None, data).runs, range(32), 2)
        patch.setattr(schedule, "deal", lambda *_: shares)
        for worker in (0, 1):
            patch.setattr(run.jax, "process_index", lambda worker=worker: worker)
            found.append(study(data, settings, tmp_path, split="runs"))
    assert [one.is_complete for one in found] == [False, True]
    assert [one.record["runs_done"] for one in found] == [len(shares[0]), 38]
    assert dpshift.load_results(tmp_path).seeds == list(range(10))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "results.csv"]


def test_default_grids_are_widened_at_most_twice_for_each_method(data):
    """In three steps on such small inputs, high learning rates win."""

    def log_loss(outputs, labels):
        return np.logaddexp(0, (outputs[:, 1] - outputs[:, 0]) * (1 - 2 * labels)).mean()

    faint = data.changed(lambda split: split.with_inputs(split.x / 4))
    settings = SETTINGS | {"seeds": (0, 1), "sl.noise_multipliers": 0.01, "train.epochs": 3}
    results = study(faint, settings | {"verdict_metric": log_loss})
    tried = runs_of(results).groupby("method").learning_rate.agg(lambda rates: sorted({*rates}))
    assert tried.to_dict() == {"erm": [0.003, 0.03, 0.3, 0.9, 3], "sl": [0.01, 0.1, 1, 3, 9]}
    notes = " ".join(sections.describe(results).summary.notes)
    assert "edge of the grid: the greatest learning rate for ERM." in notes


def test_a_grid_from_the_user_or_under_private_tuning_is_never_widened():
    def widened(settings):
        return configs.resolve({"study": "label", "data.name": "adult"} | settings).widen

    defaults = configs.flatten(dpshift.default_config("label", "adult"))
    assert widened({}) == widened(defaults) == configs._WIDENABLE
    assert "sl.learning_rate" not in widened({"sl.learning_rate": defaults["sl.learning_rate"]})
    assert "erm.learning_rate" not in widened(defaults | {"erm.learning_rate": (0.1, 1.0)})
    assert widened({"tuning": "private"}) == ()


def test_own_data_gets_round_epsilons_and_the_paper_s_data_its_sigmas():
    def levels(name, **given):
        section = configs.resolve({"study": "label", "data.name": name, "sl": given}).sl
        return section.noise_multipliers, section.epsilons

    assert levels("mine.csv") == ((), (1, 3, 8))
    assert levels("mine.csv", noise_multipliers=2) == ((2,), ())
    assert levels("cifar10") == ((0.1, 0.5, 1.5), ())


def test_more_seeds_and_methods_extend_a_folder_and_repeat_no_run(data, tmp_path, trainings):
    first = study(data, FIXED | {"seeds": (0, 1)}, tmp_path)
    trainings.clear()
    more = FIXED | {"seeds": 2, "methods": "weight_decay", "weight_decay.weight_decay": 0.1}
    extended = study(data, more, tmp_path)
    assert len(trainings) == 4 + 3 * 2
    assert (first.record["looks"], extended.record["looks"]) == (1, 2)
    whole = study(data, more | {"seeds": (0, 1, 2), "methods": "erm,sl,weight_decay"})
    pd.testing.assert_frame_equal(extended.table, whole.table)
    again, once = (dpshift.verdicts(r, primary=True) for r in (extended, whole))
    assert (again.effective == once.effective).all()
    assert again.effective_low[0] < once.effective_low[0]

    trainings.clear()
    assert study(data, more | {"seeds": 0}, tmp_path).seeds == [0, 1, 2]
    assert not trainings
    for name, value in {"equal_within": 0.05, "sl.clip_norm": 2}.items():
        with pytest.raises(DpshiftError, match=f"differs in {name}"):
            study(data, more | {"seeds": 3, name: value}, tmp_path)


def test_a_crash_while_extending_leaves_the_finished_study_whole(data, tmp_path):
    first = study(data, FIXED | {"seeds": (0, 1)}, tmp_path)

    def die(label, share):
        if share > 0.7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        study(data, FIXED | {"seeds": range(4)}, tmp_path, on_progress=die)
    pd.testing.assert_frame_equal(dpshift.load_results(tmp_path).table, first.table)
    assert study(data, FIXED | {"seeds": range(4)}, tmp_path).seeds == [0, 1, 2, 3]


def test_bootstrap_draws_widen_the_interval_and_change_no_score(data):
    settings = FIXED | {"seeds": range(3), "sl.noise_multipliers": 0.1}
    plain, drawn = (study(data, settings | {"training_draws": draws}) for draws in (0, 3))
    pd.testing.assert_frame_equal(plain.selected, drawn.selected)
    assert drawn.table.query("metric == 'steps'").draw.value_counts().tolist() == [9] * 3
    narrow, wide = (dpshift.verdicts(r, primary=True).iloc[0] for r in (plain, drawn))
    assert wide.effective == narrow.effective
    assert wide.effective_low < narrow.effective_low < narrow.effective_high < wide.effective_high


def test_a_bootstrap_draw_takes_whole_persons(data):
    train = dataclasses.replace(data.train, units=np.arange(200) // 4)
    settings = FIXED | {"seeds": 0, "training_draws": 2, "sl.batch_size": 10}
    runs = plan.prepare(settings, None, dataclasses.replace(data, train=train)).runs
    real, drawn = (runs[place].source.scenario.dataset.train for place in (0, -1))
    persons = {real.x[real.units == unit].tobytes() for unit in set(real.units)}
    copies = [drawn.x[drawn.units == unit].tobytes() for unit in set(drawn.units)]
    assert len(copies) == len(persons) > len(set(copies))
    assert set(copies) < persons

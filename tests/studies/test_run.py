import json

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import dpshift
from dpshift import Dataset, DpshiftError, Scenario, ShiftedSet, Split, run_study
from dpshift.report import sections
from dpshift.studies import merge, store
from dpshift.studies.results import Results


def test_each_model_is_trained_once_and_scored_on_every_test_set(quick, trainings, tmp_path):
    shares = []
    settings = quick | {"study": "covariate", "shift.corruptions": ("contrast", "impulse_noise")}
    table = run_study(settings, tmp_path, on_progress=lambda _, share: shares.append(share)).table
    assert len(trainings) == 2 * (3 + 1)  # and a slow ERM run
    tests = table.query("split == 'test' and metric == 'accuracy' and method in ['erm', 'sl']")
    assert len(tests) == 2 * 3 * (1 + 2 * 5)
    by_severity = tests[tests.method == "erm"].groupby("severity").value.mean()
    assert by_severity[0] > 0.85 > by_severity[5]
    assert np.all(np.diff(shares) > -1e-9)
    assert shares[-1] == pytest.approx(1)
    pd.testing.assert_frame_equal(store.load(tmp_path).table, table, check_exact=True)


def test_erm_can_run_for_less_long_and_corruptions_can_take_a_subset(quick, trainings, tmp_path):
    shift = {"corruptions": ("contrast",), "severities": (1, 2), "examples": 7}
    train = {"epochs": 20, "checkpoints": 0}
    settings = quick | {"study": "covariate", "seeds": 0, "shift": shift, "train": train}
    run_study(settings | {"erm": {"epochs": 3, "batch_size": 90}}, tmp_path)
    results = store.load(tmp_path)
    assert sorted(run.plan.steps for _, run in trainings) == [6, 20, 20]
    tests = results.table.query("split == 'test' and metric == 'accuracy'")
    sevenths = (7 * tests.value - (7 * tests.value).round()).abs() < 1e-6
    assert sevenths[tests.severity > 0].all()
    assert not sevenths[tests.severity == 0].all()

    older = json.loads(json.dumps(results.record))  # as if from before the setting
    del older["config"]["erm"]["epochs"]
    assert merge.difference(Results(results.table, older), results) == "erm.epochs"


def test_stored_epsilon_is_that_of_the_plan_that_ran(quick, trainings):
    sl = {"batch_size": 45, "noise_multipliers": 3.0}
    table = run_study(quick | {"study": "label", "methods": "sl", "sl": sl}).table
    problem, run = trainings[0]
    assert (len(problem.data[0]), len(problem.validation[0]), run.plan.steps) == (180, 20, 80)
    mechanism = {"noise_multiplier": 3.0, "sampling_rate": 0.25, "steps": 80}
    assert set(table.epsilon) == {dpshift.epsilon(**mechanism, delta=1e-5)}
    tv = dpshift.total_variation(**mechanism, relation="replace-one")
    assert set(table.tv_replace_one) == {tv}


def test_runs_share_no_key_but_start_alike_within_a_seed(quick, trainings):
    table = run_study(quick | {"study": "subpopulation", "shift.severities": 5}).table
    for name, distinct in (("key", 2 * 2 * 4), ("init_key", 2)):
        keys = [jax.random.key_data(getattr(run, name)).tolist() for _, run in trainings]
        assert len(set(map(tuple, keys))) == distinct
    worst = table[(table.metric == "worst_group_accuracy") & (table.method == "erm")]
    clean, shifted = worst[worst.split == "test"].groupby("severity").value.mean()
    assert shifted < clean - 0.2


def test_a_run_does_not_depend_on_which_others_ran(quick):
    whole = run_study(quick | {"study": "label"}, stack_size=1).table
    alone = run_study(quick | {"study": "label", "seeds": 1, "methods": "sl"}, stack_size=1).table
    assert alone.value.tolist() == whole[(whole.seed == 1) & (whole.method == "sl")].value.tolist()


@pytest.mark.parametrize("study", ["covariate", "label", "subpopulation"])
def test_the_adaptive_margin_classifier_is_a_method_of_each_shift_study(study, quick):
    settings = {"study": study, "methods": ("erm", "adaptive_margin"), "shift.severities": 5}
    settings |= {"seeds": 0, "sl": {}, "adaptive_margin.epsilons": (0.05, 50)}
    settings |= {"shift.corruptions": "contrast"} if study == "covariate" else {}
    results = run_study(quick | settings)
    tests = results.table.query("split == 'test' and metric == 'accuracy'")
    tests = tests[tests.step.isna()]
    clean = tests[tests.severity == 0].groupby("epsilon").value.mean()
    assert clean[0.05] + 0.15 < clean[50] > 0.75
    shifted = tests[tests.severity == 5].groupby("epsilon").value.mean()
    name, epsilon, _, _, _, gain, *_ = sections.describe(results).summary.rows[-1]
    assert (name, epsilon) == ("Adaptive margin", "50 (weak)")
    assert float(gain) == pytest.approx(shifted[50] - shifted[np.inf], abs=5e-4)


def test_the_adaptive_margin_classifier_is_not_set_against_a_network(quick):
    model = nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(4), nn.tanh, nn.Dense(10)])
    with pytest.raises(DpshiftError, match="model=logistic"):
        run_study(quick | {"study": "label", "methods": "adaptive_margin"}, model=model)


def test_a_folder_from_before_a_setting_existed_is_still_the_same_study(quick, tmp_path):
    settings = quick | {"study": "label", "methods": "erm", "sl": {}, "seeds": 0}
    first = run_study(settings, tmp_path).table
    record = json.loads((tmp_path / store.CONFIG).read_text())
    del record["config"]["adaptive_margin"]
    (tmp_path / store.CONFIG).write_text(json.dumps(record))
    pd.testing.assert_frame_equal(run_study(settings, tmp_path).table, first)


def test_the_margin_study_beats_the_majority_class():
    table = run_study({"study": "margin", "margin": {"epsilons": 4, "classes": (0, 1)}}).table
    accuracy = table[table.split == "test"].groupby("method").value.mean()
    assert accuracy["adaptive_margin"] > 0.95 > 0.6 > accuracy["majority"]


def test_own_data_model_shift_and_optimiser_are_plain_values(quick, tmp_path):
    x = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
    rows = Split(x, x[:, 0] > 0)

    def mirrored(dataset, config):
        flipped = Split(-dataset.test.x, dataset.test.y)
        tests = [ShiftedSet("none", 0, lambda: rows), ShiftedSet("=1+1", 1, lambda: flipped)]
        return [Scenario(dataset, tests)]

    results = run_study(
        quick | {"study": "covariate", "erm.learning_rate": 0.3},
        tmp_path,
        dataset=Dataset("<script>", rows, rows, ["low", "high"]),
        model=nn.Dense,
        shift=mirrored,
        optimizer=optax.adam,
    )
    erm = (
        results.table.query("method == 'erm' and metric == 'accuracy'")
        .groupby("shift")
        .value.mean()
    )
    assert erm["none"] > 0.9 > 0.1 > erm["=1+1"]
    assert ",'=1+1," in (tmp_path / "results.csv").read_text()
    page = dpshift.write_report(tmp_path).read_text(encoding="utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert ">=1+1<" in page


def test_results_of_own_parts_are_never_replaced(quick, tmp_path):
    settings = quick | {"study": "label", "methods": "erm", "sl": {}, "seeds": 0}
    run_study(settings, tmp_path, optimizer=lambda rate: optax.sgd(rate))
    with pytest.raises(DpshiftError, match="differs in the optimizer given from Python"):
        run_study(settings, tmp_path, optimizer=lambda rate: optax.adam(rate))


class InterruptError(Exception):
    pass


def interrupt(label, share):
    if share > 0.6:
        raise InterruptError


@pytest.mark.usefixtures("nothing_drawn")
def test_an_interrupted_study_keeps_its_runs_and_says_it_is_partial(quick, tmp_path):
    with pytest.raises(InterruptError):
        run_study(quick | {"study": "label"}, tmp_path, on_progress=interrupt, stack_size=1)
    assert "Partial study: 4 of 8" in dpshift.write_report(tmp_path).read_text(encoding="utf-8")


def test_finished_results_survive_an_interrupted_or_a_different_study(quick, tmp_path):
    settings = quick | {"study": "label"}
    run_study(settings, tmp_path)
    before = (tmp_path / "results.csv").read_bytes()
    with pytest.raises(InterruptError):
        run_study(settings, tmp_path, on_progress=interrupt)
    with pytest.raises(DpshiftError, match="differs in delta"):
        run_study(settings | {"delta": 1e-6}, tmp_path)
    assert (tmp_path / "results.csv").read_bytes() == before
    record = json.loads((tmp_path / "config.json").read_text())
    assert record["environment"]["versions"]["jax"] == jax.__version__
    assert run_study(record["config"], tmp_path).is_complete
    assert (tmp_path / "results.csv").read_bytes() == before


def test_an_nnx_class_is_built_from_its_number_of_outputs(quick):
    class Mine(nnx.Module):
        def __init__(self, outputs, rngs):
            self.layer = nnx.Linear(64, outputs, rngs=rngs)

        def __call__(self, x):
            return self.layer(x.reshape(len(x), -1))

    settings = quick | {"study": "label", "methods": "erm", "sl": {}, "seeds": 0}
    table = run_study(settings, model=Mine).table
    assert (
        table.query("severity == 0 and method == 'erm' and metric == 'accuracy'").value.item() > 0.8
    )

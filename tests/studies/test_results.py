import math

import jax
import pytest

from dpshift import DpshiftError, run_study
from dpshift.report import sections
from dpshift.studies import store
from dpshift.studies.results import selected


def chosen(validation_scores):
    """By learning rate, each seed's score. The test scores favour the last rate."""
    run = {
        "method": "erm",
        "noise_multiplier": 0,
        "batch_size": 8,
        "clip_norm": math.inf,
        "metric": "auc",
    }
    rows = [
        run | {"learning_rate": rate, "seed": seed, "split": split, "value": value}
        for rate, scores in validation_scores.items()
        for seed, score in enumerate(scores)
        for split, value in (("validation", score), ("test", rate))
    ]
    return set(selected(store.as_table(rows), "auc").learning_rate)


def test_the_best_mean_on_validation_rows_wins():
    assert chosen({1: [0.6, 0.6], 2: [0.7, 0.7], 3: [0.9, 0.4]}) == {2}


def test_a_partial_grid_is_ranked_on_the_seeds_that_all_have_finished():
    assert chosen({1: [0.5, 1.0], 2: [0.7], 3: [0.6]}) == {2}


def test_a_setting_that_diverged_does_not_win():
    assert chosen({1: [0.6, 0.6], 2: [0.9, math.nan], 3: [0.5]}) == {1}
    assert chosen({1: [math.nan], 2: [math.nan]}) == {1}


def test_a_grid_stores_every_run_and_reports_the_chosen_ones(quick, trainings):
    grid = {"erm.learning_rate": "1e-9,0.3", "sl.clip_norm": (1e-9, 1), "sl.noise_multipliers": 0.1}
    results = run_study(quick | {"study": "label"} | grid)
    keys = {tuple(jax.random.key_data(run.key).tolist()) for _, run in trainings}
    assert len(keys) == results.record["runs_planned"] == 8
    settings = results.selected[["method", "learning_rate", "clip_norm"]].drop_duplicates()
    assert settings.to_numpy().tolist() == [
        ["erm", 0.3, math.inf],
        ["erm+checkpoint", 0.3, math.inf],
        ["sl", 0.5, 1],
    ]
    section = sections.describe(results)
    erm = results.table.query("method == 'erm' and metric == 'accuracy'")
    best = erm.query("learning_rate == 0.3 and severity == 0").value.mean()
    assert section.summary.rows[0][3].startswith(f"{best:.3f}")
    assert "epsilon does not cover that search" in " ".join(section.summary.notes)
    assert section.body.tables[-1].rows[0][2:8] == ("0.3", "128", "none", "none", "none", "2")


def test_a_grid_needs_validation_rows(quick):
    settings = {"train.validation_fraction": 0, "train.patience": 0, "erm.batch_size": (8, 16)}
    with pytest.raises(DpshiftError, match="choosing among settings needs validation rows"):
        run_study(quick | {"study": "label"} | settings)

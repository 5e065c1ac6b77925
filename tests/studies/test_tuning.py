"""Studies whose epsilon covers the choice among settings."""

import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import dpshift
from dpshift import Dataset, DpshiftError, Scenario, Split, run_study
from dpshift.privacy import noise
from dpshift.privacy.accounting import gaussian_epsilon
from dpshift.report import sections
from dpshift.studies import config, metrics, plan, store
from dpshift.studies.results import selected
from dpshift.studies.shift import tuning

GRID = {"batch_size": 180, "learning_rate": (1e-6, 0.5, 2.0), "epsilons": 8}
STUDY = {
    "study": "label",
    "tuning": "private",
    "seeds": (0, 1),
    "data.train_examples": 200,
    "metrics": "accuracy",
    "shift": {"draws": 1, "severities": 5},
    "train": {"epochs": 8, "checkpoints": 2},
    "sl": GRID,
}
STORED = Path(__file__).with_name("version_4")


def test_the_target_is_the_whole_search_s_and_no_trial_stops_early(trainings):
    results = run_study(STUDY)
    sl = results.table[results.table.method == "sl"]
    (sigma,), (whole,) = set(sl.noise_multiplier), set(sl.search_epsilon)
    assert whole == pytest.approx(gaussian_epsilon(math.sqrt(3 * 8) / sigma, 1e-5))
    assert 7.95 < whole <= 8
    assert set(sl.epsilon) == {gaussian_epsilon(math.sqrt(8) / sigma, 1e-5)}
    private = [problem for problem, run in trainings if run.plan.noise_multiplier]
    assert len(private) == 2 * 3
    assert all(problem.validation is None for problem in private)

    chosen = results.selected.query("method == 'sl' and metric == 'noisy_score'")
    best = sl[sl.metric == "noisy_score"].groupby("seed").value.max()
    assert chosen.sort_values("seed").value.tolist() == best.tolist()
    assert dpshift.verdicts(results).search_epsilon.tolist() == [whole]


@pytest.mark.usefixtures("nothing_drawn")
def test_a_stored_search_opens_whole_and_shows_both_epsilons(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "old")
    results, stored = store.load(folder), pd.read_csv(folder / "results.csv")
    numbers = list(stored.dropna(axis=1, how="all").select_dtypes("number"))
    pd.testing.assert_frame_equal(
        results.table[numbers].astype(float), stored[numbers].astype(float)
    )
    section = sections.describe(results)
    row = dict(zip(section.summary.header, section.summary.rows[1], strict=True))
    assert (row["Epsilon, whole search"], row["Epsilon, this run"]) == ("7.997", "4.184")
    assert "(epsilon 8 for the whole search)" in section.findings[0].answer
    page = dpshift.write_report(folder).read_text(encoding="utf-8")
    assert "epsilon 7.997 (whole search)" in page
    with pytest.raises(DpshiftError, match="oracle selection reads test rows"):
        dpshift.write_report(folder, selection="oracle")


def test_the_choice_reads_no_plain_score():
    table = store.load(STORED).table
    is_plain = (table.split == "validation") & (table.metric == "accuracy") & (table.method == "sl")
    flipped = table.assign(value=table.value.mask(is_plain, -table.value))
    kept, again = (selected(t, "accuracy").index for t in (table, flipped))
    assert kept.equals(again)
    assert table.loc[kept].query("method == 'sl' and metric == 'steps'").seed.tolist() == [0, 1]


def test_searches_of_other_grids_are_not_pooled(tmp_path):
    for name in "ab":
        shutil.copytree(STORED, tmp_path / name)
    path = tmp_path / "b" / store.CONFIG
    path.write_text(path.read_text().replace("1e-06", "0.01"))
    with pytest.raises(DpshiftError, match=r"differ in sl\.learning_rate"):
        dpshift.load_results(tmp_path)


def test_a_large_grid_stops_at_random_and_repeated_candidates_share_no_key():
    rates = tuple(np.geomspace(0.01, 1, 40))
    settings = {
        "methods": "sl,noise_only",
        "train.checkpoints": 0,
        "seeds": (0, 1, 2),
        "sl": GRID | {"learning_rate": rates},
    }
    runs = [run.source for run in plan.prepare(STUDY | settings, None).runs]
    trials = [run for run in runs if run.point.trial]
    assert {run.point.trial.search.way for run in trials} == {"random stopping"}
    assert len({(run.seed, run.point.learning_rate) for run in trials}) < len(trials)
    assert len({jax.random.key_data(r.stacked.key).tobytes() for r in trials}) == len(trials)
    assert len({run.point.nominal_plan.noise_multiplier for run in runs}) == 1  # the control's too


def validated(y, groups, units=None, classes="ab"):
    rows = Split(np.zeros((len(y), 1)), y, groups, units)
    others = Split(rows.x, y, groups, None if units is None else units + len(y))
    return Scenario(Dataset("held", others, others, classes, rows, group_names="wxyz"), [])


RNG = np.random.default_rng(0)
LABELS, SETTINGS = RNG.integers(2, size=4000), config.resolve({"study": "label"})
GROUPS = RNG.integers(2, size=(4000, 2)) + np.array([0, 2])
LOGITS = np.eye(2)[LABELS] * (1 + GROUPS[:, :1]) + RNG.normal(size=(4000, 2))
SCORES = [
    s
    for s in metrics.scores_of(list(metrics.METRICS))
    if metrics.base_of(s).endswith(("accuracy", "auc"))
]


@pytest.mark.parametrize("score", SCORES)
def test_with_little_noise_a_score_is_its_metric(score):
    scenario = validated(LABELS, GROUPS)
    held, name = scenario.dataset.validation, metrics.base_of(score)
    scorer = metrics.Scorer({name: metrics.computed_by(name, {})}, held, "wxyz", held)
    plain = {row["metric"]: row["value"] for row in scorer(LOGITS)}
    found = tuning.measure_noisy_score(jax.random.key(0), SETTINGS, scenario, score, LOGITS, 100.0)
    assert found == pytest.approx(plain[score], abs=0.005)


@pytest.mark.parametrize("score", [*SCORES, "mse", "worst_group_pearson_r"])
def test_one_person_moves_what_is_released_by_one_at_most(score, monkeypatch):
    totals, release = [], noise.release
    monkeypatch.setattr(noise, "release", lambda *a: totals.append(a[1:]) or release(*a))
    persons, outputs = np.maximum(np.arange(4000) - 500, 0), LOGITS.copy()
    outputs[:250] = np.nan
    y, classes = (LABELS, "ab") if score in SCORES else (LABELS * 1.0, ())
    for rows in (slice(None), persons > 0):
        scenario = validated(y[rows], GROUPS[rows], persons[rows], classes)
        tuning.measure_noisy_score(jax.random.key(0), SETTINGS, scenario, score, outputs[rows], 0.3)
    (first, mu), (second, _) = totals
    assert (np.abs(first - second).sum(), mu) == (pytest.approx(1), 0.3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"selection": "oracle"}, "use selection=validation"),
        ({"verdict_metric": "calibration_error"}, "no private form"),
        ({"tuning": "yes"}, "choose from free, private"),
        ({"protect": "patient"}, "choose from person, row"),
        ({"seeds": range(10**12)}, "DPSHIFT_MAX_LIST_LENGTH"),
        ({"seeds": range(1000), "sl.clip_norm": range(1, 1000)}, "DPSHIFT_MAX_RUNS"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(DpshiftError, match=message):
        plan.prepare(STUDY | settings, None)

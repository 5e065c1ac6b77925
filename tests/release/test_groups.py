"""Balanced DP-SGD in `release_model` and `dpshift train`."""

import json
import zipfile
from pathlib import Path

import dp_accounting
import numpy as np
import pytest

import dpshift
from dpshift import DpshiftError
from dpshift.cli import main
from dpshift.privacy.units import Units
from dpshift.release import tuning
from dpshift.release.groups import Groups
from dpshift.release.rows import PrivateRows

SITES = np.where(np.arange(200) < 40, "south", "north")
DECLARED = {"groups": SITES, "group_names": ["north", "south"]}
STORED = Path(__file__).with_name("version_3.npz")
COMMAND = "train rows.csv --label sick --buckets 16 --classes no,yes --epsilon 8 --out model"


@pytest.fixture
def table(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [f"{site.title()},{x[0]:.1f},{y}\n" for site, x, y in zip(SITES, *data, strict=True)]
    Path("rows.csv").write_text("Site,dose,sick\n" + "".join(lines))


def test_a_search_s_epsilon_covers_each_trial_s_counts(release, known_keys):
    released = release(**DECLARED, learning_rate=[0.1, 0.3])
    plans = [candidate.plan for candidate in released.account.candidates]
    mu = np.sqrt(sum(p.steps / p.noise_multiplier**2 + p.count_stddev**-2 for p in plans))
    assert released.guarantee.epsilon == pytest.approx(
        dp_accounting.get_epsilon_gaussian(1 / mu, 1e-5)
    )
    assert 7.9 < released.guarantee.epsilon <= 8
    counts = [group.noisy_count for group in released.groups.values()]
    assert counts == pytest.approx([0.85 * 160, 0.85 * 40], abs=15)
    assert f"counts (Gaussian noise of deviation {plans[0].count_stddev:.4g}" in released.statement
    assert "noisy worst_group_accuracy" in released.statement


def test_a_trial_s_score_is_that_of_the_worst_group_that_the_noise_shows():
    groups = Groups(("a", "b", "empty"), np.arange(400) // 300)
    rows = PrivateRows(np.zeros((400, 1)), (np.arange(400) >= 360).astype(int), Units(400), groups)
    outputs = np.tile([1.0, 0.0], (400, 1))
    scores = [tuning.noisy_score(tuning.WORST_GROUP, outputs, rows, 3.0) for _ in range(5)]
    assert np.median(scores) == pytest.approx(0.6, abs=0.02)


def test_the_command_balances_each_class_within_each_group(table, data, capsys, known_keys):
    flags = "--groups site --group_names north,south,east --balance_by both --drop site --epochs 5"
    assert main.run(f"{COMMAND} {flags} --balance 1".split()) == 0
    assert "Plan: Balanced DP-SGD on 200 rows" in capsys.readouterr().out
    released = dpshift.load_model("model")
    expected = {
        f"{label}, {site}": np.sum((data[1] == label) & (site == SITES))
        for label in ("no", "yes")
        for site in ("north", "south", "east")
    }
    assert {n: g.noisy_count for n, g in released.groups.items()} == pytest.approx(expected, abs=10)
    assert released.account.candidates[0].plan.balance == 1
    assert released.input_spec.table.encoder.names == ("dose",)
    assert 7.9 < released.guarantee.epsilon <= 8


def test_a_version_3_file_keeps_its_groups_and_their_cost(members, tmp_path):
    released = dpshift.load_model(STORED)
    header, weights = members(STORED)
    assert list(released.groups) == ["no", "yes"]
    assert released.statement.splitlines() == header["statement"]
    assert released.predict(np.array([[2.0, 2, 0, 0], [-2, -2, 0, 0]])).tolist() == ["yes", "no"]

    header["candidates"][0]["plan"]["count_share"] = 0.5
    with zipfile.ZipFile(tmp_path / "edited.npz", "w") as file:
        for name, content in ({"header.json": json.dumps(header)} | weights).items():
            file.writestr(name, content)
    with pytest.raises(DpshiftError, match="but its plan gives"):
        dpshift.load_model(tmp_path / "edited.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": SITES}, "go together"),
        (DECLARED | {"group_names": ["north", "east"]}, "row 0 is not among group_names"),
        (DECLARED | {"group_names": ["north", "north"]}, "two or more different"),
        (DECLARED | {"groups": SITES[1:]}, "one for each of 200 rows"),
        (DECLARED | {"balance_by": "classes"}, "leave groups out"),
        ({"balance_by": "both"}, "give groups and group_names"),
        ({"balance": 1}, "needs something to balance"),
        ({"score": "worst_group_accuracy", "clip_norm": [1, 2]}, "needs groups or classes"),
    ],
)
def test_bad_groups_are_refused_before_any_step(release, trainings, options, message):
    with pytest.raises(DpshiftError, match=message):
        release(**options)
    assert not trainings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--groups site", "--groups and --group_names go together"),
        ("--groups site --group_names north,east", "the group is not among --group_names"),
        ("--groups sick --group_names no,yes", "use --balance_by classes"),
        ("--balance 1", "--balance needs --groups"),
        ("--balance_by both", "add --groups and --group_names"),
    ],
)
def test_the_command_names_the_flag_that_is_wrong(table, capsys, flags, message):
    assert main.run(f"{COMMAND} {flags}".split()) == 2
    assert message in " ".join(capsys.readouterr().err.split())

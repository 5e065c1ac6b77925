"""Studies that protect all rows of a person."""

import dataclasses

import numpy as np
import pytest

import dpshift
from dpshift import Dataset, DpshiftError, Split, run_study
from dpshift.cli import main
from dpshift.report import sections
from dpshift.studies import timing
from dpshift.studies.margin import learners
from dpshift.studies.plan import prepare
from dpshift.studies.shift import adaptive_margin
from dpshift.studies.shift.methods import balance_group_sizes

STUDY = {
    "study": "label",
    "seeds": 0,
    "shift": {"draws": 1, "severities": 5},
    "train": {"epochs": 5, "checkpoints": 0, "patience": 0},
    "erm": {"learning_rate": 0.3, "batch_size": 60},
    "sl": {"learning_rate": 0.5, "batch_size": 60, "noise_multipliers": 2.0},
}


def visits(first_person=0, rows_each=3):
    x = np.random.default_rng(first_person).normal(size=(180, 2)).astype(np.float32)
    return Split(x, x[:, 0] > 0.5, units=first_person + np.arange(180) // rows_each)


CLINIC = Dataset("clinic", visits(), visits(1000), ["well", "ill"], visits(2000))


def epsilon(rate, steps):
    return dpshift.epsilon(noise_multiplier=2.0, sampling_rate=rate, steps=steps, delta=1e-5)


def test_persons_are_drawn_accounted_and_named(trainings, tmp_path):
    results = run_study(STUDY, tmp_path, dataset=CLINIC)
    (erm_problem, erm), (problem, run) = trainings
    assert (erm_problem.membership.owners, erm.plan.num_examples) == (None, 180)
    assert problem.membership.owners.tolist() == (np.arange(180) // 3).tolist()
    sl = results.table[results.table.method == "sl"]
    assert (run.plan.num_examples, set(sl.epsilon)) == (60, {epsilon(1.0, 5)})
    assert set(sl.unit) == {"all rows of one person"}
    section = sections.describe(results)
    assert "unit: all rows of one person" in " ".join(section.summary.notes)
    assert not any("for one row" in warning for warning in section.warnings)

    regrouped = dataclasses.replace(CLINIC, train=visits(rows_each=2))
    for settings, dataset in ((STUDY | {"protect": "row"}, CLINIC), (STUDY, regrouped)):
        with pytest.raises(DpshiftError, match="differs in who is protected"):
            run_study(settings, tmp_path, dataset=dataset)


def test_rows_can_still_be_protected_with_a_warning(tmp_path):
    settings = STUDY | {"methods": "sl", "erm": {}, "sl.batch_size": 180}
    results = run_study(settings | {"protect": "row"}, tmp_path / "rows", dataset=CLINIC)
    assert set(results.table.unit) == {"one row"}
    warnings = " ".join(sections.describe(results).warnings)
    assert "Epsilon is for one row, and one person has up to 3" in warnings
    by_person = run_study(settings | {"seeds": 1}, tmp_path / "persons", dataset=CLINIC)
    assert set(by_person.table.batch_size) == {60}  # there are no more
    with pytest.raises(DpshiftError, match="differ in who is protected"):
        dpshift.load_results(tmp_path)


def test_controls_follow_dp_sgd_and_a_balanced_plan_counts_shares_of_persons():
    methods = "clip_only,noise_only,dp_is_sgd,reweighting"
    runs = prepare(STUDY | {"methods": methods}, None, CLINIC).runs
    plans = {run.source.point.method: run.source.plan for run in runs}
    assert [plan.unit for plan in plans.values()] == ["person", "person", "person", None]
    rows = balance_group_sizes(CLINIC)
    assert plans["reweighting"].group_sizes == rows
    assert plans["dp_is_sgd"].group_sizes == pytest.approx([size / 3 for size in rows])


class FittedError(Exception):
    pass


def test_the_classifier_is_told_the_persons(monkeypatch):
    def note(*arguments, **options):
        raise FittedError(options["units"].count if "units" in options else options["count"])

    for module, name in ((adaptive_margin, "fit_linear"), (learners, "fit_linear")):
        monkeypatch.setattr(module, name, note)
    monkeypatch.setattr(learners, "margin_search_at_mu", note)
    for settings in ({"study": "label", "methods": "adaptive_margin"}, {"study": "margin"}):
        with pytest.raises(FittedError, match=r"^60$"):
            run_study(settings, dataset=CLINIC)


def test_the_unit_flag_names_the_person(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "seconds", lambda *_: 1)
    lines = [f"p{row // 2},{row % 7},{row % 7 > 3}" for row in range(400)]
    (path := tmp_path / "visits.csv").write_text("\n".join(["patient,dose,ill", *lines]))
    flags = [f"--dataset={path}", "--label=ill", "--unit=patient", "--dry_run"]
    small = ["--config.methods=sl", "--config.sl.noise_multipliers=3", "--config.sl.batch_size=250"]
    assert main.run(["label", *flags, *small, "--config.sl.learning_rate=0.1"]) == 0
    assert "(all rows of one patient, add/remove)" in capsys.readouterr().out

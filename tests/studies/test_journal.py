"""A study goes on after any crash, to the results of an unbroken one."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dpshift
from dpshift import DpshiftError, run_study
from dpshift.cli import main
from dpshift.report import sections
from dpshift.storage import files
from dpshift.studies import config, journal, store

STUDY = {
    "study": "label",
    "seeds": "0,1",
    "data.train_examples": 200,
    "train.epochs": 8,
    "train.checkpoints": 2,
    "shift.draws": 1,
    "shift.severities": 5,
    "metrics": "accuracy",
    "sl.batch_size": 180,
    "sl.epsilons": "4",
    "sl.learning_rate": "0.1,0.5",
}
FLAGS = [f"--config.{name}={value}" for name, value in STUDY.items()]
HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run_study(STUDY, folder := tmp_path_factory.mktemp("unbroken"))
    return (folder / store.RESULTS).read_bytes()


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setenv("DPSHIFT_CHECKPOINT_SECONDS", "0")


def assert_finished(folder, unbroken):
    assert (folder / store.RESULTS).read_bytes() == unbroken
    assert {path.name for path in folder.iterdir()} == {store.RESULTS, store.CONFIG}


def test_the_folder_as_a_kill_leaves_it_at_any_write_resumes_exactly(
    unbroken, tmp_path, monkeypatch
):
    """Each copy is taken in the middle of a write, when no cleaning up has run."""
    copies, sync = [], os.fsync

    def copying(descriptor):
        copies.append(shutil.copytree(tmp_path / "study", tmp_path / str(len(copies))))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copying)
        run_study(STUDY, tmp_path / "study")
    monkeypatch.setenv("DPSHIFT_CHECKPOINT_SECONDS", "inf")
    between = np.random.default_rng(0).choice(copies[1:-2], 9, replace=False)
    assert any(list(folder.glob("*/*.npz")) for folder in between)
    for folder in (copies[0], *between, *copies[-2:]):
        run_study(STUDY, folder)
        assert_finished(folder, unbroken)


def stop_at(share):
    def on_progress(label, done):
        if done > share:
            raise KeyboardInterrupt

    return on_progress


def test_a_run_goes_on_from_its_checkpoint_and_a_damaged_one_starts_again(unbroken, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_study(STUDY, tmp_path / "a", on_progress=stop_at(0.2))
    with pytest.raises(DpshiftError, match=r"differs in train\.epochs"):
        run_study(STUDY | {"train.epochs": 9}, tmp_path / "a")
    with pytest.raises(DpshiftError, match="has finished yet"):
        dpshift.write_report(tmp_path / "a")
    for path in shutil.copytree(tmp_path / "a", tmp_path / "b").glob("*/*.npz"):
        path.write_bytes(path.read_bytes()[:-100])
    reports = {"a": [], "b": []}
    for name, shares in reports.items():
        run_study(STUDY, tmp_path / name, on_progress=lambda _, done, s=shares: s.append(done))
        assert_finished(tmp_path / name, unbroken)
    assert len(reports["a"]) < len(reports["b"])


def test_a_full_disk_is_named_and_loses_nothing(unbroken, tmp_path, monkeypatch, capsys):
    writes, sync = itertools.count(), os.fsync

    def filling(descriptor):
        if list(tmp_path.glob("*/*.gz")) and next(writes) > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        assert main.run(["label", f"--out={tmp_path}", *FLAGS]) == 1
    assert "free some space, and run the same command again" in capsys.readouterr().err
    assert journal.load(tmp_path).record["runs_done"] > 0
    run_study(STUDY, tmp_path)
    assert_finished(tmp_path, unbroken)


def test_a_second_writer_is_refused_and_a_finished_study_is_not_trained_again(
    unbroken, tmp_path, trainings
):
    refused = []

    def intrude(label, share):
        if not refused:
            with pytest.raises(DpshiftError, match="another process is writing") as error:
                run_study(STUDY, tmp_path)
            refused.append(error)

    first = run_study(STUDY, tmp_path, on_progress=intrude).table
    assert refused
    trainings.clear()
    pd.testing.assert_frame_equal(run_study(STUDY, tmp_path).table, first, check_exact=True)
    assert not trainings
    (tmp_path / store.RESULTS).write_bytes(unbroken[:500])
    run_study(STUDY, tmp_path)
    assert_finished(tmp_path, unbroken)


def test_the_survivor_of_an_earlier_job_keeps_its_folder(tmp_path):
    with (
        files.holding(tmp_path / journal.FOLDER / "worker-3.lock", tmp_path),
        pytest.raises(DpshiftError, match="another process is writing"),
    ):
        run_study(STUDY, tmp_path)


def test_a_study_that_saved_nothing_leaves_its_folder_free(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_study(STUDY, tmp_path, on_progress=stop_at(-1))
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:some examples had NaN")
def test_a_diverged_run_is_recorded_and_the_grid_goes_on():
    results = run_study(STUDY | {"erm.learning_rate": "3e38,0.3"})
    diverged = results.table[results.table.metric == "diverged"]
    assert diverged[["method", "learning_rate"]].to_numpy().tolist() == [["erm", 3e38]] * 2
    assert set(results.selected.query("method == 'erm'").learning_rate) == {0.3}
    assert "2 of 8 runs diverged" in " ".join(sections.describe(results).warnings)


def test_a_folder_of_version_3_opens_whole_and_pools_with_new_seeds(tmp_path):
    folder = shutil.copytree(HERE / "version_3", tmp_path / "old")
    before, stored = (folder / store.RESULTS).read_bytes(), pd.read_csv(folder / store.RESULTS)
    results, numbers = (
        store.load(folder),
        list(stored.dropna(axis=1, how="all").select_dtypes("number")),
    )
    pd.testing.assert_frame_equal(
        results.table[numbers].astype(float), stored[numbers].astype(float)
    )
    # As that version printed it.
    row = sections.describe(results).summary.rows[1]
    scores = [
        "{:.3f} ± {sd:.3f}".format(cell.values[""], sd=cell.values["sd"]) for cell in row[3:5]
    ]
    assert (*row[1:3], *scores) == ("4", "0.645", "0.546 ± 0.009", "0.399 ± 0.017")
    run_study(STUDY | {"seeds": "2,3"}, tmp_path / "new")
    assert set(dpshift.load_results(tmp_path).table.seed) == {0, 1, 2, 3}
    assert (folder / store.RESULTS).read_bytes() == before


@pytest.mark.parametrize("later_settings", [{}, {"a_new_method": {"strength": 0.1}}])
def test_an_unfinished_study_of_version_3_keeps_its_runs(
    later_settings, tmp_path, trainings, monkeypatch
):
    monkeypatch.setattr(config, "_TRAINING", config._TRAINING | later_settings)
    shutil.copytree(HERE / "version_3_journal", tmp_path / journal.FOLDER)
    kept = dpshift.load_results(tmp_path).record["runs_done"]
    assert run_study(STUDY, tmp_path).is_complete
    assert 0 < len(trainings) == 8 - kept < 8

"""A study gives the same results in stacks, on several devices, and over several processes."""

import json
import time
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import dpshift
from dpshift import DpshiftError, run_study
from dpshift.cli import main
from dpshift.studies import journal, plan, schedule, store
from dpshift.studies.shift import covariate

pytestmark = pytest.mark.usefixtures("nothing_drawn")
SETTINGS = {
    "seeds": "0,1",
    "data.train_examples": 200,
    "train.epochs": 8,
    "train.checkpoints": 2,
    "shift.draws": 1,
    "shift.severities": "1,5",
    "sl.batch_size": 180,
    "sl.noise_multipliers": "0.1,5",
}
STUDY = {"study": "label"} | SETTINGS
ONLY_ERM = {k: v for k, v in STUDY.items() if not k.startswith("sl.")} | {"methods": "erm"}
ONLY_SL = {"methods": "sl", "train.checkpoints": 0}


@pytest.fixture(scope="module")
def one_by_one():
    return run_study(STUDY, stack_size=1).table


def command(out, *flags):
    settings = [f"--config.{name}={value}" for name, value in SETTINGS.items()]
    return [Path(__file__).with_name("worker.py"), "label", f"--out={out}", *settings, *flags]


def assert_same(table, expected):
    pd.testing.assert_frame_equal(table, expected, rtol=0, atol=1e-5)


def assert_finished(folder, expected):
    assert_same(store.load(folder).table, expected)
    assert (folder / "report.html").is_file()
    assert not (folder / journal.FOLDER).exists()


def test_stacks_and_four_devices_equal_runs_one_by_one(
    one_by_one, processes, tmp_path, monkeypatch
):
    assert_same(run_study(STUDY).table, one_by_one)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)  # the command keeps its own
    variables = {"JAX_NUM_CPU_DEVICES": "4", "DPSHIFT_CACHE": str(tmp_path / "cache")}
    processes.finish(processes.start(*command(tmp_path), **variables))
    assert list(tmp_path.glob("cache/compiled-v1/*/jit_steps-*"))
    assert_finished(tmp_path, one_by_one)
    assert store.load(tmp_path).record["environment"]["hardware"]["devices"] == 4


def test_two_processes_split_each_batch(one_by_one, processes, tmp_path):
    job = ["--split=batch", f"--coordinator={processes.free_address()}", "--processes=2"]
    started = [processes.start(*command(tmp_path, *job, f"--process_id={n}")) for n in (0, 1)]
    assert ["Report:" in printed for printed in processes.finish(*started)] == [True, False]
    assert_finished(tmp_path, one_by_one)


def test_under_slurm_a_lost_worker_loses_no_finished_run(
    one_by_one, processes, tmp_path, trainings, capsys
):
    address = processes.free_address()
    job = {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": "2",
        "JAX_COORDINATOR_PORT": address.split(":")[1],
        "JAX_COORDINATOR_BIND_ADDRESS": address,
    }
    lost, survivor = (
        processes.start(*command(tmp_path), **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"
    )
    runs, record, *_ = plan.prepare(STUDY, None)
    finished = journal.Journal(tmp_path, record, runs).finished
    its_share, other_share = map(set, schedule.deal(runs, range(len(runs)), 2))
    while lost.poll() is None and not its_share & set(finished()):
        time.sleep(0.01)
    lost.kill()
    assert "run the same command again" in processes.finish(survivor)[0]
    kept = set(finished())
    assert other_share < kept < its_share | other_share
    assert f"{len(kept)} of 8" in dpshift.write_report(tmp_path).read_text(encoding="utf-8")

    assert main.run(command(tmp_path)[1:]) == 0
    assert f"8 runs; {len(kept)} have finished" in capsys.readouterr().err
    assert len(trainings) == len(runs) - len(kept)
    assert_finished(tmp_path, one_by_one)


def interrupt(label, share):
    if share > 0.6:
        raise KeyboardInterrupt


def interrupted(folder):
    with pytest.raises(KeyboardInterrupt):
        run_study(STUDY, folder, on_progress=interrupt, stack_size=1)
    return sorted((folder / journal.FOLDER).glob("*.gz"))


def test_a_damaged_run_is_made_again_and_another_study_is_refused(one_by_one, tmp_path, trainings):
    first, *others = interrupted(tmp_path)
    first.write_bytes(first.read_bytes()[:-20])
    for name in (store.CONFIG, store.RESULTS):  # as workers leave it
        (tmp_path / name).unlink()
    with pytest.raises(DpshiftError, match=r"differs in train\.precision"):
        run_study(STUDY | {"train.precision": "bfloat16"}, tmp_path)
    trainings.clear()
    pd.testing.assert_frame_equal(
        run_study(STUDY, tmp_path, stack_size=1).table, one_by_one, check_exact=True
    )
    assert 0 < len(trainings) == 8 - len(others) < 8


def test_a_folder_from_before_bfloat16_is_not_pooled_with_it(tmp_path):
    run_study(ONLY_ERM | {"seeds": 0}, tmp_path / "old")
    record = json.loads((path := tmp_path / "old" / store.CONFIG).read_text())
    del record["config"]["train"]["precision"]
    path.write_text(json.dumps(record))
    run_study(ONLY_ERM | {"seeds": 1, "train.precision": "bfloat16"}, tmp_path / "new")
    with pytest.raises(DpshiftError, match=r"differ in train\.precision"):
        dpshift.load_results(tmp_path)


def test_an_optimiser_that_needs_a_plain_number_gets_one(one_by_one):
    def own(rate):
        return optax.sgd(float(rate), 0.9, nesterov=True)

    assert_same(run_study(STUDY, optimizer=own).table, one_by_one)


@pytest.mark.parametrize("workers", [1, 8, 64, 5000])
def test_every_run_is_dealt_once_and_evenly(workers):
    grid = {"sl.batch_size": "16,32,64", "sl.clip_norm": "0.1,1,3,5", "seeds": tuple(range(12))}
    runs = plan.prepare(STUDY | grid, None).runs
    shares = schedule.deal(runs, range(len(runs)), workers)
    assert sorted(number for share in shares for number in share) == list(range(len(runs)))
    work = [sum(runs[number].work for number in share) for share in shares]
    assert max(work) <= max(1.35 * np.mean(work), *(run.work for run in runs))


def test_corrupted_sets_are_made_once_for_all_runs(monkeypatch):
    made, corrupt = [], covariate.corrupt
    monkeypatch.setattr(covariate, "corrupt", lambda *a: made.append(a[2:]) or corrupt(*a))
    settings = {name: value for name, value in SETTINGS.items() if not name.startswith("shift.")}
    settings |= {"study": "covariate", "shift.corruptions": "contrast"} | ONLY_SL
    kept = run_study(settings).table
    assert sorted(made) == [("contrast", severity) for severity in range(1, 6)]
    monkeypatch.setenv("DPSHIFT_CACHE", __file__)  # no folder can be made there
    pd.testing.assert_frame_equal(run_study(settings).table, kept, check_exact=True)
    assert len(made) == 5 + 4 * 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--split=model", "choose from runs, batch"),
        ("--stack_size=many", "stack_size must be a whole number"),
        ("--processes=2", "--coordinator is missing"),
        ("--processes=2 --process_id=0 --coordinator=127.0.0.1", "HOST:PORT"),
        ("--processes=2 --process_id=2 --coordinator=127.0.0.1:1", "from 0 to 1"),
    ],
)
def test_bad_flags_are_named(flags, message, tmp_path, capsys):
    assert main.run(["label", f"--out={tmp_path}", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_workers_share_runs_only_with_those_of_their_folder_and_study(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 3)

    def sharing(number, folder, study):
        monkeypatch.setattr(jax, "process_index", lambda: number)
        (tmp_path / folder).mkdir(exist_ok=True)
        return schedule.workers_sharing(tmp_path / folder, study, lambda: None)

    sharing(0, "one", "a")
    assert (sharing(1, "other", "b"), sharing(2, "one", "a")) == ([1], [0, 2])
    with pytest.raises(DpshiftError, match="differ in their settings or data"):
        sharing(1, "one", "b")
    monkeypatch.setenv("SLURM_STEP_ID", "a later one")
    assert sharing(2, "one", "a") == [2]


def test_a_study_never_takes_up_another_s_runs(tmp_path):
    one, other = (plan.prepare(STUDY | {"train.epochs": n}, tmp_path) for n in (1, 9))
    journal.Journal(tmp_path, one.record, one.runs).add(0, [])
    assert list(journal.Journal(tmp_path, one.record, one.runs).finished()) == [0]
    assert not journal.Journal(tmp_path, other.record, other.runs).finished()


def test_a_study_of_one_s_own_model_goes_on_only_with_that_model(tmp_path, trainings):
    def model(activation):
        return nn.Sequential([lambda x: activation(x.reshape(len(x), -1)), nn.Dense(10)])

    settings = STUDY | ONLY_SL | {"seeds": 0}
    with pytest.raises(KeyboardInterrupt):
        run_study(settings, tmp_path, model=model(nn.tanh), on_progress=interrupt, stack_size=1)
    with pytest.raises(DpshiftError, match="differs in the model given from Python"):
        run_study(settings, tmp_path, model=model(nn.relu))
    trainings.clear()
    assert run_study(settings, tmp_path, model=model(nn.tanh)).is_complete
    assert len(trainings) == 1

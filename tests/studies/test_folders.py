"""A study's folder keeps the user's files, its results through an upgrade, and no stale ones."""

import gzip
import json
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpshift
from dpshift import DpshiftError, Scenario, ShiftedSet, run_study
from dpshift.cli import main
from dpshift.report import exports
from dpshift.studies import journal, plan, store
from dpshift.studies.base import CustomParts
from dpshift.studies.shift import fingerprints

pytestmark = pytest.mark.usefixtures("nothing_drawn")
HERE = Path(__file__).parent
STUDY = {"study": "label", "methods": "erm", "seeds": (0, 1), "data.train_examples": 200}
STUDY |= {"train.epochs": 8, "train.checkpoints": 0, "shift.draws": 1, "shift.severities": 5}
FLAGS = [f"--config.{name}={value}" for name, value in STUDY.items()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine.csv\n")
    return contents(folder)


def interrupt(label, share):
    if share > 0.6:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("label", "report.html"),
        ("label", "exports"),
        ("label", "exports/files.txt"),
        ("label", "finished-runs"),
        ("label", "finished-runs/study.json"),
        ("label", "results.csv"),
        ("label", "config.json"),
        ("demo", "report.html"),
        ("demo", "margin/report.html"),
    ],
)
def test_a_user_s_file_in_the_way_is_named_before_any_training(
    command, name, tmp_path, capsys, trainings
):
    before = put(tmp_path, name)
    assert main.run([command, f"--out={tmp_path}", *FLAGS * (command == "label")]) == 2
    assert Path(name).name in capsys.readouterr().err
    assert (contents(tmp_path), trainings) == (before, [])


def test_the_user_s_other_files_outlive_a_study_and_its_reports(tmp_path):
    names = ["x.txt", "x.npz", "x.json.gz", "worker-x.lock", ".x.0123abcd.tmp"]
    before = put(tmp_path, "exports/mine.csv", *(f"finished-runs/{name}" for name in names))
    with pytest.raises(KeyboardInterrupt):
        run_study(STUDY, tmp_path, on_progress=interrupt, stack_size=1)
    assert main.run(["label", f"--out={tmp_path}", *FLAGS]) == 0
    assert before.items() < contents(tmp_path).items()
    assert sorted(path.name for path in (tmp_path / journal.FOLDER).iterdir()) == sorted(names)
    before = put(tmp_path, "results.csv")
    with pytest.raises(DpshiftError, match=r"did not write .*results\.csv"):
        run_study(STUDY, tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["report.html", "exports/table-01-summary.csv"])
def test_a_report_replaces_no_file_of_the_user_s(name, tmp_path):
    before = put(tmp_path, name)
    with pytest.raises(DpshiftError, match=f"did not write .*{name}"):
        dpshift.write_report(HERE / "version_1", out=tmp_path)
    assert contents(tmp_path) == before


def test_a_report_that_was_cut_short_knows_its_own_files(tmp_path, monkeypatch):
    def cut(path, content):
        path.write_bytes(content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(exports, "write_bytes", cut)
        dpshift.write_report(HERE / "version_1", out=tmp_path)
    assert dpshift.write_report(HERE / "version_1", out=tmp_path).is_file()


def network(activation=nn.tanh, rate=0.1, start=nn.initializers.zeros):
    flat = [lambda x: x.reshape(len(x), -1), nn.Dense(8, bias_init=start), activation]

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Dropout(rate, deterministic=not train)(nn.Sequential(flat)(x))
            return nn.Dense(10, kernel_init=nn.initializers.zeros)(x)

    return Net()


def weighted(weight=1.0):
    usual = optax.softmax_cross_entropy_with_integer_labels
    return lambda output, y: usual(output, y) * jnp.where(y == 7, weight, 1)


def adamw(decay=1e-4, drop_at=10):
    return lambda rate: optax.adamw(
        optax.piecewise_constant_schedule(rate / 30, {drop_at: 0.1}), weight_decay=decay
    )


def noisy(size=0.1):
    return lambda key, x: x + size * jax.random.normal(key, x.shape)


def dimmed(by=2):
    def shift(dataset, config):
        dim = dataset.test.with_inputs(dataset.test.x // by)
        tests = [ShiftedSet("none", 0, lambda: dataset.test), ShiftedSet("dim", 1, lambda: dim)]
        return [Scenario(dataset, tests)]

    return shift


def fixture_parts():
    """Those that made `version_5`."""
    return {"loss": weighted(2), "optimizer": adamw(), "augment": noisy(), "shift": dimmed()}


@pytest.mark.filterwarnings("ignore:not used")
@pytest.mark.parametrize("version", [1, 2, 3, 4, 5, 6])
def test_a_finished_study_of_other_versions_is_returned_untouched(version, tmp_path, trainings):
    folder = shutil.copytree(HERE / f"version_{version}", tmp_path / "old")
    record = json.loads((folder / store.CONFIG).read_text())
    record["environment"]["versions"]["jax"] = "0.9.0"
    (folder / store.CONFIG).write_text(json.dumps(record))
    before = contents(folder)
    results = run_study(record["config"], folder, **fixture_parts() if version == 5 else {})
    assert results.table.equals(store.load(HERE / f"version_{version}").table)
    assert (contents(folder), trainings) == (before, [])


def test_after_an_upgrade_an_unfinished_study_of_own_parts_keeps_its_runs(
    tmp_path, trainings, monkeypatch
):
    def rewritten(output, y):  # another program, with other rounding
        return jax.nn.logsumexp(output + 3) - 3 - output @ jax.nn.one_hot(y, 10)

    rewritten.__name__ = weighted().__name__
    stop = {"on_progress": interrupt, "stack_size": 1}
    with pytest.raises(KeyboardInterrupt):
        run_study(STUDY, tmp_path, loss=weighted(), shift=dimmed(), **stop)
    newer = store.environment()
    newer["versions"]["jax"] = "99"
    monkeypatch.setattr(store, "environment", lambda: newer)
    with pytest.raises(DpshiftError, match="differs in the loss given from Python"):
        run_study(STUDY, tmp_path, loss=weighted(10), shift=dimmed())
    trainings.clear()
    assert run_study(STUDY, tmp_path, loss=rewritten, shift=dimmed()).is_complete
    assert len(trainings) == 1


def test_runs_from_before_a_change_of_calibration_are_reported_with_the_rest(tmp_path):
    shutil.copytree(HERE / "version_3_journal", tmp_path / journal.FOLDER)
    for path in tmp_path.glob("*/*.gz"):
        rows = json.loads(gzip.decompress(path.read_bytes()))
        rows = [row | {"noise_multiplier": 0.999 * row["noise_multiplier"]} for row in rows]
        path.write_bytes(gzip.compress(json.dumps(rows).encode()))
    results = run_study(store.read_record(journal.record_path(tmp_path))["config"], tmp_path)
    assert results.table.query("method == 'sl'").noise_multiplier.nunique() == 2
    assert dpshift.verdicts(results)[["method", "seeds"]].to_numpy().tolist() == [["sl", 2]]


@pytest.mark.parametrize(
    ("part", "make", "changes"),
    [
        (
            "model",
            network,
            [
                {"activation": nn.relu},
                {"activation": lambda x: jax.lax.stop_gradient(nn.tanh(x))},
                {"rate": 0.11},
                {"start": nn.initializers.constant(0.01)},
            ],
        ),
        ("loss", weighted, [{"weight": 1.01}]),
        ("optimizer", adamw, [{"decay": 2e-4}, {"drop_at": 11}]),
        ("augment", noisy, [{"size": 0.101}]),
        ("shift", dimmed, [{"by": 3}]),
    ],
)
def test_a_part_that_really_changed_is_told_from_one_made_again(part, make, changes, tmp_path):
    def record(**options):
        return plan.prepare(STUDY, tmp_path, custom=CustomParts(**{part: make(**options)})).record

    first = record()
    assert not fingerprints.changed_parts(first, record())
    for change in changes:
        changed = fingerprints.changed_parts(first, record(**change))
        assert changed == [f"the {part} given from Python"]
    assert "cannot be compared" in fingerprints.changed_parts(first | {"probes": {}}, first)[0]


def test_folders_are_pooled_only_if_their_own_parts_agree(tmp_path):
    for seed, weight in enumerate((1, 1, 5)):
        run_study(STUDY | {"seeds": seed}, tmp_path / str(seed), loss=weighted(weight))
    assert np.unique(dpshift.load_results(tmp_path / "0", tmp_path / "1").table.seed).size == 2
    with pytest.raises(DpshiftError, match="differ in the loss given from Python"):
        dpshift.load_results(tmp_path / "0", tmp_path / "2")

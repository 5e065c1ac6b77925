import dataclasses
import json
import shutil
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import dpshift
from dpshift import DpshiftError, Plan, StackedRun
from dpshift.privacy.clipping import summation
from dpshift.storage import archive, files
from dpshift.training import fingerprints
from dpshift.training.objective import cross_entropy

X = np.sin(np.arange(160, dtype=np.float32) ** 2).reshape(40, 4)
Y = (X[:, 0] > 0).astype(int)
PLAN = Plan(num_examples=40, batch_size=10, steps=16, noise_multiplier=1.0)
KEY, MODEL, ADAM = jax.random.key(7), dpshift.models.LogisticRegression(2), optax.adam(0.1)
VERSION_1 = Path(__file__).with_name("checkpoint-v1.npz")


class CrashError(Exception):
    pass


@pytest.fixture(autouse=True)
def always_save(monkeypatch):
    monkeypatch.setenv("DPSHIFT_CHECKPOINT_SECONDS", "0")


def train(path, *, key=KEY, model=MODEL, data=(X, Y), crash_at=None, **changes):
    steps = []

    def on_step(done):
        if done == crash_at:
            raise CrashError
        steps.append(done)

    options = {"plan": PLAN, "optimizer": ADAM, "averaging": 0.5, "checkpoint_steps": (0, 2, 14)}
    options |= {"validation": (X, Y), "patience": 3} | changes
    return dpshift.train(key, model, data, checkpoint=path, on_step=on_step, **options), steps


def crashed(path, at=10, **changes):
    with pytest.raises(CrashError):
        train(path, crash_at=at, **changes)
    return path


def assert_same(one, other):
    assert one.history == other.history
    pairs = [(trained.variables["params"], trained.checkpoints.keys()) for trained in (one, other)]
    jax.tree.map(np.testing.assert_array_equal, *pairs)
    for step in one.checkpoints:
        np.testing.assert_array_equal(one.at(step).outputs(X), other.at(step).outputs(X))


@pytest.mark.parametrize(("crash_at", "goes_on_at"), [(1, 1), (4, 3), (10, 9), (16, 15)])
def test_a_run_goes_on_to_the_model_of_an_unbroken_one(tmp_path, crash_at, goes_on_at):
    resumed, steps = train(crashed(tmp_path / "run.npz", crash_at))
    assert steps == list(range(goes_on_at, 17))
    assert_same(resumed, train(None)[0])


def test_a_new_key_takes_only_the_steps_that_are_left_and_a_finished_run_none(tmp_path):
    path = crashed(tmp_path / "run.npz")
    assert np.asarray(jax.random.key_data(KEY)).tobytes() not in path.read_bytes()
    assert path.stat().st_mode & 0o077 == 0
    finished, steps = train(path, key=dpshift.secret_key(), patience=3)
    assert steps == list(range(9, 17))
    assert finished.guarantee.epsilon == np.inf  # its first steps were seeded
    again, steps = train(path, key=dpshift.secret_key())
    assert not steps
    assert_same(again, finished)
    assert "seeded" in str(again.guarantee)


def test_a_checkpoint_keeps_its_guarantee_only_while_every_step_is_secret(tmp_path):
    key, plain = dpshift.secret_key(), {"validation": None, "patience": None}
    path = crashed(tmp_path / "run.npz", key=key, **plain)
    copies = [shutil.copy(path, tmp_path / name) for name in "ab"]
    one, other = (train(file, key=key, **plain)[0] for file in (path, copies[0]))
    assert one.guarantee == other.guarantee == PLAN.guarantee()
    assert np.abs(one.outputs(X) - other.outputs(X)).max() > 0.01  # each resume has its own noise
    assert train(path, **plain)[0].guarantee == PLAN.guarantee()  # this seeded key takes no step
    assert train(copies[1], **plain)[0].guarantee.epsilon == np.inf


def test_a_checkpoint_of_version_1_says_that_its_keys_are_unknown(tmp_path):
    guarantee = train(shutil.copy(VERSION_1, tmp_path), key=dpshift.secret_key())[0].guarantee
    assert guarantee.epsilon == np.inf
    assert "whether its keys were secret is unknown" in str(guarantee)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_checkpoint_goes_on(tmp_path, monkeypatch, version):
    if version == 1:  # whose steps paid nothing for rounding
        monkeypatch.setattr(summation, "allowance", lambda *_: 1)
    resumed, steps = train(shutil.copy(VERSION_1.with_name(f"checkpoint-v{version}.npz"), tmp_path))
    assert steps == list(range(9, 17))
    np.testing.assert_allclose(resumed.outputs(X), train(None)[0].outputs(X), atol=1e-4)


def test_an_nnx_model_with_dropout_and_bfloat16_parameters_goes_on(tmp_path):
    def model():
        rngs = nnx.Rngs(0)
        last = nnx.Linear(4, 2, rngs=rngs, param_dtype=jnp.bfloat16)
        return nnx.Sequential(nnx.Dropout(0.2, rngs=rngs), last)

    resumed, _ = train(crashed(tmp_path / "run.npz", model=model()), model=model())
    assert_same(resumed, train(None, model=model())[0])


def test_stacked_runs_go_on_each_from_its_own_file(tmp_path):
    def stacked(folder, on_step=None):
        runs = [
            StackedRun(jax.random.key(n), PLAN, checkpoint=folder and folder / f"{n}.npz")
            for n in range(3)
        ]
        options = {"validation": (X, Y), "patience": 2, "stack_size": 2, "on_step": on_step}
        return dpshift.train_stacked(runs, MODEL, (X, Y), optimizer=ADAM, **options)

    def crash(place, done):
        if (place, done) == (2, 6):
            raise CrashError

    with pytest.raises(CrashError):
        stacked(tmp_path, crash)
    steps = []
    resumed = stacked(tmp_path, lambda *step: steps.append(step))
    assert steps[0] == (2, 5)
    for one, other in zip(resumed, stacked(None), strict=True):
        assert_same(one, other)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"plan": dataclasses.replace(PLAN, steps=17)}, "the plan's steps"),
        ({"plan": dataclasses.replace(PLAN, noise_multiplier=2)}, "noise_multiplier"),
        ({"data": (X, 1 - Y)}, "the data"),
        ({"optimizer": optax.adam(0.101)}, "the optimiser"),
        ({"augment": lambda key, x: -x}, "loss or augmentation"),
        ({"averaging": 0.6}, "averaging"),
    ],
)
def test_another_run_s_checkpoint_is_refused_and_kept(tmp_path, changes, named):
    path = Path(shutil.copy(VERSION_1, tmp_path))
    with pytest.raises(DpshiftError, match=f"differs in .*{named}"):
        train(path, **changes)
    assert path.read_bytes() == VERSION_1.read_bytes()


def class_1_weighted(logits, y):
    return cross_entropy(logits, y) * jnp.where(y == 1, 10, 1)


def late_drop(step):
    return jnp.where(step < 12, 0.1, 0.01)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"loss": class_1_weighted}, "loss"),
        ({"optimizer": optax.adam(late_drop)}, "schedule"),
        ({"init_key": jax.random.key(1)}, "starting values"),
    ],
)
def test_a_change_is_seen_under_other_libraries_too(tmp_path, monkeypatch, changes, named):
    monkeypatch.setattr(fingerprints, "programs", lambda *_: {"other versions": {}})
    with pytest.raises(DpshiftError, match=f"differs in .*{named}"):
        train(shutil.copy(VERSION_1.with_name("checkpoint-v2.npz"), tmp_path), **changes)


def test_a_finished_run_is_not_returned_for_another(tmp_path):
    def capped(logits, y):  # no probe reaches the cap
        return jnp.minimum(cross_entropy(logits, y), 50)

    def layer(seed):
        return nnx.Linear(4, 2, rngs=nnx.Rngs(seed))

    train(path := tmp_path / "run.npz", model=layer(0))
    for changes, named in (
        ({"loss": capped}, "loss"),
        ({"key": jax.random.key(8)}, "its seed"),
        ({"model": layer(1)}, "starting values"),
    ):
        with pytest.raises(DpshiftError, match=f"differs in .*{named}"):
            train(path, **{"model": layer(0)} | changes)


def test_a_second_writer_is_refused(tmp_path):
    with files.locked(tmp_path / "run.npz"), pytest.raises(DpshiftError, match="another process"):
        train(tmp_path / "run.npz")


def test_a_damaged_foreign_or_newer_file_is_refused_and_kept(tmp_path):
    path, whole = tmp_path / "run.npz", VERSION_1.read_bytes()
    with zipfile.ZipFile(VERSION_1) as zipped:
        kind = json.loads(zipped.read("header.json"))["format"]
        place = whole.index(zipped.read(zipped.namelist()[1])) + 130
    archive.save(path, kind, 4, {}, {})
    for content, message in (
        (path.read_bytes(), "upgrade dpshift"),
        (whole[: len(whole) // 2], "damaged"),
        (whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :], "damaged"),
        (b"notes", "not a dpshift checkpoint"),
    ):
        path.write_bytes(content)
        with pytest.raises(DpshiftError, match=message):
            train(path)
        assert path.read_bytes() == content


def test_a_run_that_diverges_says_so():
    assert not train(None)[0].diverged
    assert train(None, optimizer=optax.sgd(1e39))[0].diverged

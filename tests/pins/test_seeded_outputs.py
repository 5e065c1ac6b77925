"""Seeded runs give the numbers that they always gave, up to rounding.

Each case goes through the public API, and is compared with `expected/CASE.json`. The tolerance
allows for another CPU or release of JAX, and is far below the effect of other noise or batches.

A failure means that users' seeded results would change. If that is meant, say so in the changelog,
and write the values again:

    DPSHIFT_WRITE_PINS=1 pytest tests/pins/test_seeded_outputs.py
"""

import itertools
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import dpshift
from dpshift import Plan
from dpshift.cli import main
from dpshift.privacy import keys

EXPECTED = Path(__file__).with_name("expected")
ROUNDING = {"rtol": 1e-3, "atol": 1e-4}


def made_up(rows, columns):
    """Values from -1 to 1 that depend on no library's random generator."""
    return np.sin(np.arange(rows * columns, dtype=float) ** 2).reshape(rows, columns)


X = made_up(60, 4).astype(np.float32)
Y = (X[:, 0] + X[:, 1] > 0).astype(int)
PERSONS = np.arange(60) ** 2 % 61  # 31 persons, of one or two rows
MODEL, SGD = dpshift.models.LogisticRegression(2), optax.sgd(0.3, momentum=0.9)
SIZES = {"num_examples": 60, "batch_size": 15, "steps": 16}
PRIVATE = Plan(**SIZES, noise_multiplier=1.0)
ORDINARY = Plan(**SIZES, noise_multiplier=0, clip_norm=np.inf)


@pytest.fixture
def pinned(request):
    """Compares named arrays with the stored ones. `share` of the values may differ."""
    name = request.node.name.removeprefix("test_").replace("[", "-").rstrip("]")
    path = EXPECTED / f"{name}.json"

    def compare(found, share=0.0):
        found = {name: np.asarray(values, float).ravel() for name, values in found.items()}
        if os.environ.get("DPSHIFT_WRITE_PINS"):
            short = {name: [float(f"{v:.6g}") for v in values] for name, values in found.items()}
            lines = [f" {json.dumps(name)}: {json.dumps(short[name])}" for name in short]
            path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        expected = json.loads(path.read_text())
        assert {n: len(v) for n, v in found.items()} == {n: len(v) for n, v in expected.items()}
        misses = {n: np.sum(~np.isclose(found[n], expected[n], **ROUNDING)) for n in found}
        changed = {name: (found[name].tolist(), expected[name]) for name in found if misses[name]}
        assert sum(misses.values()) <= share * sum(map(len, found.values())), changed

    return compare


def train(key=None, **options):
    key = jax.random.key(7) if key is None else key
    return dpshift.train(key, MODEL, (X, Y), **{"plan": PRIVATE, "optimizer": SGD} | options)


def summary(trained):
    return {
        "outputs": trained.outputs(X[:5]),
        "steps": [epoch.step for epoch in trained.history],
        "train_loss": [epoch.train_loss for epoch in trained.history],
    }


@pytest.fixture
def known_secret(monkeypatch):
    """A ChaCha key with known bits, into which the operating system then mixes only zeros."""
    monkeypatch.setattr(os, "urandom", lambda size: bytes(range(size)))
    key = dpshift.secret_key()
    monkeypatch.setattr(os, "urandom", bytes)
    return key


def test_private_training(pinned):
    pinned(summary(train()) | {"epsilon": PRIVATE.guarantee().epsilon})


def test_ordinary_training(pinned):
    pinned(summary(train(plan=ORDINARY)))


def test_training_under_a_secret_key(pinned, known_secret):
    pinned(summary(train(known_secret)))


def test_training_with_persons(pinned):
    plan = Plan(num_examples=31, batch_size=8, steps=16, noise_multiplier=1.0, unit="person")
    pinned(summary(train(plan=plan, units=PERSONS)))


def test_training_with_groups_and_augmentation(pinned):
    def jitter(key, x):
        return x + 0.1 * jax.random.normal(key, x.shape)

    plan = Plan(**SIZES, noise_multiplier=1.0, group_sizes=(20, 40))
    groups = (np.arange(60) >= 20).astype(int)
    pinned(summary(train(plan=plan, groups=groups, augment=jitter, multiplicity=2)))


def test_early_stopping(pinned):
    trained = train(validation=(X[:20], 1 - Y[:20]), patience=2)
    assert trained.history[-1].step < PRIVATE.steps
    pinned(summary(trained) | {"validation": [epoch.validation_loss for epoch in trained.history]})


def test_averaging_through_a_crash(pinned, tmp_path, monkeypatch):
    def crash(done):
        if done == 10:
            raise InterruptedError

    monkeypatch.setenv("DPSHIFT_CHECKPOINT_SECONDS", "0")
    options = {"averaging": 0.8, "checkpoint_steps": (2, 14), "checkpoint": tmp_path / "run.npz"}
    with pytest.raises(InterruptedError):
        train(**options, on_step=crash)
    taken = []
    trained = train(**options, on_step=taken.append)
    assert taken[0] > 1
    pinned(summary(trained) | {f"step {n}": trained.at(n).outputs(X[:5]) for n in (2, 14)})


def test_stacked_runs(pinned):
    plans = [PRIVATE, Plan(**SIZES | {"steps": 10}, noise_multiplier=2.0, clip_norm=0.5), PRIVATE]
    runs = [
        dpshift.StackedRun(jax.random.key(seed), plan, {"learning_rate": 0.2 * (seed + 1)})
        for seed, plan in enumerate(plans)
    ]
    models = dpshift.train_stacked(runs, MODEL, (X, Y), optimizer=optax.sgd, stack_size=2)
    pinned({f"{k} {n}": v for n, model in enumerate(models) for k, v in summary(model).items()})


@pytest.mark.parametrize("kind", ["seeded", "secret"])
def test_private_step(pinned, kind, request):
    def loss(params, example):
        x, y = example
        return (x @ params["w"] + params["b"] - y) ** 2

    key = jax.random.key(3) if kind == "seeded" else request.getfixturevalue("known_secret")
    step = dpshift.PrivateStep(loss, SGD, PRIVATE)
    state = step.init({"w": jnp.zeros(4), "b": jnp.zeros(())})
    for _ in range(5):
        state, _ = step(key, state, (X, Y))
    pinned(state.params)


WIDE = made_up(400, 3)
LABELS = np.where(WIDE[:, 0] - WIDE[:, 2] > 0.2, "yes", "no")


@pytest.mark.parametrize("method", ["default", "paper"])
def test_estimator(pinned, method):
    model = dpshift.AdaptiveMarginClassifier(
        epsilon=4, classes=["no", "yes"], method=method, random_state=0
    ).fit(WIDE, LABELS)
    fitted = {name: getattr(model, name) for name in ("coef_", "intercept_", "margin_")}
    pinned(fitted | {"probabilities": model.predict_proba(WIDE[:5])})


def test_margin_search(pinned):
    fit = dpshift.margin_search(jax.random.key(0), WIDE, LABELS == "yes", epsilon=4)
    names = ("weights", "margin", "dim", "noisy_errors")
    projected = dpshift.jl_project(jax.random.key(0), WIDE[:3], 2)
    pinned({name: getattr(fit, name) for name in names} | {"projected": projected})


@pytest.mark.parametrize("unit", ["row", "person"])
def test_fit_on_a_table(pinned, unit, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = {
        "patient": np.arange(400) // 2,
        "age": np.where(WIDE[:, 1] > 0.95, np.nan, (55 + 30 * WIDE[:, 0]).round()),
        "ward": np.where(WIDE[:, 2] > 0, "surgery", "cardiology"),
        "note": np.where(WIDE[:, 1] > 0, "short of breath", "healing well"),
        "sick": LABELS,
    }
    pd.DataFrame(table).to_csv("visits.csv", index=False)
    flags = "--label sick --classes no,yes --epsilon 8 --seed 0 --out model.json"
    flags += " --unit patient" if unit == "person" else " --drop patient"
    assert main.run(["fit", "visits.csv", *flags.split()]) == 0
    capsys.readouterr()
    assert main.run(["predict", "model.json", "visits.csv"]) == 0
    Path("risks.csv").write_text(capsys.readouterr().out)
    pinned({"risks": pd.read_csv("risks.csv").probability_yes[:12]})


def test_release_with_a_search(pinned, monkeypatch):
    """A release takes no seed, so its two sources of randomness are replaced."""
    seeds, generator = itertools.count(), np.random.default_rng
    monkeypatch.setattr(keys, "secret_key", lambda: jax.random.key(next(seeds)))
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: generator(seed or 0))
    released = dpshift.release_model(
        MODEL,
        (WIDE, LABELS),
        epsilon=8,
        classes=["no", "yes"],
        epochs=6,
        batch_size=340,  # all the rows that are not held out, which keeps the accountant quick
        learning_rate=[1e-4, 0.5, 2.0],
    )
    epsilons = [released.guarantee.epsilon, released.run_guarantee.epsilon]
    pinned({"outputs": released.outputs(WIDE[:5]), "epsilons": epsilons})


STUDY = {
    "seeds": (0,),
    "metrics": ("accuracy", "calibration_error"),
    "data": {"train_examples": 200, "test_examples": 100},
    "train": {"epochs": 4, "checkpoints": 2},
    "erm": {"batch_size": 60},
}
DP_SGD = {"batch_size": 60, "learning_rate": 0.5, "noise_multipliers": 2.0}
TUNED = {"batch_size": 180, "learning_rate": (0.1, 2.0), "epsilons": 8}
STUDIES = {
    "covariate": {"shift": {"corruptions": ("gaussian_noise", "contrast"), "severities": 3}},
    "label": {"shift": {"draws": 1, "severities": 5}, "seeds": (0, 1)},
    "subpopulation": {"shift": {"severities": 4}},
    "label-tuned": {"shift": {"draws": 1, "severities": 5}, "tuning": "private", "sl": TUNED},
}


@pytest.mark.parametrize("name", STUDIES)
def test_study(pinned, name):
    study = {"study": name.partition("-")[0], "sl": DP_SGD}
    table = dpshift.run_study(STUDY | study | STUDIES[name]).table
    order = ["scenario", "seed", "learning_rate", "step", "shift", "severity", "group"]
    groups = table.sort_values(order, kind="stable").groupby(["method", "split", "metric"])
    found = {" ".join(names): rows.value for names, rows in groups}
    private = table[table.method == "sl"]
    for column in ("noise_multiplier", "epsilon", "search_epsilon"):
        found[column] = np.unique(private[column].dropna())
    pinned(found, share=0.02)  # rounding can change the class of a row that is almost tied

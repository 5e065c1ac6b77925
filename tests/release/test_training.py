import dataclasses
import functools
import os
import shutil
import stat
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dp_accounting import get_epsilon_gaussian
from flax import nnx

import dpshift
from dpshift import DpshiftError
from dpshift.privacy import keys, scores
from dpshift.privacy.search import COMPOSITION, RANDOM_STOPPING, Search
from dpshift.release import journal, training

PERSONS = np.arange(200) // 2
MANY_RATES = [0.1 * number for number in range(1, 21)]


class Crash(BaseException):
    pass


def kernel(released):
    return np.asarray(released.variables["params"]["Dense_0"]["kernel"])


@pytest.fixture
def runs(monkeypatch):
    """The run, the rows and the persons of each call of the trainer."""
    seen, train = [], training.loop.run

    def recording(problem, optimizer, runs, **options):
        seen.append((runs[0], np.asarray(problem.data[0][:]), problem.membership.owners))
        return train(problem, optimizer, runs, **options)

    monkeypatch.setattr(training.loop, "run", recording)
    return seen


def test_it_learns_within_the_epsilon_of_the_plan_that_ran(release, data, runs, known_keys):
    released = release()
    assert (released.predict(data[0]) == data[1]).mean() > 0.85
    ((run, _, _),) = runs
    mu = np.hypot(10**0.5 / run.plan.noise_multiplier, run.plan.spent_mu)  # steps and probe
    assert released.guarantee.epsilon == pytest.approx(get_epsilon_gaussian(1 / mu, 1e-5))
    assert 7.9 < released.guarantee.epsilon <= 8
    assert released.run_guarantee == released.guarantee
    for words in ("one row", "add/remove", "ChaCha20", "256-bit", "low bits show nothing"):
        assert words in released.statement


def test_the_key_is_new_each_time_and_is_stored_nowhere(release, runs, tmp_path):
    first, second = release(checkpoint=tmp_path / "state"), release()
    assert not np.array_equal(kernel(first), kernel(second))
    first.save(tmp_path / "model.npz")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.npz"))
    for key in (runs[0][0].key, *jax.random.split(runs[0][0].key)):
        assert np.asarray(jax.random.key_data(key)).tobytes() not in stored
    assert runs[0][0].init_key == runs[1][0].init_key


@pytest.mark.filterwarnings("error::UserWarning")
def test_neighbours_give_files_that_differ_only_in_weights(
    release, data, members, tmp_path, monkeypatch
):
    monkeypatch.setattr(keys, "secret_key", lambda: jax.random.key(1))
    # Only the first person has the class "yes". In the neighbour they have one other row, whose
    # gradient overflows: a warning of that would give them away.
    x, y = data[0], np.where(PERSONS == 0, "yes", "no")
    other = (np.vstack([np.full((1, 4), 1e30, np.float32), x[2:]]), y[1:].copy())
    other[1][0] = "no"
    options = {"unit": "patient", "learning_rate": 0.1}  # a probe's would be noisy, as the weights
    release((x, y), units=PERSONS, **options).save(tmp_path / "a")
    release(other, units=PERSONS[1:], **options).save(tmp_path / "b")
    (header, weights), (other_header, other_weights) = map(members, [tmp_path / n for n in "ab"])
    assert header == other_header
    assert header["guarantee"]["unit"] == "all rows of one patient"
    assert header["candidates"][0]["plan"]["num_examples"] == 100
    assert set(weights) == {"params/Dense_0/bias.npy", "params/Dense_0/kernel.npy"}
    assert {n: len(w) for n, w in weights.items()} == {n: len(w) for n, w in other_weights.items()}
    assert weights != other_weights


def test_a_search_scores_on_other_persons_and_releases_the_winner(release, data, runs, monkeypatch):
    scored, auc = [], scores.noisy_auc

    def recording(key, log_odds, y, units, mu):
        scored.append((auc(key, log_odds, y, units, mu), log_odds, units.count, mu))
        return scored[-1][0]

    monkeypatch.setattr(scores, "noisy_auc", recording)
    released = release(units=PERSONS, learning_rate=[0.01, 0.3], epsilon=1)
    assert COMPOSITION in released.guarantee.accountant  # so each candidate ran once
    search = Search(tuple(run.plan for run, _, _ in runs))
    assert released.guarantee == search.guarantee
    assert released.run_guarantee.epsilon < 0.99 < released.guarantee.epsilon <= 1
    assert [row[2:] for row in scored] == [(15, search.score_mu)] * 2
    assert runs[0][0].key != runs[1][0].key

    is_trained_on = np.isin(data[0][:, 0], runs[0][1][:, 0])
    assert set(np.bincount(PERSONS, is_trained_on)) == {0, 2}
    assert is_trained_on.sum() == 170
    best, log_odds, _, _ = max(scored, key=lambda row: row[0])
    held_out = np.diff(released.outputs(data[0][~is_trained_on]))[:, 0]
    np.testing.assert_allclose(held_out, log_odds, atol=1e-5)
    assert f"noisy auc is {best:.3f}" in released.statement
    assert released.statement.startswith(f"Whole search: {search.guarantee}\nThis run: epsilon")


def test_a_crashed_search_keeps_its_draws_and_tells_no_trial_count(
    release, runs, members, tmp_path, monkeypatch
):
    draws = iter([[4, 9, 4], [1], [2]])
    monkeypatch.setattr(Search, "trials", lambda self, rng: next(draws))
    options = {"units": PERSONS, "learning_rate": MANY_RATES, "epsilon": 1.0}
    options["checkpoint"] = folder = tmp_path / "state"
    shares = []

    def crash_in_the_second_trial(share):
        shares.append(share)
        if len(shares) > 10:
            raise Crash

    with pytest.raises(Crash):
        release(**options, on_progress=crash_in_the_second_trial)
    assert shares[9:] == [1.0, 0.1]
    assert os.name != "posix" or stat.S_IMODE(folder.stat().st_mode) == 0o700
    released = release(**options, on_progress=shares.append)
    assert len(shares) == 11 + 20
    rates = [run.settings["learning_rate"] for run, _, _ in runs]
    assert rates == [MANY_RATES[number] for number in (4, 9, 4, 9, 4)]
    assert all(np.array_equal(x, runs[0][1]) for _, x, _ in runs)
    assert RANDOM_STOPPING in released.guarantee.accountant
    assert "length to stay secret" in released.statement

    again = release(**options, on_progress=shares.append)
    assert len(shares) == 31
    assert np.array_equal(kernel(again), kernel(released))
    assert again.statement == released.statement
    released.save(tmp_path / "model")
    assert set(members(tmp_path / "model")[0]["selection"]) == {
        *("held_out", "mu", "score", "noisy_score")
    }
    assert "trial" not in str(members(tmp_path / "model")[0])


def test_a_checkpoint_serves_only_its_own_run(release, data, tmp_path):
    folder = tmp_path / "state"
    with pytest.raises(DpshiftError, match="averaging"):
        release(checkpoint=folder, averaging=2, epochs=3)

    def second_writer(share):
        with pytest.raises(DpshiftError, match="another process"):
            release(checkpoint=folder)

    release(checkpoint=folder, on_progress=second_writer)
    for change, name in (
        ({"epsilon": 4}, "epsilon"),
        ({"learning_rate": 0.2}, "learning rate"),
        ({"data": (data[0][::-1], data[1])}, "data"),
        ({"averaging": 0.5}, "averaging"),
    ):
        with pytest.raises(DpshiftError, match=f"differs in.* {name}"):
            release(checkpoint=folder, **change)
    (folder / "trial-0.npz").unlink()
    with pytest.raises(DpshiftError, match="lost a trained model"):
        release(checkpoint=folder)
    with pytest.raises(DpshiftError, match="not a checkpoint"):
        release(checkpoint=tmp_path)


def test_a_model_that_diverged_is_not_released_and_wins_no_search(release):
    with pytest.raises(DpshiftError, match="diverged"):
        release(learning_rate=1e38, clip_norm=1e6)
    released = release(
        units=PERSONS, learning_rate=[1e38, 1e-7], clip_norm=1e6, score="accuracy", epsilon=1
    )
    assert "learning rate 1e-07" in released.statement


class Mine(nnx.Module):
    def __init__(self, seed, width=3):
        rngs = nnx.Rngs(seed)
        self.body, self.head = nnx.Linear(4, width, rngs=rngs), nnx.Linear(width, 1, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        x = 2 * x - x.mean(axis=0)  # no change to a row that is alone
        return self.head(self.dropout(self.body(x)))[:, 0]


def test_one_s_own_model_loss_optimiser_and_score(data, tmp_path, monkeypatch):
    x, model, scored = data[0], Mine(0), []
    monkeypatch.setattr(scores, "noisy_mean", lambda key, merits, *_: scored.append(merits) or 0.5)
    released = dpshift.release_model(
        model,
        (x, x[:, 0]),
        epsilon=8,
        epochs=3,
        averaging=0,
        loss=lambda output, y: (output - y) ** 2,
        optimizer=optax.sgd(0.1),
        clip_norm=[0.5, 1],
        score=lambda output, y: jnp.exp(-jnp.abs(output - y)),
        frozen=lambda path: path.startswith("body"),
    )
    params = released.variables["params"]
    assert np.array_equal(params["body"]["kernel"][...], model.body.kernel[...])
    assert not np.array_equal(params["head"]["kernel"][...], model.head.kernel[...])
    # A held-out row must move no merit but its own, though this model mixes a batch.
    weights = [
        [np.asarray(params[n][p][...]) for p in ("kernel", "bias")] for n in ("body", "head")
    ]
    alone = functools.reduce(lambda h, layer: h @ layer[0] + layer[1], weights, x)[:, 0]
    assert np.abs(scored[0][:, None] - np.exp(-np.abs(alone - x[:, 0]))).min(axis=1).max() < 1e-6
    np.testing.assert_allclose(released.outputs(x), alone, atol=1e-5)
    released.save(path := tmp_path / "mine.npz")
    assert np.array_equal(dpshift.load_model(path, model=Mine(1)).outputs(x), released.outputs(x))
    assert dpshift.load_model(path).statement == released.statement
    with pytest.raises(DpshiftError, match="weights of a Mine and not its code"):
        dpshift.load_model(path).outputs(x)
    with pytest.raises(DpshiftError, match="another model"):
        dpshift.load_model(path, model=Mine(0, width=5))
    with pytest.raises(DpshiftError, match="use its outputs"):
        released.predict(x)


def with_cell(array, value):
    changed = array.astype(type(value) if isinstance(value, float) else object)
    changed[7] = value
    return changed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: {"epsilon": 0}, "epsilon must be"),
        (lambda x, y: {"delta": 1}, "delta must be"),
        (lambda x, y: {"data": x}, "must be a pair"),
        (lambda x, y: {"data": (x, y[1:])}, "give each row a label"),
        (lambda x, y: {"data": (with_cell(x, np.nan), y)}, "NaN"),
        (lambda x, y: {"data": (x.astype(str), y)}, "inputs hold text"),
        (lambda x, y: {"data": (x, with_cell(y, "maybe"))}, "the label of row 7 is not among"),
        (lambda x, y: {"data": (x, np.arange(200)), "classes": None}, "from 0 to 1"),
        (lambda x, y: {"model": nn.Sequential([nn.Dense(2), lambda x: [x, x]])}, "several outputs"),
        (lambda x, y: {"classes": None}, "declare named labels"),
        (lambda x, y: {"classes": "no,yes"}, "classes must list"),
        (lambda x, y: {"classes": ["no", "yes", "maybe"]}, "2 outputs for 3 classes"),
        (lambda x, y: {"model": nn.Dense}, "must be a Flax"),
        (lambda x, y: {"units": PERSONS[1:]}, "199 ids"),
        (lambda x, y: {"unit": "patient"}, "as units"),
        (lambda x, y: {"batch_size": 201}, "smaller batch"),
        (lambda x, y: {"learning_rate": []}, "empty list"),
        (lambda x, y: {"clip_norm": np.inf}, "clip_norm must be"),
        (lambda x, y: {"optimizer": optax.adam}, "with a learning_rate"),
        (lambda x, y: {"optimizer": optax.adam(1), "learning_rate": 1}, "rate already"),
        (lambda x, y: {"clip_norm": [1, 2], "score": "f1"}, "unknown score"),
        (lambda x, y: {"clip_norm": [1, 2], "score": lambda o, y: o}, "one number"),
        (lambda x, y: {"clip_norm": [1, 2], "data": (x[:3], y[:3])}, "too few to tune"),
    ],
)
def test_bad_input_is_refused_before_any_step(release, data, runs, change, message):
    with pytest.raises(DpshiftError, match=message):
        release(**change(*data))
    assert not runs


def test_a_loss_that_is_always_nan_is_refused_before_any_step(release, trainings):
    with pytest.raises(DpshiftError, match="every made-up row"):
        release(loss=lambda output, y: output[0] * np.nan)
    assert not trainings


def test_a_loss_that_fails_on_most_rows_gives_no_model(release, data):
    def loss(output, y):
        return output[0] * jnp.where(y == 0, np.nan, 1)

    with pytest.raises(DpshiftError, match=r"about [89].% of the examples had NaN"):
        release((data[0], np.where(np.arange(200) < 180, "no", "yes")), loss=loss)


def test_a_model_with_several_outputs_is_released_whole(release, data, tmp_path):
    def loss(outputs, y):
        return outputs[0]["size"] + outputs[0]["logits"][y]

    model = nn.Sequential([nn.Dense(2), lambda x: [{"logits": x, "size": jnp.sum(x**2)}]])
    options = {"loss": loss, "classes": None, "score": lambda *both: jnp.exp(-loss(*both))}
    released = release((data[0], np.int32(data[1] == "yes")), model, clip_norm=[1, 2], **options)
    released.save(tmp_path / "m.npz")
    (outputs,) = dpshift.load_model(tmp_path / "m.npz", model=model).outputs(data[0])
    np.testing.assert_allclose(outputs["size"], np.sum(outputs["logits"] ** 2, axis=1), rtol=1e-4)


def test_a_search_that_began_under_threefry_goes_on_and_says_so(release, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("journal_1"), tmp_path / "run")
    x, shares = np.sin(np.arange(800, dtype=np.float32) ** 2).reshape(200, 4), []
    options = {"classes": None, "learning_rate": [0.1, 0.2], "on_progress": shares.append}
    released = release((x, (x[:, 0] > 0).astype(int)), checkpoint=folder, **options)
    assert min(shares) > 0.5
    released.save(tmp_path / "m.npz")
    assert "Threefry" in dpshift.load_model(tmp_path / "m.npz").statement


def test_removing_a_checkpoint_leaves_the_files_of_others(release, tmp_path):
    release(checkpoint=(folder := tmp_path / "run"))
    (folder / "notes.txt").write_text("mine")
    journal.remove(folder)
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_weak_budget_gets_a_warning(release):
    with pytest.warns(UserWarning, match="delta 0.01 is too large for 200 rows"):
        release(delta=0.01)


def test_a_threshold_moves_the_class(release, data):
    released = release()
    log_odds = np.diff(released.outputs(data[0]))[:, 0]
    flagged = dataclasses.replace(released, threshold=0.2).predict(data[0]) == "yes"
    assert np.array_equal(flagged, log_odds >= np.log(0.2 / 0.8))

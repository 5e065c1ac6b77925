import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import dpshift
from dpshift import DpshiftError
from dpshift.audit.sgd import release_probe
from dpshift.privacy import noise
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.units import Units
from dpshift.release import probe
from dpshift.release.journal import ReleaseJournal
from dpshift.release.probe import Probe
from dpshift.training.objective import squared_error
from dpshift.training.problem import Problem

HERE = Path(__file__).parent
WAVES = np.sin(np.arange(800, dtype=np.float32) ** 2).reshape(200, 4)
STORED_ROWS = (WAVES, np.where(WAVES[:, 0] > 0, "yes", "no"))


class Crash(BaseException):
    pass


def crash(share):
    raise Crash


@pytest.fixture
def histograms():
    """The exact counts and the mu of each of the probe's releases."""
    seen = []

    def listener(draw, key, total, mu):
        if total.shape == probe._OCTAVES.shape:  # and not a search's score
            seen.append((total, mu))
        return draw(key, total, mu)

    with noise.releases_through(listener):
        yield seen


def winner(released):
    return released.account.candidates[released.account.winner]


def test_the_settings_follow_the_scale_of_the_inputs(release, data, known_keys):
    (plan, rate), large = winner(release()), release((1000 * data[0], data[1]))
    assert (large.predict(1000 * data[0]) == data[1]).mean() > 0.85
    # The bias is a part of the small gradients, and none to speak of in the large ones.
    assert 500 < winner(large).plan.clip_norm / plan.clip_norm < 1500
    assert 500**2 < rate / winner(large).learning_rate < 1500**2


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_a_regression_needs_no_scaling_of_its_labels(release, data, size, known_keys):
    y, options = size * data[0][:, 0], {"classes": None, "loss": squared_error, "epochs": None}
    released = release((data[0], y), dpshift.models.LogisticRegression(1), **options)
    assert np.mean((released.outputs(data[0])[:, 0] - y) ** 2) < 0.25 * np.var(y)


def test_the_plan_pays_for_every_histogram(release, histograms):
    released = release(classes=["no", "yes"], loss=lambda logits, y: -nn.log_softmax(logits)[y])
    spent = winner(released).plan.spent_mu
    assert len(histograms) >= 4
    assert np.linalg.norm([mu for _, mu in histograms]) <= spent * (1 + 1e-12)
    assert spent <= 0.301 * gaussian_mu(8, 1e-5)
    assert f"losses and gradients (mu {spent:g})" in released.statement


@pytest.mark.filterwarnings("ignore:epsilon 50")
def test_a_search_probes_once_and_no_held_out_person(release, histograms):
    released = release(units=np.arange(200) // 2, clip_norm=[0.5, 2], epsilon=50)
    assert 2 <= len(histograms) <= 4
    assert [total.sum() for total, _ in histograms] == pytest.approx([85] * len(histograms))
    (first, rate), (second, other_rate) = released.account.candidates
    assert (first.clip_norm, second.clip_norm) == (0.5, 2)
    assert rate == pytest.approx(4 * other_rate, rel=0.01)


@pytest.mark.parametrize(
    "options", [{"learning_rate": 0.1}, {"optimizer": optax.sgd(0.1)}, {"epsilon": 1}]
)
def test_a_given_rate_or_too_few_rows_mean_no_probe(release, histograms, options):
    released = release(**options)
    assert not histograms
    assert (winner(released).plan.spent_mu, winner(released).plan.clip_norm) == (0, 1)
    assert "Probe" not in released.statement


@pytest.mark.parametrize("value", [0, 1e-30, 3, 1e30])
def test_one_person_moves_each_histogram_by_at_most_one(data, value):
    """Even under a model that mixes the rows of a batch."""
    model = nn.Sequential([lambda x: 2 * x - x.mean(axis=0), nn.Dense(2)])
    persons, y = np.minimum(np.arange(200), 180), np.int32(data[1] == "yes")
    x, totals = np.where(persons[:, None] == 180, np.float32(value), data[0]), []

    def listener(draw, key, total, mu):  # the second run is handed the first one's answers
        totals[-1].append(total)
        return totals[0][len(totals[-1]) - 1]

    for rows in (200, 180):
        totals.append([])
        problem, units = Problem.of(model, (x[:rows], y[:rows])), Units(181, persons[:rows])
        with noise.releases_through(listener):
            assert Probe(1.0, 10.0).sizes(jax.random.key(0), problem, units, None)
    moves = np.linalg.norm(np.subtract(*totals), axis=1)
    assert moves.max() <= 1 + 1e-5
    assert value == 1e30 or moves.min() > 0.49  # its rows have two labels, and so up to four bins


def test_the_probe_s_dropout_is_secret(data, histograms):
    """Known masks would show a row's position, and so how many rows the persons before it have."""

    def model(w, x, key):
        return x * (1 if key is None else jax.random.bernoulli(key, 0.5, x.shape)) @ w

    problem = Problem.of((model, np.zeros((4, 2), np.float32)), (data[0], np.zeros(200, int)))
    for _ in range(2):
        Probe(1.0, 1e-3).sizes(dpshift.secret_key(), problem, Units(200), 1.0)
    (first, _), (second, _) = histograms
    assert np.linalg.norm(first - second) > 0.1


def test_a_typical_size_is_near_the_median_and_noise_alone_gives_none():
    keys, ones = jax.random.split(jax.random.key(0), 300), np.ones(1000)
    sizes = 37 * np.exp(np.random.default_rng(0).normal(size=1000) / 2)
    sizes[:100] = [0, np.nan, np.inf, 1e30] * 25
    found = [probe.noisy_typical(key, sizes, ones, 0.04) for key in keys]
    assert 25 < min(found) < max(found) < 55
    assert {probe.noisy_typical(key, 0 * ones, ones, 0.04) for key in keys} == {None}


def test_a_resumed_release_does_not_probe_again(release, histograms, tmp_path, monkeypatch):
    def crash_later(share):
        if share > 0.3:
            raise Crash

    monkeypatch.setenv("DPSHIFT_CHECKPOINT_SECONDS", "0")
    with pytest.raises(Crash):
        release(checkpoint=tmp_path / "run", on_progress=crash_later)
    probed = len(histograms)
    assert winner(release(checkpoint=tmp_path / "run")).plan.spent_mu
    assert len(histograms) == probed > 0
    with pytest.raises(DpshiftError, match="differs in its clip norm"):
        release(checkpoint=tmp_path / "run", clip_norm=1)


def test_a_probe_that_no_training_used_does_not_serve_another_model(release, tmp_path):
    def clip_norm(scale, **options):
        model = (lambda w, x: scale * x @ w, np.zeros((4, 2), np.float32))
        released = release(STORED_ROWS, model, checkpoint=tmp_path / "run", **options)
        return winner(released).plan.clip_norm

    with pytest.raises(Crash):
        clip_norm(100, on_progress=crash)
    assert clip_norm(0.01) < 0.1


@pytest.mark.parametrize(
    ("name", "steps", "clip_norm", "rate"),
    [("journal_1_defaults", 20, 1, 0.167), ("journal_2", 40, 1.23, 0.403)],
)
def test_a_stored_journal_goes_on_under_its_own_defaults(
    release, histograms, tmp_path, monkeypatch, name, steps, clip_norm, rate
):
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    monkeypatch.setattr(ReleaseJournal, "has_trained", True)  # the fixtures hold no weights
    released = release(STORED_ROWS, epochs=None, checkpoint=folder)
    plan, found = winner(released)
    assert (plan.steps, plan.clip_norm, found) == (steps, clip_norm, rate)
    assert not histograms
    assert winner(release(STORED_ROWS, epochs=None, checkpoint=folder)) == (plan, found)


def test_a_version_4_file_keeps_its_function_its_inputs_and_the_probe_s_cost(members):
    def masked(params, x):
        return (x["values"] * x["mask"]) @ params[0]["w"]

    released = dpshift.load_model(HERE / "version_4.npz", model=masked)
    x = {"values": np.ones((1, 4), np.float32), "mask": np.array([[True, False, False, False]])}
    np.testing.assert_allclose(released.outputs(x), [[-6.9840083, 7.0857887]])
    assert released.statement.splitlines() == members(HERE / "version_4.npz")[0]["statement"]
    assert winner(released).plan.spent_mu == 0.447
    assert winner(released).plan.guarantee().epsilon == pytest.approx(8, abs=0.01)


def test_the_audit_s_canary_takes_all_that_the_probe_is_charged():
    _, claim, (game,) = release_probe.target()
    odds = [game(jax.random.key(n), True)["likelihood ratio"][0] for n in range(40)]
    assert np.mean(odds) == pytest.approx(claim.value**2 / 2, abs=3 * claim.value / 40**0.5)
    assert np.std(odds) == pytest.approx(claim.value, rel=0.3)

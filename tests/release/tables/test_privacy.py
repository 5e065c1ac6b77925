"""Replays a whole fit on a neighbouring table, handing it the first fit's noisy values.

If each true total then moves by at most 1, the releases' mu compose to the budget, and the two
model files are equal, then only paid Gaussian mechanisms reached the file.
"""

import math

import jax
import numpy as np
import pandas as pd
import pytest

import dpshift
from dpshift.data.readers.columns import Column
from dpshift.data.readers.delimited import Dialect
from dpshift.margin.additive import fit as additive
from dpshift.margin.additive import survey
from dpshift.margin.additive.terms import ColumnTerm
from dpshift.margin.budget import BudgetPart
from dpshift.privacy import noise
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.units import Units
from dpshift.release.tables import profile
from dpshift.release.tables.labelled import ColumnRoles, LabelSpec, TrainingTable

pytestmark = pytest.mark.filterwarnings("ignore:--seed voids")

COUNT, COLUMNS = 600, ["age", "when", "ward", "note"]
# A word that no other unit has makes the release of names longer, so it has tests of its own.
VICTIMS = {
    "ordinary": [41, "2024-03-02 23:10", "east", "pale and short of breath"],
    "huge": ["1e308", "-1e308", "", "well"],
    "tiny": ["1e-320", "", "?", "pale well short of breath and looks quite today"],
}
OWN_WORDS = ["7 secretunit", "secretword", "secretward", " ".join(f"secret{i}" for i in range(900))]


def visits(victim_rows, label):
    """Two columns interact. The victim's rows come last, with this label."""
    rng = np.random.default_rng(0)
    ages, is_east = rng.integers(20, 70, COUNT), rng.random(COUNT) < 0.5
    notes = ["looks pale and short of breath", "looks quite well today and"]
    others = pd.DataFrame(
        {
            "age": ages,
            "when": pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(0, 999, COUNT), "h"),
            "ward": np.where(is_east, "east", "west"),
            "note": rng.choice(notes, COUNT),
            "who": [f"person{number}" for number in range(COUNT)],
            "y": ((ages > 45) ^ is_east).astype(int),
        }
    )
    victim = pd.DataFrame(victim_rows, columns=COLUMNS).assign(who="victim", y=label)
    return pd.concat([others.astype(object), victim])


def replayed(rows, label, folder, seed=0, **options):
    """Returns the model, and each release's mu and the distance between the two true totals."""
    made, moves = [], []

    def record(release, key, total, mu):
        made.append((key, mu, total.copy(), release(key, total, mu)))
        return made[-1][-1].copy()

    def repeat(release, key, total, mu):
        first_key, first_mu, first_total, noisy = made[len(moves)]
        assert (mu, total.shape, key) == (first_mu, first_total.shape, first_key)
        moves.append(np.linalg.norm(total - first_total))
        return noisy.copy()

    options = {"label": "y", "epsilon": 8, "seed": seed, "drop": ["who"]} | options
    for name, listener, own in (("first", record, label), ("second", repeat, None)):
        with noise.releases_through(listener):
            model = dpshift.fit_table(visits(rows, own), **options)
        model.save(folder / name)
    assert (folder / "first").read_text() == (folder / "second").read_text()
    assert len({jax.random.key_data(key).tobytes() for key, *_ in made}) == len(made) == len(moves)
    return model, np.array([mu for _, mu, _, _ in made]), np.array(moves)


TASKS = {
    "two classes": (1, {"classes": [0, 1]}),
    "three classes": (2, {"classes": [0, 1, 2], "class_weight": {2: 5}}),
    "regression": (-1e300, {"task": "regression"}),
}


@pytest.mark.parametrize(
    ("task", "victim"),
    [
        *(("two classes", name) for name in VICTIMS),
        ("three classes", "tiny"),
        ("regression", "huge"),
    ],
)
@pytest.mark.parametrize("rows_each", [1, 30])
def test_a_unit_reaches_the_file_only_through_paid_noise(
    task, victim, rows_each, tmp_path, monkeypatch
):
    monkeypatch.setattr(additive, "_PAIR_STRENGTHS", (0, 0))
    label, options = TASKS[task]
    unit = "who" if rows_each > 1 else None
    model, mus, moves = replayed(
        [VICTIMS[victim]] * rows_each, label, tmp_path, unit=unit, **options
    )
    assert 0.9 < moves.max() <= 1 + 1e-6
    assert 0.999 * model.ledger.mu < math.hypot(*mus) <= model.ledger.mu
    assert model.ledger.mu == pytest.approx(gaussian_mu(8, 0.9e-5))
    assert "age with ward" in dpshift.explain(model).effects


@pytest.mark.parametrize("task", ["two classes", "regression"])
def test_a_unit_pays_for_the_model_or_for_its_figures_and_never_for_both(task, tmp_path):
    (label, options), was_held_out = TASKS[task], set()
    options = options | {"figures": 0.5, "groups": "ward", "group_names": ["east", "west"]}
    for seed in range(8):
        rows = [VICTIMS["ordinary"]] * 3
        model, mus, moves = replayed(rows, label, tmp_path, seed, unit="who", **options)
        assert moves.max() <= 1 + 1e-6
        assert math.hypot(*mus[moves > 1e-9]) <= model.ledger.mu
        was_held_out.add(bool(moves[-1]))
        assert bool(moves[-1]) != bool(moves[0])
        if len(was_held_out) == 2:
            return
    pytest.fail("the victim was always on one side")


def test_so_it_does_where_a_sample_is_drawn_from_many_units(tmp_path, monkeypatch):
    monkeypatch.setattr(additive, "_enough", lambda mu: COUNT - 10)
    _, _, moves = replayed([VICTIMS["huge"]], 1, tmp_path, classes=[0, 1])
    assert 0.9 < moves.max() <= 1 + 1e-6


def test_the_replay_notices_a_person_who_is_not_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(Units, "weights", lambda _, sizes: 1 / np.maximum(sizes, 1))
    _, _, moves = replayed([VICTIMS["ordinary"]] * 30, 1, tmp_path, unit="who", classes=[0, 1])
    assert moves.max() > 10


def words(texts):
    return Column(np.arange(len(texts)), texts, np.full(len(texts), np.nan), {})


def test_a_word_of_one_unit_passes_as_seldom_as_the_ledger_says():
    count, part = 50_000, BudgetPart(jax.random.key(0), 0.5)
    column = words([f"w{number}" for number in range(count)])
    (names,) = survey.passing_names(part, [ColumnTerm(0)], [column], Units(count), 0.01)
    assert 0.009 < len(names) / count < 0.011


def test_a_person_s_own_words_are_few_enough_for_the_threshold_and_have_a_norm_of_one():
    totals, terms = [], [ColumnTerm(0, "text"), ColumnTerm(1)]
    columns = [words([f"{OWN_WORDS[3]} {n}" for n in "ab"]), words(["one", "another"])]
    with noise.releases_through(lambda _, key, total, mu: totals.append(total) or total):
        survey.passing_names(BudgetPart(None, 1), terms, columns, Units(1, np.zeros(2, int)), 1e-6)
    assert len(totals[0]) == 64 + 1
    assert np.linalg.norm(totals[0]) == pytest.approx(1)


def test_neither_the_file_nor_the_page_shows_a_person_or_a_frame_s_own_categories(tmp_path):
    table = visits([OWN_WORDS] * 300, 1).astype({"ward": "category"})
    model = dpshift.fit_table(table, label="y", classes=[0, 1], epsilon=8, unit="who")
    model.save(tmp_path / "model")
    explanation = dpshift.explain(model)
    explanation.save(tmp_path / "page")
    for text in (str(explanation), *((tmp_path / name).read_text() for name in ("model", "page"))):
        assert not [word for word in ("secret", "victim", "person1") if word in text]
        assert "east" in text
        assert "unit: all rows of one who" in text


def training_set(rows, label):
    roles = ColumnRoles(LabelSpec("y", ("0", "1")), drop=["who"])
    return TrainingTable.read(visits(rows, label), roles, Dialect(), allows_blanks=True)


@pytest.mark.parametrize("cells", [OWN_WORDS, *VICTIMS.values()], ids=range(4))
def test_a_row_moves_the_profile_by_one_and_leaves_the_others_features_alone(cells):
    totals, features = [], []
    for label in (1, None):
        data = training_set([cells], label)
        with noise.releases_through(lambda _, key, total, mu: totals.append(total) or total):
            profile.Profile.private(None, data.encoder, data.columns, data.units, 1.0)
        features.append(data.encoder.transform(data.columns))
    assert np.linalg.norm(totals[0] - totals[1]) == pytest.approx(1)
    assert (features[0][:COUNT] != features[1]).nnz == 0
    assert np.isfinite(features[0].data).all()


def test_the_profile_s_noise_is_that_of_its_charge():
    model = dpshift.fit_table(visits([], 0), label="y", classes=[0, 1], epsilon=1, seed=0)
    mu = dict(model.ledger.charges)[profile.PURPOSE]
    unfilled = model.table_spec.profile.shares[0, profile.WORDS]
    assert unfilled.std() == pytest.approx(math.sqrt(5) / (COUNT * mu), rel=0.15)

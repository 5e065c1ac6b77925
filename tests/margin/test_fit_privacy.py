"""Replays a fit on a neighbouring dataset, handing it the first fit's noisy values.

If each true total then moves by at most 1, the releases' mu compose to the budget, and the two
models are equal, then nothing reached the model except through Gaussian mechanisms that were paid.
"""

import dataclasses
import math

import jax
import numpy as np
import pytest
from scipy import sparse

from dpshift.margin import default
from dpshift.margin.budget import Purpose
from dpshift.margin.default import design, moments, steps
from dpshift.margin.default.preprocessing import PreprocessedRows
from dpshift.margin.fit import fit_linear
from dpshift.privacy import noise
from dpshift.privacy.ledger import Charge, Ledger, composed_mu
from dpshift.privacy.units import Units

UNITS, FEATURES = 2500, 70


@dataclasses.dataclass(frozen=True, eq=False)
class LastRowBlanked(Units):
    """Rows as units, where the last one is gone and the public count stays."""

    def per_row(self, values):
        return values[: self.count - 1]

    def counted(self, most):
        return np.ones(self.count - 1)


def others(classes, count):
    """Ten full columns, of which one is narrow and one large, and sixty that are nearly empty."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, FEATURES))
    y = (x[:, :classes] + [1, *[0] * (classes - 1)]).argmax(axis=1)
    x[:, 10:] *= rng.random((count, FEATURES - 10)) < 0.003
    x[:, 3], x[:, 4] = x[:, 3] + 2000, x[:, 4] * 1e4
    return x, y


def only(columns, value):
    row = np.zeros(FEATURES)
    row[columns] = value
    return row


TARGETS = {
    "ordinary": others(2, 1)[0][0],
    "large": only(slice(None), -1e9),
    "overflowing": only(slice(None), 1e300),
    "tiny": only(slice(None), 1e-300),
    "rare columns": only(slice(10, None), 5.0),
    "one cell": only(4, 1e7),
    "zero": only(0, 0.0),
}


def replay(fit, neighbour):
    """The two models, and each release's (key, mu, distance between the two true totals)."""
    made = []

    def record(release, key, total, mu):
        made.append((key, mu, total.copy(), release(key, total, mu)))
        return made[-1][-1].copy()

    releases = []

    def repeat(release, key, total, mu):
        first_key, first_mu, first_total, noisy = made[len(releases)]
        assert (mu, total.shape, key) == (first_mu, first_total.shape, first_key)
        words = tuple(jax.random.key_data(key).tolist())
        releases.append((words, mu, np.linalg.norm(total - first_total)))
        return noisy.copy()

    with noise.releases_through(record):
        first = fit()
    with noise.releases_through(repeat):
        second = neighbour()
    assert len(releases) == len(made)
    return first, second, releases


def check(target, *, mu=5.0, classes=2, rows_each=1, form=np.asarray, **options):
    x, y = others(classes, (UNITS - 1) * min(rows_each, 2))
    whole_x = np.vstack([x, np.tile(target, (rows_each, 1))])
    whole_y = np.append(y, np.full(rows_each, classes - 1))
    whole, blanked = Units(UNITS), LastRowBlanked(UNITS)
    if rows_each > 1:
        index = np.append(np.arange(len(y)) // 2, np.full(rows_each, UNITS - 1))
        whole, blanked = Units(UNITS, index), Units(UNITS, index[: len(y)])
    options |= {"classes": classes, "mu": mu}
    first, second, releases = replay(
        lambda: fit_linear(jax.random.key(0), form(whole_x), whole_y, units=whole, **options),
        lambda: fit_linear(jax.random.key(0), form(x), y, units=blanked, **options),
    )
    keys, mus, distances = zip(*releases, strict=True)
    assert len(set(keys)) == len(keys)
    assert 0.999 * mu < math.hypot(*mus) <= mu
    assert composed_mu(first.charges) == pytest.approx(mu, rel=1e-12)
    assert 0.2 < max(distances) <= 1 + 1e-4
    for field in ("weights", "intercept", "cut", "margin", "charges"):
        np.testing.assert_array_equal(getattr(first, field), getattr(second, field))
    assert np.isfinite(first.weights).all()
    return first


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("rows_each", "form"), [(1, np.asarray), (40, sparse.csr_array)])
def test_one_unit_reaches_the_model_only_through_paid_noise(target, rows_each, form):
    model = check(TARGETS[target], rows_each=rows_each, form=form)
    paid = {charge.purpose for charge in model.charges}
    assert paid == {use.value for use in Purpose} - {Purpose.SEARCH.value, Purpose.OUTSIZED.value}


@pytest.mark.parametrize("rows_each", [1, 40])
@pytest.mark.parametrize(
    "options",
    [
        {"mu": 0.01},
        {"mu": 0.04},
        {"mu": 0.9, "classes": 4},
        {"classes": 3, "class_weight": [1, 2, 30], "selection": "brier"},
        {"class_weight": "balanced", "threshold": "auto", "selection": "balanced_accuracy"},
    ],
    ids=["weak", "outsized columns", "held out", "weighted", "balanced"],
)
def test_so_it_does_under_every_option(options, rows_each):
    check(TARGETS["large"], rows_each=rows_each, **options)


@pytest.mark.parametrize("rows_each", [1, 40])
def test_so_it_does_on_a_sample_and_a_sketch(monkeypatch, rows_each):
    planned = design.design_fit
    monkeypatch.setattr(
        default, "design_fit", lambda *a, **k: planned(*a, **k)._replace(sample_rate=0.999)
    )
    monkeypatch.setattr(moments, "_WIDEST_MOMENT", 5)
    monkeypatch.setattr(moments, "_SKETCH", 4)
    check(TARGETS["large"], rows_each=rows_each)


def test_repeated_entries_of_a_sparse_row_are_added_before_it_is_measured():
    def in_pieces(x):
        x = sparse.csr_array(x)
        pieces = np.repeat(x.data / 4, 4), np.repeat(x.indices, 4), 4 * x.indptr
        return sparse.csr_array(pieces, x.shape)

    check(TARGETS["rare columns"], form=in_pieces)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("has_persons", [False, True])
def test_the_jitted_descent_is_the_one_that_is_replayed_and_that_sparse_rows_get(
    classes, has_persons
):
    x, y = others(classes, 900)
    units = Units(300, np.arange(900) % 300) if has_persons else Units(900)

    def fit(rows):
        return fit_linear(jax.random.key(0), rows, y, classes=classes, mu=1.0, units=units).weights

    jitted = fit(x)
    with noise.releases_through(lambda release, *arguments: release(*arguments)):
        np.testing.assert_allclose(fit(x), jitted, rtol=1e-6)
    np.testing.assert_allclose(fit(sparse.csr_array(x)), jitted, atol=2e-3 * np.abs(jitted).max())
    assert not jax.config.jax_enable_x64


def test_one_row_moves_the_jitted_sum_of_many_like_rows_by_no_more_than_itself():
    """In float32 this sum is past 2^19, where a unit in the last place is a sixteenth of a row."""
    count, zeros = 2**20 - 5, np.zeros((2, 1, 1))
    settings = steps.StepSettings(np.full((1, 1), 0.1), np.ones((1, 1)), np.zeros(1), 0.0, 1.0, 1.0)
    totals = []
    for rows in (count, count - 1):
        x = np.full((rows, 1), 0.7, np.float32)
        mapped = PreprocessedRows(x, x[:, :0])
        labels = steps.RowLabels(np.ones(rows, int), np.full(rows, 0.99), mapped.lengths())
        with jax.enable_x64(True):
            blocks = steps.RowBlocks.of(mapped, labels, Units(rows))
            state = steps.MomentumState(zeros, zeros, zeros[None])
            found = steps.descend(zeros[None], state, blocks, settings, np.ones((1, 1)), 1)
            totals.append(np.asarray(found[1])[0, 0, 0])
    assert totals[0] - totals[1] == pytest.approx(0.99, abs=1e-5)


def test_a_release_s_last_digits_say_nothing_of_its_total():
    for total in (0.0, 1 / 3, 12345.678):
        noisy = noise.release(jax.random.key(1), np.full(1000, total), 0.2)
        assert not np.any(noisy % 2**-8)
        assert np.any(noisy % 2**-7)


def test_the_replay_notices_a_person_who_is_not_bounded(monkeypatch):
    monkeypatch.setattr(Units, "weights", lambda _, sizes: 1 / np.maximum(sizes, 1))
    with pytest.raises(AssertionError):
        check(TARGETS["large"], rows_each=40)


@pytest.mark.parametrize("size", [5000, 200_000])
def test_a_release_adds_fresh_noise_of_one_over_mu_to_every_entry(size):
    added = noise.release(jax.random.key(1), np.full(size, 7.0), 0.25) - 7
    assert added.std() == pytest.approx(4, rel=0.04)
    runs = np.lib.stride_tricks.sliding_window_view(added, 8)
    assert len(np.unique(runs, axis=0)) == len(runs)  # no block repeats


def test_a_ledger_that_overspends_cannot_be_made():
    terms = {"epsilon": 1, "delta": 1e-5, "unit": "one row"}  # mu = 0.26805
    assert Ledger.of([Charge("a", 0.1608), Charge("b", 0.2144)], **terms).mu == pytest.approx(0.268)
    assert "Replacing one has epsilon = 2.16." in str(Ledger.of([Charge("a", 0.268)], **terms))
    with pytest.raises(ValueError, match="exceed"):
        Ledger.of([Charge("a", 0.1608), Charge("b", 0.2146)], **terms)


@pytest.mark.parametrize("persons", [False, True])
def test_shares_add_up_to_one_and_most_goes_to_the_descent(persons):
    for units in (1, 30, 300, 1000, 3000, 10**4, 10**5, 10**7):
        for features in (1, 30, 100, 10**5):
            for mu in (1e-4, 0.03, 0.27, 1.7, 100):
                plan = design.design_fit(
                    mu, units, features, 1, persons=persons, rescale_columns=True
                )
                assert sum(plan.shares.values()) == pytest.approx(1, abs=1e-15)
                assert min(plan.shares.values()) > 0
                assert plan.shares[Purpose.DESCENT] > 0.4

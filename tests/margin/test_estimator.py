import multiprocessing
import os
import pickle
import traceback
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse, special
from sklearn import base, datasets, metrics, model_selection
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from dpshift import AdaptiveMarginClassifier, DpshiftError
from dpshift.data.benchmarks.planted import planted
from dpshift.margin import calibration, estimator
from dpshift.margin.budget import BudgetPart
from dpshift.margin.classes import NoisyClassCount
from dpshift.margin.default import scales
from dpshift.privacy.accounting import gaussian_mu
from dpshift.privacy.units import Units

SLOPES = np.array([2, 1, -1, 1, 0.5, 0])


def private(**options):
    return AdaptiveMarginClassifier(**{"classes": [0, 1], "random_state": 0} | options)


def logistic(rows, seed=0, strength=1.0, shift=0.0):
    """Rows, their labels, and each label's true probability."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, len(SLOPES)))
    p = special.expit(strength * x @ SLOPES + shift)
    return x, (rng.random(rows) < p).astype(int), p


# Its tables are so small that only a large epsilon finds their classes.
@parametrize_with_checks([AdaptiveMarginClassifier(epsilon=3000)])
@pytest.mark.filterwarnings("ignore:.*(no privacy|classes were found)")
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("classes", [2, 3])
def test_that_class_weight_check_with_enough_rows(classes):
    x, y = datasets.make_blobs(2000, centers=classes, cluster_std=20, random_state=0)
    weights = {0: 1000, 1: 1e-4, classes - 1: 1e-4}
    assert not private(classes=range(classes), class_weight=weights).fit(x, y).predict(x).any()


@pytest.mark.parametrize(
    ("scale", "offset"),
    [
        (1, 0),
        (1e-9, 0),
        (1e12, 0),
        (1, 300),
        ([5, 0.5, 0.05, 1e4, 1e-3, 1e6], [2005, 37, 7.4, 5e4, 0, 0]),
    ],
    ids=["plain", "tiny", "huge", "offset", "year, temperature, pH and income"],
)
def test_columns_need_no_bounds(scale, offset):
    (x, y, _), (new_x, new_y, p) = logistic(12_000), logistic(5000, seed=1)
    accuracy = private().fit(x * scale + offset, y).score(new_x * scale + offset, new_y)
    assert accuracy > np.mean((p > 0.5) == new_y) - 0.02


@pytest.mark.parametrize(
    "options", [{}, {"class_weight": "balanced"}, {"threshold": 0.1}, {"epsilon": 8}]
)
def test_probabilities_are_near_the_true_ones(options):
    (x, y, _), (new_x, _, p) = logistic(15_000, shift=-2), logistic(3000, seed=1, shift=-2)
    assert np.abs(private(**options).fit(x, y).predict_proba(new_x)[:, 1] - p).mean() < 0.025


def test_noise_does_not_hide_a_narrow_column():
    """With a hint of 2.5 deviations taken for a wide spread, some of these seeds lost the year."""
    rng = np.random.default_rng(0)
    centred = rng.normal(0, 0.002, (2000, 1))
    parts = BudgetPart(jax.random.key(0), 1.0).split(300)
    factors = [scales.widening_factors(part, centred, Units(2000), np.ones(1))[0] for part in parts]
    assert min(factors) > 50


def test_a_large_column_drowns_no_small_table():
    rng = np.random.default_rng(0)
    flags = rng.random((1300, 40)) < 0.4
    x = sparse.csr_array(np.column_stack([rng.lognormal(8, 1, 1300), flags]))
    y = flags[:, :3].sum(axis=1) > 1

    def auc(**options):
        scores = private(**options).fit(x[:300], y[:300]).decision_function(x[300:])
        return metrics.roc_auc_score(y[300:], scores)

    assert min(auc(random_state=seed) for seed in range(5)) > auc(rescale_columns=False) + 0.1


def test_a_noisy_calibration_leaves_the_boundary_between_even_classes():
    scores, y = np.linspace(-1, 1, 1000), np.arange(1000) >= 500
    parts = BudgetPart(jax.random.key(1), 0.03).split(20)
    shifts = [calibration.platt_scaling(p, scores, y, np.ones(1000), 0, 1000).shift for p in parts]
    assert np.abs(shifts).max() < 0.05


def test_probabilities_hold_on_new_rows_where_the_model_overfits():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5000, 1000))
    y = (x[:, 0] + rng.normal(size=5000) > 0).astype(int)
    model = private(epsilon=8).fit(x[:2500], y[:2500])
    accuracy = model.score(x[2500:], y[2500:])
    assert model.score(x[:2500], y[:2500]) > accuracy + 0.1
    assert model.predict_proba(x[2500:]).max(axis=1).mean() == pytest.approx(accuracy, abs=0.04)


@pytest.mark.parametrize("method", ["default", "paper"])
def test_three_string_classes_with_confidence_that_matches_accuracy(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 3)) / 2
    y = np.array(["c", "a", "b"])[(4 * x + rng.gumbel(size=x.shape)).argmax(axis=1)]
    model = private(classes=["c", "a", "b"], method=method, epsilon=2).fit(x[:4000], y[:4000])
    accuracy, p = model.score(x[4000:], y[4000:]), model.predict_proba(x[4000:])
    assert (model.classes_.tolist(), model.coef_.shape) == (["a", "b", "c"], (3, 3))
    assert accuracy > 0.715  # the true rule gets 0.729
    assert p.max(axis=1).mean() == pytest.approx(accuracy, abs=0.04)
    assert model.ledger_.mu == pytest.approx(gaussian_mu(2, 1e-5))


def test_the_paper_s_method_keeps_its_projection_and_takes_sparse_rows_and_persons():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=120)
    x = rng.normal(size=(120, 700)) / 100 + np.eye(700)[0] * (2 * y[:, None] - 1)
    model = private(method="paper", epsilon=8).fit(sparse.csr_array(x), y, np.arange(120) // 2)
    (search,) = pickle.loads(pickle.dumps(model)).searches_
    assert len(search.noisy_errors) == 7  # the grid of 60 persons, not of 120 rows
    scores = np.asarray(search.projection.apply(x) @ search.projected_weights)
    assert np.corrcoef(scores, model.decision_function(x))[0, 1] > 0.99999
    assert (model.score(x, y), model.margin_) == (1, float(search.margin))


@pytest.mark.parametrize(
    "options",
    [{"threshold": "balanced"}, {"threshold": "auto"}, {"class_weight": "balanced"}],
    ids=str,
)
def test_a_rare_label_is_flagged(options):
    x, y, _ = logistic(20_000, strength=0.25, shift=-2.8)
    new_x, new_y, p = logistic(20_000, seed=1, strength=0.25, shift=-2.8)
    assert private().fit(x, y).predict(new_x).mean() < 0.005
    flagged = private(**options).fit(x, y).predict(new_x)
    best = metrics.balanced_accuracy_score(new_y, p > p.mean())
    assert metrics.balanced_accuracy_score(new_y, flagged) > best - 0.015 > 0.6


def test_auto_leaves_a_rare_label_that_is_easy_to_find_alone():
    x, y, _ = logistic(20_000, strength=3, shift=-10)
    assert y.mean() < 0.15
    assert private(threshold="auto").fit(x, y).cut_ == 0


@pytest.mark.parametrize("threshold", ["auto", "balanced"])
def test_confident_rows_do_not_make_a_common_class_look_rare(threshold):
    x = np.eye(24)[np.arange(1000) % 24]
    y = x[:, 12:].any(axis=1)
    for seed in range(6):
        model = private(threshold=threshold, random_state=seed, epsilon=3).fit(x, y)
        assert abs(model.cut_[0]) < (1e-9 if threshold == "auto" else 0.5)


def test_a_threshold_is_for_the_second_declared_class():
    x, y, _ = logistic(3000, shift=-2)
    model = private(classes=["well", "sick"], threshold=0.1).fit(x, np.where(y, "sick", "well"))
    assert model.classes_[0] == "sick"
    np.testing.assert_array_equal(model.predict(x) == "sick", model.predict_proba(x)[:, 0] > 0.1)


def test_a_failed_refit_leaves_the_earlier_fit():
    x, y, _ = logistic(500)
    table = pd.DataFrame(x, columns=list("abcdef"))
    model = private().fit(table, y)
    with pytest.raises(DpshiftError):
        model.fit(table[list("fedcba")], y + 1)
    assert "".join(model.feature_names_in_) == "abcdef"


@pytest.mark.parametrize(
    ("ids", "count"), [([10**18, 10**18 + 1, 7.0], 3), (["a", " a ", "b"], 2), ([7, 7.0, 8], 2)]
)
def test_no_id_changes_how_another_is_read(ids, count):
    assert estimator.units_of(ids, 3).count == count


def test_a_threshold_is_a_probability():
    x, y, _ = logistic(3000)
    model = private(threshold=0.2).fit(x, y)
    np.testing.assert_array_equal(model.predict(x), model.predict_proba(x)[:, 1] > 0.2)
    np.testing.assert_array_equal(model.predict(x), model.decision_function(x) > 0)


def test_one_row_changes_no_shape_class_list_or_ledger_and_hardly_the_scale():
    x, y, _ = logistic(3000)
    other_x, other_y = x.copy(), y.copy()
    other_x[0], other_y[0] = 1e30, 2
    one, other = (private(classes=[0, 1, 2]).fit(*data) for data in ((x, y), (other_x, other_y)))
    assert (one.classes_.tolist(), one.coef_.shape) == ([0, 1, 2], (3, 6))
    assert (other.classes_.tolist(), other.ledger_) == ([0, 1, 2], one.ledger_)
    assert np.abs(other.coef_ - one.coef_).max() < 0.1 * np.abs(one.coef_).max()


@pytest.mark.parametrize("method", ["default", "paper"])
@pytest.mark.parametrize("has_persons", [False, True])
def test_undeclared_classes_are_paid_for_and_a_lone_label_never_shows(method, has_persons):
    x, y, _ = logistic(3000)
    labels, persons = np.array(["no", "yes"], "U30")[y], np.arange(3000)
    lone = 400 if has_persons else 1
    labels[:lone], persons[:lone] = [f"a disease of their own {n % 2}" for n in range(lone)], 0
    model = AdaptiveMarginClassifier(epsilon=4, method=method)
    model.fit(x, labels, persons if has_persons else None)
    assert (model.classes_.tolist(), model.classes_.dtype) == (["no", "yes"], "U3")
    assert b"disease" not in pickle.dumps(model)
    assert model.score(x, labels.astype("U3")) > 0.6
    ledger = model.ledger_
    assert (ledger.guarantee.epsilon, ledger.guarantee.delta, ledger.not_covered) == (4, 1e-5, ())
    assert ledger.charges[0].purpose == "the list of classes"
    assert ledger.mu == pytest.approx(gaussian_mu(4, 1e-5 - ledger.threshold_delta))
    assert "delta 1e-06: that a value of one unit shows" in str(ledger)


def test_a_lone_label_passes_as_seldom_as_the_ledger_says():
    count, lone = NoisyClassCount(mu=0.5, delta=0.01), np.arange(100_000)
    passes, _ = count.passing(jax.random.key(0), lone, Units(len(lone)))
    assert 0.009 < passes.mean() < 0.011


def test_a_row_whose_label_is_left_out_is_blank():
    x, y, _ = logistic(3000)
    y[-1] = 7
    fits = [
        private(classes=None).fit(np.vstack([x[:-1], np.full(6, cell)]), y) for cell in (0, 1e6)
    ]
    np.testing.assert_array_equal(fits[0].coef_, fits[1].coef_)


def test_classes_too_small_to_be_found_are_refused_or_pointed_out():
    x, y, _ = logistic(500)
    with pytest.raises(DpshiftError, match="classes="):
        private(classes=None).fit(x[:20], y[:20])
    with pytest.warns(UserWarning, match="2 classes were found, and rows of any other"):
        private(classes=None).fit(x, np.where(np.arange(500) < 5, 2, y))


def test_a_seeded_fit_claims_no_epsilon():
    ledger = private().fit(*logistic(500)[:2]).ledger_
    assert ledger.guarantee.epsilon == np.inf
    assert "random_state" in str(ledger.guarantee)
    assert "epsilon = 1" not in str(ledger)


@pytest.mark.parametrize(
    "x", [[31.5, 47.25, 31.5], np.full((3, 1), "31.5kg", object), [[31.5j]] * 3]
)
def test_no_error_quotes_a_cell(x):
    with pytest.raises(ValueError, match="real numbers") as raised:
        private().fit(np.array(x), [0, 1, 0])
    assert "31.5" not in "".join(traceback.format_exception(raised.value, limit=0))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_process_is_told_at_once_what_to_do():
    rows = logistic(500)[:2]
    model = private(random_state=None).fit(*rows)
    with (
        multiprocessing.get_context("fork").Pool(1) as pool,
        pytest.raises(DpshiftError, match="spawn"),
    ):
        pool.apply_async(model.fit, rows).get(timeout=60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": 10}, "no privacy"),
        ({"delta": 0.002}, "outright"),
        ({"epsilon": 0.1}, "too few"),
        ({"method": "paper", "rescale_columns": False}, "not used.*rescale_columns"),
    ],
)
def test_a_poor_budget_or_an_unused_setting_warns(options, message):
    with pytest.warns(UserWarning, match=message):
        private(**options).fit(*logistic(500)[:2])


def test_each_unseeded_fit_has_new_noise_and_keeps_no_key():
    x, y, _ = logistic(500)
    first, second = (private(random_state=None).fit(x, y) for _ in range(2))
    assert not np.any(first.coef_ == second.coef_)
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(vars(first)))
    wide = [private(random_state=seed).fit(x, y).coef_ for seed in (5, 5 + 2**32, 5)]
    assert not np.any(wide[0] == wide[1])
    np.testing.assert_array_equal(wide[0], wide[2])


def test_groups_bound_a_person_and_pass_through_a_pipeline():
    x, y, _ = logistic(3000)
    # One person with more rows than everyone else, all labelled the wrong way round.
    all_x, all_y = np.vstack([x, x, x]), np.concatenate([y, 1 - y, 1 - y])
    persons = [f"p{min(row, 3000)}" for row in range(9000)]
    assert private().fit(all_x, all_y).score(x, y) < 0.5
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(FunctionTransformer(), private().set_fit_request(groups=True))
        assert pipeline.fit(all_x, all_y, groups=persons).score(x, y) > 0.78
    assert pipeline[-1].ledger_.guarantee.unit == "one person"


def test_text_through_a_pipeline_a_clone_and_cross_validation():
    rng = np.random.default_rng(0)
    y = rng.choice(["bad", "good"], 1200)
    texts = [f"a {label} {rng.integers(500)} thing {rng.integers(500)}" for label in y]
    pipeline = make_pipeline(HashingVectorizer(n_features=2**14), private(classes=["good", "bad"]))
    assert model_selection.cross_val_score(base.clone(pipeline), texts, y, cv=2).min() > 0.97


@pytest.mark.parametrize("dimension", [1000, 30_000])
def test_a_planted_margin_is_found_among_any_number_of_rare_columns(dimension):
    x, y = planted(np.random.default_rng(0), 6000, dimension, 0.05, 0)[:2]
    assert private().fit(x[:4000], y[:4000]).score(x[4000:], y[4000:]) > 0.95


def test_sparse_and_dense_rows_give_one_model():
    rng = np.random.default_rng(0)
    x, y, _ = logistic(6000)
    x = np.hstack([x, rng.random((6000, 200)) < 0.004])
    dense, thin = (private().fit(rows, y) for rows in (x, sparse.coo_matrix(x)))
    np.testing.assert_allclose(thin.coef_, dense.coef_, atol=2e-3)


def test_a_wide_sparse_matrix_is_never_made_dense():
    x = sparse.random_array((20_000, 50_000), density=2e-4, format="csr", rng=0)
    before = x.copy()
    tracemalloc.start()
    model = private().fit(x, np.arange(20_000) % 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.coef_.shape == (1, 50_000)
    assert peak < 80e6  # dense, it would take 4e9 in float32
    assert (x != before).nnz == 0


def test_a_stored_pickle_opens_and_a_newer_one_is_refused(monkeypatch):
    stored = pickle.loads((Path(__file__).parent / "estimator-v1.pickle").read_bytes())
    rows = pd.DataFrame({"dose": [0.0, 50.0, 100.0]})
    assert stored.predict(rows[::2]).tolist() == ["no", "yes"]
    assert stored.predict_proba(rows)[1, 1] == pytest.approx(0.544589, abs=1e-6)
    assert "epsilon = 1 at delta = 1e-05" in str(stored.ledger_)
    with monkeypatch.context() as patch:
        patch.setattr(estimator, "FORMAT_VERSION", 4)
        newer = pickle.dumps(stored)
    with pytest.raises(DpshiftError, match="upgrade dpshift"):
        pickle.loads(newer)


def test_a_stored_pickle_with_counted_classes_opens():
    stored = pickle.loads((Path(__file__).parent / "estimator-v2.pickle").read_bytes())
    assert stored.predict(pd.DataFrame({"dose": [0.0, 100.0]})).tolist() == ["no", "yes"]
    assert (stored.ledger_.guarantee.epsilon, stored.ledger_.threshold_delta) == (1, 1e-6)


X, Y, _ = logistic(40)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"epsilon": 0}, {}, "epsilon must be a number above 0"),
        ({"epsilon": np.inf}, {}, "epsilon must be a finite number"),
        ({"epsilon": "1"}, {}, "epsilon must be"),
        ({"delta": 1}, {}, "delta must be"),
        ({"method": "best"}, {}, "choose from default, paper"),
        ({"classes": [0]}, {}, "two or more"),
        ({"classes": "01"}, {}, "two or more"),
        ({"classes": [0, 1, 1]}, {}, "once"),
        ({"classes": [0, "a"]}, {}, "all text or all numbers"),
        ({"classes": ["0", "1"]}, {}, "not among classes"),
        ({}, {"y": Y + 1}, "the label of row 1 is not among classes"),
        ({}, {"X": np.where(X > 2, np.nan, X)}, "NaN or infinity"),
        ({}, {"X": sparse.csr_array(np.where(X > 2, np.inf, X))}, "NaN or infinity"),
        ({}, {"X": X[:0], "y": Y[:0]}, "0 sample"),
        ({}, {"groups": [1, 2]}, "each of 40 rows"),
        ({}, {"groups": ["a", None] * 20}, "missing at row 1"),
        ({}, {"groups": [7, "7"] * 20}, "mixes text and numbers"),
        ({}, {"X": np.where(X > 2, pd.NA, X)}, "holds pd.NA"),
        ({}, {"y": pd.Series(["a", None] * 20, dtype="string")}, "holds pd.NA"),
        ({"class_weight": {2: 1}}, {}, "class_weight names 2"),
        ({"class_weight": {1: -1}}, {}, "class weight must be"),
        ({"class_weight": "balanced", "method": "paper"}, {}, "need the default method"),
        ({"selection": "f1"}, {}, "unknown selection"),
        ({"threshold": 1.5}, {}, "threshold must be"),
        ({"threshold": 0.3, "classes": [0, 1, 2]}, {}, "needs two classes"),
        ({"random_state": -1}, {}, "seed must be"),
    ],
)
def test_bad_input_names_its_cause(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        private(**options).fit(**{"X": X, "y": Y} | arguments)

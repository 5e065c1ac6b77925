"""Both estimators on raw DataFrames."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn import model_selection
from sklearn.utils.estimator_checks import parametrize_with_checks

from dpshift import AdaptiveMarginClassifier, AdditiveRegressor, DpshiftError, explain
from dpshift.privacy.accounting import gaussian_mu

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "name": [f"Secretson, Mr. {number}x" for number in range(1500)],
        "sex": pd.Categorical(RNG.choice(["f", "m"], 1500), ["f", "m", "hidden"]),
        "age": np.where(RNG.random(1500) < 0.2, np.nan, RNG.integers(1, 80, 1500)),
    }
)
FARE = 20 * (X.sex == "f") + X.age.fillna(0)
LIVED = ((X.sex == "f") | (X.age < 15)).astype(int)


@parametrize_with_checks([AdditiveRegressor(epsilon=3000)])
@pytest.mark.filterwarnings("ignore:.*no privacy")
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:.*classes were found")
@pytest.mark.parametrize(
    ("kind", "y"), [(AdaptiveMarginClassifier, LIVED), (AdditiveRegressor, FARE)]
)
def test_a_raw_frame_needs_no_encoder_and_leaves_no_name_in_the_pickle(kind, y):
    model = kind(epsilon=2).fit(X, y.mask(y.index < 50), groups=y.index // 2)
    stored = pickle.dumps(model)
    assert not [word for word in (b"ecretson", b"hidden") if word in stored]
    assert pickle.loads(stored).score(X, y) > 0.8
    np.testing.assert_array_equal(model.predict(pl.from_pandas(X)), model.predict(X))
    ledger = model.ledger_
    assert (ledger.guarantee.epsilon, ledger.guarantee.unit) == (2, "one person")
    assert ledger.mu == pytest.approx(gaussian_mu(2, 1e-5 - ledger.threshold_delta))
    assert set(explain(model).importances.index[:2]) == {"sex", "age"}
    assert explain(model).reasons(X, 3).prediction == pytest.approx(model.predict(X)[3])
    if kind is AdaptiveMarginClassifier:
        assert model.classes_.dtype.kind == "i"  # the gaps made y floats, which must not show


@pytest.mark.filterwarnings("ignore:.*no privacy")
@pytest.mark.parametrize("pattern", ["Customer {}", "u{}@corp.example.org"])
def test_words_that_all_ids_share_give_them_no_importance(pattern):
    rows = X.assign(name=[pattern.format(number) for number in X.index])
    for seed in range(5):
        model = AdditiveRegressor(epsilon=8, random_state=seed).fit(rows, FARE)
        spread = model.predict(rows.assign(age=30, sex="f")).std()
        assert explain(model).importances["name"] == pytest.approx(spread, abs=1)


def test_a_frame_s_types_do_not_choose_the_model():
    def fit(rows, **options):
        return AdaptiveMarginClassifier(classes=[0, 1], random_state=0, **options).fit(rows, LIVED)

    ages = X[["age"]].fillna(0)
    first, second = (fit(rows).predict_proba(ages) for rows in (ages, ages.astype(int).astype(str)))
    np.testing.assert_array_equal(first, second)
    linear = fit(ages, inputs="numbers")
    np.testing.assert_array_equal(linear.coef_, fit(ages.to_numpy()).coef_)
    assert not hasattr(linear.set_params(inputs="auto").fit(ages, LIVED), "coef_")
    with pytest.raises(DpshiftError, match='need inputs="numbers"'):
        fit(ages, inputs="table", method="paper")


def test_columns_without_names_go_by_position():
    rows = pd.DataFrame({1: X.age, 0: 1.0 * (X.sex == "f")})
    model = AdditiveRegressor().fit(rows, FARE)
    np.testing.assert_array_equal(model.predict(rows.to_numpy()), model.predict(rows))
    with pytest.raises(DpshiftError, match="only some of X's column names"):
        model.fit(rows.assign(third=1), FARE)
    with pytest.raises(DpshiftError, match="two dates; convert that text"):
        model.fit(X.assign(day="01/02/2024"), FARE)


def test_one_label_cannot_change_the_type_of_the_classes():
    with pytest.raises(DpshiftError, match="y mixes text"):
        AdaptiveMarginClassifier().fit(X, [*LIVED[1:], "unsure"])


def test_a_frame_goes_through_cross_validation():
    model = AdaptiveMarginClassifier(classes=[0, 1], random_state=0)
    assert model_selection.cross_val_score(model, X, LIVED, cv=2, scoring="roc_auc").min() > 0.9


@pytest.mark.parametrize("y", [FARE.mask(FARE > 90, np.inf), X.name, FARE[1:], FARE * np.nan])
def test_a_bad_target_is_refused_without_being_quoted(y):
    with pytest.raises(DpshiftError, match=r"^y ") as raised:
        AdditiveRegressor().fit(X, y)
    assert "Secret" not in str(raised.value)


def test_stored_pickles_of_version_3_predict_what_they_did():
    classifier, regressor = pickle.loads(
        Path(__file__).with_name("estimator-v3.pickle").read_bytes()
    )
    rows = pd.DataFrame({"dose": [10, 90, None], "ward": ["east", "west", "north"]})
    assert classifier.predict_proba(rows)[:, 1] == pytest.approx(
        [0.1093965, 0.9150214, 0.4422059], abs=1e-6
    )
    assert regressor.predict(rows) == pytest.approx([30.169968, 89.953281, 74.97792], abs=1e-5)
    assert classifier.ledger_.guarantee.epsilon == regressor.ledger_.guarantee.epsilon == 4

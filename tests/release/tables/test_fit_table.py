"""`fit_table` from Python: its sources, what it learns, and its paid figures."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special
from sklearn import metrics

import dpshift
import workbook
from dpshift import DpshiftError
from dpshift.margin.additive import figures
from dpshift.margin.additive.model import AdditiveModel
from dpshift.margin.additive.terms import ColumnTerm
from dpshift.margin.budget import RunningBudget
from dpshift.margin.model import LinearModel
from dpshift.privacy import keys
from dpshift.privacy.units import Units

pytestmark = pytest.mark.filterwarnings("ignore:--seed voids")


def visits(count, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "Age": rng.integers(20, 90, count),
            "Dose": np.where(rng.random(count) < 0.1, np.nan, rng.lognormal(0, 1, count).round(2)),
            "Ward": pd.Categorical(rng.choice(["east", "west", None], count)),
            "Seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 8736, count), "h"),
        }
    )
    risk = (table.Age - 55) / 12 + 2 * (table.Ward == "east") - 0.7
    return table.assign(Sick=(rng.random(count) < special.expit(risk)).astype(int))


def fitted(table, **options):
    usual = {"label": "Sick", "classes": [0, 1], "epsilon": 1, "seed": 0}
    return dpshift.fit_table(table, **usual | options)


def regressed(table, label, **options):
    return fitted(table, label=label, classes=None, task="regression", **options)


def test_every_source_gives_one_model_and_the_same_predictions(tmp_path):
    table = visits(800)
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_parquet(tmp_path / "t.parquet")
    cells = table.astype(object).where(table.notna(), None).to_numpy().tolist()
    book = workbook.write(tmp_path / "t.xlsx", visits=[list(table), *cells])
    model = fitted(table)
    model.save(tmp_path / "model.json")
    loaded, expected = dpshift.load_model(tmp_path / "model.json"), model.predict_proba(table)
    as_text = pd.read_csv(tmp_path / "t.csv", dtype=str)
    paths = tmp_path / "t.csv", str(tmp_path / "t.parquet"), book
    for source in (*paths, pl.from_pandas(table), as_text, table.astype({"Age": float})):
        np.testing.assert_array_equal(loaded.predict_proba(source), expected)
        np.testing.assert_array_equal(fitted(source).linear.weights, model.linear.weights)
    assert loaded.classes == (0, 1)
    assert (loaded.predict(table) == table.Sick).mean() > 0.72


def test_serial_dates_and_a_category_s_final_dot_change_no_prediction():
    model, new = fitted(visits(3000)), visits(50, 1)
    serials = (new.Seen - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    saved = new.assign(Seen=serials, Ward=new.Ward.cat.rename_categories("{}.".format))
    np.testing.assert_array_equal(model.predict_proba(saved), model.predict_proba(new))


def test_changing_one_row_changes_no_other_s_features():
    table = visits(300)
    spec, other = fitted(visits(3000)).table_spec, table.astype(object)
    other.iloc[0] = ["unknown", 1e300, 7, 3.5, 1]

    def features(rows):
        return spec.read_features(rows, spec.dialect, accept=spec.encoder.names)[0]

    differs = (features(table) != features(other.infer_objects())).sum(axis=1)
    assert np.flatnonzero(differs).tolist() == [0]


@pytest.mark.parametrize("blank", [None, "", "n/a"])
def test_rows_without_a_label_are_blank_units(blank):
    table = visits(3000).astype({"Sick": object})
    table.loc[1200:, "Sick"] = blank
    other = table.astype({"Age": object, "Ward": object})
    other.loc[1200:, ["Age", "Ward"]] = "01/02/2024"  # which would be refused, if it were read
    model, new = fitted(table), visits(2000, 1)
    np.testing.assert_array_equal(model.linear.weights, fitted(other).linear.weights)
    assert metrics.roc_auc_score(new.Sick, model.predict_proba(new)[:, 1]) > 0.85
    assert model.predict_proba(new)[:, 1].mean() == pytest.approx(new.Sick.mean(), abs=0.06)


@pytest.mark.filterwarnings("ignore:.*too few")
@pytest.mark.parametrize("unit", [None, "Seen"])
def test_no_row_can_stop_a_fit_once_it_has_begun(unit):
    table = visits(40).astype({"Sick": object})
    table.loc[1:, "Sick"] = None
    for seed in range(3):  # the one label is in the training part, or among the held-out units
        model = fitted(table, figures=0.5, seed=seed, unit=unit)
        assert np.isfinite(model.linear.weights).all()
        assert "too few" in str(model.figures)


def test_hours_weekdays_and_an_interaction_are_learnt():
    def planted(count, seed):
        table = visits(count, seed)
        effect = (table.Seen.dt.day_of_week > 4) + np.cos(table.Seen.dt.hour * np.pi / 12)
        effect += np.sign(table.Age - 54.5) * (table.Ward == "west")
        return table.assign(Sick=effect + np.random.default_rng(9).normal(0, 0.1, count))

    model, new = regressed(planted(8000, 0), "Sick"), planted(2000, 1)
    assert metrics.r2_score(new.Sick, model.predict(new)) > 0.88  # an additive one has at most 0.78


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e9, -5e9), (1e-6, 0), (0.01, 2000)])
def test_a_regression_needs_no_bounds(scale, offset):
    table, new = visits(5000), visits(1000, 1)
    for rows in (table, new):
        rows["Cost"] = offset + scale * (rows.Age / 20 + (rows.Ward == "east"))
    table.loc[0, "Cost"] = 1e300
    model = regressed(table, "Cost")
    assert metrics.r2_score(new.Cost, model.predict(new)) > 0.95
    assert model.classes is None
    with pytest.raises(DpshiftError, match="no classes or probabilities"):
        model.predict_proba(new)


def test_rare_words_that_tell_are_learnt_from_text():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=4000)
    filler = (3000 ** rng.random((4000, 9))).astype(int)
    notes = [
        " ".join([f"w{n}" for n in row] + [f"{'bg'[c]}{rng.integers(12)}"])
        for row, c in zip(filler, y, strict=True)
    ]
    table = pd.DataFrame({"note": notes, "Sick": y})
    assert (fitted(table[:3000]).predict(table[3000:]) == y[3000:]).mean() > 0.93


def test_a_small_table_of_words_gets_no_false_alarm_from_phantom_numbers(recwarn):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.choice(["yes", "no"], (150, 40))).assign(
        Sick=rng.integers(2, size=150)
    )
    models = [fitted(table, seed=seed) for seed in range(6)]
    assert any(m.table_spec.encoder.has_knots(i) for m in models for i in range(40))
    recwarn.clear()
    for model in models:
        model.predict(table)
    assert not recwarn.list


def test_stored_figures_hold_the_true_ones(tmp_path):
    table, new = visits(15_000), visits(20_000, 1)
    fitted(table, groups="Ward", group_names=["east", "West", "north"]).save(tmp_path / "m")
    model = dpshift.load_model(tmp_path / "m")
    found = {(s.group, s.measure): s for s in model.figures.scores}
    for group, rows in ((None, new), ("east", new[new.Ward == "east"])):
        risks, predicted = model.predict_proba(rows)[:, 1], model.predict(rows)
        for measure, truth in (
            ("AUC", metrics.roc_auc_score(rows.Sick, risks)),
            ("accuracy", metrics.accuracy_score(rows.Sick, predicted)),
            ("balanced accuracy", metrics.balanced_accuracy_score(rows.Sick, predicted)),
        ):
            score = found[group, measure]
            assert score.value == pytest.approx(truth, abs=score.high - score.low)
            assert 0.01 < score.high - score.low < 0.16
    assert found["north", "AUC"].value is None
    assert model.figures.held_out == "3,000 rows"
    assert "figures by group" in model.statement


@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize(("count", "mu"), [(600, 0.27), (3000, 1.5)])
def test_the_intervals_cover_as_often_as_they_say(is_regression, count, mu):
    knots = np.linspace(-4, 4, 17)
    weights, shares = np.append(0, 1.5 * knots)[:, None], np.append(0, np.exp(-(knots**2) / 2))
    linear = LinearModel(weights, np.full(1, -1.0), np.zeros(1))
    model = AdditiveModel(("x",), (ColumnTerm(0, knots=knots),), linear, shares)
    rng = np.random.default_rng(0)

    def rows(count):
        x = rng.normal(size=count)
        bins = np.column_stack([0 * x, np.maximum(1 - 2 * np.abs(x[:, None] - knots), 0)])
        scores = linear.scores(bins)[:, 0]
        y = rng.random(count) < special.expit(scores)
        return bins, scores, scores + rng.normal(size=count) if is_regression else y.astype(int)

    _, scores, y = rows(200_000)
    truths = [np.sqrt(2 / np.pi), 1]
    if not is_regression:
        hits = (metrics.accuracy_score, metrics.balanced_accuracy_score)
        truths = [*(score(y, scores > 0) for score in hits), metrics.roc_auc_score(y, scores)]
    covered = []
    for seed in range(100):
        (x, _, y), budget = rows(count), RunningBudget(keys.key_from(seed), mu)
        found = figures.paid_figures(budget, model, x, y, Units(count), is_regression=is_regression)
        covered.append([s.low <= t <= s.high for s, t in zip(found.scores, truths, strict=True)])
    assert np.mean(covered, axis=0).min() >= 0.89


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": None}, "missing --classes"),
        ({"task": "regression"}, "a regression has no classes"),
        ({"task": "ranking"}, "unknown --task"),
        ({"classes": None, "task": "regression", "label": "Ward"}, "row 3, column 'ward'.*not a n"),
        ({"classes": None, "task": "regression", "threshold": 0.3}, "leave --threshold"),
        ({"classes": [0, 2]}, "the label is not among"),
        ({"epsilon": 0}, "--epsilon must be"),
        ({"figures": 0.9}, "share that is held out"),
        ({"groups": "Ward"}, "go together"),
        ({"bounds": {"Age": 5}}, "must be a pair"),
        ({"bounds": {"Age": (9, 5)}}, "upper bound of Age"),
        ({"categories": {"Sick": [0]}}, "--label and --categories"),
        ({"layout": {"shete": "a"}}, "no 'shete'"),
        ({"layout": {"sheet": 0}}, "the name of a sheet"),
        ({"unit": pd.Series(["P7"])}, "^unit takes a column's name, not a Series$"),
        ({"label": pd.Series(["P7"])}, "^label takes a column's name, not a Series$"),
        ({"groups": pd.Series(["P7"])}, "^groups takes a column's name, not a Series$"),
        ({"bounds": [("Age", 0, 9)]}, "must be a dict"),
        ({"ledger": ".", "seed": None}, "is a folder"),
        ({"total_epsilon": 2}, "needs --ledger"),
        ({"ledger": "unwritten.json"}, "--seed has no epsilon"),
        ({"classes": range(4000)}, "1,200,000 scores.*DPSHIFT_MAX_SCORES"),
    ],
)
def test_bad_input_names_its_cause(options, message, monkeypatch):
    monkeypatch.setenv("DPSHIFT_MAX_SCORES", "1e6")
    table = visits(300)
    table.loc[:2, "Ward"] = [None, None, "east"]
    with pytest.raises(DpshiftError, match=message):
        fitted(table, **options)


def test_a_column_s_time_zone_changes_nothing():
    table = visits(2000)
    table["Seen"] = table.Seen.dt.tz_localize("+09:00")
    table["Sick"] = (table.Seen.dt.hour < 12).astype(int)
    usual = fitted(table).predict_proba(table)
    for seen in (table.Seen.dt.tz_convert("-05:00"), table.Seen.astype(str)):
        other = table.assign(Seen=seen)
        np.testing.assert_array_equal(fitted(other).predict_proba(other), usual)
    assert metrics.roc_auc_score(table.Sick, usual[:, 1]) > 0.95


def test_a_label_that_is_nearly_always_zero_is_learnt_or_refused():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=20_000).round(2)})
    table["y"] = (rng.random(20_000) < 0.03 * (table.a > 0)) * rng.uniform(2000, 8000, 20_000)
    model = regressed(table, "y", figures=True)
    predicted, error = model.predict(table), model.figures.scores[1]
    assert error.low < table.y.std() < error.high
    assert predicted[table.a > 0.5].mean() > 60 > 30 > predicted[table.a < -0.5].mean()
    with pytest.raises(DpshiftError, match="all 0"):
        regressed(table[:500], "y")


def test_no_error_is_stated_under_a_cap_that_most_errors_reach():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=400)})
    table["y"] = 1000 + 30 * table.a + 100 * rng.normal(size=400)
    for seed in range(8):
        score = regressed(table, "y", figures=True, seed=seed).figures.scores[0]
        assert score.value is None or score.high > 70  # no model's error is below 80


def test_a_label_in_two_units_is_refused():
    with pytest.raises(DpshiftError, match="several units"):
        regressed(pd.DataFrame({"a": [1, 2], "y": ["950 k", "1.2 m"]}), "y")


def test_predict_takes_a_layout_and_a_column_that_pandas_named(tmp_path):
    table = visits(300).assign(Seen="01/02/2024").rename(columns={"Age": "Unnamed: 0"})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    layout = {"dates": "day_first"}
    for source, new in ((table, path), (path, table)):
        model = fitted(source, layout=layout)
        expected = model.predict_proba(source, accept="Dose")
        np.testing.assert_array_equal(model.predict_proba(new, layout=layout), expected)

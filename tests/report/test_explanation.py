import html.parser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import special

import dpshift
from dpshift import DpshiftError
from dpshift.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:--seed voids")

CURVES = {
    "wave": lambda x: 2 * np.sin(2 * np.pi * x / 100),
    "<script>": lambda x: 12 * (x / 100 - 0.5) ** 2 - 1,
    "line": lambda x: x / 100 - 0.5,
    "idle": lambda x: 0 * x,
}
TOWNS = {"<b>ely</b>": 0.7, "rye": 0.0, "hull": -0.7}
ORDER = ["wave", "<script>", "town", "line", "idle"]


def planted(count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.uniform(0, 100, count) for name in CURVES})
    table["town"] = rng.choice(list(TOWNS), count)
    score = sum(curve(table[name]) for name, curve in CURVES.items()) + table.town.map(TOWNS)
    return table, score, rng


@pytest.fixture(scope="module", params=["classification", "regression"])
def model(request):
    table, score, rng = planted(20_000)
    y, classes = score + rng.normal(size=len(score)), None
    if request.param == "classification":
        y, classes = rng.random(len(score)) < special.expit(score), [False, True]
    options = {"task": request.param, "classes": classes, "epsilon": 1, "seed": 0}
    return dpshift.fit_table(table.assign(y=y), label="y", figures=0.1, **options)


def test_the_true_curves_and_their_order_are_recovered(model):
    explanation = dpshift.explain(model)
    assert [name for name in explanation.importances.index if name in ORDER] == ORDER
    sizes = [2**0.5, 0.8**0.5, 0.7 * (2 / 3) ** 0.5, 12**-0.5, 0]
    assert explanation.importances[ORDER].tolist() == pytest.approx(sizes, abs=0.12)
    assert (explanation.importances.drop(ORDER) < 0.1).all()
    grid = np.linspace(3, 97, 48)
    for name, curve in CURVES.items():
        found = explanation.effects[name].dropna()
        errors = np.interp(grid, found.number, found.effect) - curve(grid)
        assert np.sqrt(np.mean(errors**2)) < 0.15
    towns = explanation.effects["town"].set_index("value").effect
    assert towns[list(TOWNS)].tolist() == pytest.approx(list(TOWNS.values()), abs=0.12)


def test_the_reasons_add_up_to_the_prediction(model):
    rows = planted(5)[0]
    rows.loc[3, ["wave", "town"]] = 25, "Secretton"
    reasons = dpshift.explain(model).reasons(rows, 3)
    total = reasons.baseline + reasons.effects.effect.sum()
    if model.classes:
        assert special.expit(total) == pytest.approx(model.predict_proba(rows)[3, 1])
    assert reasons.prediction == pytest.approx(model.predict(rows)[3] if model.classes else total)
    assert (reasons.effects.index[0], reasons.effects.value["wave"]) == ("wave", "25")
    assert reasons.effects.value["town"] == "(other)"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_offline_and_names_stay_text(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model")
    planted(5)[0].to_csv("new.csv")
    for _ in range(2):  # its own page is replaced
        assert main.run(["explain", "model", "new.csv", "--row", "5", "--out", "page.html"]) == 0
    page, printed = Page(tmp_path / "page.html"), capsys.readouterr().out
    assert ("script" in page.tags, page.tags.count("b"), page.tags.count("polyline")) == (
        False,
        1,
        4,
    )
    assert all(link.startswith(("#", "data:")) for link in page.links)
    for text in (page.text, printed):
        for expected in ("<script>", "<b>ely</b>", "not private", "2,000 rows that were held out"):
            assert expected in text
    for line, message in (
        ("model --out new.csv", "did not write new.csv"),
        ("model --row 2", "needs a table"),
        ("model new.csv --row 6", "only 5 rows"),
    ):
        assert main.run(["explain", *line.split()]) == 2
        assert message in capsys.readouterr().err


def test_a_rare_category_is_named_only_if_it_was_declared(tmp_path):
    wards = ["east"] * 900 + ["west"] * 900 + ["north"] * 3 + ["south"] * 3
    table = pd.DataFrame({"ward": pd.Categorical(wards), "code": 7, "y": [w[0] for w in wards]})
    categories = {"Ward": ["North", "nowhere"], "code": [7.0, 8]}
    model = dpshift.fit_table(
        table, label="y", classes=list("ewns"), epsilon=1, categories=categories
    )
    explanation = dpshift.explain(model)
    effects = explanation.effects["ward"].set_index("value")
    assert set(effects.index) - {"(other)", "(blank)"} == {"east", "west", "north", "nowhere"}
    assert explanation.effects["code"].value.tolist()[:2] == ["7", "8"]
    assert effects.effect_w["west"] > 1 > -1 > effects.effect_w["east"]
    explanation.save(tmp_path / "page", reasons := explanation.reasons(table, 900))
    rival, best = np.sort(model.predict_proba(table)[900])[-2:]
    assert (reasons.prediction, reasons.probability) == ("w", pytest.approx(best))
    assert reasons.baseline + reasons.effects.effect.sum() == pytest.approx(np.log(best / rival))
    assert "south" not in Page(tmp_path / "page").text


def test_importances_are_swelled_neither_by_noise_nor_shrunk_by_a_unit():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(2000, 3)).round(2), columns=["a", "weight", "idle"])
    table = table.assign(y=table.a + table.weight, weight=table.weight.astype(str) + " kg")
    for seed in range(8):
        model = dpshift.fit_table(table, label="y", task="regression", epsilon=2, seed=seed)
        explanation = dpshift.explain(model)
        found = explanation.importances[["a", "weight", "idle"]].tolist()
        assert found == pytest.approx([1, 1, 0], abs=0.15)
        assert explanation.reasons(table).baseline == pytest.approx(0, abs=0.2)


def test_a_model_without_terms_is_refused():
    with pytest.raises(DpshiftError, match="fit it again"):
        dpshift.explain(Path(__file__).parents[1] / "release/tables/version_2.json")
    with pytest.raises(DpshiftError, match="only the model of a raw table"):
        dpshift.explain(dpshift.AdaptiveMarginClassifier())

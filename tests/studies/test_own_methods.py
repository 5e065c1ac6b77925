"""The researcher's own method, metric and optimiser, and scores that were computed elsewhere."""

import flax.linen as nn
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import dpshift
from dpshift import Dataset, DpshiftError, Split, run_study
from dpshift.cli import main
from dpshift.report import sections


class Blind(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes)(x[:, :-1])


def f1(outputs, labels):
    guesses = outputs.argmax(axis=1)
    return 2 * (guesses & labels).sum() / (guesses.sum() + labels.sum())


def misses_error(outputs, labels):
    return np.mean(outputs.argmax(axis=1) != labels)


SETTINGS = {"study": "covariate", "seeds": range(4), "train.epochs": 20, "train.checkpoints": 8}
SETTINGS |= {"erm.learning_rate": 0.1, "erm.batch_size": 450, "methods": "erm,blind"}
SETTINGS |= {"blind": {"like": "sl", "model": Blind, "optimizer": optax.adam}}
SETTINGS |= {"sl.learning_rate": 0.1, "sl.batch_size": 450, "sl.noise_multipliers": 5}
SETTINGS |= {"metrics": ("accuracy", f1, misses_error)}


@pytest.fixture(scope="module")
def data():
    """The last feature turns against the label under the shift."""
    rng = np.random.default_rng(0)

    def rows(count, last):
        y = rng.integers(2, size=count)
        return Split(rng.normal((2 * y - 1)[:, None] * [0.6, 0.6, last]).astype("f4"), y)

    return Dataset(
        "made up", rows(500, 0.5), rows(1500, 0.5), "ab", shifted={"far": rows(1500, -1)}
    )


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    run_study(SETTINGS, out := tmp_path_factory.mktemp("own"), dataset=data)
    return out


def test_an_own_method_gets_dp_sgd_s_epsilon_and_the_same_verdict_and_figures(folder):
    results = dpshift.load_results(folder)
    (row,) = dpshift.verdicts(results, primary=True).itertuples()
    expected = dpshift.epsilon(noise_multiplier=5, sampling_rate=1, steps=20, delta=1e-5)
    assert (row.method, row.verdict, row.epsilon) == (
        "blind",
        "more robust",
        pytest.approx(expected),
    )
    section = sections.describe(results)
    assert section.findings[0].answer.startswith("blind (epsilon 3.8")
    assert section.headline.figures
    assert "F1 on each test set" in [table.caption for table in section.tables]


def test_an_own_metric_is_judged_as_a_shipped_one_and_an_error_is_better_when_lower(folder, data):
    results = dpshift.load_results(folder)
    usual, own, by_f1 = (
        dpshift.verdicts(results, verdict_metric=name, primary=True).iloc[0]
        for name in ("accuracy", "misses_error", "f1")
    )
    assert own.verdict == by_f1.verdict == "more robust"
    assert (-own.effective_high, -own.effective_low) == pytest.approx(
        (usual.effective_low, usual.effective_high), abs=1e-3
    )
    assert f1(data.test.x[:, :2], data.test.y) == f1_score(
        data.test.y, data.test.x[:, :2].argmax(1)
    )


def test_only_the_method_that_has_an_optimiser_of_its_own_uses_it(data, folder):
    frozen = SETTINGS | {
        "seeds": 0,
        "blind": SETTINGS["blind"] | {"optimizer": lambda _: optax.sgd(0)},
    }
    scores = [
        results.table.query("seed == 0 and shift == 'none' and metric == 'accuracy'")
        .set_index("method")
        .value
        for results in (run_study(frozen, dataset=data), dpshift.load_results(folder))
    ]
    assert scores[0]["erm"] == pytest.approx(scores[1]["erm"], abs=2e-3)
    assert scores[0]["blind"] < scores[1]["blind"] - 0.05


def test_a_folder_refuses_a_changed_method_or_metric(data, folder):
    def other_f1(outputs, labels):
        return f1(-outputs, labels)

    other_f1.__name__ = "f1"
    changes = {
        "blind.optimizer given": {"blind": SETTINGS["blind"] | {"optimizer": optax.lion}},
        "metrics.f1 given": {"metrics": ("accuracy", other_f1, misses_error)},
    }
    for message, change in changes.items():
        with pytest.raises(DpshiftError, match=message):
            run_study(SETTINGS | change | {"seeds": 7}, folder, dataset=data)
    without = {name: value for name, value in SETTINGS.items() if name != "blind"}
    with pytest.raises(DpshiftError, match="has your method blind; describe it again"):
        run_study(without | {"methods": "erm,sl"}, folder, dataset=data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blind": {"model": Blind}}, 'set blind.like="sl"'),
        ({"blind": {"like": "adam"}}, "blind.like"),
        ({"train": {"like": "sl"}}, "cannot be called 'train'"),
        ({"sl.optimizer": "adam"}, "must be a function"),
        ({"metrics": ("accuracy", lambda outputs, labels: 0)}, "define it with def"),
        ({"verdict_metric": f1, "tuning": "private"}, "f1 has no private form"),
    ],
)
def test_a_mistake_is_named_before_any_run(data, change, message):
    with pytest.raises(DpshiftError, match=message):
        run_study(SETTINGS | change, dataset=data)


def elsewhere(data):
    """A line for each test row, from a rule that ignores the last feature."""
    sets = {"none": data.test, "far": data.shifted[0].load()}
    return pd.concat(
        pd.DataFrame(
            {
                "row": range(len(rows)),
                "value": 1 * ((rows.x[:, :2] @ [1, 1 + seed / 9] > 0) == rows.y),
            }
        ).assign(method="My rule", seed=seed, shift=name)
        for seed in range(4)
        for name, rows in sets.items()
    )


def test_scores_from_elsewhere_get_a_verdict_that_is_sharper_with_their_rows(
    data, folder, tmp_path
):
    lines = elsewhere(data)
    means = lines.groupby(["method", "seed", "shift"], as_index=False).value.mean()
    found = [
        dpshift.verdicts(
            dpshift.import_scores(rows, tmp_path / name, beside=folder), primary=True
        ).set_index("method")
        for name, rows in {"rows": lines, "means": means}.items()
    ]
    by_row, by_mean = (table.loc["my_rule"] for table in found)
    assert by_row.verdict == "more robust"
    assert by_row.effective == pytest.approx(by_mean.effective)
    assert by_mean.effective_low < by_row.effective_low
    alone = dpshift.verdicts(dpshift.load_results(folder), primary=True)
    assert found[0].effective_low["blind"] == alone.effective_low.item()


def test_the_report_command_takes_scores_as_a_spreadsheet_saves_them(
    data, folder, tmp_path, capsys
):
    means = elsewhere(data).groupby(["method", "seed", "shift"], as_index=False).value.mean()
    means = means.assign(epsilon=2.5, delta=1e-6).rename(columns=str.title)
    means.to_csv(path := tmp_path / "mine.csv", sep=";", decimal=",", encoding="utf-8-sig")
    assert main.run(["report", str(folder), f"--scores={path}", f"--out={tmp_path / 'out'}"]) == 0
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "my_rule (epsilon 2.5, as stated)" in page
    assert "were computed elsewhere" in page


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"value": 85}, "give a share, not a percentage"),
        ({"shift": "near"}, "the study's test sets are none, far"),
        ({"method": "erm"}, "has that method"),
        ({"shift": ["far", "none"]}, "not every model is scored on that test set"),
        ({"seed": 0}, "an earlier row has the same"),
        ({"seed": 0.5}, "give a whole number"),
        ({"epsilon": 1}, "with its delta"),
        ({"acc": 1}, "a column 'acc'"),
    ],
)
def test_malformed_scores_are_refused_and_nothing_is_written(folder, tmp_path, change, message):
    rows = pd.DataFrame({"method": "mine", "seed": [0, 1], "shift": "far", "value": 0.8})
    with pytest.raises(DpshiftError, match=message):
        dpshift.import_scores(rows.assign(**change), tmp_path / "out", beside=folder)
    assert not (tmp_path / "out").exists()

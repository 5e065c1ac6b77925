"""Oracle selection, merging, the published values and the exports."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest

import dpshift
from dpshift import Dataset, DpshiftError, Split, run_study
from dpshift.cli import main
from dpshift.report import exports, sections
from dpshift.report.estimates import Estimate, interval_cell
from dpshift.report.parts import ReportTable
from dpshift.report.shift import paper
from dpshift.studies import results, store
from dpshift.studies.verdict.samples import Interval

HOSTILE = ["<script>", "=1+1", r"$\frac{$ & 5%_#|[a](b)"]


@pytest.fixture(scope="module")
def small(quick):
    shift = {"severities": (1, 5), "draws": 2}
    sl = quick["sl"] | {"noise_multipliers": (0.5,)}
    return quick | {
        "study": "label",
        "shift": shift,
        "sl": sl,
        "train": {"epochs": 5, "checkpoints": 3},
    }


@pytest.fixture(scope="module")
def folders(small, tmp_path_factory):
    root = tmp_path_factory.mktemp("parts")
    parts = {
        "whole": {"seeds": (0, 1, 2)},
        "first": {"seeds": (0, 1)},
        "second": {"seeds": (1, 2)},
        "longer": {"seeds": 0, "train.epochs": 6},
    }
    for name, settings in parts.items():
        run_study(small | settings, root / name)
    return {name: root / name for name in parts}


def test_folders_of_one_study_are_pooled_and_a_shared_run_counts_once(folders):
    whole = dpshift.load_results(folders["whole"])
    merged = dpshift.load_results([folders["first"], folders["second"]])
    pd.testing.assert_frame_equal(merged.table, whole.table)
    assert (merged.record["runs_done"], merged.record["config"]["seeds"]) == (9, [0, 1, 2])
    assert merged.is_complete


def test_folders_of_different_studies_are_never_pooled(folders, tmp_path, capsys):
    with pytest.raises(DpshiftError, match=r"differ in train\.epochs"):
        dpshift.load_results(folders["first"], folders["longer"])
    named = [str(folders[name]) for name in ("first", "longer", "second")]
    assert main.run(["report", *named, "--out", str(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Pooled from: first, second." in page
    assert "(logistic), in longer" in page
    assert "they differ in train.epochs" in capsys.readouterr().out
    assert not (folders["first"] / "report.html").exists()


def test_settings_that_nothing_could_choose_among_are_not_pooled(small, tmp_path):
    blind = {"train.validation_fraction": 0, "train.patience": 0, "methods": "sl", "seeds": 0}
    blind |= {"train.checkpoints": 0}
    for name, rate in (("a", 0.01), ("b", 0.5)):
        run_study(small | blind | {"sl.learning_rate": rate}, tmp_path / name)
    with pytest.raises(DpshiftError, match=r"differ in sl\.learning_rate"):
        dpshift.load_results(tmp_path)


def test_a_pooled_report_says_which_seeds_and_methods_the_chosen_settings_lack(small, tmp_path):
    poor = {
        "seeds": 0,
        "sl.learning_rate": 1e-30,
        "sl.clip_norm": 1e-12,
        "corrections": "label_shift",
    }
    run_study(small | poor, tmp_path / "a")
    run_study(small | {"seeds": 1}, tmp_path / "b")
    section = sections.describe(dpshift.load_results(tmp_path))
    assert "ran on different seeds" in section.warnings[0]
    assert section.warnings[1].startswith("sl+label_shift ran only at settings that were not")
    assert [row[3] for row in section.summary.rows] == ["2", "1", "1"]


def test_a_report_never_replaces_another_study_s(folders):
    with pytest.raises(DpshiftError, match="holds another study and its report"):
        dpshift.write_report(folders["first"], out=folders["longer"])


@pytest.mark.exported_figures
def test_a_partial_part_makes_the_whole_partial_in_every_export(folders, tmp_path):
    part = store.load(folders["second"])
    (tmp_path / "part").mkdir()
    kept = part.table[part.table.seed == 2]
    store.save(tmp_path / "part", results.Results(kept, part.record | {"runs_done": 3}))
    page = dpshift.write_report(folders["first"], tmp_path / "part", out=tmp_path / "out")
    assert "Partial study: 9 of 12 runs. These findings" in page.read_text(encoding="utf-8")
    tables = list((tmp_path / "out/exports").glob("table-*"))
    assert {path.suffix for path in tables} == {".csv", ".md", ".tex"}
    assert all("Partial study" in path.read_text(encoding="utf-8") for path in tables)


def test_a_report_is_judged_anew_and_replaces_only_its_own_exports(folders, tmp_path, capsys):
    command = ["report", str(folders["whole"]), f"--out={tmp_path}"]
    assert main.run(command) == 0
    (tmp_path / "exports/mine.csv").write_text("kept")
    assert main.run([*command, "--verdict_metric=balanced_accuracy"]) == 0
    names = [path.name for path in (tmp_path / "exports").iterdir()]
    assert sorted(name for name in names if re.search(r"verdicts.*csv", name)) == [
        "table-02-primary-verdicts-by-balanced-accuracy.csv",
        "table-03-verdicts-by-balanced-accuracy-for-each-shift-and-noise.csv",
    ]
    assert "mine.csv" in names
    assert main.run([*command, "--verdict_metric=auc"]) == 2
    assert "choose from accuracy, balanced_accuracy" in capsys.readouterr().err


def test_the_oracle_takes_each_test_set_s_best_and_never_moves_a_verdict(small):
    grid = {"erm.learning_rate": (0.3, 0.31, 0.32), "sl.learning_rate": (1, 1.1, 1.2)}
    fair = run_study(small | grid | {"shift.draws": 6})
    oracle, key = fair.judged(way="oracle"), ["method", "shift", "severity"]
    wanted = "split == 'test' and metric == 'accuracy' and method in ['erm', 'sl']"
    means = fair.table.query(wanted).groupby([*key, "learning_rate"]).value.mean()
    chosen = oracle.selected.query(wanted).groupby(key).value.mean()
    assert chosen.tolist() == pytest.approx(means.groupby(key).max().tolist())
    assert chosen.mean() > fair.selected.query(wanted).value.mean()
    pd.testing.assert_frame_equal(dpshift.verdicts(oracle), dpshift.verdicts(fair))
    section = sections.describe(oracle)
    assert section.warnings[0].startswith("Oracle selection")
    assert section.caveat.startswith("Oracle selection")
    assert section.summary.rows[0][4].values[""] == pytest.approx(
        chosen["erm"].drop(0, level="severity").mean()
    )


def test_published_values_add_up_and_stand_beside_ours(folders):
    theirs = paper.published()
    assert theirs.groupby("table").size().tolist() == [6, 5, 5, 5, 5]
    assert theirs.gain.tolist() == pytest.approx(
        (theirs.sl_test - theirs.erm_test).tolist(), abs=0.002
    )
    delta_g = theirs.gain + theirs.erm_train - theirs.sl_train
    assert theirs.delta_g.tolist() == pytest.approx(delta_g.tolist(), abs=0.003)
    section = sections.describe(store.load(folders["whole"]))
    (table,) = (table for table in section.tables if "Table 10" in table.caption)
    assert [row[:2] for row in table.rows[-2:]] == [("5", "this study"), ("5", "published")]
    assert table.rows[-1][-3] == "+0.105 ± 0.047"
    assert "other data or another model" in " ".join(table.notes)


def test_a_csv_holds_numbers_with_a_column_for_each_part():
    loss = Estimate(-0.12345, 0.01, 3)
    table = ReportTable(
        "",
        ("Name", "Score", "Gain"),
        [
            ("a", loss.text(), interval_cell(Interval(-0.12345, -0.14829, -0.09861))),
            ("-b", "n/a", ""),
        ],
    )
    frame = pd.read_csv(io.StringIO(exports.as_csv(table)))
    assert list(frame) == ["Name", "Score", "Score sd", "Gain", "Gain low", "Gain high"]
    assert frame.iloc[0, 1:].tolist() == pytest.approx(
        [-0.12345, 0.01, -0.12345, -0.14829, -0.09861], abs=1e-5
    )
    assert frame.Name.tolist() == ["a", "'-b"]


@pytest.mark.exported_figures
def test_users_names_stay_text_in_every_export(quick, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 3)).astype(np.float32)
    rows = Split(x, x[:, 0] > 0, rng.integers(3, size=400))
    shifted = dict.fromkeys(HOSTILE, rows)
    data = Dataset(HOSTILE[2], rows, rows, HOSTILE[:2], group_names=HOSTILE, shifted=shifted)
    run_study(quick | {"study": "subpopulation", "erm.learning_rate": 0.3}, tmp_path, dataset=data)
    page = dpshift.write_report(tmp_path).read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page

    def joined(kind):
        return "".join(
            p.read_text(encoding="utf-8") for p in (tmp_path / "exports").glob(f"*.{kind}")
        )

    cells = [cell for row in csv.reader(io.StringIO(joined("csv"))) for cell in row]
    assert {"<script>", "'=1+1", "'=1+1: =1+1", HOSTILE[2]} <= set(cells)
    assert not [cell for cell in cells if re.match(r"[=+@]|-(?![\d.e-]+$)", cell)]
    assert "<" not in joined("md")
    assert r"| &lt;script&gt;: \$\\frac{\$ &amp; 5%\_\#\|\[a\](b) |" in joined("md")
    assert r"\textless{}script\textgreater{}" in joined("tex")
    assert r"\$\textbackslash{}frac\{\$ \& 5\%\_\#\textbar{}{[}a{]}(b)" in joined("tex")
    for kind, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        found = [path.read_bytes()[:4] for path in (tmp_path / "exports").glob(f"*.{kind}")]
        assert found == [start] * page.count("<img")

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from dpshift import DpshiftError, write_report
from dpshift.studies import store
from dpshift.studies.results import Results

NAMES = ["=1+1", "'quoted", "-x", "NA", "007", 'a,"b";\nc', "é"]
RECORD = dict.fromkeys(
    ("config", "data", "model", "about", "runs_done", "runs_planned", "environment")
)


@pytest.fixture
def table(tmp_path):
    run = {"study": "label", "method": "erm", "split": "test", "metric": "accuracy", "seed": 0}
    rows = [run | {"group": name, "value": -1 / 3, "epsilon": float("inf")} for name in NAMES]
    store.save(tmp_path, Results(store.as_table(rows), RECORD))
    return store.as_table(rows)


def test_text_and_numbers_come_back_exactly_and_no_cell_is_a_formula(table, tmp_path):
    pd.testing.assert_frame_equal(store.load(tmp_path).table, table, check_exact=True)
    assert not pd.read_csv(tmp_path / "results.csv").group.str.match("[=+@-]").any()


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"sep": ";", "decimal": ",", "encoding": "cp1252"},
        {"sep": "\t", "encoding": "utf-16"},
    ],
)
def test_a_table_saved_again_by_a_spreadsheet_reads_alike(table, tmp_path, options):
    path = tmp_path / "results.csv"
    cells = pd.read_csv(path, keep_default_na=False)
    cells[cells.columns[::-1]].to_csv(path, index=False, **options)
    pd.testing.assert_frame_equal(store.load(tmp_path).table, table)


@pytest.mark.parametrize("kept", [0, 50, 300, -12])
def test_a_truncated_table_is_refused(table, tmp_path, kept):
    path = tmp_path / "results.csv"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DpshiftError, match=r"results\.csv.*restore it"):
        store.load(tmp_path)


def test_an_edited_label_is_refused_not_left_out(table, tmp_path):
    path = tmp_path / "results.csv"
    path.write_bytes(path.read_bytes().replace(b",erm,", b",ERM ,", 1))
    with pytest.raises(DpshiftError, match="'ERM ' is no method"):
        store.load(tmp_path)


def test_a_newer_format_is_refused(table, tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(RECORD | {"format_version": store.FORMAT_VERSION + 1})
    )
    with pytest.raises(DpshiftError, match="upgrade dpshift"):
        store.load(tmp_path)


def test_a_folder_of_version_2_opens_whole_and_unchanged(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("version_2"), tmp_path / "old")
    before, stored = (folder / "results.csv").read_bytes(), pd.read_csv(folder / "results.csv")
    numbers = list(stored.select_dtypes("number"))
    table = store.load(folder).table
    pd.testing.assert_frame_equal(table[numbers].astype(float), stored[numbers].astype(float))
    page = write_report(folder).read_text(encoding="utf-8")
    # As that version printed them: ERM at its chosen rate, DP-SGD, and the margin classifier.
    summary = pd.read_csv(folder / "exports/table-01-summary.csv").round(3)
    scores = {*zip(summary["No shift"], summary["No shift sd"], strict=True)}
    scores |= {*zip(summary["Shifted"], summary["Shifted sd"], strict=True)}
    assert scores >= {(0.741, 0.005), (0.606, 0.040), (0.662, 0.023)}
    assert "No verdict: no ERM checkpoints were scored" in page
    assert (folder / "results.csv").read_bytes() == before


def test_a_folder_of_version_1_opens_whole_and_unchanged(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "old")
    before = (folder / "results.csv").read_bytes()
    stored, results = (
        pd.read_csv(folder / "results.csv"),
        store.load(folder),
    )
    assert results.selected.value.tolist() == pytest.approx(stored.value.tolist(), rel=1e-12)
    assert results.table.epsilon.tolist() == pytest.approx(stored.epsilon.tolist(), rel=1e-12)
    page = write_report(folder).read_text(encoding="utf-8")
    assert all(f"<td>{cell}</td>" in page for cell in ("0.4433", "0.781", "-0.037", "+0.057"))
    assert (folder / "results.csv").read_bytes() == before

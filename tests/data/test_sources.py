"""Workbooks, Parquet files and DataFrames read as the same table's CSV file does."""

import datetime
import decimal
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbook
from dpshift import DpshiftError
from dpshift.data.readers.columns import parse_columns
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.frames import cell_text
from dpshift.data.readers.sources import read_source

NAMES = ["Dose", "Town", "Seen", "Smokes"]
ROWS = [
    [7, "Köln", datetime.datetime(2024, 2, 1, 14, 30), True],
    [None, 'a "b",\tc', datetime.datetime(2024, 2, 3), False],
    [1.234, None, None, None],
]
CSV = """Dose,Town,Seen,Smokes
7,Köln,2024-02-01 14:30:00,TRUE
,"a ""b"", c",2024-02-03,FALSE
1.234,,,"""
FRAME = pd.DataFrame(ROWS, columns=NAMES)


def cells(source, names=("dose", "seen", "smokes", "town"), **layout):
    """Each row's text, number, hour and weekday in each column."""
    columns = parse_columns(read_source(source, names, Dialect(**layout)), names, ())
    return [
        [
            (c.texts[i], *np.nan_to_num([c.numbers[i], c.hours[i], c.weekdays[i]], nan=-1))
            for i in c.codes
        ]
        for c in columns
    ]


def parquet(folder):
    FRAME.set_axis([5, 3, 4]).astype({"Town": "category"}).to_parquet(folder / "t.parquet")
    return folder / "t.parquet"


SOURCES = {
    "pandas": lambda _: FRAME,
    "nullable": lambda _: FRAME.convert_dtypes(),
    "categories": lambda _: FRAME.astype("category"),
    "objects": lambda _: FRAME.astype(object),
    "polars": lambda _: pl.from_pandas(FRAME),
    "arrow": lambda _: pl.from_pandas(FRAME).to_arrow(),
    "parquet": parquet,
    "workbook": lambda folder: workbook.write(folder / "t.xlsx", data=[NAMES, *ROWS]),
    "workbook with a title and notes": lambda folder: workbook.write(
        folder / "misnamed.csv", notes=[["Read me"]], data=[["Export"], [], NAMES, *ROWS]
    ),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_reads_as_its_csv_file(kind, tmp_path):
    (tmp_path / "t.csv").write_text(CSV, encoding="utf-8")
    found = cells(SOURCES[kind](tmp_path))
    assert found == cells(tmp_path / "t.csv")
    assert [row[1:] for row in found[1]] == [(45323, 14.5, 3), (45325, 0, 5), (-1, -1, -1)]


def test_a_number_reads_alike_whatever_its_type():
    sevens = [7, 7.0, "7", np.int8(7), np.float32(7), decimal.Decimal("7.00")]
    assert set(map(cell_text, sevens)) == {"7"}


VALUES = st.sampled_from([None, np.nan, 7, 7.5, -0.0, 10**15, True, "7", "seven", ROWS[0][2]])


@given(st.lists(VALUES, min_size=1, max_size=3), VALUES, VALUES)
def test_one_row_changes_the_column_s_type_but_no_other_cell(others, one, another):
    first, second = (cells(pd.DataFrame({"a": [*others, v]}), ["a"])[0] for v in (one, another))
    assert first[:-1] == second[:-1]


def test_a_stored_number_is_not_read_by_the_decimal_mark_of_text(tmp_path):
    rows = [["a", "b"], [1.234, "1.234"]]
    for source in (
        workbook.write(tmp_path / "t.xlsx", s=rows),
        pd.DataFrame(rows[1:], columns=rows[0]),
    ):
        assert [c[0][1] for c in cells(source, "ab", decimal="comma")] == [1.234, 1234]


def test_a_cell_that_is_merged_down_a_column_is_in_each_row(tmp_path):
    path = workbook.write(tmp_path / "t.xlsx", "A2:A3", s=[["a", "b"], ["x", 1], [None, 2]])
    assert read_source(path, "ab", Dialect()).columns["a"].tolist() == ["x", "x"]


def test_an_opendocument_sheet_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{cell.format(text)}</table:table-row>" for text in "axy")
    with zipfile.ZipFile(path := tmp_path / "t.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<table:table table:name="s">{rows}</table:table>')
    assert read_source(path, "a", Dialect()).columns["a"].tolist() == ["x", "y"]


def test_of_two_sheets_with_the_columns_one_must_be_named(tmp_path):
    path = workbook.write(tmp_path / "t.xlsx", old=[NAMES, *ROWS], new=[NAMES, ROWS[0]])
    with pytest.raises(DpshiftError, match="sheet 'old' or 'new'; name one with --sheet"):
        cells(path)
    assert len(cells(path, sheet="New")[0]) == 1
    with pytest.raises(DpshiftError, match="no sheet 'newer'; give --sheet one of 'old', 'new'"):
        cells(path, sheet="newer")


def cut_short(path):
    path.write_bytes(workbook.write(path, s=[NAMES, *ROWS]).read_bytes()[:300])
    return path


@pytest.mark.parametrize(
    ("make", "layout", "message"),
    [
        (lambda path: workbook.write(path, s=[NAMES, ["=1+1"]]), {}, "A2 has a formula"),
        (lambda path: workbook.write(path, s=[]), {}, "is empty"),
        (cut_short, {}, "is no workbook, or is damaged"),
        (lambda path: workbook.write(path, s=[NAMES]), {"delimiter": ";"}, "--delimiter does not"),
        (lambda _: FRAME, {"sheet": "a"}, "--sheet does not apply to DataFrame"),
        (lambda _: FRAME[:0], {}, "has no rows"),
        (lambda _: FRAME[NAMES[1:]], {}, "has no column 'dose'"),
        (lambda _: FRAME.assign(dose=1), {}, "columns 1 and 5 one name"),
        (lambda _: FRAME.assign(Seen="01/02/2024"), {}, "row 1, column 'seen' can be two dates"),
        (lambda _: ROWS, {}, "not list"),
    ],
)
def test_a_source_that_cannot_be_read_rightly_is_refused(make, layout, message, tmp_path):
    with pytest.raises(DpshiftError, match=message):
        cells(make(tmp_path / "t.xlsx"), **layout)

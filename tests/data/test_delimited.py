import collections
import csv
import gzip
import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpshift.checks import DpshiftError
from dpshift.data.readers.delimited import Dialect, read_table
from dpshift.data.readers.records import ExportedCsv

SHARED = Path(__file__).resolve().parents[3] / "shared/data"
CLEAN = "note,label\ncafé,a\nplain,b\n"
NO_HEADER = {"columns": ("note", "label")}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "t.csv"

    def read(content, **dialect):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_table(path, ["label"], Dialect(**dialect), at_least=2)
        cells = zip(table.columns["note"], table.columns["label"], strict=True)
        return [(note.strip(), label.strip()) for note, label in cells]

    return read


@pytest.mark.parametrize(
    ("content", "dialect"),
    [
        *((CLEAN.encode(name), {}) for name in ("utf-8-sig", "cp1252", "utf-16", "utf-16-be")),
        *((CLEAN.replace(",", mark), {}) for mark in (";", "\t", "|", " , ")),
        *((CLEAN.replace("\n", end), {}) for end in ("\r\n", "\r", "\n \n,\n", ",\n")),
        (gzip.compress(CLEAN.encode(), mtime=0), {}),
        (CLEAN.encode("mac_roman"), {"encoding": "mac_roman"}),
        (CLEAN.replace(",", "^"), {"delimiter": "^"}),
        ('Label\nExported by "A, B",today\n\n' + CLEAN, {}),
        (',LABEL ,"two\nlines", Note\n0,a,x,café\n1,"b",y, "plain"', {}),
        ('"two\nlines",label,note\nx,a,café\ny,b,plain', {}),
        ("|a junk line\ncafé, a\nplain, b\n\n", NO_HEADER),
        (CLEAN, NO_HEADER),
    ],
)
def test_a_file_as_people_save_it(read, content, dialect):
    assert read(content, **dialect) == [("café", "a"), ("plain", "b")]


def test_a_stray_byte_changes_only_its_own_row(read):
    assert read(CLEAN.encode() + b"na\xefve\x81,b")[::2] == [("café", "a"), ("naïve\x81", "b")]


def test_a_named_encoding_holds_for_lines_that_could_be_utf_8(read):
    content = "note,label\n女,a\n男,b\n".encode("gbk")
    assert read(content, encoding="gbk") == [("女", "a"), ("男", "b")]
    with pytest.raises(DpshiftError, match="is in UTF-8 or UTF-16, not cp1251"):
        read(CLEAN, encoding="cp1251")


def test_a_column_without_a_name_is_pointed_out(read):
    for content in ("note,,label\nx,7,a", "note,label,\nx,a,7"):
        with pytest.warns(UserWarning, match="column [23] has no name and is left out"):
            assert read(content) == [("x", "a")]


def test_stray_quotes_swallow_no_row(read):
    notes = ['"Opens a quote', "x\u0085y, z", 'a 5" nail', 'and "closes" it']
    rows = read("".join(f"{note}\ta\n" for note in notes), **NO_HEADER)
    assert rows == [(note, "a") for note in notes]


def test_a_cell_may_span_lines_and_be_long(read):
    note = 'one\n\n""two"", ' + "x" * 200_000
    assert read(f'note,label\n"{note}",a\nb,b') == [(note.replace('""', '"'), "a"), ("b", "b")]


def test_two_rows_or_one_is_for_the_user_to_say(read):
    content = 'note,label\n"one,a\ntwo",b\n'
    with pytest.raises(DpshiftError, match=r"lines 2 to 3.*--quoting"):
        read(content)
    assert read(content, quoting="standard") == [("one,a\ntwo", "b")]
    assert read(content, quoting="none") == [('"one', "a"), ('two"', "b")]


def written(note):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow([note, "a"])
    return text.getvalue()


ROW = st.text('x,"\n', max_size=4).map(written) | st.text('x"', max_size=3).map("{},a\n".format)


def test_removing_a_row_leaves_the_others_as_they_were(read):
    """Either file may be refused, so the test also counts the pairs that it has compared."""
    compared = []

    @settings(max_examples=400)
    @given(st.lists(ROW, min_size=2, max_size=4), st.integers(0, 3))
    def compare(rows, position):
        position %= len(rows)
        try:
            fewer = read("".join(["note,label\n", *rows[:position], *rows[position + 1 :]]))
            every = read("".join(["note,label\n", *rows]))
        except DpshiftError:
            return
        assert len(every) == len(rows)
        assert every[:position] + every[position + 1 :] == fewer
        compared.append(rows)

    compare()
    spanning = sum(any(row.count("\n") > 1 for row in rows) for rows in compared)
    stray = sum(any(row.count('"') % 2 for row in rows) for rows in compared)
    assert len(compared) >= 200
    assert min(spanning, stray) >= 20


@pytest.mark.parametrize(
    ("content", "dialect", "message"),
    [
        ("", {}, "is empty"),
        ("\ufeff \n", {}, "is empty"),
        ("note,label\n,\n", {}, "no rows"),
        (b"PK\x03\x04", {}, "is no workbook, or is damaged"),
        ("note label\nx a", {}, "--delimiter"),
        (
            "Title\nnote,lable\nx,a",
            {},
            r"no column 'label' \(line 2 .* number 2 is spelled.*--columns",
        ),
        ("note,Note,label\nx,y,a", {}, "columns 1 and 2 one name"),
        ("x,a\n" + CLEAN, {}, "line 1 looks like a row, but the header is on line 2"),
        (CLEAN + CLEAN, {}, "line 4 holds the names of the columns"),
        ("label,note\na,x\n", NO_HEADER, "line 1 holds the names of the columns"),
        (b"note,label\n\xe9,a", {"encoding": "utf-8"}, "not utf-8 from line 2 on.*--encoding"),
        (CLEAN + "x\n", {}, "line 4 has 1 cells for 2 columns"),
        (CLEAN + "x,y,a\n", {}, "line 4 has 3 cells for 2 columns"),
        (CLEAN + '5" nail,a\n"x\ny",a\n', {}, "stray quote from line 4"),
        (CLEAN + '5" nail,a\n"x,a\ny",a\n', {}, "lines 5 to 6 are either"),
        (CLEAN + '5" nail,a\n', {"quoting": "standard"}, "line 4 has a stray quote"),
        ("1,5;a\n2,5;b\n", NO_HEADER, "both ',' and ';'.*--delimiter"),
        ("1,5;a\n" * 20 + "2;b\n", NO_HEADER, "both ';' and ','.*--delimiter"),
        ('label,note,"x\na,b,c\na,b,5"\na,b,c\n', {}, "lines 1 to 3 are either a header"),
        ("x,y,a\nx,y,b\n", NO_HEADER, "line 1 has 3 cells for 2 columns"),
        (CLEAN, {"encoding": "klingon"}, "unknown encoding"),
    ],
)
def test_a_refusal_names_its_cause(read, content, dialect, message):
    with pytest.raises(DpshiftError, match=message):
        read(content, **dialect)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the UCI files in ../shared")
@pytest.mark.parametrize(
    ("name", "width", "counts"),
    [
        ("sentiment_sentences/imdb_labelled.txt", 2, {"0": 500, "1": 500}),
        ("adult/adult.test.gz", 15, {" <=50K.": 12_435, " >50K.": 3_846}),
    ],
)
def test_real_files_keep_every_row(name, width, counts):
    columns = (*map(str, range(width - 1)), "label")
    table = read_table(SHARED / name, ["label"], Dialect(columns=columns))
    assert collections.Counter(table.columns["label"]) == counts


def test_an_export_keeps_a_cell_s_spaces_unless_its_header_is_padded(tmp_path):
    (path := tmp_path / "t.csv").write_text("id,note\n1, a\n")
    assert list(ExportedCsv(path, "note")) == [(" a",)]
    path.write_text('id, note\n1, "a,b"\n2\n')
    rows = iter(ExportedCsv(path, "note", "id", fix="restore it"))
    assert next(rows) == ("a,b", "1")
    with pytest.raises(DpshiftError, match=r"line 3 has 1 cells for 2 columns; restore it$"):
        next(rows)

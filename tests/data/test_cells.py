import math

import pytest

from dpshift.checks import DpshiftError
from dpshift.data.readers.cells import identity
from dpshift.data.readers.columns import parse_columns
from dpshift.data.readers.delimited import Dialect, read_table

NAN = math.nan


@pytest.fixture
def numbers(tmp_path):
    def read(cells, delimiter=",", **dialect):
        lines = [f"a{delimiter}b", *(f'"{cell}"{delimiter}x' for cell in cells)]
        (tmp_path / "t.csv").write_text("\n".join(lines), encoding="utf-8")
        table = read_table(tmp_path / "t.csv", ["a"], Dialect(**dialect))
        (column,) = parse_columns(table, ["a"], ())
        return column.numbers[column.codes].tolist()

    return read


@pytest.mark.parametrize(
    ("value", "spellings"),
    [
        (1234.5, ["1234.5", " +1234.50 ", "1,234.5", "1234,5", "1.234,5", "1\u00a0234,5"]),
        (1234.5, ["1.2345E3", "$1,234.50", "1234,5 €", "1'234.5", "₹1234.5", "R$ 1.234,5"]),
        (-5, ["$-5.00", "$ (5.00)", "- 5", "USD -5", "-5 USD", "-5°C", "'-5", '=""-5""']),
        (1234567, ["12,34,567", "1234567kg", "1,234,567 m2"]),
        (NAN, ["11th", "7th-8th", "12 to 15", "A 11", "5 ft 11"]),
        (1234567, ["1,234,567", "1.234.567", "1 234 567"]),
        (-0.25, ["-.25", "\u22120.25", "(0.25)", "0.25-", "-0,250", "-25%"]),
        (12, ["12", "012", "12.0", "\uff11\uff12"]),
        (45322, ["2024-01-31", "2024/1/31", "31.01.2024", "31 Jan 2024", "January 31, 2024"]),
        (45322, ["2024-01-31T08:30:00Z", "31/01/2024", "1/31/2024 8:30 PM"]),
        (NAN, ["", "inf", "nan", "1e999", "1_000", "V57", "[0-10)", "(3", "1,2,3", "2024-02-30"]),
    ],
)
def test_spellings_of_a_number(numbers, value, spellings):
    assert numbers(spellings) == pytest.approx([value] * len(spellings), nan_ok=True)


@pytest.mark.parametrize(
    ("cell", "delimiter", "dialect", "value"),
    [
        ("1,234", ",", {}, 1234),
        ("1,234", ";", {}, 1.234),
        ("1.234", ",", {}, 1.234),
        ("1.234", ";", {"decimal": "point"}, 1.234),
        ("1.234", ";", {"decimal": "comma"}, 1234),
        ("1,234", ";", {"decimal": "point"}, 1234),
        ("01/02/2024", ",", {"dates": "day_first"}, 45323),
        ("01/02/2024", ",", {"dates": "month_first"}, 45293),
        ("1/31/24", ",", {"dates": "month_first"}, 45322),
        ("31.01.24 08:30", ",", {"dates": "day_first"}, 45322),
        ("31-Jan-99", ",", {"dates": "day_first"}, 36191),
    ],
)
def test_public_facts_settle_an_ambiguous_cell(numbers, cell, delimiter, dialect, value):
    assert numbers([cell], delimiter, **dialect) == [value]


@pytest.mark.parametrize(
    ("cells", "delimiter", "message"),
    [
        (["1.500", "2,5"], ";", "line 2, column 'a'.*line 3.*--decimal"),
        (["186.009", "40"], ";", "line 2, column 'a'.*--decimal"),
        (["2.5", "1,500"], ";", "line 3, column 'a'.*line 2.*--decimal"),
        (["1,500", "0,125"], "\t", "line 2, column 'a'.*--decimal"),
        (["31/01/2024", "01/02/2024"], ",", "line 3, column 'a'.*--dates"),
        (["8/14/13"], ",", "line 2, column 'a' has a date with a two-digit year.*--dates"),
    ],
)
def test_another_row_can_refuse_a_guess_but_not_change_it(numbers, cells, delimiter, message):
    with pytest.raises(DpshiftError, match=message):
        numbers(cells, delimiter)


def test_a_flag_that_a_column_contradicts_is_refused(numbers):
    with pytest.raises(DpshiftError, match=r"line 3, .* needs --dates month_first, but line 2"):
        numbers(["1/2/2024", "1/31/2024"], dates="day_first")
    with pytest.raises(DpshiftError, match=r"line 3, .* needs --decimal point, but line 2"):
        numbers(["1.500", "2.5"], decimal="comma")


def test_a_plain_decimal_point_lets_the_guess_stand_between_semicolons(numbers):
    assert numbers(["1.234", "2.5"], ";") == [1.234, 2.5]


def test_a_nul_does_not_merge_two_rows_cells(numbers):
    assert numbers(["1\x002", "1\x003", "1"]) == [12, 13, 1]


def test_identity_joins_spellings_and_keeps_long_ids_apart():
    assert {identity(label) for label in ("1", " +1", "01", "1.0", "1,0")} == {"1"}
    assert identity("-1") == "-1"
    assert identity("CAFE\u0301 ") == "café"
    assert identity("9007199254740993") != identity("9007199254740992")

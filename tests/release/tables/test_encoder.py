import math

import numpy as np
import pytest

from dpshift.data.readers.delimited import Dialect, read_table
from dpshift.release.tables.encoder import TableEncoder


@pytest.fixture
def similarity(tmp_path):
    def product(first, second, kind="auto", knots=(0, 0)):
        (tmp_path / "t.tsv").write_text(f"a\tb\n{first}\tx\n{second}\tx", encoding="utf-8")
        encoder = TableEncoder(("a",), (kind,), np.array([knots], float))
        table = read_table(tmp_path / "t.tsv", ["a"], Dialect())
        rows = encoder.transform(encoder.parse(table)).toarray()
        return rows[0] @ rows[1]

    return product


@pytest.mark.parametrize(
    ("first", "second", "kind", "expected"),
    [
        ("Private", " PRIVATE ", "auto", 1),
        ("A+", "A-", "auto", 0),
        ("?", "N/A", "auto", 1),
        ("None", "", "auto", 0),
        ("Good, good phone!", "bad phone", "auto", 1 / 2),
        ("很好", "不好", "auto", 1 / 2),
        ("well-made", "made", "text", math.sqrt(1 / 2)),
        ("New York", "New Jersey", "categorical", 0),
        ("12", "12.0", "categorical", 1),
        ("12", "13", "categorical", 0),
        ("12", "12.0", "auto", 1 + 0.7**2),
        ("0", "-0", "auto", 1 + 0.7**2),
        ("0", "1", "auto", 0),
        ("-4", "4", "auto", 0),
        ("4096", str(4096 * math.sqrt(2)), "auto", math.sqrt(1 / 2)),
    ],
)
def test_how_alike_two_cells_are(similarity, first, second, kind, expected):
    assert similarity(first, second, kind) == pytest.approx(expected, abs=1e-6)


def test_knots_tell_apart_what_fixed_bins_cannot(similarity):
    assert similarity(2009, 2016) == pytest.approx(1, abs=1e-3)
    apart = 1 - 0.8**2 + 0.4**2 - 0.2**2
    assert similarity(2009, 2016, knots=(2010, 2016)) == pytest.approx(apart, abs=1e-3)

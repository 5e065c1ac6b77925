"""One rule for ids, wherever they come in."""

import numpy as np
import pandas as pd
import pytest

from dpshift import Dataset, DpshiftError, Split, load_dataset
from dpshift.data.readers.delimited import Dialect
from dpshift.release import sources
from dpshift.release.rows import PrivateRows
from dpshift.release.tables.labelled import ColumnRoles, LabelSpec, TrainingTable

TARGET = LabelSpec("y", ("0", "1"))
OTHERS = [f"q{number}" for number in range(38)]
X, Y = np.random.default_rng(0).normal(size=(40, 1)), np.arange(40) % 2


def in_study(path, **options):
    data = load_dataset(path, **options)
    return np.concatenate([split.units for split in (data.train, data.validation, data.test)])


READERS = {
    "fit": lambda csv, npz, ids: (
        TrainingTable.read(csv, ColumnRoles(TARGET, "p"), Dialect()).units.index
    ),
    "train": lambda csv, npz, ids: sources.of_arrays(npz, None, TARGET, "y", None).rows.units.index,
    "release_model": lambda csv, npz, ids: PrivateRows.checked((X, Y), ids, None).units.index,
    "study table": lambda csv, npz, ids: in_study(csv, label="y", unit="p"),
    "study arrays": lambda csv, npz, ids: in_study(npz),
    "Split": lambda csv, npz, ids: Split(X, Y, units=ids).units,
}


@pytest.fixture(params=READERS)
def persons(request, tmp_path):
    def count(*ids):
        csv, npz, ids = tmp_path / "t.csv", tmp_path / "t.npz", [*ids, *OTHERS]
        pd.DataFrame({"x": X[:, 0], "y": Y, "p": ids}).to_csv(csv, index=False)
        np.savez(npz, x=X, y=Y, unit=ids)
        return len(set(READERS[request.param](csv, npz, ids).tolist())) - len(OTHERS)

    return count


def test_padding_makes_no_second_person(persons):
    assert (persons("P7", "P7 "), persons("P7", "P8")) == (1, 2)


def test_doubtful_ids_are_refused_and_not_quoted(persons):
    for ids, message in (
        (("Z7", "z7"), "differ only in case"),
        (("Z7", "Z7."), "differ only in case"),
        (("4471", "004471"), "differ only in case"),
        (("Z7", "NA"), "missing"),
        (("Z7", "4.471E+15"), "rounded"),
    ):
        with pytest.raises(DpshiftError, match=message) as refusal:
            persons(*ids)
        assert ids[0] not in str(refusal.value)


def test_a_study_numbers_its_persons_as_stored_studies_did():
    ids = np.repeat(["p10", "P3", "p2", "11", "9", *OTHERS[:15]], 2)
    table = pd.DataFrame({"x": X[:, 0], "y": np.arange(40.0), "p": ids})
    data = load_dataset(table, label="y", unit="p", task="regression")
    splits = (data.train, data.validation, data.test)
    order = np.argsort(np.concatenate([split.y for split in splits]))
    assert np.concatenate([s.units for s in splits])[order][:10:2].tolist() == [4, 3, 2, 1, 0]


def test_named_persons_are_the_same_in_every_split():
    train = Split(X[:2], Y[:2], units=["a", "b"])
    Dataset("apart", train, Split(X[:2], Y[:2], units=["c", "d"]), ["0", "1"])
    with pytest.raises(DpshiftError, match="both train and test"):
        Dataset("shared", train, Split(X[:2], Y[:2], units=["c", "b "]), ["0", "1"])


def test_an_undeclared_label_is_not_quoted():
    with pytest.raises(DpshiftError, match=r"^the label of row 1 is not among classes") as refusal:
        PrivateRows.checked((X[:2], ["no", "rare disease"]), None, ("no", "yes"))
    assert "rare" not in str(refusal.value)

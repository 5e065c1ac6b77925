import os

import numpy as np
import pytest

from dpshift import Dataset, DpshiftError, Split, load_dataset

Y = np.arange(60) % 2
X = np.c_[Y, np.arange(60) / 7]


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"X": np.asfortranarray(X).astype(">f8"), "Y": np.array(["no", "yes"])[Y]},
        {"x": X, "y": Y.astype(float), "test_size": np.array(3)},
        {"x": X[:48], "y": Y[:48], "x_test": X[48:], "y_test": Y[48:]},
        {"x_train": X[:48], "y_train": Y[:48], "x_test": X[48:], "y_test": Y[48:]},
        {
            "train_images": X[:48],
            "train_labels": Y[:48, None],
            "test_images": X[48:],
            "test_labels": Y[48:, None],
        },
    ],
)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_usual_layouts(tmp_path, arrays, save):
    save(tmp_path / "a.npz", **arrays)
    data = load_dataset(tmp_path / "a.npz")
    assert (len(data.train), len(data.validation), len(data.test)) == (43, 5, 12)
    np.testing.assert_array_equal(data.train.x[:][:, 0], data.train.y)
    assert data.train.x.dtype == np.float32


def test_groups_domains_and_grey_images(tmp_path):
    images, domain = np.zeros((60, 5, 4), np.uint8), np.arange(60) // 20
    np.savez(tmp_path / "a.npz", x=images, y=Y, domain=domain, groups=np.arange(60) % 3)
    data = load_dataset(tmp_path / "a.npz", train_domains=[0, 1])
    assert (data.train.x.shape[1:], len(data.group_names)) == ((5, 4, 1), 3)
    assert [(test.name, len(test.load())) for test in data.shifted] == [("2", 20)]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "no array y or y_train.*add it"),
        ({"x": X, "y": Y, "y_test": Y}, "no array x_test"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y, "unit": Y}, "no array unit_test"),
        ({"x": X, "y": Y[1:]}, "one value for each of the 60 rows"),
        ({"x": X, "y": np.eye(2)[Y]}, "argmax"),
        ({"x": X * np.nan, "y": Y}, "NaN or inf; fill"),
        ({"x": np.zeros((60, 3, 8, 8), np.uint8), "y": Y}, "transpose"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(DpshiftError, match=rf"a\.npz.*{message}"):
        load_dataset(tmp_path / "a.npz")


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:-30], lambda raw: raw[:400] + b"?" + raw[401:], lambda raw: b""]
)
def test_a_damaged_file_is_named(tmp_path, damage):
    np.savez(path := tmp_path / "a.npz", x=X, y=Y)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DpshiftError, match=r"a\.npz is damaged"):
        load_dataset(path)


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "a.npz", x=X, y=np.array([MakesAFolder()] * 60))
    with pytest.raises(DpshiftError, match="could run code"):
        load_dataset(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


def test_the_cache_is_private_and_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("DPSHIFT_CACHE", str(tmp_path / "cache"))
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    first = load_dataset(tmp_path / "a.npz").train.x[:]
    (entry,) = tmp_path.glob("cache/*/*.bin")
    assert entry.parent.stat().st_mode & 0o077 == 0
    made = entry.stat().st_ino
    load_dataset(tmp_path / "a.npz")
    assert entry.stat().st_ino == made
    entry.write_bytes(entry.read_bytes()[:-1])
    np.testing.assert_array_equal(load_dataset(tmp_path / "a.npz").train.x, first)


def test_an_unnamed_group_and_a_person_in_two_splits_are_refused():
    rows = Split(X, Y, groups=np.arange(60) % 3, units=np.arange(60) // 4)
    train, test = rows.take(np.arange(30)), rows.take(np.arange(30, 60))
    with pytest.raises(DpshiftError, match="groups run from 0 to 2, but group_names has 2"):
        Dataset("mine", train, test, "ab", group_names="xy")
    with pytest.raises(DpshiftError, match="both train and test rows"):
        Dataset("mine", train, test, "ab")


def test_inputs_that_are_not_used_are_pointed_out(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y, x_ood=X, y_ood=Y)
    with pytest.warns(UserWarning, match="x_ood is not used"):
        load_dataset(tmp_path / "a.npz")

import gzip
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from dpshift import Dataset, DpshiftError, Split, load_dataset

SHARED = Path(__file__).resolve().parents[3] / "shared"
RNG = np.random.default_rng(0)
GREY, COLOUR = RNG.integers(256, size=(12, 5, 4)), RNG.integers(256, size=(6, 3, 32, 32, 3))
LABELS = np.arange(18) % 10
BATCHES = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return header + array.astype(np.uint8).tobytes()


def write_idx(folder, name="{}-idx{}-ubyte", pack=bytes, labels=LABELS[:12]):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix in ("train", "t10k"):
        (folder / name.format(f"{prefix}-images", 3)).write_bytes(pack(idx(GREY)))
        (folder / name.format(f"{prefix}-labels", 1)).write_bytes(pack(idx(labels)))


def write_cifar(root, kind="bin"):
    folder = root / f"cifar-10-batches-{kind}"
    folder.mkdir()
    for name, images, labels in zip(BATCHES, COLOUR, LABELS.reshape(6, 3), strict=True):
        planes = images.transpose(0, 3, 1, 2).reshape(3, -1).astype(np.uint8)
        if kind == "bin":
            (folder / f"{name}.bin").write_bytes(np.uint8(np.c_[labels, planes]).tobytes())
        else:
            (folder / name).write_bytes(
                pickle.dumps({"data": planes, "labels": labels.tolist()}, 2)
            )
    return folder


def test_digits_are_built_in():
    digits = load_dataset("digits")
    assert (digits.train.x.shape, len(digits.test)) == ((1348, 8, 8, 1), 449)
    assert (digits.train.x.dtype, digits.train.x.max()) == (np.uint8, 255)


@pytest.mark.parametrize(
    ("subfolder", "name", "pack"),
    [
        ("", "{}-idx{}-ubyte.gz", gzip.compress),
        ("", "{}-idx{}-ubyte.gz", bytes),
        ("", "{}.idx{}-ubyte", bytes),
        ("MNIST/raw", "{}-idx{}-ubyte", bytes),
    ],
)
def test_idx_files_read_alike_however_they_were_saved(tmp_path, subfolder, name, pack):
    write_idx(tmp_path / subfolder, name, pack)
    dataset = load_dataset("mnist", tmp_path)
    np.testing.assert_array_equal(dataset.test.x[..., 0], GREY)
    np.testing.assert_array_equal(dataset.train.y, LABELS[:12])


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>404</html>",
        idx(GREY),
        idx(LABELS[:12])[:-1],
        gzip.compress(idx(LABELS[:12]), mtime=0)[:-5],
        idx(LABELS[:11]),
        idx(LABELS[:12] + 5),
    ],
    ids=["empty", "web page", "images", "cut", "cut gzip", "too few", "label 14"],
)
def test_a_damaged_idx_file_is_named(tmp_path, content):
    write_idx(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(content)
    with pytest.raises(DpshiftError, match=r"t10k-labels-idx1-ubyte is damaged.*get it again"):
        load_dataset("mnist", tmp_path)


def test_fashion_mnist_does_not_pass_for_mnist(tmp_path):
    write_idx(tmp_path, labels=np.array([9, 0, 0, 3, 0, 2, 7, 2, 5, 5, 0, 9]))
    with pytest.warns(UserWarning, match="holds fashion_mnist, not mnist"):
        assert load_dataset("mnist", tmp_path).name == "fashion_mnist"


@pytest.mark.parametrize("kind", ["bin", "py"])
@pytest.mark.parametrize("given", ["parent", "folder", "archive", "archive's folder"])
def test_cifar_releases_read_alike(tmp_path, kind, given):
    folder, archive = write_cifar(tmp_path, kind), tmp_path / "packed/cifar-10-binary.tar.gz"
    archive.parent.mkdir()
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    paths = {"parent": tmp_path, "folder": folder, "archive": archive}
    dataset = load_dataset("cifar10", paths.get(given, archive.parent))
    np.testing.assert_array_equal(dataset.train.x, np.concatenate(COLOUR[:5]))
    np.testing.assert_array_equal(dataset.test.x, COLOUR[5])
    np.testing.assert_array_equal([*dataset.train.y, *dataset.test.y], LABELS)


@pytest.mark.parametrize("kept", [0, 5000, 2 * 3073])
def test_a_truncated_cifar_batch_is_named(tmp_path, kept):
    path = write_cifar(tmp_path) / "data_batch_3.bin"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DpshiftError, match=r"data_batch_3\.bin is damaged"):
        load_dataset("cifar10", tmp_path)


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (write_cifar(tmp_path, "py") / "test_batch").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(DpshiftError, match="test_batch is damaged"):
        load_dataset("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["cifar10", "mnist", "fashion_mnist"])
def test_a_wrong_folder_names_the_fix(tmp_path, name):
    with pytest.raises(DpshiftError, match="set data_dir to"):
        load_dataset(name, tmp_path)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones((3, 2)), [0, 1], "one for each row"),
        (np.ones((3, 2)), ["a", "b", "a"], "integers"),
        (np.ones((3, 2)), [0, 1, 2], "labels from 0 to 1"),
        (np.full((3, 2), np.nan), [0, 1, 1], "NaN"),
    ],
)
def test_a_user_s_arrays_are_checked(x, y, message):
    with pytest.raises(DpshiftError, match=message):
        Dataset("mine", Split(x, y), Split(x, y), ["a", "b"])


@pytest.mark.skipif(not (SHARED / "data/cifar10").is_dir(), reason="needs CIFAR-10 in ../shared")
def test_real_cifar10(tmp_path):
    subprocess.run([sys.executable, SHARED / "tools/unpack_cifar10.py", tmp_path], check=True)
    dataset = load_dataset("cifar10", tmp_path)
    assert np.bincount(dataset.train.y).tolist() == [5000] * 10
    assert dataset.test.x.shape == (10_000, 32, 32, 3)
    means = dataset.train.x.mean(axis=(0, 1, 2)) / 255
    np.testing.assert_allclose(means, [0.4914, 0.4822, 0.4465], atol=1e-4)

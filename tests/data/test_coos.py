import h5py
import numpy as np
import pytest

from dpshift import DpshiftError, load_dataset

SIZES = {"training": 21, "test1": 7, "test2": 8, "test3": 9, "test4": 10}


def write(folder, side=64):
    rng = np.random.default_rng(0)
    for part, size in SIZES.items():
        with h5py.File(folder / f"COOS7_v1.1_{part}.hdf5", "w") as file:
            data = rng.integers(300, 900, (size, 2, side, side), np.uint16)
            data[:, 0, 1, 2], data[:, 1, 3, 4] = 60_000, 1000
            file["data"], file["labels"] = data, np.arange(size) % 7


def test_channels_come_last_and_each_is_scaled_by_its_own_range(tmp_path):
    write(tmp_path)
    data = load_dataset("coos7", tmp_path)
    x = data.train.x[:]
    assert (x.shape, x.dtype) == ((21, 64, 64, 2), np.uint8)
    assert set(x[:, 1, 2, 0]) == set(x[:, 3, 4, 1]) == {255}
    assert [len(data.test), *(len(test.load()) for test in data.shifted)] == [7, 8, 9, 10]


def test_the_preset_trains_a_resnet_for_four_test_sets(tmp_path, run_preset):
    write(tmp_path, side=16)
    results, page = run_preset("coos7", tmp_path, methods="sl", train__patience=0)
    tests = results.table.query("method == 'sl' and split == 'test' and metric == 'accuracy'")
    assert tests["count"].tolist() == [7, 8, 9, 10]
    assert tests.value.notna().all()
    assert "coos7 (resnet18)" in page
    assert "test4, other microscope" in page


def cut(path):
    path.write_bytes(path.read_bytes()[:5000])


def link(path):
    with h5py.File(path, "a") as file:
        del file["data"]
        file["data"] = h5py.ExternalLink("COOS7_v1.1_test1.hdf5", "data")


def relabel(path):
    with h5py.File(path, "a") as file:
        file["labels"][0] = 7


@pytest.mark.parametrize("damage", [cut, link, relabel, lambda path: path.unlink()])
def test_a_bad_file_is_named(tmp_path, damage):
    write(tmp_path, side=16)
    damage(tmp_path / "COOS7_v1.1_test3.hdf5")
    with pytest.raises(DpshiftError, match=r"COOS7_v1\.1_test3\.hdf5.*; (get|set data_dir)"):
        load_dataset("coos7", tmp_path)

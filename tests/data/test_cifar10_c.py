import numpy as np
import pytest

from dpshift import DpshiftError, load_dataset
from dpshift.data.benchmarks import cifar10_c

LABELS = np.arange(20) % 10


def write(root, test_images=20, names=cifar10_c.NAMES):
    """A corrupted image's first two values are its severity and its number."""
    rng, clean, folder = (
        np.random.default_rng(0),
        root / "cifar-10-batches-bin",
        root / "CIFAR-10-C",
    )
    clean.mkdir()
    folder.mkdir()
    for batch in (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"):
        planes = rng.integers(256, size=(20, 3072))
        planes[:, 1024] = range(20)
        (clean / f"{batch}.bin").write_bytes(np.uint8(np.c_[LABELS, planes]).tobytes())
    severity, number = np.divmod(np.arange(5 * test_images), test_images)
    np.save(folder / "labels.npy", np.uint8(number % 10))
    for name in names:
        x = np.lib.format.open_memmap(
            folder / f"{name}.npy", "w+", np.uint8, (len(number), 32, 32, 3)
        )
        x[:, 0, 0, 0], x[:, 0, 0, 1] = severity + 1, number
        x.flush()
    return folder


def test_a_file_of_50_000_images_is_10_000_at_each_severity(tmp_path):
    folder = write(tmp_path, 10_000, ["fog"])
    for severity in range(1, 6):
        split = cifar10_c.released_set(folder, "fog", severity)
        assert (len(split), set(split.x[:][:, 0, 0, 0])) == (10_000, {severity})
    for severity in (0, 6):
        with pytest.raises(DpshiftError, match="from 1 to 5"):
            cifar10_c.released_set(folder, "fog", severity)


def test_the_folder_or_the_one_above_it_will_do(tmp_path):
    folder = write(tmp_path)
    assert (
        load_dataset("cifar10_c", folder).fingerprint()
        == load_dataset("cifar10_c", tmp_path).fingerprint()
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "damaged.*get it again"),
        (lambda path: path.write_bytes(b"<html>"), "damaged.*get it again"),
        (lambda path: np.save(path, np.load(path)[:95]), "damaged.*get it again"),
        (lambda path: np.save(path, np.array([{}])), "could run code"),
        (lambda path: path.unlink(), "unpack the whole release"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    folder = write(tmp_path, names=["fog"])
    damage(folder / "fog.npy")
    with pytest.raises(DpshiftError, match=rf"fog\.npy.*{message}"):
        cifar10_c.released_set(folder, "fog", 1)


def test_the_covariate_preset_records_released_sets(tmp_path, run_preset, small_models):
    write(tmp_path)
    results, page = run_preset(
        "cifar10_c", tmp_path, data__test_examples=4, data__train_examples=18
    )
    tests = results.table.query("split == 'test' and severity > 0 and metric == 'accuracy'")
    tests = tests[tests.method.isin(["erm", "sl"])]
    assert (len(tests), set(tests.origin), set(tests["count"])) == (2 * 95, {"released"}, {4})
    assert results.record["model"] == "cifar_cnn"
    assert "<td>released</td>" in page


def test_a_subset_keeps_the_same_images_in_every_set(tmp_path):
    from dpshift.studies import config, inputs

    write(tmp_path)
    data = {"name": "cifar10_c", "dir": tmp_path, "test_examples": 5}
    (dataset,) = inputs.load_folds(config.resolve({"study": "covariate", "data": data}), None)
    numbers = dataset.test.x[:, 0, 0, 1].tolist()
    assert all(test.load().x[:][:, 0, 0, 1].tolist() == numbers for test in dataset.shifted)


def test_the_label_preset_has_five_severities(tmp_path, run_preset):
    write(tmp_path, names=[])
    results, page = run_preset("imbalanced_cifar", tmp_path, data__train_examples=18)
    assert set(results.table.query("origin == 'resampled'").severity) == {1, 2, 3, 4, 5}
    assert "Label shift on cifar10 (cifar_cnn)" in page

"""Real TFDS builds from local files, with no TensorFlow."""

import json
import shutil
import struct
import sys

import google_crc32c
import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_module import ArrayRecordReader
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dpshift import DpshiftError, load_dataset, run_study
from dpshift.data.readers.tfds import _raw_records, prepare

F = tfds.features
LABEL = F.ClassLabel(names=["b", "a", "NA"])


def build(root, name, features, splits, keys=None, config=None):
    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=config)] if config else []

        def _info(self):
            return tfds.core.DatasetInfo(
                builder=self, features=F.FeaturesDict(features), supervised_keys=keys
            )

        def _split_generators(self, dl_manager):
            return {split: self._generate_examples(rows) for split, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    Builder.name = name
    builder = Builder(data_dir=root, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return root / name / (config or "") / "1.0.0"


def picture(value, size=(6, 5)):
    return Image.new("RGB", size, (value, 0, 255))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    rows = [
        {"image": picture(80 * (i % 3)), "label": i % 3, "site": {"name": "xy"[i % 2]}}
        for i in range(90)
    ]
    features = {"image": F.Image(shape=(5, 6, 3)), "label": LABEL, "site": {"name": F.Text()}}
    build(root, "pictures", features, {"train": rows[:60], "test": rows[60:]}, ("image", "label"))
    return root


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built / "pictures", tmp_path / "pictures") / "1.0.0"


def test_images_labels_and_groups_come_back_without_tensorflow(built):
    data = load_dataset("tfds:pictures", built, groups="site/name")
    assert (len(data.train), len(data.validation), len(data.test)) == (54, 6, 30)
    assert (data.class_names, data.group_names) == (
        ("b", "a", "NA"),
        ("site/name: x", "site/name: y"),
    )
    np.testing.assert_array_equal(data.test.x[:][:, 4, 5], [[80 * y, 0, 255] for y in data.test.y])
    assert "tensorflow" not in sys.modules


def test_a_study_runs_on_a_tfds_name(built):
    data = {
        "name": "tfds:pictures:1.0.0",
        "dir": built,
        "domain": "site/name",
        "train_domains": "x",
    }
    table = run_study(
        {
            "study": "covariate",
            "data": data,
            "seeds": 0,
            "methods": "erm",
            "erm": {"batch_size": 8, "learning_rate": 0.1},
        }
    ).table
    natural = table.query("method == 'erm' and metric == 'accuracy' and origin == 'natural'")
    assert natural[["shift", "value"]].to_numpy().tolist() == [["y", 1]]


def framed(records):
    def with_checksum(content):
        bits = f"{google_crc32c.value(content):032b}"
        return content + struct.pack("<I", (int(bits[-15:] + bits[:-15], 2) + 0xA282EAD8) % 2**32)

    return b"".join(with_checksum(struct.pack("<Q", len(r))) + with_checksum(r) for r in records)


def convert_to_tfrecord(folder):
    for shard in folder.glob("*.array_record*"):
        records = ArrayRecordReader(str(shard)).read_all()
        shard.with_name(shard.name.replace("array_record", "tfrecord")).write_bytes(framed(records))
        shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))


@pytest.fixture(scope="module")
def small_files(tmp_path_factory):
    """Every file that describes or holds three small datasets."""
    root = tmp_path_factory.mktemp("small")
    for name, feature, value in [
        ("images", F.Image(shape=(5, 6, 3)), picture(0)),
        ("tensors", F.Tensor(shape=(2,), dtype=np.float32), np.ones(2, np.float32)),
        ("scalars", np.float32, 0.5),
    ]:
        rows = [{"input": value, "label": i % 3} for i in range(21)]
        folder = build(root, name, {"input": feature, "label": LABEL}, {"train": rows})
        if name != "scalars":
            convert_to_tfrecord(folder)
    return sorted(root.glob("*/1.0.0/*.*"))


@given(data=st.data())
def test_damaged_files_are_read_or_refused(small_files, damaged, read_or_refused, data):
    path = data.draw(st.sampled_from(small_files))
    whole = path.read_bytes()
    path.write_bytes(data.draw(damaged(whole)))
    try:
        with read_or_refused():
            dataset = load_dataset(f"tfds:{path.parents[1].name}", path.parents[2])
            assert np.isfinite(dataset.train.x).all()
    finally:
        path.write_bytes(whole)


@given(st.lists(st.binary()))
def test_records_are_read_back(tmp_path_factory, records):
    path = tmp_path_factory.getbasetemp() / "any.tfrecord"
    path.write_bytes(framed(records))
    assert list(_raw_records(path)) == records


def test_tfrecord_shards_read_like_array_records(built, folder):
    convert_to_tfrecord(folder)
    root = folder.parents[1]
    assert (
        load_dataset("tfds:pictures", root).fingerprint()
        == load_dataset("tfds:pictures", built).fingerprint()
    )
    (shard,) = folder.glob("*train.tfrecord*")
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(DpshiftError, match=f"{shard.name} is damaged"):
        load_dataset("tfds:pictures", root)


@pytest.mark.parametrize(
    ("feature", "value", "shape"),
    [
        (F.Tensor(shape=(2, 3), dtype=np.float64), lambda y: np.full((2, 3), float(y)), (2, 3)),
        (F.Text(), lambda y: f"this one is class{y}", (3,)),
        ({"size": np.float32, "kind": LABEL}, lambda y: {"size": y / 2, "kind": y}, (4,)),
        (F.Image(), lambda y: picture(y, (3 + y, 4)), (224, 224, 3)),
    ],
    ids=["tensor", "text", "table", "images of many sizes"],
)
def test_other_kinds_of_input_and_hidden_test_labels(tmp_path, feature, value, shape):
    rows = [{"input": value(i % 3), "kind": i % 3, "idx": i} for i in range(60)]
    splits = {"train": rows, "test": [row | {"kind": -1} for row in rows[:5]]}
    build(
        tmp_path,
        "other",
        {"input": feature, "kind": LABEL, "idx": np.int32},
        splits,
        ("input", "kind"),
        "only",
    )
    data = load_dataset("tfds:other", tmp_path)
    assert (data.train.x.shape[1:], len(data.test)) == (shape, 12)
    assert (
        len(
            np.unique(
                np.c_[np.reshape(data.train.x[:], (len(data.train), -1))[:, :6], data.train.y],
                axis=0,
            )
        )
        == 3
    )


def test_cifar10_corrupted_under_its_own_names(tmp_path):
    features = {"image": F.Image(shape=(32, 32, 3)), "label": F.ClassLabel(num_classes=10)}

    def rows(value):
        return [{"image": picture(value, (32, 32)), "label": i % 10} for i in range(100)]

    build(tmp_path, "cifar10", features, {"train": rows(0), "test": rows(0)})
    for value, config in enumerate(["frosted_glass_blur_2", "elastic_5"], start=1):
        build(tmp_path, "cifar10_corrupted", features, {"test": rows(value)}, config=config)
    sets = {(t.name, t.severity): t for t in load_dataset("cifar10_c", tmp_path).shifted}
    assert [
        sets[key].load().x[0][0, 0, 0] for key in [("glass_blur", 2), ("elastic_transform", 5)]
    ] == [1, 2]
    with pytest.raises(DpshiftError, match="no prepared cifar10_corrupted/fog_1"):
        sets["fog", 1].load()


def test_a_description_of_features_cannot_import_a_module(folder, monkeypatch):
    (folder / "planted.py").write_text("open(__file__ + '.ran', 'w').close()")
    monkeypatch.syspath_prepend(folder)
    features = json.loads((folder / "features.json").read_text())
    features["featuresDict"]["features"]["label"]["pythonClassName"] = "planted.Label"
    (folder / "features.json").write_text(json.dumps(features))
    with pytest.raises(DpshiftError, match=r"features\.json would run the code of planted"):
        load_dataset("tfds:pictures", folder.parents[1])
    assert not (folder / "planted.py.ran").exists()


@pytest.mark.parametrize("pattern", ["*train.array_record*", "dataset_info.json", "features.json"])
def test_a_truncated_file_is_named(folder, pattern):
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(DpshiftError, match=f"{path.name} is damaged"):
        load_dataset("tfds:pictures", folder.parents[1])


def test_a_wrong_level_and_a_missing_extra_name_the_fix(built, tmp_path):
    with pytest.raises(DpshiftError, match=f"set data_dir to {built}$"):
        load_dataset("tfds:pictures", built / "pictures/1.0.0")
    with pytest.raises(DpshiftError, match=r"needs TensorFlow.*dpshift\[tfds-prepare\]"):
        prepare("mnist", tmp_path)


def test_a_schema_s_types_are_not_taken_for_code_and_an_old_description_s_are(built, folder):
    info = json.loads((folder / "dataset_info.json").read_text())
    info["schema"] = {"feature": [{"name": "label", "type": "INT"}]}
    info["splits"][0]["statistics"] = {"features": [{"name": "site/name", "type": "BYTES"}]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    data = load_dataset("tfds:pictures", folder.parents[1])
    assert data.fingerprint() == load_dataset("tfds:pictures", built).fingerprint()
    (folder / "features.json").write_text('{"type": "planted.Label", "content": {}}')
    with pytest.raises(DpshiftError, match="would run the code of planted"):
        load_dataset("tfds:pictures", folder.parents[1])


def test_without_array_record_the_package_is_named_and_tfrecord_reads(built, folder, monkeypatch):
    convert_to_tfrecord(folder)
    untouched = shutil.copytree(built, folder.parents[1] / "untouched")
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    with pytest.raises(DpshiftError, match=r"needs the array-record package.*'tfrecord'"):
        load_dataset("tfds:pictures", untouched)
    assert len(load_dataset("tfds:pictures", folder.parents[1]).test) == 30


def test_any_flipped_bit_of_a_tfrecord_is_refused(tmp_path):
    whole = bytes.fromhex("0300000000000000b099490e726f775761de72")  # as TensorFlow writes b"row"
    (path := tmp_path / "one.tfrecord").write_bytes(whole)
    assert list(_raw_records(path)) == [b"row"]
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match="checksum"):
            list(_raw_records(path))


def test_a_few_unlabelled_rows_drop_no_split_and_binary_ids_stay_distinct(tmp_path):
    rows = [{"size": i, "label": i % 3, "who": bytes([128 + i])} for i in range(90)]
    test = [row | {"label": -1} for row in rows[60:87]] + rows[87:]
    features = {"size": np.float32, "label": LABEL, "who": F.Text()}
    build(tmp_path, "gaps", features, {"train": rows[:60], "test": test})
    data = load_dataset("tfds:gaps", tmp_path, unit="who")
    assert "(not labelled) are left out" in data.about
    assert (len(data.test), len(set(data.train.units))) == (3, 54)

"""Reads the folders that TensorFlow Datasets prepares, without TensorFlow. For studies only."""

import contextlib
import importlib.util
import json
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import google_crc32c

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.categories import listing
from dpshift.data.readers import files

PREFIX = "tfds:"
_NAME = re.compile(r"(?P<path>\w+(?:/\w[\w.-]*)?)(?::(?P<version>\d+\.\d+\.\d+))?")
_INFO = "dataset_info.json"
_EXTRA = "TensorFlow, which `pip install 'dpshift[tfds-prepare]'` adds"
_AS_TFRECORD = "prepare the dataset with file_format='tfrecord'"


def _offline_tfds() -> Any:
    import tensorflow_datasets as tfds  # slow to import

    # Otherwise an unknown name would be looked up in an online catalogue of other people's code.
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def _parsed(name: str) -> re.Match[str]:
    if match := _NAME.fullmatch(name):
        return match
    raise DpshiftError(f"{name!r} is no TFDS name; write {PREFIX}NAME, NAME/CONFIG or NAME:1.0.0")


def find(name: str, root: Path) -> Path:
    """Returns the folder of a prepared dataset: of the version in its name, or the newest."""
    match = _parsed(name)
    home = root / match["path"]
    found = [p.parent for p in home.glob(f"{match['version'] or '*'}/{_INFO}")]
    if found := [path for path in found if re.fullmatch(r"\d+\.\d+\.\d+", path.name)]:
        return max(found, key=lambda path: [int(part) for part in path.name.split(".")])
    configs = sorted({path.parent.parent.name for path in home.glob(f"*/*/{_INFO}")})
    if len(configs) == 1 and not match["version"]:
        return find(f"{name}/{configs[0]}", root)
    if configs:
        raise DpshiftError(f"{home} holds {listing(configs)}; name one, as in {name}/{configs[0]}")
    if above := next((p for p in (root, *root.parents) if p.name == name.split("/")[0]), None):
        raise DpshiftError(f"{root} is a level too low; set data_dir to {above.parent}")
    raise DpshiftError(
        f"{root} has no prepared {name}; set data_dir to TFDS's folder, or prepare it with "
        f"`dpshift datasets --download {PREFIX}{name}`. Preparing needs {_EXTRA}"
    )


def prepare(name: str, root: Path) -> None:
    """Downloads and converts a dataset of TFDS's catalogue, which checks its own checksums."""
    _parsed(name)
    if not importlib.util.find_spec("tensorflow"):
        raise DpshiftError(f"preparing {name} needs {_EXTRA}; reading prepared data does not")
    tfds = _offline_tfds()
    try:
        builder = tfds.builder(name, data_dir=str(root))  # as TFRecord, which every system reads
        config = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # each builder has its own
        problem = str(error).strip().partition("\n")[0][:300]
        raise DpshiftError(f"TFDS could not prepare {name}: {problem}") from error


def flat(nested: Any, prefix: str = "") -> dict[str, Any]:
    """Flattens nested features or values to a dict, with names such as `attributes/male`."""
    from tensorflow_datasets.core.features import FeaturesDict

    if not (isinstance(nested, Mapping) or type(nested) is FeaturesDict):
        return {prefix.removesuffix("/"): nested}
    return {
        k: v for name, part in nested.items() for k, v in flat(part, f"{prefix}{name}/").items()
    }


class TfdsDataset:
    """A prepared dataset, opened without running any code that its files name.

    Attributes:
      info: TFDS's description of it.
      features: its features, by flat name.
      tfds: the `tensorflow_datasets` module, which is imported only when it is needed.
    """

    def __init__(self, name: str, root: Path) -> None:
        self.folder, self.tfds = find(name, root), _offline_tfds()
        with files.decoding(self.folder):
            self._refuse_foreign_classes()
            self.info = self.tfds.builder_from_directory(str(self.folder)).info
        self.features = flat(self.info.features)

    def _refuse_foreign_classes(self) -> None:
        """Refuses a feature from outside TFDS, which would import whatever module it names."""

        def check(fields: dict[str, Any]) -> dict[str, Any]:
            # The oldest descriptions name a class by `type`. A schema's `type` has no content.
            for key in ("pythonClassName", "python_class_name", *["type"] * ("content" in fields)):
                named = fields.get(key)
                if isinstance(named, str) and not named.startswith("tensorflow_datasets.core."):
                    raise DpshiftError(
                        f"{path} would run the code of {named}; prepare the dataset with TFDS's "
                        "own kinds of feature"
                    )
            for inner in (fields.get("json"), fields.get("content")):
                if isinstance(inner, str):
                    json.loads(inner, object_hook=check)
            return fields

        for path in (self.folder / "features.json", self.folder / _INFO):
            with files.decoding(path):
                limits.CONFIG_BYTES.check_file(path)
                json.loads(path.read_bytes(), object_hook=check)

    def shards(self, split: str) -> list[Path]:
        """Returns the files of one split."""
        paths = [Path(path) for path in self.info.splits[split].filepaths]
        if missing := next((path for path in paths if not path.is_file()), None):
            raise DpshiftError(f"there is no {missing}; prepare the dataset again")
        return paths

    def records(self, split: str) -> Iterator[dict[str, Any]]:
        """Yields a split's records as flat dicts. Images and tensors are not yet decoded."""
        from tensorflow_datasets.core.example_parser import ExampleParserNp

        parser = ExampleParserNp(self.info.features.get_serialized_info())
        for path, wanted in zip(
            self.shards(split), self.info.splits[split].shard_lengths, strict=True
        ):
            count = 0
            with files.decoding(path):
                for raw in _raw_records(path):
                    count += 1
                    yield flat(parser.parse_example(raw))
            if count != wanted:
                raise files.damaged(path, f"it has {count:,} of its {wanted:,} records")


def _raw_records(path: Path) -> Iterator[bytes]:
    if ".array_record" in path.name:
        return _array_records(path)
    if ".tfrecord" in path.name:
        return _tfrecords(path)
    raise DpshiftError(f"{path} is in a format that dpshift does not read; {_AS_TFRECORD}")


def _array_records(path: Path) -> Iterator[bytes]:
    try:
        from array_record.python.array_record_module import ArrayRecordReader
    except ImportError as error:
        raise DpshiftError(
            f"reading {path} needs the array-record package, which TFDS installs on Linux only; "
            f"install it, or {_AS_TFRECORD}"
        ) from error
    with contextlib.closing(ArrayRecordReader(str(path))) as reader:
        count = reader.num_records()
        for start in range(0, count, 64):
            yield from reader.read(start, min(start + 64, count))


def _tfrecords(path: Path) -> Iterator[bytes]:
    """Yields a TFRecord file's records. Each follows its length, and both have a checksum."""
    with path.open("rb") as file:
        while header := file.read(12):
            (length,) = struct.unpack("<Q", _verified(header))
            limits.FILE_BYTES.check(path, length, "has a record of")
            yield _verified(file.read(length + 4))


def _verified(framed: bytes) -> bytes:
    """Checks and removes the last four bytes: the CRC-32C of the rest, rotated and offset."""
    content = framed[:-4]
    crc = google_crc32c.value(content)
    if framed[-4:] != struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32):
        raise ValueError("a record is cut short, or does not match its checksum")
    return content

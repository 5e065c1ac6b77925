"""CIFAR-10, from its binary or Python release, unpacked or not."""

import contextlib
import io
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.benchmarks.download import Download
from dpshift.data.dataset import Dataset, Split
from dpshift.data.readers import files

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_BATCHES = (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch")
_SUBFOLDERS = ("cifar-10-batches-bin", "cifar-10-batches-py")
_ARCHIVES = [f"cifar-10-{kind}.tar{end}" for kind in ("binary", "python") for end in (".gz", "")]
_IMAGE_BYTES = 3 * 32 * 32
_OFFICIAL_BATCH = 10_000
_DOWNLOAD = Download(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "",
    {"cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"},
)


def load(folder: Path | None) -> Dataset:
    """Reads the five training batches and the test batch."""
    batches = {name: _parse(name, raw) for name, raw in _read_batches(folder).items()}
    *train, test = batches.values()
    # The official batches are equal, so a short one was cut at a record's end.
    full = max(map(len, train))
    for name, batch in batches.items():
        if len(batch) < full and (batch is not test or full == _OFFICIAL_BATCH):
            raise files.damaged(name, f"{len(batch)} images where others have {full}")
    x, y = np.concatenate([b.x for b in train]), np.concatenate([b.y for b in train])
    return Dataset("cifar10", Split(x, y), test, CLASSES)


def find(folder: Path | None) -> list[Path]:
    """Returns the six batches' files in order, or their one archive."""
    if folder and (archive := files.first_file([folder, *(folder / name for name in _ARCHIVES)])):
        with contextlib.suppress(DpshiftError):
            return _batch_files(folder)
        return [archive]
    return _batch_files(folder)


def _batch_files(folder: Path | None) -> list[Path]:
    first = files.locate(folder, _SUBFOLDERS, f"{_BATCHES[0]}.bin", _BATCHES[0])
    paths = [first.with_stem(batch) for batch in _BATCHES]
    if missing := next((path for path in paths if not path.is_file()), None):
        raise DpshiftError(
            f"{first.parent} has no CIFAR-10 {missing.stem}; unpack the whole release there"
        )
    return paths


def _read_batches(folder: Path | None) -> dict[str, bytes]:
    """Reads the six batches in order, keyed by where each was found."""
    paths = find(folder)
    return {str(p): _read_batch(p) for p in paths} if paths[1:] else _read_archive(paths[0])


def _read_batch(path: Path) -> bytes:
    limits.FILE_BYTES.check_file(path)
    return path.read_bytes()


def _read_archive(path: Path) -> dict[str, bytes]:
    found = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                limits.FILE_BYTES.check(f"{path}:{member.name}", member.size)
                batch = PurePosixPath(member.name).name.removesuffix(".bin")
                if batch in _BATCHES and member.isfile() and (file := archive.extractfile(member)):
                    found[batch] = (f"{path}:{member.name}", file.read())
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise files.damaged(path, "not a whole tar archive") from error
    if missing := [batch for batch in _BATCHES if batch not in found]:
        raise files.damaged(path, f"it has no {missing[0]}")
    return dict(found[batch] for batch in _BATCHES)


def _parse(name: str, raw: bytes) -> Split:
    if not name.endswith(".bin"):
        labels, planes = _unpickle(name, raw)
    elif raw and len(raw) % (1 + _IMAGE_BYTES) == 0:
        records = np.frombuffer(raw, np.uint8).reshape(-1, 1 + _IMAGE_BYTES)
        labels, planes = records[:, 0], records[:, 1:]
    else:
        raise files.damaged(name, f"{len(raw)} bytes are not whole records of 3073")
    if not np.isin(labels, range(len(CLASSES))).all():
        raise files.damaged(name, "a label is not from 0 to 9")
    return Split(np.ascontiguousarray(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), labels)


class _ArrayUnpickler(pickle.Unpickler):
    """Builds plain containers and NumPy arrays, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        allowed = {
            ("numpy._core.multiarray", "_reconstruct"),
            ("numpy._core.numeric", "_frombuffer"),
            ("numpy", "ndarray"),
            ("numpy", "dtype"),
            ("_codecs", "encode"),
        }
        if (module, name) not in allowed:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)


def _unpickle(name: str, raw: bytes) -> tuple[np.ndarray, np.ndarray]:
    try:
        batch = _ArrayUnpickler(io.BytesIO(raw), encoding="latin1").load()
        fields = {k.decode() if isinstance(k, bytes) else k: v for k, v in batch.items()}
        labels, planes = np.asarray(fields["labels"], int), np.asarray(fields["data"])
    except Exception as error:  # a broken pickle can raise nearly anything
        raise files.damaged(name, f"{type(error).__name__}: {error}") from error
    if planes.dtype != np.uint8 or planes.shape != (labels.size, _IMAGE_BYTES):
        raise files.damaged(name, f"{planes.dtype} images of shape {planes.shape}")
    return labels, planes


BENCHMARKS = {
    "cifar10": Benchmark(
        "32x32 photographs", lambda folder, _: load(folder), find, downloads=(_DOWNLOAD,)
    )
}

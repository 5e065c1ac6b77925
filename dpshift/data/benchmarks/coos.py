"""COOS-7: two-channel images of mouse cells, with four test sets."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data import cache, lazy
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.dataset import Dataset, Split, natural_sets
from dpshift.data.options import DataOptions
from dpshift.data.readers import files

_CLASSES = (
    *("endoplasmic reticulum", "inner mitochondrial membrane", "Golgi", "peroxisomes"),
    *("early endosome", "cytosol", "nuclear envelope"),
)
_SHIFTS = {"test2": "other wells", "test3": "months later", "test4": "other microscope"}
_SUBFOLDERS = ("coos7", "COOS7", "COOS-7")
_ABOUT = "Test1, a random holdout, is the unshifted set. Each image's channels are scaled to 0-255."


def find(folder: Path, part: str = "train") -> Path:
    """Returns the HDF5 file of one part: "train", or "test1" to "test4"."""
    ends = ("training", "train") if part == "train" else (part,)
    patterns = [f"*{end}.{suffix}" for end in ends for suffix in ("hdf5", "h5")]
    return files.locate(folder, _SUBFOLDERS, f"COOS7_v1.1_{ends[0]}.hdf5", *patterns)


def load(folder: Path, options: DataOptions) -> Dataset:
    """Reads the five files. Test1 is the test split, and the other three tests are shifted."""
    paths = {part: find(folder, part) for part in ("train", "test1", *_SHIFTS)}
    splits = {part: _read(path) for part, path in paths.items()}
    return Dataset(
        "coos7",
        splits["train"],
        splits["test1"],
        _CLASSES,
        shifted=natural_sets({f"{part}, {how}": splits[part] for part, how in _SHIFTS.items()}),
        about=_ABOUT,
        source=str(paths["train"].parent),
    )


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    import h5py  # slow to import

    def array(file: h5py.File, name: str) -> h5py.Dataset:
        # Links and virtual arrays would read other files.
        is_here = isinstance(file.get(name, getlink=True), h5py.HardLink)
        found = file[name] if is_here else None
        if not isinstance(found, h5py.Dataset) or found.is_virtual or found.external:
            raise files.damaged(path, f"it has no array {name!r} of its own")
        limits.ROWS.check(f"{path}: {name}", math.prod(found.shape[:1]))
        limits.ROW_VALUES.check(f"{path}: {name}", math.prod(found.shape[1:]), "has rows of")
        return found

    with files.decoding(path), h5py.File(path, "r") as file:
        yield array(file, "data"), array(file, "labels")


def _read(path: Path) -> Split:
    with _opened(path) as (data, labels):
        limits.FILE_BYTES.check(f"{path}: labels", labels.nbytes)
        y, shape, dtype = np.asarray(labels).ravel(), data.shape, data.dtype
    if len(shape) != 4 or shape[:2] != (len(y), 2) or not len(y) or dtype.kind not in "uif":
        raise files.damaged(path, f"{dtype} data of shape {shape}, for {len(y):,} labels")
    if y.dtype.kind not in "uif" or not np.isin(y, range(len(_CLASSES))).all():
        raise DpshiftError(f"{path} has a label that is not from 0 to 6; get COOS-7's own file")

    def decode(notes: dict[str, Any]) -> Iterator[np.ndarray]:
        with _opened(path) as (data, _):
            for block in lazy.blocks(data):
                lazy.check_finite(f"{path}:", block)
                yield _stretched(block.transpose(0, 2, 3, 1).astype(np.float32))

    return Split(cache.cached_rows(path, [path], "coos7", len(y), decode)[0], y.astype(int))


def _stretched(x: np.ndarray) -> np.ndarray:
    """Scales each channel of each image from its own range, so no row depends on another."""
    x -= x.min(axis=(1, 2), keepdims=True)
    peak = x.max(axis=(1, 2), keepdims=True)
    return np.round(255 * x / np.where(peak > 0, peak, 1)).astype(np.uint8)


BENCHMARKS = {
    "coos7": Benchmark(
        "two-channel images of cells",
        load,
        find,
        by_hand="save the five .hdf5 files of 'Cells Out Of Sample' from zenodo.org in coos7/",
    )
}

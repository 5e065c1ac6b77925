"""CIFAR-10 with the released test sets of CIFAR-10-C, from its .npy files or from TFDS."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import from_tfds, lazy
from dpshift.data.benchmarks import cifar10
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.benchmarks.download import Download
from dpshift.data.dataset import Dataset, ShiftedSet, Split
from dpshift.data.options import DataOptions
from dpshift.data.readers import arrays, files

NAMES = (
    *("gaussian_noise", "shot_noise", "impulse_noise", "speckle_noise"),
    *("gaussian_blur", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "spatter", "brightness", "contrast", "saturate"),
    *("elastic_transform", "pixelate", "jpeg_compression"),
)
_SEVERITIES = 5
_TFDS = "cifar10_corrupted"
_TFDS_NAMES = {"glass_blur": "frosted_glass_blur", "elastic_transform": "elastic"}
_DOWNLOAD = Download(
    "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar",
    "",
    {"CIFAR-10-C.tar": "c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7"},
)


def find(folder: Path | None) -> Path:
    """Returns the folder of the .npy files, or else TFDS's folder."""
    try:
        return files.locate(folder, ["CIFAR-10-C"], "labels.npy").parent
    except DpshiftError:
        if folder and (folder / _TFDS).is_dir():
            return folder / _TFDS
        raise


def load(folder: Path | None, options: DataOptions) -> Dataset:
    """Reads CIFAR-10. Each corrupted test set is opened when it is first used."""
    found = find(folder)
    # CIFAR-10 itself lies among the corrupted files, or beside their folder.
    home = found if any(found.glob("cifar-10-[bp]*")) else found.absolute().parent
    if (home / "cifar10").is_dir() and not any(home.glob("cifar-10-[bp]*")):
        clean = from_tfds.load("cifar10", home, options)
    else:
        clean = cifar10.load(home)
    read: Callable[[str, int], Split] = functools.partial(
        _from_tfds if found.name == _TFDS else released_set, found
    )
    shifted = [
        ShiftedSet(name, s, functools.cache(functools.partial(read, name, s)), origin="released")
        for name in NAMES
        for s in range(1, _SEVERITIES + 1)
    ]
    return dataclasses.replace(clean, name="cifar10_c", shifted=shifted, source=str(found))


def released_set(folder: Path, name: str, severity: int) -> Split:
    """Opens one corruption at one severity. Its file holds severities 1 to 5, end to end."""
    checks.integer("severity", severity, at_least=1, at_most=_SEVERITIES)
    path = folder / f"{name}.npy"
    if not path.is_file():
        raise DpshiftError(
            f"there is no {path}; unpack the whole release, or leave {name} out of "
            "shift.corruptions"
        )
    x, y = arrays.open_npy(path), arrays.open_npy(folder / "labels.npy")
    is_labels = y.ndim == 1 and y.dtype.kind in "iu" and np.isin(y, range(10)).all()
    if not is_labels or len(y) % _SEVERITIES or np.ptp(y.reshape(_SEVERITIES, -1), axis=0).any():
        raise files.damaged(folder / "labels.npy", "it is not one list of labels five times over")
    if x.dtype != np.uint8 or x.shape != (len(y), 32, 32, 3):
        raise files.damaged(path, f"{x.dtype} of shape {x.shape}, for {len(y):,} labels")
    rows = np.arange(len(y)).reshape(_SEVERITIES, -1)[severity - 1]
    return Split(lazy.mapped(x).subset(rows), np.array(y[rows]))


def _from_tfds(folder: Path, name: str, severity: int) -> Split:
    config = f"{_TFDS_NAMES.get(name, name)}_{severity}"
    return from_tfds.read_split(f"{_TFDS}/{config}", folder.parent, "test")


BENCHMARKS = {
    "cifar10_c": Benchmark(
        "CIFAR-10 with 95 released corrupted test sets (2.9 GB)",
        load,
        find,
        downloads=(_DOWNLOAD,),
        needs="cifar10",
    )
}

"""Peak memory as data grows tenfold: of a study on an .npz file, and of a release from a source.

Each is a process of its own, which reads the data through and trains one private epoch. The
defaults take about five minutes and 7 GB of temporary disk. It needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags
from numpy.lib import format as npy

import dpshift

_ROWS = flags.DEFINE_integer("rows", 25_000, "of the smaller file; each is a 64x64 RGB image")
_KINDS = flags.DEFINE_list("kinds", ["study", "source"], "which to measure")
_RELEASE = flags.DEFINE_bool("release", False, "be the process that trains on a source of --rows")
_SHAPE, _BLOCK = (64, 64, 3), 500
_SETTINGS = {
    "seeds": 0,
    "methods": "sl",
    "train.epochs": 1,
    "sl.noise_multipliers": 1.5,
    "sl.learning_rate": 0.01,
    "sl.batch_size": 512,
}


def write(path: Path, rows: int) -> None:
    rng, y = np.random.default_rng(0), np.arange(rows) % 2
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("y.npy", "w") as file:
            np.save(file, y)
        with archive.open("x.npy", "w", force_zip64=True) as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": (rows, *_SHAPE)}
            npy.write_array_header_1_0(file, header)
            for start in range(0, rows, _BLOCK):
                labels = y[start : start + _BLOCK]
                images = rng.integers(200, size=(len(labels), *_SHAPE), dtype=np.uint8)
                images[np.arange(len(labels)), :, :, labels] += 20
                file.write(images.tobytes())


class Images:
    """A user's source, with nothing but a length and a row for each index."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        image = np.random.default_rng(row).integers(200, size=_SHAPE, dtype=np.uint8)
        image[:, :, row % 2] += 20
        return image, row % 2


def peak_of(command: list[str], cache: str) -> float:
    """The peak resident memory of a Python process, in GB."""
    process = subprocess.Popen(
        [sys.executable, *command],
        env=os.environ | {"DPSHIFT_CACHE": cache},
        stdout=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the run failed")
    return usage.ru_maxrss * 1024 / 1e9


def measured(kind: str, rows: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        if kind == "source":
            return peak_of([__file__, "--release", f"--rows={rows}"], scratch)
        write(path := Path(scratch) / "images.npz", rows)
        command = ["-m", "dpshift", "label", f"--dataset={path}", f"--out={scratch}/out"]
        return peak_of(command + [f"--config.{k}={v}" for k, v in _SETTINGS.items()], scratch)


def main(_: Sequence[str]) -> None:
    if _RELEASE.value:
        model = dpshift.models.LogisticRegression(2)
        dpshift.release_model(model, Images(_ROWS.value), epsilon=3, epochs=1, batch_size=512)
        return
    for kind in _KINDS.value:
        peaks = []
        for rows in (_ROWS.value, 10 * _ROWS.value):
            peaks.append(measured(kind, rows))
            size = rows * np.prod(_SHAPE) / 1e9
            print(f"{kind}, {rows:9,} rows, {size:.2f} GB: peak memory {peaks[-1]:.2f} GB")
        print(f"ten times the data takes {peaks[1] / peaks[0]:.2f} times the memory")


if __name__ == "__main__":
    app.run(main)

"""Peak memory of a whole study on an .npz file, as the file grows tenfold.

Each study is a process of its own, which builds the cache and trains one private epoch. The
defaults take about two minutes and 7 GB of temporary disk. It needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags
from numpy.lib import format as npy

_ROWS = flags.DEFINE_integer("rows", 25_000, "of the smaller file; each is a 64x64 RGB image")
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


def study(rows: int) -> tuple[float, float, float]:
    """The file's size and the peak resident memory in GB, and the seconds taken."""
    with tempfile.TemporaryDirectory() as scratch:
        write(path := Path(scratch) / "images.npz", rows)
        command = [sys.executable, "-m", "dpshift", "label", f"--dataset={path}"]
        command += [f"--config.{name}={value}" for name, value in _SETTINGS.items()]
        start = time.perf_counter()
        process = subprocess.Popen(
            [*command, f"--out={scratch}/out"],
            env=os.environ | {"DPSHIFT_CACHE": scratch},
            stdout=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit("the study failed")
        return path.stat().st_size / 1e9, usage.ru_maxrss * 1024 / 1e9, time.perf_counter() - start


def main(_: Sequence[str]) -> None:
    peaks = []
    for rows in (_ROWS.value, 10 * _ROWS.value):
        size, peak, seconds = study(rows)
        peaks.append(peak)
        print(f"{rows:9,} rows, {size:.2f} GB: peak memory {peak:.2f} GB, {seconds:.0f} s")
    print(f"ten times the data takes {peaks[1] / peaks[0]:.2f} times the memory")


if __name__ == "__main__":
    app.run(main)

"""The 1,797 handwritten digits that ship with scikit-learn."""

from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.dataset import Dataset, Split


def load(folder: Path | None) -> Dataset:
    """Returns the 8x8 images, of which every fourth is a test image."""
    from sklearn.datasets import load_digits  # slow to import

    if folder is not None:
        raise DpshiftError(f"digits is built in and reads no folder; name the dataset in {folder}")
    digits = load_digits()
    rows = Split(np.round(digits.images * 255 / 16).astype(np.uint8)[..., None], digits.target)
    is_test = np.arange(len(rows)) % 4 == 3
    return Dataset("digits", rows.take(~is_test), rows.take(is_test), tuple("0123456789"))


BENCHMARKS = {"digits": Benchmark("8x8 handwritten digits", lambda folder, _: load(folder))}

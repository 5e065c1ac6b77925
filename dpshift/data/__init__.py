"""Datasets by name."""

import os
from collections.abc import Callable
from pathlib import Path

from dpshift import checks
from dpshift.data import cifar10, digits, idx
from dpshift.data.dataset import Dataset

# Each is called with the user's folder, or None.
DATASETS: dict[str, Callable[[Path | None], Dataset]] = {
    "digits": digits.load,
    "cifar10": cifar10.load,
    "fashion_mnist": idx.load_fashion_mnist,
    "mnist": idx.load_mnist,
}


def load_dataset(name: str, data_dir: str | os.PathLike[str] | None = None) -> Dataset:
    """Reads a dataset from its official files. Nothing is downloaded."""
    loader = DATASETS[checks.one_of("dataset", name, DATASETS)]
    return loader(Path(data_dir).expanduser() if data_dir else None)

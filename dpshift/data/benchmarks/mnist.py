"""MNIST and Fashion-MNIST, from their IDX files."""

import math
import warnings
from pathlib import Path

import numpy as np

from dpshift.data.dataset import Dataset, Split
from dpshift.data.readers import files

_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
_CLASSES = {
    "mnist": tuple("0123456789"),
    "fashion_mnist": (
        *("t-shirt", "trouser", "pullover", "dress", "coat"),
        *("sandal", "shirt", "sneaker", "bag", "ankle boot"),
    ),
}
_SUBFOLDERS = {
    "mnist": ("mnist", "MNIST/raw", "raw"),
    "fashion_mnist": ("fashion_mnist", "fashion-mnist", "FashionMNIST/raw", "raw"),
}
# The two datasets share their file names, so only their content tells them apart.
_FIRST_LABELS = {
    (5, 0, 4, 1, 9, 2, 1, 3, 1, 4): "mnist",
    (9, 0, 0, 3, 0, 2, 7, 2, 5, 5): "fashion_mnist",
}


def read_idx(path: Path, ndim: int) -> np.ndarray:
    """An IDX file of unsigned bytes with `ndim` axes."""
    raw, start = files.read_bytes(path), 4 + 4 * ndim
    if raw[:4] != bytes([0, 0, 8, ndim]) or len(raw) < start:
        raise files.damaged(path, f"no IDX header of {'images' if ndim == 3 else 'labels'}")
    shape = np.frombuffer(raw[4:start], ">u4").tolist()
    if len(raw) - start != math.prod(shape):
        raise files.damaged(path, f"{len(raw) - start} bytes for a shape of {tuple(shape)}")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)


def find(name: str, folder: Path | None, stem: str = "train-images", ndim: int = 3) -> Path:
    if folder is None and name == "fashion_mnist" and _DEBIAN_FASHION_MNIST.is_dir():
        folder = _DEBIAN_FASHION_MNIST
    spellings = [f"{stem}{joint}idx{ndim}-ubyte{end}" for joint in "-." for end in (".gz", "")]
    return files.locate(folder, _SUBFOLDERS[name], *spellings)


def _read_split(name: str, folder: Path | None, prefix: str) -> Split:
    image_path = find(name, folder, f"{prefix}-images", 3)
    label_path = find(name, folder, f"{prefix}-labels", 1)
    images, labels = read_idx(image_path, 3), read_idx(label_path, 1)
    if len(images) != len(labels):
        raise files.damaged(label_path, f"{len(labels)} labels for {len(images)} images")
    if labels.max(initial=0) > 9:
        raise files.damaged(label_path, f"it has the label {labels.max()}")
    return Split(images[..., None], labels)


def load(name: str, folder: Path | None) -> Dataset:
    train, test = _read_split(name, folder, "train"), _read_split(name, folder, "t10k")
    found = _FIRST_LABELS.get(tuple(train.y[:10].tolist()), name)
    if found != name:
        warnings.warn(f"{folder} holds {found}, not {name}; results will say {found}", stacklevel=2)
    return Dataset(found, train, test, _CLASSES[found])

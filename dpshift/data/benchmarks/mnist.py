"""MNIST and Fashion-MNIST, from their IDX files."""

import functools
import math
import warnings
from pathlib import Path

import numpy as np

from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.benchmarks.download import Download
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
    """Reads an IDX file of unsigned bytes with `ndim` axes."""
    raw, start = files.read_bytes(path), 4 + 4 * ndim
    if raw[:4] != bytes([0, 0, 8, ndim]) or len(raw) < start:
        raise files.damaged(path, f"no IDX header of {'images' if ndim == 3 else 'labels'}")
    shape = np.frombuffer(raw[4:start], ">u4").tolist()
    if len(raw) - start != math.prod(shape):
        raise files.damaged(path, f"{len(raw) - start} bytes for a shape of {tuple(shape)}")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)


def find(name: str, folder: Path | None, stem: str = "train-images", ndim: int = 3) -> Path:
    """Returns one of the four files of the dataset `name`; by default its training images."""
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
    """Reads "mnist" or "fashion_mnist", and warns if the files are the other one's."""
    train, test = _read_split(name, folder, "train"), _read_split(name, folder, "t10k")
    found = _FIRST_LABELS.get(tuple(train.y[:10].tolist()), name)
    if found != name:
        warnings.warn(f"{folder} holds {found}, not {name}; results will say {found}", stacklevel=2)
    return Dataset(found, train, test, _CLASSES[found])


def _benchmark(name: str, about: str, home: str, *checksums: str) -> Benchmark:
    """`checksums` are of the training images and labels, and then of the test's."""
    kinds = ("images-idx3", "labels-idx1")
    packed = [f"{split}-{kind}-ubyte.gz" for split in ("train", "t10k") for kind in kinds]
    downloads = tuple(
        Download(f"{home}/{file}", name, {file: checksum})
        for file, checksum in zip(packed, checksums, strict=True)
    )
    return Benchmark(
        about,
        lambda folder, _: load(name, folder),
        functools.partial(find, name),
        downloads=downloads,
    )


BENCHMARKS = {
    "mnist": _benchmark(
        "mnist",
        "28x28 handwritten digits",
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "fashion_mnist": _benchmark(
        "fashion_mnist",
        "28x28 clothes",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ),
}

"""Waterbirds, as group_DRO or WILDS lays it out."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dpshift.checks import DpshiftError
from dpshift.data import assembly, cache, from_tables
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.dataset import Dataset, Split
from dpshift.data.options import DataOptions
from dpshift.data.readers import files, images
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.tables import JoinedTables

_CLASSES, _PLACES = ("landbird", "waterbird"), ("land", "water")
_SUBFOLDERS = ("waterbird_complete95_forest2water2", "waterbirds_v1.0", "waterbirds")
_SIDE = 224


def find(folder: Path) -> Path:
    """Returns the table of metadata, which names each image."""
    return files.locate(folder, _SUBFOLDERS, "metadata.csv")


def load(folder: Path, options: DataOptions) -> Dataset:
    """Reads the official splits. A row's group is 2 * y + place."""
    path, side = find(folder), options.image_size or _SIDE
    joined = JoinedTables.read([path], ["img_filename", "y", "split", "place"], Dialect())
    y, place = (joined.one_of(name, ["0"], ["1"]) for name in ("y", "place"))
    roles = assembly.roles_of(joined.categories("split"))
    if len(set(roles)) < 3:
        raise DpshiftError(f"{path} lacks one of the splits 0, 1 and 2; get it again")
    paths = from_tables.image_paths(joined, "img_filename")

    def decode(notes: dict[str, Any]) -> Iterator[np.ndarray]:
        return images.decoded(paths, functools.partial(_centre, side))

    x, _ = cache.cached_rows(path.parent, paths, ("waterbirds", side), len(paths), decode)
    rows = Split(x, y, 2 * y + place)
    return Dataset(
        "waterbirds",
        rows.take(roles == assembly.TRAIN),
        rows.take(roles == assembly.TEST),
        _CLASSES,
        rows.take(roles == assembly.VALIDATION),
        group_names=tuple(f"{bird} on {ground}" for bird in _CLASSES for ground in _PLACES),
        about=images.size_note(x),
        source=str(path),
    )


def _centre(side: int, image: Image.Image) -> Image.Image:
    """Squeezes and crops as group_DRO does: to 256 square and then 224, or in proportion."""
    whole = round(side * 256 / _SIDE)
    squeezed = images.upright(image).resize((whole, whole), Image.Resampling.BILINEAR)
    margin = (whole - side) // 2
    return squeezed.crop((margin, margin, margin + side, margin + side))


BENCHMARKS = {
    "waterbirds": Benchmark(
        "birds on land and on water",
        load,
        find,
        reads=("image_size",),
        by_hand="unpack https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz",
    )
}

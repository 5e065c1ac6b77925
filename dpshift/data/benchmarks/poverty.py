"""PovertyMap as WILDS lays it out: eight-band satellite images, and five folds of countries."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import cache
from dpshift.data.benchmarks.base import Benchmark
from dpshift.data.dataset import Dataset, Split, natural_sets
from dpshift.data.options import DataOptions
from dpshift.data.readers import files
from dpshift.data.readers.arrays import NpzFile
from dpshift.data.readers.delimited import Dialect
from dpshift.data.readers.tables import JoinedTables

# Each fold's test countries. The next fold's are its validation countries, which stay unused.
FOLDS = {
    "A": ("angola", "cote_d_ivoire", "ethiopia", "mali", "rwanda"),
    "B": ("benin", "burkina_faso", "guinea", "sierra_leone", "tanzania"),
    "C": ("cameroon", "ghana", "malawi", "zimbabwe"),
    "D": ("democratic_republic_of_congo", "mozambique", "nigeria", "togo", "uganda"),
    "E": ("kenya", "lesotho", "senegal", "zambia"),
}
_BANDS, _HELD_OUT, _SHUFFLE_SEED = 8, 1000, 541433
_ABOUT = (
    "The target is a wealth index. Each fold validates and tests on held-out places in its "
    "training countries, and is then tested on its other countries. Scores are means over the "
    "folds."
)


def find(folder: Path) -> Path:
    """Returns the table of metadata, which lies beside the folder of images."""
    return files.locate(folder, ["poverty_v1.1", "povertymap"], "dhs_metadata.csv")


def load(folder: Path, options: DataOptions) -> Dataset:
    """Reads one fold; by default A. Its test countries are the shifted set."""
    path, fold = find(folder), checks.one_of("fold", options.fold.upper() or "A", FOLDS)
    joined = JoinedTables.read(
        [path], ["wealthpooled", "country", "urban"], Dialect(decimal="point")
    )
    y, tested_in = joined.targets("wealthpooled"), joined.one_of("country", *FOLDS.values())
    is_urban = joined.one_of("urban", ["false", "0"], ["true", "1"])
    rows = Split(_images(path, len(y), options.image_size), y, is_urban)
    train, validation, test, abroad = map(rows.take, fold_rows(tested_in, fold))
    return Dataset(
        "povertymap",
        train,
        test,
        (),
        validation,
        group_names=("rural", "urban"),
        shifted=natural_sets({"other countries": abroad}),
        about=_ABOUT,
        fold=f"fold {fold}",
        source=str(path),
    )


def fold_rows(tested_in: np.ndarray, fold: str) -> list[np.ndarray]:
    """Returns the numbers of WILDS's train, id_val, id_test and test rows in one fold.

    Args:
      tested_in: for each row, the number of the fold that tests on its country.
      fold: "A" to "E".
    """
    number = list(FOLDS).index(fold)
    home = np.flatnonzero(~np.isin(tested_in, [number, (number + 1) % len(FOLDS)]))
    np.random.default_rng(_SHUFFLE_SEED + ord(fold)).shuffle(home)
    size = min(_HELD_OUT, len(home) // 10)  # less than the whole dataset holds out less
    validation, test, train = map(np.sort, np.split(home, [size, 2 * size]))
    return [train, validation, test, np.flatnonzero(tested_in == number)]


def _images(metadata: Path, count: int, side: int) -> Any:
    folder = metadata.parent / "images"
    paths = [folder / f"landsat_poverty_img_{row}.npz" for row in range(count + 1)]
    # A row's number is all that ties it to its image.
    if paths.pop().exists():
        raise DpshiftError(f"{metadata} has fewer rows than {folder} has images; get it again")
    if missing := next((path for path in paths if not path.is_file()), None):
        raise DpshiftError(
            f"there is no {missing}; unpack the whole release into {metadata.parent}"
        )

    def decode(notes: dict[str, Any]) -> Iterator[np.ndarray]:
        shape = NpzFile(paths[0]).header("x").shape
        for path in paths:
            bands = NpzFile(path).read("x")
            if bands.shape != shape or bands.ndim != 3 or len(bands) != _BANDS:
                raise files.damaged(path, f"an image of shape {bands.shape}")
            if bands.dtype.kind != "f" or not np.isfinite(bands).all():
                raise files.damaged(path, "its pixels are not all finite floats")
            yield np.stack([_resized(band.astype(np.float32), side) for band in bands], -1)[None]

    return cache.cached_rows(folder, paths, ("poverty", side), count, decode)[0]


def _resized(band: np.ndarray, side: int) -> np.ndarray:
    if not side:
        return band
    return np.asarray(Image.fromarray(band).resize((side, side), Image.Resampling.BOX))


BENCHMARKS = {
    "povertymap": Benchmark(
        "wealth from eight-band satellite images (13 GB)",
        load,
        find,
        reads=("image_size", "fold"),
        folds=tuple(FOLDS),
        by_hand="with the wilds package, get_dataset('poverty', download=True, root_dir=DIR)",
    )
}

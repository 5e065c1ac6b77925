"""Datasets for studies, and the file readers that every command shares.

`readers` turns files into cells and arrays. The `from_*` modules make a `Dataset` of a user's
files, and `benchmarks` holds the datasets that have names. Both learn classes, sizes and encodings
from the rows, so a release uses only the readers.
"""

import dataclasses
import difflib
import functools
import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dpshift.checks import DpshiftError
from dpshift.data import from_arrays, from_images, from_tables, from_tfds
from dpshift.data.benchmarks import DATASETS
from dpshift.data.dataset import Dataset
from dpshift.data.options import ALWAYS, COLUMN_ROLES, DIVISION, LAYOUT, TABLE, DataOptions
from dpshift.data.readers import tables
from dpshift.data.readers.tfds import PREFIX

PathName = str | os.PathLike[str]
_OWN_TABLE = (*TABLE, "images", "image_size")
_FOLDER = (*DIVISION, "image_size")
_NOT_TABLES = (".npy", ".npz", ".pkl", ".pt", ".h5", ".hdf5")


def usual_folder(name: str = "") -> Path:
    """Returns where the dataset `name` is looked for, and downloaded to, if no folder is named."""
    if name.startswith(PREFIX):
        return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    return Path(os.environ.get("DPSHIFT_DATA") or "~/dpshift_data").expanduser()


def default_options(name: str) -> DataOptions:
    """Returns a benchmark's presets, or the plain defaults for any other name."""
    return DataOptions(**DATASETS[name].presets) if name in DATASETS else DataOptions()


def load_dataset(name: Any, data_dir: PathName | None = None, **options: Any) -> Dataset:
    """Reads a dataset for a study, and divides it into training, validation and test rows.

    Nothing is downloaded. This is not private: classes, image sizes and a table's encoding are
    learnt from the rows, and no epsilon covers that. To release a model from sensitive files, use
    `dpshift fit` or `dpshift train`.

    Args:
      name: a name that `dpshift datasets` lists, `tfds:NAME`, a pandas DataFrame, or the path of a
        CSV, Parquet or .npz file or of a folder of images. A pattern such as `*.csv` joins several
        tables.
      data_dir: the folder that holds it. By default a named dataset is looked for in
        `$DPSHIFT_DATA` or `~/dpshift_data`, and a path starts from the working folder.
      **options: the `data.` settings of a study, such as `label="income"`. docs/own-data.md lists
        them.

    Returns:
      A `Dataset`. Inputs from image files, .npz files and TFDS stream from a cache on disk.

    Raises:
      DpshiftError: if a file is missing or damaged, or an option does not apply to the dataset.

    Example:
      >>> import dpshift
      >>> digits = dpshift.load_dataset("digits")
      >>> digits.train.x.shape, len(digits.test)
      ((1348, 8, 8, 1), 449)

      >>> import pandas as pd
      >>> visits = pd.DataFrame({"age": range(70, 20, -1), "sick": ["no", "yes"] * 25})
      >>> data = dpshift.load_dataset(visits, label="sick")
      >>> data.class_names, len(data.train), len(data.validation), len(data.test)
      (('no', 'yes'), 36, 4, 10)
    """
    table, name = (name, "DataFrame") if hasattr(name, "dtypes") else (None, os.fspath(name))
    folder = Path(data_dir).expanduser() if data_dir else None
    known = [field.name for field in dataclasses.fields(DataOptions)]
    if unknown := sorted(set(options) - set(known)):
        raise DpshiftError(f"there is no option {unknown[0]}; choose from {', '.join(known)}")
    defaults = default_options(name)
    chosen = dataclasses.replace(defaults, **options)
    if table is None:
        load, reads = _reader(name, folder, chosen)
    else:
        from_tables.require_label(name, chosen)
        load = functools.partial(from_tables.from_joined, name, tables.from_pandas(table), chosen)
        reads = _OWN_TABLE
    for option in known:
        if option not in (*ALWAYS, *reads) and getattr(chosen, option) != getattr(defaults, option):
            fix = "name a table in it, or leave that out" if reads == _FOLDER else "leave it out"
            raise DpshiftError(f"{name} does not use data.{option}; {fix}")
    return load()


def _reader(
    name: str, folder: Path | None, options: DataOptions
) -> tuple[Callable[[], Dataset], tuple[str, ...]]:
    """Returns a function that loads the dataset, and the options that it uses."""
    if benchmark := DATASETS.get(name):
        if folder is None and not benchmark.is_in(None) and benchmark.is_in(usual_folder()):
            folder = usual_folder()
        return lambda: benchmark.load(folder, options), benchmark.reads
    reads: tuple[str, ...]
    if name.startswith(PREFIX):
        root, reads = folder or usual_folder(name), (*TABLE, "image_size")
        return lambda: from_tfds.load(name.removeprefix(PREFIX), root, options), reads
    paths = _paths(name, folder)
    others = [
        p
        for p in paths
        if p.suffix.lower() in _NOT_TABLES or (p.is_dir() and not tables.is_parquet(p))
    ]
    if len(paths) == 1 and others and others[0].is_dir():
        return lambda: from_images.load(paths[0], options), _FOLDER
    if len(paths) == 1 and paths[0].suffix.lower() == ".npz":
        return lambda: from_arrays.load(paths[0], options), (*DIVISION, *COLUMN_ROLES)
    if others:
        raise DpshiftError(
            f"{others[0]} is not a table; name CSV or Parquet files, one .npz file with x and y, "
            "or one folder of images"
        )
    tests = _paths(options.test_file, folder, "data.test_file") if options.test_file else []
    paths = [path for path in paths if not any(map(path.samefile, tests))]
    if not paths:
        raise DpshiftError(f"{name} is also data.test_file; name another file, or leave it out")
    reads = (*_OWN_TABLE, *LAYOUT, "test_file")
    return lambda: from_tables.load(Path(name).name, paths, options, tests), reads


def _paths(name: str, folder: Path | None, setting: str = "dataset") -> list[Path]:
    """Returns the files that a path or pattern names. `setting` is what an error calls it."""
    path = (folder or Path()) / Path(name).expanduser()
    if name and path.exists():
        return [path]
    if found := sorted(glob.glob(str(Path(name).expanduser()), root_dir=folder)):
        return [(folder or Path()) / match for match in found]
    if setting != "dataset" or path.suffix or os.sep in name:
        raise DpshiftError(f"there is no file or folder {path}; correct the {setting}")
    near = difflib.get_close_matches(name, DATASETS, n=1)
    hint = f"did you mean {near[0]}?" if near else f"choose from {', '.join(DATASETS)}"
    raise DpshiftError(f"unknown dataset {name!r}, and no file or folder has that name; {hint}")

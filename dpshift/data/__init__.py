"""A dataset by its name, its TFDS name or its path."""

import dataclasses
import difflib
import glob
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dpshift.checks import DpshiftError
from dpshift.data import folders, npz, tables, tfds
from dpshift.data.catalogue import DATASETS
from dpshift.data.dataset import Dataset
from dpshift.data.options import ALWAYS, COLUMN_ROLES, DIVISION, INPUT_COLUMNS, LAYOUT, Options
from dpshift.data.tfds_records import PREFIX

PathName = str | os.PathLike[str]


def usual_folder(name: str = "") -> Path:
    """Where datasets are looked for, and downloaded to, when no folder is named."""
    if name.startswith(PREFIX):
        return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    return Path(os.environ.get("DPSHIFT_DATA") or "~/dpshift_data").expanduser()


def default_options(name: str) -> Options:
    return Options(**DATASETS[name].presets) if name in DATASETS else Options()


def load_dataset(name: PathName, data_dir: PathName | None = None, **options: Any) -> Dataset:
    """Reads a dataset. Nothing is downloaded.

    Args:
      name: one that `dpshift datasets` lists, `tfds:NAME`, or the path of a CSV, Parquet or .npz
        file or of a folder of images. A pattern such as `*.csv` joins several tables.
      data_dir: the folder that holds it.
      **options: the `data.` settings of a study, such as `label="income"`.
    """
    name, folder = os.fspath(name), Path(data_dir).expanduser() if data_dir else None
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted(set(options) - set(known)):
        raise DpshiftError(f"there is no option {unknown[0]}; choose from {', '.join(known)}")
    defaults = default_options(name)
    chosen = dataclasses.replace(defaults, **options)
    load, reads = _reader(name, folder, chosen)
    for option in known:
        if option not in (*ALWAYS, *reads) and getattr(chosen, option) != getattr(defaults, option):
            raise DpshiftError(f"{name} does not use data.{option}; leave it out")
    return load()


def _reader(
    name: str, folder: Path | None, options: Options
) -> tuple[Callable[[], Dataset], tuple[str, ...]]:
    """What loads the dataset, and the options that it heeds."""
    if source := DATASETS.get(name):
        if folder is None and not source.is_in(None) and source.is_in(usual_folder()):
            folder = usual_folder()
        return lambda: source.load(folder, options), source.reads
    reads: tuple[str, ...]
    columns = (*DIVISION, *COLUMN_ROLES)
    if name.startswith(PREFIX):
        root, reads = folder or usual_folder(name), (*columns, *INPUT_COLUMNS, "image_size")
        return lambda: tfds.load(name.removeprefix(PREFIX), root, options), reads
    paths = _paths(name, folder)
    if len(paths) == 1 and paths[0].is_dir():
        return lambda: folders.load(paths[0], options), (*DIVISION, "image_size")
    if len(paths) == 1 and paths[0].suffix.lower() == ".npz":
        return lambda: npz.load(paths[0], options), columns
    if other := next(
        (
            p
            for p in paths
            if p.is_dir() or p.suffix.lower() in (".npy", ".npz", ".pkl", ".pt", ".h5", ".hdf5")
        ),
        None,
    ):
        raise DpshiftError(
            f"{other} is not a table; name CSV or Parquet files, one .npz file with x and y, or "
            "one folder of images"
        )
    test = _paths(options.test_file, folder, "data.test_file")[0] if options.test_file else None
    paths = [path for path in paths if not (test and path.samefile(test))]
    if not paths:
        raise DpshiftError(f"{name} is also data.test_file; name another file, or leave it out")
    reads = (*columns, *INPUT_COLUMNS, *LAYOUT, "test_file", "images", "image_size")
    return lambda: tables.load(Path(name).name, paths, options, test), reads


def _paths(name: str, folder: Path | None, setting: str = "dataset") -> list[Path]:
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

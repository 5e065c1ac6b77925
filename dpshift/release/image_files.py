"""Rows from image files. Their size and colours are given, and never read from the images."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import folders, images
from dpshift.data.images import Layout
from dpshift.data.lazy import Inputs
from dpshift.release.stored_rows import gathered
from dpshift.tabular.labels import Place


def are_at(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in images.SUFFIXES


def listed(path: Path) -> list[Path]:
    """One image, or all below a folder, in order of their paths."""
    return sorted(folders.image_files(path)) if path.is_dir() else [path]


def pixels(paths: Sequence[Path], layout: Layout) -> Inputs:
    return gathered(images.decoded(paths, functools.partial(images.fitted, layout)), len(paths))


def check_levels(root: Path, paths: Sequence[Path], *, has_persons: bool) -> None:
    """A folder within a class may be a person, who would not be protected as one."""
    wanted = "CLASS/PERSON/IMAGE" if has_persons else "CLASS/IMAGE"
    other = (
        "leave --unit out for CLASS/IMAGE" if has_persons else "add --unit for CLASS/PERSON/IMAGE"
    )
    for path in paths:
        if len(path.relative_to(root).parts) != len(wanted.split("/")):
            raise DpshiftError(
                f"{path} is not at {wanted} within {root}; name the folder of the classes, or "
                f"{other}"
            )


def cells(root: Path, paths: Sequence[Path], level: int) -> tuple[np.ndarray, Place]:
    """The name of each image's folder at that level below `root`."""
    places = [path.relative_to(root).parts for path in paths]
    names = np.array([place[min(level, len(place) - 1)] for place in places], object)
    return names, lambda row: str(paths[row])

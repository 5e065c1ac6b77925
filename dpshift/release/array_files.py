"""Rows from an .npz file with the arrays `x` and `y`, and perhaps `unit`."""

import zipfile
from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import arrays, lazy
from dpshift.data.lazy import Inputs
from dpshift.release.stored_rows import gathered
from dpshift.tabular.labels import Place

INPUTS, LABELS, UNITS = "x", "y", "unit"


def are_at(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def opened(path: Path) -> arrays.Archive:
    if not path.is_file():
        raise DpshiftError(f"there is no file {path}; check its name")
    if not are_at(path) and not zipfile.is_zipfile(path):
        raise DpshiftError(f"the model takes arrays, not {path}; save them as x in an .npz file")
    return arrays.Archive(path)


def inputs(path: Path, wanted: np.dtype | None = None) -> Inputs:
    """Pixels or float32, unless whole numbers are `wanted`, as by a model of tokens."""
    archive = opened(path)
    shape, _, dtype = archive.header(INPUTS)
    if len(shape) < 2 or 0 in shape or dtype.kind not in "fiub":
        raise DpshiftError(f"{path}: x is {dtype} {shape}; save numbers shaped (rows, ...)")
    if dtype == np.uint8 and len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4:
        raise DpshiftError(f"{path}: x has its channels first; save x.transpose(0, 2, 3, 1)")

    def converted(block: np.ndarray) -> np.ndarray:
        if wanted is not None and wanted.kind == "i" and dtype.kind == "i":
            return block.astype(wanted)
        lazy.check_finite(f"{path}:", block := arrays.as_inputs(block))
        return block

    return gathered(map(converted, archive.blocks(INPUTS)), shape[0])


def cells(path: Path, name: str, count: int) -> tuple[np.ndarray, Place]:
    """An array of labels or ids, as text."""
    values = opened(path).read(name)
    if values.shape not in ((count,), (count, 1)):
        raise DpshiftError(
            f"{path}: {name} has shape {values.shape}; save one value for each of {count:,} rows"
        )
    return arrays.as_text(values.ravel()), lambda row: f"{path}: row {row} of {name}"

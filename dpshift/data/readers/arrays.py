"""Reads .npy and .npz files in blocks, within the limits on size, and never unpickles."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.cache import temporary_rows
from dpshift.data.lazy import Inputs
from dpshift.data.readers import files

_LONGEST_HEADER = 10_000  # NumPy's own limit, which it applies only after reading


INPUTS, LABELS, UNITS = "x", "y", "unit"


class ArrayHeader(NamedTuple):
    """What a .npy file says of its array before the data."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


class NpzFile:
    """An .npz file, whose arrays are read one at a time.

    Attributes:
      names: the names of its arrays.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with files.decoding(path), zipfile.ZipFile(path) as archive:
            self.names = [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[tuple[IO[bytes], ArrayHeader]]:
        if name not in self.names:
            raise DpshiftError(
                f"{self.path} has no array {name!r} (it has: {', '.join(self.names)}); correct the "
                "name or add the array"
            )
        with (
            files.decoding(self.path),
            zipfile.ZipFile(self.path) as archive,
            archive.open(f"{name}.npy") as file,
        ):
            yield file, _header(file, f"{self.path}: {name}")

    def header(self, name: str) -> ArrayHeader:
        """Reads an array's shape and type, without its data."""
        with self._opened(name) as (_, header):
            return header

    def input_header(self, name: str) -> ArrayHeader:
        """Returns an array's header, after checking that a model could take its rows."""
        shape, _, dtype = header = self.header(name)
        if len(shape) < 2 or 0 in shape or dtype.kind not in "fiub":
            raise DpshiftError(
                f"{self.path}: {name} is {dtype} of shape {shape}; save numbers shaped (rows, ...)"
            )
        if dtype == np.uint8 and len(shape) == 4 and shape[1] in (1, 3) and shape[3] > 4:
            raise DpshiftError(
                f"{self.path}: {name} has shape {shape}, with channels first; save "
                f"{name}.transpose(0, 2, 3, 1)"
            )
        return header

    def column(self, name: str, count: int) -> np.ndarray:
        """Reads an array with one value, such as a label or an id, for each of `count` rows."""
        values = self.read(name)
        if values.shape not in ((count,), (count, 1)):
            raise DpshiftError(
                f"{self.path}: {name} has shape {values.shape}; save one value for each of the "
                f"{count:,} rows, with .argmax(1) if it is one-hot"
            )
        if values.dtype.kind == "V":
            raise DpshiftError(f"{self.path}: {name} holds records; save one of their fields")
        return values.ravel()

    def read(self, name: str) -> np.ndarray:
        """Reads a whole array."""
        with self._opened(name) as (file, (shape, is_fortran, dtype)):
            size = math.prod(shape) * dtype.itemsize
            limits.FILE_BYTES.check(f"{self.path}: {name}", size)
            raw = file.read(size)
            _check_end(file)
            return np.frombuffer(raw, dtype).reshape(shape, order="F" if is_fortran else "C")

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        """Yields an array's rows, a few megabytes at a time."""
        with self._opened(name) as (file, (shape, is_fortran, dtype)):
            if is_fortran:  # its rows are spread over the whole file
                yield from lazy.blocks(self.read(name))
                return
            step, row_bytes = (
                lazy.block_rows(shape[1:], dtype),
                math.prod(shape[1:]) * dtype.itemsize,
            )
            for start in range(0, shape[0], step):
                rows = min(step, shape[0] - start)
                yield np.frombuffer(file.read(rows * row_bytes), dtype).reshape(rows, *shape[1:])
            _check_end(file)


def open_npy(path: Path) -> np.ndarray:
    """Maps a .npy file into memory, read-only."""
    with files.decoding(path), path.open("rb") as file:
        shape, is_fortran, dtype = _header(file, path)
        found, wanted = path.stat().st_size - file.tell(), math.prod(shape) * dtype.itemsize
        if found < wanted:
            raise files.damaged(path, f"it has {found:,} of its {wanted:,} bytes")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")


def is_npz(path: Path) -> bool:
    """Returns whether the path is named as an .npz file."""
    return path.suffix.lower() == ".npz"


def open_npz(path: Path) -> NpzFile:
    """Opens the .npz file that a user gave to `dpshift train` or to a model of arrays."""
    if not path.is_file():
        raise DpshiftError(f"there is no file {path}; check its name")
    if not is_npz(path) and not zipfile.is_zipfile(path):
        raise DpshiftError(f"the model takes arrays, not {path}; save them as x in an .npz file")
    return NpzFile(path)


def read_inputs(path: Path, wanted: np.dtype | None = None) -> Inputs:
    """Reads the array `x` for a release or a prediction.

    The rows are private, so unlike a study's they are not kept in the cache.

    Args:
      path: an .npz file.
      wanted: the type that the model takes. If it and `x` are both signed integers, as tokens are,
        the rows get that type. Otherwise `as_inputs` converts them.
    """
    archive = open_npz(path)
    shape, _, dtype = archive.input_header(INPUTS)

    def converted(block: np.ndarray) -> np.ndarray:
        if wanted is not None and wanted.kind == "i" and dtype.kind == "i":
            return block.astype(wanted)
        lazy.check_finite(f"{path}:", block := as_inputs(block))
        return block

    return temporary_rows(map(converted, archive.blocks(INPUTS)), shape[0])


def as_inputs(block: np.ndarray) -> np.ndarray:
    """Converts rows for a model: uint8 stays pixels, with a channel axis; the rest is float32."""
    if block.dtype != np.uint8:
        with np.errstate(over="ignore"):  # the cache refuses what became infinite
            return block.astype(np.float32)
    return block[..., None] if block.ndim == 3 else block


def as_text(values: np.ndarray) -> np.ndarray:
    """Converts labels or ids of any type to an array of strings."""
    if values.dtype.kind == "S":  # as HDF5 gives; escapes keep different bytes apart
        values = np.char.decode(values, "utf-8", "backslashreplace")
    return values.astype(str).astype(object)


def _header(file: IO[bytes], source: object) -> ArrayHeader:
    is_first = npy.read_magic(file) == (1, 0)
    length = file.read(2 if is_first else 4)
    text = io.BytesIO(length + file.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER)))
    header = ArrayHeader(
        *(npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(text)
    )
    if min(header.shape, default=0) < 0:
        raise ValueError(f"an array of shape {header.shape}")
    if header.dtype.hasobject:
        raise DpshiftError(
            f"{source} holds Python objects, which could run code when read; save it as numbers, "
            "or as text with .astype(str)"
        )
    limits.ROWS.check(source, math.prod(header.shape[:1]))
    limits.ROW_VALUES.check(source, math.prod(header.shape[1:]), "has rows of")
    return header


def _check_end(file: IO[bytes]) -> None:
    """Reads to the end of a zip's member, which also checks its CRC."""
    if file.read(1):
        raise ValueError("an array goes on past its shape")

"""NumPy files, read in blocks and without pickles."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from dpshift.checks import DpshiftError
from dpshift.data import files, lazy


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype


def _header(file: IO[bytes], source: object) -> Header:
    is_first = npy.read_magic(file) == (1, 0)
    header = Header(*(npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file))
    if header.dtype.hasobject:
        raise DpshiftError(
            f"{source} holds Python objects, which could run code when read; save it as numbers, "
            "or as text with .astype(str)"
        )
    return header


def open_npy(path: Path) -> np.ndarray:
    """Memory-mapped."""
    with files.decoding(path), path.open("rb") as file:
        shape, is_fortran, dtype = _header(file, path)
        found, wanted = path.stat().st_size - file.tell(), math.prod(shape) * dtype.itemsize
        if found < wanted:
            raise files.damaged(path, f"it has {found:,} of its {wanted:,} bytes")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if is_fortran else "C")


class Archive:
    """The arrays of an .npz file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with files.decoding(path), zipfile.ZipFile(path) as archive:
            self.names = [n.removesuffix(".npy") for n in archive.namelist() if n.endswith(".npy")]

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[tuple[IO[bytes], Header]]:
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

    def header(self, name: str) -> Header:
        with self._opened(name) as (_, header):
            return header

    def read(self, name: str) -> np.ndarray:
        with self._opened(name) as (file, (shape, is_fortran, dtype)):
            return np.frombuffer(file.read(), dtype).reshape(
                shape, order="F" if is_fortran else "C"
            )

    def blocks(self, name: str) -> Iterator[np.ndarray]:
        with self._opened(name) as (file, (shape, is_fortran, dtype)):
            if is_fortran:  # its rows are spread over the whole file
                yield from lazy.blocks(self.read(name))
                return
            size = lazy.block_rows(shape[1:], dtype) * math.prod(shape[1:]) * dtype.itemsize
            while raw := file.read(size):
                yield np.frombuffer(raw, dtype).reshape(-1, *shape[1:])


def as_inputs(block: np.ndarray) -> np.ndarray:
    """uint8 stays pixels, and anything else becomes float32."""
    if block.dtype != np.uint8:
        with np.errstate(over="ignore"):  # the cache refuses what became infinite
            return block.astype(np.float32)
    return block[..., None] if block.ndim == 3 else block

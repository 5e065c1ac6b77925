"""Blocks of rows that are slow to make, kept for as long as a study runs."""

import contextlib
import io
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import IO

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import cache

_MAX_BYTES = 16 * 2**30


class Spill:
    """A nameless file in the cache folder, so it takes no memory and leaves nothing behind.

    It fills at most a quarter of the free space. Whatever it cannot keep is made again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._places: dict[Hashable, int] = {}
        self._file: IO[bytes] | None = None
        self._room = 0

    def get(self, name: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        with self._lock:
            if self._file and name in self._places:
                self._file.seek(self._places[name])
                return np.load(self._file)
        block = make()
        with self._lock, contextlib.suppress(OSError, DpshiftError):
            file = self._file or self._open()
            place = file.seek(0, io.SEEK_END)
            if name not in self._places and place + block.nbytes <= self._room:
                np.save(file, block)
                self._places[name] = place
        return block

    def _open(self) -> IO[bytes]:
        folder = cache.folder("spill")
        self._room = min(shutil.disk_usage(folder).free // 4, _MAX_BYTES)
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file

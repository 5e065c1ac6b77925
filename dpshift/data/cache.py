"""Decoded inputs on disk, so that they need not fit in memory.

There are three kinds, by how long they last:

- `cached_rows` keeps a study's decoded files between runs.
- `TemporaryCache` keeps blocks that are slow to make, for as long as one study runs.
- `temporary_rows` holds a release's rows. They are private, so it leaves no copy behind.
"""

import contextlib
import hashlib
import io
import itertools
import json
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.lazy import Inputs, LazyRows
from dpshift.data.progress import ProgressLog
from dpshift.storage.files import write_text

FORMAT_VERSION = 1
_MOST_TEMPORARY_BYTES = 16 * 2**30
_RESIDENT_BYTES = 2**30  # more than this, and `temporary_rows` uses a file
_FIX = "free some space, or set DPSHIFT_CACHE to another folder"

# Yields the rows in blocks. It may note things in the dict, which is stored beside them.
Decode = Callable[[dict[str, Any]], Iterable[np.ndarray]]


def subfolder(kind: str) -> Path:
    """Makes and returns a folder of the cache. Only its owner can open it, as it holds data."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dpshift"
    root = Path(os.environ.get("DPSHIFT_CACHE") or usual).expanduser()
    path = root / f"{kind}-v{FORMAT_VERSION}"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error
    return path


def cached_rows(
    source: object, files: Iterable[Path], settings: object, count: int, decode: Decode
) -> tuple[LazyRows, dict[str, Any]]:
    """Decodes files into the cache, unless they are there already, and opens the result.

    Args:
      source: what messages call the files.
      files: those that `decode` reads. A change to one makes a new entry.
      settings: whatever else decides the result, with a stable `repr`.
      count: how many rows `decode` yields.
      decode: yields the rows in blocks.

    Returns:
      The rows, and the notes that `decode` wrote.
    """
    key = hashlib.sha256(repr((settings, count)).encode())
    for path in files:
        found = path.stat()
        stamp = (os.path.abspath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        key.update(repr(stamp).encode())
    path = subfolder("rows") / f"{key.hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged
        return _opened(path)
    _write(path, source, count, decode)
    return _opened(path)


def _opened(path: Path) -> tuple[LazyRows, dict[str, Any]]:
    entry = json.loads(path.with_suffix(".json").read_bytes())
    array = np.memmap(path, entry["dtype"], "r", shape=tuple(entry["shape"]))
    return lazy.mapped(array, entry["digest"]), entry["notes"]


def _write(path: Path, source: object, count: int, decode: Decode) -> None:
    """Writes the rows and then their description, so that an interrupted entry does not open."""
    notes: dict[str, Any] = {}
    digest, done, progress = hashlib.sha256(), 0, ProgressLog(f"caching {source}", count)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="draft-") as drafts:
        draft = Path(drafts) / path.name
        with draft.open("wb", buffering=0) as file:
            for block in decode(notes):
                lazy.check_finite(f"{source}:", block)
                if not done:
                    _check_room(
                        path.parent, source, count * math.prod(block.shape[1:]) * block.itemsize
                    )
                raw = np.ascontiguousarray(block).reshape(-1).view(np.uint8)
                digest.update(raw.data)
                try:
                    raw.tofile(file)
                except OSError as error:
                    raise _unwritable(path.parent, error) from error
                done += len(block)
                progress.show(done)
        if done != count or not done:
            raise DpshiftError(f"{source} holds {done:,} of its {count:,} rows; get it again")
        draft.replace(path)
    entry = {
        "format_version": FORMAT_VERSION,
        "source": str(source),
        "shape": (count, *block.shape[1:]),
        "dtype": block.dtype.str,
        "digest": digest.hexdigest(),
        "notes": notes,
    }
    write_text(path.with_suffix(".json"), json.dumps(entry))


def _check_room(path: Path, source: object, size: int) -> None:
    if size > (free := shutil.disk_usage(path).free):
        raise DpshiftError(
            f"caching {source} takes {size / 1e9:.1f} GB, but {path} has {free / 1e9:.1f} GB free; "
            f"{_FIX}"
        )


def _unwritable(path: Path, error: OSError) -> DpshiftError:
    return DpshiftError(f"cannot write to the cache in {path} ({error.strerror}); {_FIX}")


class TemporaryCache:
    """Keeps arrays in a file without a name, which takes no memory and leaves nothing behind.

    It fills at most a quarter of the free space. Whatever it cannot keep is made again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._places: dict[Hashable, int] = {}
        self._file: IO[bytes] | None = None
        self._room = 0

    def get(self, name: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns the array that is kept under `name`, or else makes it and tries to keep it."""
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
        folder = subfolder("temporary")
        self._room = min(shutil.disk_usage(folder).free // 4, _MOST_TEMPORARY_BYTES)
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file


def temporary_rows(blocks: Iterator[np.ndarray], count: int) -> Inputs:
    """Joins `blocks` of `count` rows in all: in memory, or if large, in a file without a name."""
    first = next(blocks)
    shape, blocks = (count, *first.shape[1:]), itertools.chain([first], blocks)
    if math.prod(shape) * first.itemsize <= _RESIDENT_BYTES:
        return np.concatenate(list(blocks))
    with tempfile.TemporaryFile(dir=subfolder("temporary")) as file:
        for block in blocks:
            file.write(np.ascontiguousarray(block).data)
        file.flush()
        return lazy.mapped(np.memmap(file, first.dtype, "r", shape=shape))

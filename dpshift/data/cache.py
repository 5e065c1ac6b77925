"""Decoded inputs on disk, from which they stream. A change to a source file makes a new entry."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.lazy import LazyRows
from dpshift.data.status import Status
from dpshift.storage.files import write_text

FORMAT_VERSION = 1
_FIX = "free some space, or set DPSHIFT_CACHE to another folder"

# Yields the rows in blocks. It may note things in the dict, which is stored beside them.
Decode = Callable[[dict[str, Any]], Iterable[np.ndarray]]


def folder(kind: str) -> Path:
    """Open to its owner alone, since it holds copies of the data."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dpshift"
    root = Path(os.environ.get("DPSHIFT_CACHE") or usual).expanduser()
    path = root / f"{kind}-v{FORMAT_VERSION}"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(path, error) from error
    return path


def _unwritable(path: Path, error: OSError) -> DpshiftError:
    return DpshiftError(f"cannot write to the cache in {path} ({error.strerror}); {_FIX}")


def cached_rows(
    source: object, files: Iterable[Path], settings: object, count: int, decode: Decode
) -> tuple[LazyRows, dict[str, Any]]:
    """The `count` rows that `decode` makes of `files` under `settings`, and its notes."""
    key = hashlib.sha256(repr((settings, count)).encode())
    for path in files:
        found = path.stat()
        stamp = (os.path.abspath(path), found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        key.update(repr(stamp).encode())
    path = folder("rows") / f"{key.hexdigest()[:32]}.bin"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # absent or damaged
        return _opened(path)
    _write(path, source, count, decode)
    return _opened(path)


def _opened(path: Path) -> tuple[LazyRows, dict[str, Any]]:
    entry = json.loads(path.with_suffix(".json").read_bytes())
    array = np.memmap(path, entry["dtype"], "r", shape=tuple(entry["shape"]))
    return lazy.mapped(array, entry["digest"]), entry["notes"]


def _write(path: Path, source: object, count: int, decode: Decode) -> None:
    notes: dict[str, Any] = {}
    digest, done, status = hashlib.sha256(), 0, Status(f"caching {source}", count)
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
                status.show(done)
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

"""Features on disk, by the hash of each image, so that no image is put through a model twice.

SQLite's locks are unsafe on a network disk. So each batch gets a file of its own, which is
written whole and never changed, and nothing is locked.
"""

import collections
import contextlib
import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.storage import files


def _opened(path: Path, option: str) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{option}", uri=True))


def _rows(path: Path, query: str, *values: bytes) -> list[tuple[bytes, ...]]:
    """None from a file that is damaged or gone, whose features are simply computed again."""
    with contextlib.suppress(sqlite3.Error), _opened(path, "mode=ro&immutable=1") as file:
        return file.execute(query, values).fetchall()
    return []


class Store:
    """The features of one model at one size: the files in `folder` that begin with `name`."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._seen: set[Path] = set()
        self._homes: dict[bytes, Path] = {}

    def remembered(
        self, images: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """`compute` gets only the images that no file holds yet."""
        kind = f"{images.shape[1:]} {images.dtype}".encode()
        keys = [hashlib.sha256(kind + image.tobytes()).digest()[:16] for image in images]
        known = self._read(keys)
        if new := {key: row for row, key in enumerate(keys) if key not in known}:
            values = compute(images[list(new.values())]).astype("<f4")
            found = {key: value.tobytes() for key, value in zip(new, values, strict=True)}
            self._write(found)
            known |= found
        return np.stack([np.frombuffer(known[key], "<f4") for key in keys])

    def _read(self, keys: list[bytes]) -> dict[bytes, bytes]:
        if not all(key in self._homes for key in keys):  # another worker may have added them
            for path in set(self._folder.glob(f"{self._name}.*sqlite")) - self._seen:
                self._homes |= {row[0]: path for row in _rows(path, "SELECT image FROM features")}
                self._seen.add(path)
        wanted = collections.defaultdict(list)
        for key in filter(self._homes.__contains__, keys):
            wanted[self._homes[key]].append(key)
        query = "SELECT image, value FROM features WHERE image IN ({})"
        return {
            key: value
            for path, some in wanted.items()
            for key, value in _rows(path, query.format(",".join("?" * len(some))), *some)
        }

    def _write(self, found: dict[bytes, bytes]) -> None:
        batch = hashlib.sha256(b"".join(found)).hexdigest()[:16]
        path = self._folder / f"{self._name}.{batch}.sqlite"
        try:
            with files.replacing(path) as draft, _opened(Path(draft.name), "nolock=1") as file:
                file.execute("PRAGMA journal_mode = OFF")
                file.execute("CREATE TABLE features (image BLOB PRIMARY KEY, value BLOB)")
                file.executemany("INSERT INTO features VALUES (?, ?)", found.items())
                file.commit()
        except (sqlite3.Error, OSError) as error:
            raise DpshiftError(
                f"cannot write to the cache in {self._folder} ({error}); free some space, or set "
                "DPSHIFT_CACHE to another folder"
            ) from error
        self._homes |= dict.fromkeys(found, path)
        self._seen.add(path)

"""A pretrained model's features on disk, so that no row goes through the model twice."""

import collections
import contextlib
import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.storage import files


class FeatureCache:
    """Features by the hash of each image, or of each row of tokens.

    One cache serves one model at one size: it is the SQLite files in `folder` that begin with
    `name`. SQLite's locks are unsafe on a network disk, so nothing is locked. Instead each batch
    gets a file of its own, which is written whole and never changed.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._indexed: set[Path] = set()
        self._file_of: dict[bytes, Path] = {}

    def get_or_compute(
        self, images: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Returns the images' features. `compute` is called only on those that no file holds."""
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
        if not all(key in self._file_of for key in keys):  # another worker may have added them
            for path in set(self._folder.glob(f"{self._name}.*sqlite")) - self._indexed:
                self._file_of |= {
                    row[0]: path for row in _query(path, "SELECT image FROM features")
                }
                self._indexed.add(path)
        wanted = collections.defaultdict(list)
        for key in filter(self._file_of.__contains__, keys):
            wanted[self._file_of[key]].append(key)
        query = "SELECT image, value FROM features WHERE image IN ({})"
        return {
            key: value
            for path, some in wanted.items()
            for key, value in _query(path, query.format(",".join("?" * len(some))), *some)
        }

    def _write(self, found: dict[bytes, bytes]) -> None:
        batch = hashlib.sha256(b"".join(found)).hexdigest()[:16]
        path = self._folder / f"{self._name}.{batch}.sqlite"
        try:
            with files.replacing(path) as draft, _connect(Path(draft.name), "nolock=1") as file:
                file.execute("PRAGMA journal_mode = OFF")
                file.execute("CREATE TABLE features (image BLOB PRIMARY KEY, value BLOB)")
                file.executemany("INSERT INTO features VALUES (?, ?)", found.items())
                file.commit()
        except (sqlite3.Error, OSError) as error:
            raise DpshiftError(
                f"cannot write to the cache in {self._folder} ({error}); free some space, or set "
                "DPSHIFT_CACHE to another folder"
            ) from error
        self._file_of |= dict.fromkeys(found, path)
        self._indexed.add(path)


def _connect(path: Path, option: str) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{option}", uri=True))


def _query(path: Path, query: str, *values: bytes) -> list[tuple[bytes, ...]]:
    """Runs a query. A damaged or missing file gives no rows, so its features are computed again."""
    with contextlib.suppress(sqlite3.Error), _connect(path, "mode=ro&immutable=1") as file:
        return file.execute(query, values).fetchall()
    return []

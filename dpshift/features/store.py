"""Features on disk, by the hash of each image, so that no image is put through a model twice."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dpshift.checks import DpshiftError


def remembered(
    path: Path, images: np.ndarray, compute: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """`compute` gets only the images that the file does not hold yet."""
    kind = f"{images.shape[1:]} {images.dtype}".encode()
    keys = [hashlib.sha256(kind + image.tobytes()).digest()[:16] for image in images]
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=600)) as store:
            store.execute(
                "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB)"
            )
            query = "SELECT image, value FROM features WHERE image = ?"
            known = dict(row for key in keys for row in store.execute(query, (key,)))
            if new := {key: row for row, key in enumerate(keys) if key not in known}:
                values = compute(images[list(new.values())]).astype("<f4")
                found = {key: value.tobytes() for key, value in zip(new, values, strict=True)}
                with store:
                    store.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", found.items())
                known |= found
    except sqlite3.Error as error:
        raise DpshiftError(
            f"cannot use the cache {path} ({error}); delete it, free some space, or set "
            "DPSHIFT_CACHE to another folder"
        ) from error
    return np.stack([np.frombuffer(known[key], "<f4") for key in keys])

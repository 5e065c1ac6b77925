"""Frozen features of a pretrained ResNet. An image's features depend on that image alone."""

import collections
import contextlib
import functools
import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks, hardware, limits
from dpshift.checks import DpshiftError
from dpshift.data import cache, lazy
from dpshift.data.lazy import Inputs, LazyRows
from dpshift.data.progress import ProgressLog
from dpshift.models import pretrained_resnet
from dpshift.storage import files


def _opened(path: Path, option: str) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?{option}", uri=True))


def _rows(path: Path, query: str, *values: bytes) -> list[tuple[bytes, ...]]:
    """None from a file that is damaged or gone, whose features are simply computed again."""
    with contextlib.suppress(sqlite3.Error), _opened(path, "mode=ro&immutable=1") as file:
        return file.execute(query, values).fetchall()
    return []


class FeatureCache:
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


DEFAULT_MODEL, DEFAULT_SIZE = "timm/resnet18.a1_in1k", 224
_CPU_BATCH_PIXELS = 4 * 224**2


def pretrained_features(
    images: Any, *, model: str = DEFAULT_MODEL, size: int = DEFAULT_SIZE
) -> np.ndarray:
    """The pooled features of NHWC images, which are cached on disk.

    Args:
      images: uint8 pixels, or floats that are standardised already. Unless there are three
        channels, each is taken as a grey image, and their features are joined.
      model: a plain ResNet of timm's on Hugging Face, or a folder with its two files.
      size: the side to which images are scaled. Time grows with its square.
    """
    return np.asarray(FeatureExtractor(model, size).features_of(lazy.as_rows(images)))


class FeatureExtractor:
    def __init__(self, model: str, size: int) -> None:
        self._size = checks.integer("features.size", size, at_least=32)
        limits.IMAGE_SIDE.check("features.size", self._size, "is")
        self._weights = pretrained_resnet.load_weights(model)
        self._layers = jax.device_put(self._weights.layers)
        self._store = FeatureCache(cache.subfolder("features"), f"{self.digest}-{size}")

    @property
    def digest(self) -> str:
        return self._weights.digest

    def features_of(self, images: Inputs) -> LazyRows:
        """They are computed when first used."""
        if images.ndim != 4:
            raise DpshiftError(
                "pretrained features need images shaped (n, height, width, channels), not "
                f"{images.shape}; leave features.model out"
            )
        width = jax.eval_shape(
            self._forward, jax.ShapeDtypeStruct((1, *images.shape[1:]), images.dtype)
        ).shape[1:]
        read = functools.partial(self._read, images, width)
        return LazyRows(read, np.arange(len(images)), width, np.dtype(np.float32), is_kept=True)

    def _read(self, images: Inputs, width: tuple[int, ...], rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *width), np.float32)
        status, step = ProgressLog("pretrained features", len(rows)), 256
        for start in range(0, len(rows), step):
            some = images[rows[start : start + step]]
            found[start : start + step] = self._store.remembered(some, self._compute)
            status.show(start + len(some))
        return found

    def _compute(self, images: np.ndarray) -> np.ndarray:
        budget = _CPU_BATCH_PIXELS * (1 if hardware.is_cpu() else 64)
        planes = 1 if images.shape[-1] == 3 else images.shape[-1]
        size = 2 ** min(max(budget // (planes * self._size**2), 1).bit_length() - 1, 8)
        batches = (lazy.padded(images[i : i + size], size) for i in range(0, len(images), size))
        return np.concatenate([self._forward(batch) for batch in batches])[: len(images)]

    def _forward(self, images: Any) -> jax.Array:
        scale = np.array([self._weights.mean, self._weights.stddev], np.float32)
        return _features(self._layers, scale, images, self._size)


@functools.partial(jax.jit, static_argnums=3)
def _features(
    layers: pretrained_resnet.Layers, scale: jax.Array, images: jax.Array, size: int
) -> jax.Array:
    n, height, width, channels = images.shape
    x = images.astype(jnp.float32)
    if channels != 3:
        x = jnp.moveaxis(x, 3, 1).reshape(-1, height, width, 1)
    x = jnp.broadcast_to(
        jax.image.resize(x, (len(x), size, size, x.shape[-1]), "cubic"), (len(x), size, size, 3)
    )
    if images.dtype == jnp.uint8:
        x = (jnp.clip(x / 255, 0, 1) - scale[0]) / scale[1]
    return pretrained_resnet.pooled_features(layers, x).reshape(n, -1)

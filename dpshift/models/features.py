"""Frozen features of a pretrained ResNet, and their cache on disk.

An image's features depend on that image alone, so taking them spends no privacy budget.
"""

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

DEFAULT_MODEL, DEFAULT_SIZE = "timm/resnet18.a1_in1k", 224
_CPU_BATCH_PIXELS = 4 * 224**2


def pretrained_features(
    images: Any, *, model: str = DEFAULT_MODEL, size: int = DEFAULT_SIZE
) -> np.ndarray:
    """Returns the pooled features that a pretrained ResNet gives each image.

    An image's features depend on no other image, so they can feed a private fit at no cost in
    epsilon. They are cached on disk under `DPSHIFT_CACHE`, and are as private as the images. This
    needs `pip install 'dpshift[features]'`, and downloads the model on first use.

    Args:
      images: (n, height, width, channels) uint8 pixels, or floats that are already standardised.
        Unless there are three channels, each is taken as a grey image and their features are
        concatenated.
      model: the Hugging Face name of one of timm's plain ResNets, or a folder with its
        `config.json` and `model.safetensors`.
      size: the side, at least 32, to which images are resized. Time grows with its square.

    Returns:
      (n, features) float32; the default model gives 512 features for an RGB image.

    Raises:
      DpshiftError: if the extra is missing, or the model cannot be fetched or read.

    Example:
      >>> import numpy as np
      >>> import dpshift
      >>> images = np.zeros((2, 32, 32, 3), np.uint8)
      >>> dpshift.pretrained_features(images, size=64).shape  # doctest: +SKIP
      (2, 512)
    """
    return np.asarray(FeatureExtractor(model, size).features_of(lazy.as_rows(images)))


class FeatureExtractor:
    """One pretrained model at one image size, with its cache. See `pretrained_features`."""

    def __init__(self, model: str, size: int) -> None:
        self._size = checks.integer("features.size", size, at_least=32)
        limits.IMAGE_SIDE.check("features.size", self._size, "is")
        self._weights = pretrained_resnet.load_weights(model)
        self._layers = jax.device_put(self._weights.layers)
        self._cache = FeatureCache(cache.subfolder("features"), f"{self.digest}-{size}")

    @property
    def digest(self) -> str:
        """A hash of the model's weights."""
        return self._weights.digest

    def features_of(self, images: Inputs) -> LazyRows:
        """Returns the images' features as lazy rows, which are computed when first read."""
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
            found[start : start + step] = self._cache.get_or_compute(some, self._compute)
            status.show(start + len(some))
        return found

    def _compute(self, images: np.ndarray) -> np.ndarray:
        """Runs the model in padded batches of one size, so that it compiles once."""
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


class FeatureCache:
    """Features on disk by the hash of each image, so that no image goes through a model twice.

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

"""Frozen features of a pretrained ResNet. An image's features depend on that image alone."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks, hardware, limits
from dpshift.checks import DpshiftError
from dpshift.data import cache, lazy
from dpshift.data.lazy import Inputs, LazyRows
from dpshift.data.progress import ProgressLog
from dpshift.features import resnet, store, weights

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
    return np.asarray(Extractor(model, size).features_of(lazy.as_rows(images)))


class Extractor:
    def __init__(self, model: str, size: int) -> None:
        self._size = checks.integer("features.size", size, at_least=32)
        limits.IMAGE_SIDE.check("features.size", self._size, "is")
        self._weights = weights.load(model)
        self._layers = jax.device_put(self._weights.layers)
        self._store = store.Store(cache.subfolder("features"), f"{self.digest}-{size}")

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
def _features(layers: resnet.Layers, scale: jax.Array, images: jax.Array, size: int) -> jax.Array:
    n, height, width, channels = images.shape
    x = images.astype(jnp.float32)
    if channels != 3:
        x = jnp.moveaxis(x, 3, 1).reshape(-1, height, width, 1)
    x = jnp.broadcast_to(
        jax.image.resize(x, (len(x), size, size, x.shape[-1]), "cubic"), (len(x), size, size, 3)
    )
    if images.dtype == jnp.uint8:
        x = (jnp.clip(x / 255, 0, 1) - scale[0]) / scale[1]
    return resnet.pooled_features(layers, x).reshape(n, -1)

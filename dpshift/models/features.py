"""Frozen features of images and texts, by the name of their model.

A row's features depend on that row alone, so taking them spends no privacy budget.
"""

import dataclasses
import difflib
import functools
import hashlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from dpshift import checks, hardware, limits
from dpshift.checks import DpshiftError
from dpshift.data import cache, indexed, lazy
from dpshift.data.lazy import Inputs, LazyRows
from dpshift.data.progress import ProgressLog
from dpshift.models import pretrained, pretrained_resnet, scatternet
from dpshift.models.feature_cache import FeatureCache
from dpshift.models.pretrained.architectures import VISION, family_of
from dpshift.models.pretrained.hub import CONFIG, ModelFiles

SCATTERNET = "scatternet"
DEFAULT_MODEL, DEFAULT_SIZE = "timm/resnet18.a1_in1k", 224
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_SCATTERNET_SIZE = 32
# On a CPU, larger batches leave the cache.
_CPU_BATCH_PIXELS, _CPU_SCATTER_PIXELS = 4 * 224**2, 8 * 32**2
_ROWS_A_READ = 256
_RESIDENT_BYTES, _COPIED_BYTES = 4 * 2**30, 2**30  # of all rows' features, and of a subset's
_ALIGNMENT = 64  # bytes; JAX on a CPU uses such an array without a copy


def pretrained_features(
    images: Any, *, model: str = DEFAULT_MODEL, size: int | None = None
) -> np.ndarray:
    """Returns the features that a frozen model gives each image or text.

    A row's features depend on no other row, so they can feed a private fit at no cost in epsilon.
    They are as private as the rows. Those of a pretrained network are cached on disk under
    `DPSHIFT_CACHE`; it needs `pip install 'dpshift[pretrained]'`, and is downloaded on first use.

    Args:
      images: (n, height, width, channels) uint8 pixels, or a list of texts for a text encoder.
        Float pixels must be standardised for a ResNet, and else in [0, 1]. Unless there are three
        channels, each is taken as a grey image and their features are concatenated.
      model: "scatternet", which needs no download; or the Hugging Face name, or the folder, of one
        of timm's plain ResNets, a vision transformer such as "facebook/dinov2-small", or a text
        encoder such as "sentence-transformers/all-MiniLM-L6-v2".
      size: the side to which images are resized, or the most tokens of a text; by default 224.
        ScatterNet only shrinks images, by default to 32. Time grows with the square of a side.

    Returns:
      (n, features) float32. The default model gives 512 features for an RGB image. A
      transformer's have length 1.

    Raises:
      DpshiftError: if the extra is missing, the model cannot be fetched or read, or it takes
        another kind of input.

    Example:
      >>> import dpshift
      >>> images = dpshift.load_dataset("digits").test.x[:5]
      >>> dpshift.pretrained_features(images, model="scatternet").shape
      (5, 324)
    """
    return np.asarray(FeatureExtractor(model, size).features_of(images))


def default_size(model: str) -> int:
    """The `size` of this model's inputs, unless the user gives one."""
    return _SCATTERNET_SIZE if model == SCATTERNET else DEFAULT_SIZE


class _Encoder(NamedTuple):
    """A loaded model.

    Attributes:
      digest: a hash of its weights, if it has any.
      compute: from any number of images, or of rows of tokens, to their features.
      width: from the shape of one such input to the number of its features.
      tokens: for a model of texts, from texts to rows of tokens.
    """

    digest: str
    compute: Callable[[np.ndarray], np.ndarray]
    width: Callable[[tuple[int, ...]], int]
    tokens: Callable[[Any], np.ndarray] | None = None


class FeatureExtractor:
    """One model at one size, whose weights are loaded on first use. See `pretrained_features`.

    Without `is_cached` it writes nothing to disk. Without `is_normalized`, ScatterNet leaves out
    its GroupNorm.

    Attributes:
      model: the name as it was given.
      source: the same with its revision, or for a folder in a form that only a path can have.
      size: the side of its images, or the most tokens of a text.
      reads_texts: whether its inputs are texts, and not images.
    """

    def __init__(
        self,
        model: str,
        size: int | None = None,
        *,
        is_cached: bool = True,
        is_normalized: bool = True,
    ) -> None:
        self.model, self.source, self.reads_texts = model, model, False
        usual = default_size(model)
        # ScatterNet's features are twenty times an image's size, and take milliseconds to make.
        self._is_cached, least = is_cached and model != SCATTERNET, scatternet.STRIDE
        self._load = functools.partial(_scatternet, is_normalized)
        if model != SCATTERNET:
            found = _model_files(model)
            path = os.fspath(model)
            path = path if path.startswith((".", "~")) else os.path.join(".", path)
            self.source, config = str(found) if found.revision else path, found.settings(CONFIG)
            if "architecture" in config:  # as timm writes it
                self._load, least = functools.partial(_resnet, found), 32
            else:
                self.reads_texts = family_of(found.name, config).kind != VISION
                self._load = functools.partial(_transformer, str(found), self.reads_texts)
                usual = min(usual, config.get("max_position_embeddings", math.inf) - 2)
        self.size = checks.integer(
            "the features' size", usual if size is None else size, at_least=least
        )
        limits.IMAGE_SIDE.check("the features' size", self.size, "is")

    @functools.cached_property
    def _encoder(self) -> _Encoder:
        return self._load(self.size)

    @functools.cached_property
    def _cache(self) -> FeatureCache:
        return FeatureCache(cache.subfolder("features"), f"{self.digest}-{self.size}")

    @property
    def digest(self) -> str:
        """A hash of the model's weights."""
        return self._encoder.digest

    def features_of(self, rows: Any) -> LazyRows:
        """Returns the features of images or texts as lazy rows. A subset computes only its own."""
        digest = None
        if self._encoder.tokens:
            x: Inputs = self._encoder.tokens(self.single(rows))
            digest = f"{self.digest} {hashlib.sha256(np.asarray(x).data).hexdigest()}"
        else:
            x = self._images(rows)
        width = self._encoder.width((*x.shape[1:], 1)[:3])
        limits.ROW_VALUES.check("one row's features", width)

        def read(numbers: np.ndarray) -> np.ndarray:
            found, status = (
                _aligned_empty((len(numbers), width)),
                ProgressLog("features", len(numbers)),
            )
            for start in range(0, len(numbers), _ROWS_A_READ):
                some = x[numbers[start : start + _ROWS_A_READ]]
                if x.ndim == 3:
                    some = some[..., None]
                found[start : start + len(some)] = (
                    self._cache.get_or_compute(some, self._compute)
                    if self._is_cached
                    else self._compute(some)
                )
                status.show(start + len(some))
            return found

        return LazyRows(read, np.arange(len(x)), (width,), np.dtype(np.float32), digest, True)

    def single(self, rows: Any) -> Any:
        """Returns `rows`, unless they are a pytree of several arrays."""
        parts = rows if isinstance(rows, tuple) else ()
        is_node = not (isinstance(rows, list | tuple) or lazy.is_single(rows))
        if is_node or isinstance(rows, Mapping) or not all(isinstance(p, str) for p in parts):
            raise DpshiftError(
                f"{self.model} takes one array of {'texts' if self.reads_texts else 'images'}, and "
                "these inputs have several parts; pass that part alone, or put its features from "
                "dpshift.pretrained_features in its place"
            )
        return rows

    def _images(self, rows: Any) -> Inputs:
        if hasattr(rows, "__getitem__") and not isinstance(rows, list | tuple | Mapping):
            rows = indexed.as_tree("the images", rows)  # a source is then read in blocks
        try:
            x = lazy.as_rows(self.single(rows))
        except DpshiftError:
            raise
        except ValueError:
            raise DpshiftError("the images differ in shape; scale them to one size") from None
        is_pixels = x.dtype == np.uint8 or x.dtype.kind == "f"
        # Channels that come first, or a lone image, would show as a side of 1 or 3.
        if not (is_pixels and x.ndim in (3, 4) and min(x.shape[1:3]) > 3 and x.shape[-1]):
            raise DpshiftError(
                f"{self.model} needs images of uint8 or floats, shaped (n, height, width, "
                f"channels) with sides of 4 or more, not {x.dtype.name} of shape {x.shape}; "
                f"convert them, or for texts name a text encoder such as {TEXT_MODEL}"
            )
        return x

    def _compute(self, x: np.ndarray) -> np.ndarray:
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            raise DpshiftError("the images hold NaN or inf; fill those pixels, or drop their rows")
        return self._encoder.compute(x)


class SharedRows(LazyRows):
    """Training rows' features, which are all computed at the first read and serve every subset."""

    @classmethod
    def of(
        cls,
        features: LazyRows,
        finish: Callable[[Inputs], Inputs] = lambda x: x,
        beside: Iterable[LazyRows] = (),
    ) -> Self:
        """Holds `features` in memory if they fit `beside` others, or else in a file without a name.

        `finish` edits them.
        """
        held = sum(_bytes(rows) for rows in beside if rows.is_kept)
        fits, lock = held + _bytes(features) <= _RESIDENT_BYTES, threading.Lock()

        def blocks() -> Iterator[np.ndarray]:
            status = ProgressLog("features", len(features))
            for start in range(0, len(features), _ROWS_A_READ):
                yield features.read(features.numbers[start : start + _ROWS_A_READ])
                status.show(start)

        @functools.cache
        def whole() -> Inputs:
            if fits:
                return finish(features.read(features.numbers))
            return finish(cache.temporary_rows(blocks(), len(features)))

        def read(numbers: np.ndarray) -> np.ndarray:
            with lock:  # each device has a thread
                found = whole()
            return found[:] if np.array_equal(numbers, places) else found[numbers]

        places, digest = np.arange(len(features)), features.source_digest
        return cls(read, places, features.row_shape, features.dtype, digest, fits)

    def subset(self, rows: np.ndarray) -> Self:
        """Selects rows. Many are streamed, so that memory holds no second copy of them."""
        found = super().subset(rows)
        return dataclasses.replace(found, is_kept=_bytes(found) <= _COPIED_BYTES)


def _bytes(x: LazyRows) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def _model_files(model: str) -> ModelFiles:
    """Finds a model. What was surely meant to be ScatterNet is not looked for elsewhere."""
    is_near = difflib.get_close_matches(str(model).lower(), [SCATTERNET], cutoff=0.7)
    if is_near and "/" not in str(model) and not Path(model).exists():
        raise DpshiftError(f"there are no features called {model!r}; did you mean {SCATTERNET}?")
    return ModelFiles.of(model)


def _aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    raw = np.empty(4 * math.prod(shape) + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, np.float32, raw, -raw.ctypes.data % _ALIGNMENT)


def _in_batches(forward: Callable[[Any], jax.Array], fit: int, images: np.ndarray) -> np.ndarray:
    """Runs a model in padded batches of one size, so that it compiles once. `fit` suit a CPU."""
    fit *= 1 if hardware.is_cpu() else 64
    size = min(2 ** (max(fit, 1).bit_length() - 1), _ROWS_A_READ)
    batches = (lazy.padded(images[i : i + size], size) for i in range(0, len(images), size))
    return np.concatenate([forward(batch) for batch in batches])[: len(images)]


def _planes(shape: tuple[int, ...]) -> int:
    """How many images a network for RGB sees in one of this shape."""
    return 1 if shape[-1] == 3 else shape[-1]


def _scatternet(is_normalized: bool, size: int) -> _Encoder:
    forward = functools.partial(_scattered, size=size, is_normalized=is_normalized)

    def width(shape: tuple[int, ...]) -> int:
        return jax.eval_shape(forward, jax.ShapeDtypeStruct((1, *shape), np.uint8)).size

    def compute(images: np.ndarray) -> np.ndarray:
        # GroupNorm undoes any scale. The bounds of the private moments do not.
        if not is_normalized and images.dtype != np.uint8 and np.abs(images - 0.5).max() > 0.501:
            raise DpshiftError(
                "features.normalization=private needs float pixels in [0, 1]; scale them to that "
                "range, or give uint8"
            )
        height, across, channels = images.shape[1:]
        pixels = min(height, size) * min(across, size) * channels
        return _in_batches(forward, _CPU_SCATTER_PIXELS // pixels, images)

    return _Encoder("", compute, width)


@functools.partial(jax.jit, static_argnames=("size", "is_normalized"))
def _scattered(images: jax.Array, *, size: int, is_normalized: bool) -> jax.Array:
    n, height, width, channels = images.shape
    x = images.astype(jnp.float32) / (255 if images.dtype == jnp.uint8 else 1)
    x = jax.image.resize(x, (n, min(height, size), min(width, size), channels), "linear")
    found = scatternet.scatter(x)
    return (scatternet.normalized_by_group(found) if is_normalized else found).reshape(n, -1)


def _resnet(found: ModelFiles, size: int) -> _Encoder:
    weights = pretrained_resnet.load_weights(found)
    scale = np.array([weights.mean, weights.stddev], np.float32)
    forward = functools.partial(_pooled, jax.device_put(weights.layers), scale, size=size)

    def width(shape: tuple[int, ...]) -> int:
        return jax.eval_shape(forward, jax.ShapeDtypeStruct((1, *shape), np.uint8)).size

    def compute(images: np.ndarray) -> np.ndarray:
        return _in_batches(forward, _CPU_BATCH_PIXELS // (_planes(images.shape) * size**2), images)

    return _Encoder(weights.digest, compute, width)


@functools.partial(jax.jit, static_argnames="size")
def _pooled(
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


def _transformer(source: str, reads_texts: bool, size: int) -> _Encoder:
    model = pretrained.load(source, image_size=None if reads_texts else size)

    def width(shape: tuple[int, ...]) -> int:
        return model.width * (1 if reads_texts else _planes(shape))

    def compute(x: np.ndarray) -> np.ndarray:
        planes = x
        if not reads_texts and _planes(x.shape) > 1:
            planes = np.moveaxis(x, 3, 1).reshape(-1, *x.shape[1:3], 1)
        found = model.features(planes).reshape(len(x), -1)
        # At one length, the same clip norm and learning rates suit every model.
        return found / np.linalg.norm(found, axis=1, keepdims=True).clip(1e-12)

    tokens = functools.partial(model.tokens, length=size) if reads_texts else None
    return _Encoder(model.digest[:16], compute, width, tokens)

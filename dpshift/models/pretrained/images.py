"""Images as a vision transformer expects them, and its position table for another image size."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data import lazy

_BICUBIC = 3  # Pillow's number for it


@dataclasses.dataclass(frozen=True)
class ImageScaling:
    """The side of a model's square images, and how it wants their pixels.

    Attributes:
      side: in pixels.
      mean, stddev: of each RGB channel in its training images, with pixels in [0, 1].
      method: how images of another size are resampled.
    """

    side: int
    mean: tuple[float, ...]
    stddev: tuple[float, ...]
    method: str

    @classmethod
    def of(cls, settings: Mapping[str, Any], side: int) -> Self:
        """Reads preprocessor_config.json. Its `crop_size`, if any, replaces `side`."""
        crop = settings.get("crop_size") if settings.get("do_center_crop") else None
        mean, stddev = (0.0, 1.0)
        if settings.get("do_normalize", True):
            mean, stddev = settings.get("image_mean", 0.5), settings.get("image_std", 0.5)
        return cls(
            int(crop["height"] if isinstance(crop, dict) else crop or side),
            tuple(np.broadcast_to(mean, 3).tolist()),
            tuple(np.broadcast_to(stddev, 3).tolist()),
            "cubic" if settings.get("resample") == _BICUBIC else "linear",
        )

    def written_into(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns preprocessor_config.json with this side."""
        square = {"height": self.side, "width": self.side}
        if settings.get("do_center_crop"):
            return {**settings, "size": {"shortest_edge": self.side}, "crop_size": square}
        return {**settings, "size": square}

    def __call__(self, x: jax.Array, dtype: Any) -> jax.Array:
        """Scales grey or RGB images, of uint8 or of floats in [0, 1], after a cut at the centre."""
        _check_shape(x.shape)
        x = x.astype(jnp.float32) / 255 if x.dtype == jnp.uint8 else x
        x = x[..., None] if x.ndim == 3 else x
        short = min(x.shape[1:3])
        top, left = ((side - short) // 2 for side in x.shape[1:3])
        x = x[:, top : top + short, left : left + short]
        if short != self.side:
            x = jax.image.resize(x, (len(x), self.side, self.side, x.shape[3]), self.method)
            x = x.clip(0, 1)
        return ((x - np.array(self.mean)) / np.array(self.stddev)).astype(dtype)


def check_pixels(x: lazy.Inputs) -> None:
    """Refuses what is not images with pixels of uint8, or of floats in [0, 1]."""
    _check_shape(x.shape)
    if x.dtype != np.uint8 and not (
        x.dtype.kind == "f" and all(((b >= 0) & (b <= 1)).all() for b in lazy.blocks(x))
    ):
        raise DpshiftError(
            "pixels must be uint8, or floats from 0 to 1; convert them, and do not normalise them"
        )


def _check_shape(shape: tuple[int, ...]) -> None:
    """Refuses a batch that is not of grey or RGB images with their channels last."""
    if not (len(shape) == 3 or (len(shape) == 4 and shape[3] in (1, 3))) or 0 in shape[1:]:
        raise DpshiftError(
            f"this model reads images; give it (rows, height, width, 1 or 3 channels), not {shape}"
        )


def resampled_positions(table: np.ndarray, patches: int) -> np.ndarray:
    """Returns the position table for `patches` a side. Its first row is the class token's."""
    stored = round((table.shape[1] - 1) ** 0.5)
    weights, grid = _bicubic(stored, patches), table[0, 1:].reshape(stored, stored, -1)
    grid = np.einsum("ai,bj,ijd->abd", weights, weights, grid, optimize=True)
    return np.vstack([table[0, :1], grid.reshape(patches**2, -1)])[None].astype(table.dtype)


def _bicubic(old: int, new: int, a: float = -0.75) -> np.ndarray:
    """PyTorch's bicubic resampling as a matrix. The models expect it, and JAX's has `a` = -0.5."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    d = abs(centres[:, None] - taps)
    kernel = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", kernel, np.eye(old)[taps.clip(0, old - 1).astype(int)])

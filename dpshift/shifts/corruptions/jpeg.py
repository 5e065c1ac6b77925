"""A JPEG round trip as Pillow makes it by default, less the entropy coding, which loses nothing."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from scipy import fft

from dpshift.shifts.corruptions import filters
from dpshift.shifts.corruptions.pixels import LUMA, is_rgb, pick, to_bytes

_QUALITIES = (80, 65, 58, 50, 40)
_DCT = fft.dct(np.eye(8), axis=0, norm="ortho")
_BLOCK_DCT = np.kron(_DCT, _DCT).astype(np.float32)
_RED_SPAN, _BLUE_SPAN = 2 * (1 - LUMA[0]), 2 * (1 - LUMA[2])


def round_trip(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    luma_steps, chroma_steps = pick(level, *map(_quantisation_steps, _QUALITIES))
    x = to_bytes(x)
    if not is_rgb(x):
        return _quantised(x, luma_steps) / 255
    red, green, blue = jnp.split(x, 3, axis=-1)
    y = LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue
    chroma = jnp.concatenate([(blue - y) / _BLUE_SPAN, (red - y) / _RED_SPAN])
    chroma = _quantised(_halved(_nearest(chroma + 127.999)), chroma_steps)
    cb, cr = jnp.split(_doubled(chroma)[:, : x.shape[1], : x.shape[2]] - 128, 2)
    y = _quantised(_nearest(y), luma_steps)
    red, blue = _RED_SPAN * cr, _BLUE_SPAN * cb
    green = -(LUMA[0] * red + LUMA[2] * blue) / LUMA[1]
    return (y + _nearest(jnp.concatenate([red, green, blue], axis=-1))) / 255


@functools.cache
def _quantisation_steps(quality: int) -> np.ndarray:
    """The encoder's own tables for luma and chroma."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=quality)
    tables = Image.open(file).quantization  # type: ignore[attr-defined]
    return np.array([tables[0], tables[1]])


def _nearest(x: jax.Array) -> jax.Array:
    return jnp.floor(x + 0.5)


def _padded(x: jax.Array, tall: int, wide: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % tall), (0, -x.shape[2] % wide), (0, 0)), "edge")


def _quantised(x: jax.Array, steps: jax.Array) -> jax.Array:
    """Each channel after the rounding of its 8x8 blocks' frequencies."""
    n, height, width, channels = x.shape
    padded = _padded(x, 8, 8)
    blocks = padded.reshape(n, -1, 8, padded.shape[2] // 8, 8, channels).transpose(0, 1, 3, 5, 2, 4)
    waves = jnp.matmul(blocks.reshape(-1, 64) - 128, _BLOCK_DCT.T, precision="highest")
    # The encoder keeps three bits of fraction, and rounds halves away from zero.
    eighths = _nearest(8 * waves)
    waves = (
        jnp.sign(eighths) * jnp.floor((jnp.abs(eighths) + 4 * steps + 0.5) / (8 * steps)) * steps
    )
    values = jnp.matmul(waves, _BLOCK_DCT, precision="highest").reshape(blocks.shape)
    values = values.transpose(0, 1, 4, 2, 5, 3).reshape(padded.shape)
    return jnp.clip(_nearest(values + 128.001), 0, 255)[:, :height, :width]


def _halved(x: jax.Array) -> jax.Array:
    """Means of 2x2 pixels. Even columns round a half down and odd ones up."""
    x = _padded(x, 2, 2)
    sums = filters.total(x[:, i::2, j::2] for i, j in np.ndindex(2, 2))
    return jnp.floor((sums + 1 + np.arange(sums.shape[2], dtype=np.float32)[:, None] % 2) / 4)


def _doubled(x: jax.Array) -> jax.Array:
    """Linear interpolation, with the decoder's rounding."""
    n, height, width, _ = x.shape
    near = filters.neighbours(x, (1, 0), "edge")
    x = jnp.stack([3 * x + near[i, 0] for i in (-1, 1)], axis=2).reshape(n, 2 * height, width, 1)
    near = filters.neighbours(x, (0, 1), "edge")
    x = jnp.concatenate([3 * x + near[0, -1] + 8, 3 * x + near[0, 1] + 7], axis=-1)
    return jnp.floor(x / 16).reshape(n, 2 * height, 2 * width, 1)

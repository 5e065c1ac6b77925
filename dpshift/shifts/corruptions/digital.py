"""Changes of colour, shape and resolution, and JPEG compression."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from scipy import fft, ndimage

from dpshift.shifts.corruptions import draws, ops
from dpshift.shifts.corruptions.ops import LUMA, is_rgb, luma, pick, to_bytes

_FIELD_WIDTHS = (0, 0.2, 0.06, 0.04, 0.03)  # as shares of the image's shorter side
_PIXELS_OF_32 = (30, 28, 27, 24, 20)
_QUALITIES = (80, 65, 58, 50, 40)
_DCT = fft.dct(np.eye(8), axis=0, norm="ortho")
_BLOCK_DCT = np.kron(_DCT, _DCT).astype(np.float32)
_RED_SPAN, _BLUE_SPAN = 2 * (1 - LUMA[0]), 2 * (1 - LUMA[2])


def contrast(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Moves each value towards its channel's mean."""
    mean = x.mean(axis=(1, 2), keepdims=True)
    return mean + pick(level, 0.75, 0.5, 0.4, 0.3, 0.15) * (x - mean)


def _value(x: jax.Array) -> jax.Array:
    """HSV's value: the largest of the colour channels."""
    return jnp.maximum(jnp.maximum(x[..., :1], x[..., 1:2]), x[..., 2:]) if is_rgb(x) else x


def brightness(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Raises the value in HSV."""
    # Raising HSV's value at fixed hue and saturation scales all channels alike.
    value, lift = _value(x), pick(level, 0.05, 0.1, 0.15, 0.2, 0.3)
    return jnp.minimum(value + lift, 1) * jnp.where(value > 0, x / value, 1)


def saturate(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Changes the saturation in HSV: down at the first two levels, and up from the third."""
    if not is_rgb(x):
        return luma(saturate(key, jnp.stack([x, x, x], axis=-1), level))[..., 0]
    factor, lift = pick(level, (0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2))
    value = _value(x)
    chroma = value + _value(-x)
    saturation = jnp.minimum(factor * jnp.where(value > 0, chroma / value, 0) + lift, 1)
    # The hue fixes how far each channel lies below the value. That of grey is red.
    shortfall = jnp.where(chroma > 0, (value - x) / chroma, jnp.array([0, 1, 1], x.dtype))
    return value * (1 - saturation * shortfall)


def elastic(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Warps each image by a random affine map, and then by a smooth random displacement."""
    n, height, width, _ = x.shape
    side = min(height, width)
    push, pull = side * pick(level, (0, 0.08), (0.05, 0.07), (0.08, 0.06), (0.1, 0.05), (0.1, 0.03))
    rows, columns = np.indices((height, width), np.float32)

    corners = max(side // 3, 1) * np.array([[1, 1], [-1, 1], [-1, -1]], np.float32)
    corners += (height // 2, width // 2)
    moved = corners + pull * draws.uniform(key, (n, 3, 2), -1, 1)
    x = _sample(x, *_unwarped(corners, moved, rows, columns), repeats_edge=False)

    down, across = (
        pick(level, *(_smoothing(length, side * share) for share in _FIELD_WIDTHS))
        for length in (height, width)
    )
    field = draws.uniform(key, (n, height, width, 2), -1, 1, use=1)
    field = push * ops.mix(field, down, across)
    return _sample(x, rows + field[..., 0], columns + field[..., 1], repeats_edge=True)


def _unwarped(
    corners: np.ndarray, moved: jax.Array, rows: np.ndarray, columns: np.ndarray
) -> list[jax.Array]:
    """Where each pixel came from, under the affine map that takes three corners to `moved`."""
    start, first, second = moved.transpose(1, 2, 0)[..., None, None]
    (a, b), (c, d) = first - start, second - start
    down, across, area = rows - start[0], columns - start[1], a * d - b * c
    u, v = (down * d - across * c) / area, (across * a - down * b) / area
    return [p + u * (q - p) + v * (r - p) for p, q, r in corners.T]


def _smoothing(length: int, stddev: float) -> np.ndarray:
    return ndimage.gaussian_filter(np.eye(length), (stddev, 0), mode="reflect", truncate=3)


def _sample(x: jax.Array, rows: jax.Array, columns: jax.Array, *, repeats_edge: bool) -> jax.Array:
    """Bilinear, with the image mirrored at its edges."""

    def around(places: jax.Array, length: int) -> list[tuple[jax.Array, jax.Array]]:
        low, high = (-0.5, length - 0.5) if repeats_edge else (0, length - 1)
        places = low + jnp.abs(places - low)
        places = jnp.clip(high - jnp.abs(high - places), 0, length - 1)
        before = places.astype(jnp.int32)
        share = (places - before)[..., None]
        return [(before, 1 - share), (jnp.minimum(before + 1, length - 1), share)]

    return ops.total(
        down * across * ops.take_pixels(x, row, column)
        for row, down in around(rows, x.shape[1])
        for column, across in around(columns, x.shape[2])
    )


def _box_resize(before: int, after: int) -> np.ndarray:
    """Pillow's box filter as a matrix."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.asarray(identity.resize((before, after), Image.Resampling.BOX))


def pixelate(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Shrinks each image and enlarges it again, with Pillow's box filter."""

    def there_and_back(length: int) -> jax.Array:
        sizes = [max(length * pixels // 32, 1) for pixels in _PIXELS_OF_32]
        return pick(
            level, *(_box_resize(size, length) @ _box_resize(length, size) for size in sizes)
        )

    # Pillow rounds after each axis, across first. Enlarging only repeats pixels.
    planes = ops.to_planes(to_bytes(x))
    planes = jnp.tensordot(planes, there_and_back(x.shape[2]).T, 1, precision="highest")
    planes = jnp.tensordot(
        there_and_back(x.shape[1]), jnp.floor(planes + 0.501), 1, precision="highest"
    )
    return ops.from_planes(jnp.floor(planes + 0.501), len(x)) / 255


def jpeg(key: jax.Array, x: jax.Array, level: jax.Array) -> jax.Array:
    """Encodes and decodes JPEG as Pillow does, less the entropy coding, which loses nothing."""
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
    sums = ops.total(x[:, i::2, j::2] for i, j in np.ndindex(2, 2))
    return jnp.floor((sums + 1 + np.arange(sums.shape[2], dtype=np.float32)[:, None] % 2) / 4)


def _doubled(x: jax.Array) -> jax.Array:
    """Linear interpolation, with the decoder's rounding."""
    n, height, width, _ = x.shape
    near = ops.neighbours(x, (1, 0), "edge")
    x = jnp.stack([3 * x + near[i, 0] for i in (-1, 1)], axis=2).reshape(n, 2 * height, width, 1)
    near = ops.neighbours(x, (0, 1), "edge")
    x = jnp.concatenate([3 * x + near[0, -1] + 8, 3 * x + near[0, 1] + 7], axis=-1)
    return jnp.floor(x / 16).reshape(n, 2 * height, 2 * width, 1)

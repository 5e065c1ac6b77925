"""CIFAR-10-C's definitions, one RGB image at a time, on SciPy, OpenCV and Pillow.

It is the baseline of `corruptions.py`, and the reference that the tests hold dpshift to. Each
function takes a generator, a float image in [0, 1] and a level from 0 to 4.
"""

import io
import math
from collections.abc import Callable
from typing import TypeAlias

import cv2
import numpy as np
from PIL import Image
from scipy import ndimage

Rng: TypeAlias = np.random.Generator
Pixels: TypeAlias = np.ndarray


def corrupt(rng: Rng, image: Pixels, name: str, severity: int) -> Pixels:
    return _bytes(CORRUPTIONS[name](rng, image / 255, severity - 1))


def _bytes(x: Pixels) -> Pixels:
    return (np.clip(x, 0, 1) * 255 + 1e-3).astype(np.uint8)


def _blur(x: Pixels, stddev: float) -> Pixels:
    return ndimage.gaussian_filter(x, stddev, mode="nearest", axes=(0, 1))


def _centre(x: Pixels, height: int, width: int) -> Pixels:
    top, left = (x.shape[0] - height) // 2, (x.shape[1] - width) // 2
    return x[top : top + height, left : left + width]


def _zoom(x: Pixels, factor: float) -> Pixels:
    height, width = x.shape[:2]
    crop = _centre(x, math.ceil(height / factor), math.ceil(width / factor))
    enlarged = ndimage.zoom(crop, (factor, factor, 1), order=1, mode="nearest")
    return _centre(enlarged, height, width)


def _smear(x: Pixels, radius: int, stddev: float, degrees: float) -> Pixels:
    steps, reach = np.arange(2 * radius + 1), 2 * radius
    kernel = np.zeros((2 * reach + 1, 2 * reach + 1))
    angle = math.radians(degrees)
    places = [reach + np.ceil(steps * f(angle) - 0.5).astype(int) for f in (math.sin, math.cos)]
    np.add.at(kernel, tuple(places), np.exp(-0.5 * (steps / stddev) ** 2))
    blurred = cv2.filter2D(x, -1, kernel / kernel.sum(), borderType=cv2.BORDER_REPLICATE)
    return blurred.reshape(x.shape)


def _in_hsv(x: Pixels, channel: int, factor: float, lift: float) -> Pixels:
    hsv = cv2.cvtColor(x.astype(np.float32), cv2.COLOR_RGB2HSV)
    hsv[..., channel] = np.clip(factor * hsv[..., channel] + lift, 0, 1)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def gaussian_noise(rng: Rng, x: Pixels, level: int) -> Pixels:
    return x + (0.04, 0.06, 0.08, 0.09, 0.1)[level] * rng.normal(size=x.shape)


def shot_noise(rng: Rng, x: Pixels, level: int) -> Pixels:
    photons = (500, 250, 100, 75, 50)[level]
    return rng.poisson(x * photons) / photons


def impulse_noise(rng: Rng, x: Pixels, level: int) -> Pixels:
    u = rng.uniform(size=x.shape) / (0.01, 0.02, 0.03, 0.05, 0.07)[level]
    return np.select([u < 0.5, u < 1], [1, 0], x)


def speckle_noise(rng: Rng, x: Pixels, level: int) -> Pixels:
    return x + x * (0.06, 0.1, 0.12, 0.16, 0.2)[level] * rng.normal(size=x.shape)


def gaussian_blur(rng: Rng, x: Pixels, level: int) -> Pixels:
    return _blur(x, (0.4, 0.6, 0.7, 0.8, 1)[level])


def defocus_blur(rng: Rng, x: Pixels, level: int) -> Pixels:
    radius, stddev = (0.3, 0.4, 0.5, 1, 1.5)[level], (0.4, 0.5, 0.6, 0.2, 0.1)[level]
    disc = np.hypot(*np.mgrid[-3:4, -3:4]) <= radius
    return cv2.filter2D(x, -1, cv2.GaussianBlur(disc / disc.sum(), (3, 3), stddev))


def glass_blur(rng: Rng, x: Pixels, level: int) -> Pixels:
    stddev, passes = (0.05, 0.25, 0.4, 0.25, 0.4)[level], (1, 1, 1, 2, 2)[level]
    x = _bytes(_blur(x, stddev))
    for moves in rng.integers(0, 4, (2, *x.shape[:2]))[:passes].tolist():
        for row in range(len(x) - 1, 1, -1):
            for column in range(x.shape[1] - 1, 1, -1):
                up, left = divmod(moves[row][column], 2)
                x[row, column] = x[row - up, column - left]
    return _blur(x / 255, stddev)


def motion_blur(rng: Rng, x: Pixels, level: int) -> Pixels:
    return _smear(x, (6, 6, 6, 8, 9)[level], (1, 1.5, 2, 2, 2.5)[level], rng.uniform(-45, 45))


def zoom_blur(rng: Rng, x: Pixels, level: int) -> Pixels:
    zooms = [_zoom(x, 1 + step / 100) for step in range((7, 12, 16, 21, 26)[level])]
    return np.mean([x, *zooms], axis=0)


def snow(rng: Rng, x: Pixels, level: int) -> Pixels:
    mean, spread = (0.1, 0.1, 0.15, 0.25, 0.3)[level], (0.2, 0.2, 0.3, 0.3, 0.3)[level]
    field = _zoom(rng.normal(mean, spread, (*x.shape[:2], 1)), (1, 1, 1.75, 2.25, 1.25)[level])
    field[field < (0.6, 0.5, 0.55, 0.6, 0.65)[level]] = 0
    streak = (8, 10, 10, 12, 14)[level], (3, 4, 4, 6, 12)[level], rng.uniform(-135, -45)
    flakes = _bytes(_smear(_bytes(field) / 255, *streak)) / 255
    white = np.maximum(x, 1.5 * (x @ [0.299, 0.587, 0.114])[..., None] + 0.5)
    kept = (0.95, 0.9, 0.9, 0.85, 0.8)[level]
    return kept * x + (1 - kept) * white + flakes + np.rot90(flakes, 2)


def fog(rng: Rng, x: Pixels, level: int) -> Pixels:
    density, decay = (0.2, 0.5, 0.75, 1, 1.5)[level], (3, 3, 2.5, 2, 1.75)[level]
    side = 2 ** math.ceil(math.log2(max(x.shape[:2])))
    noise, plasma = rng.uniform(-1, 1, (side, side)), np.zeros((side, side))
    half, size = side // 2, 100.0
    while half:
        diagonal = [(i, j) for i in (-half, half) for j in (-half, half)]
        straight = [(-half, 0), (half, 0), (0, -half), (0, half)]
        for start, around in (
            ((half, half), diagonal),
            ((0, half), straight),
            ((half, 0), straight),
        ):
            rows, columns = np.ix_(*(range(first, side, 2 * half) for first in start))
            near = sum(plasma[(rows + i) % side, (columns + j) % side] for i, j in around)
            plasma[rows, columns] = near / 4 + size**2 * noise[rows, columns]
        half, size = half // 2, size / decay
    plasma = (plasma - plasma.min()) / np.ptp(plasma)
    return (x + density * plasma[: len(x), : x.shape[1], None]) * x.max() / (x.max() + density)


def spatter(rng: Rng, x: Pixels, level: int) -> Pixels:
    mean, spread = (0.62, 0.65, 0.65, 0.65, 0.65)[level], (0.1, 0.1, 0.3, 0.1, 0.1)[level]
    liquid = _blur(rng.normal(mean, spread, x.shape[:2]), (0.7, 0.8, 1, 0.7, 0.5)[level])
    is_wet = liquid > (0.7, 0.7, 0.69, 0.69, 0.68)[level]
    if level >= 3:
        cover = _blur(is_wet.astype(float), 0.6)[..., None]
        cover[cover < 0.8] = 0
        return x * (1 - cover) + cover * np.array([63, 42, 20]) / 255
    liquid = _bytes(liquid * is_wet)
    distance = cv2.distanceTransform(255 - cv2.Canny(liquid, 50, 150), cv2.DIST_L2, 5)
    depth = cv2.equalizeHist(cv2.blur(np.minimum(distance, 20), (3, 3)).astype(np.uint8))
    lit = cv2.filter2D(depth, cv2.CV_8U, np.array([[-2.0, -1, 0], [-1, 1, 1], [0, 1, 2]]))
    shine = liquid * cv2.blur(lit, (3, 3)).astype(float)
    return x + 0.5 * shine[..., None] / max(shine.max(), 1) * np.array([175, 238, 238]) / 255


def brightness(rng: Rng, x: Pixels, level: int) -> Pixels:
    return _in_hsv(x, 2, 1, (0.05, 0.1, 0.15, 0.2, 0.3)[level])


def contrast(rng: Rng, x: Pixels, level: int) -> Pixels:
    mean = x.mean(axis=(0, 1))
    return (x - mean) * (0.75, 0.5, 0.4, 0.3, 0.15)[level] + mean


def saturate(rng: Rng, x: Pixels, level: int) -> Pixels:
    return _in_hsv(x, 1, (0.3, 0.1, 1.5, 2, 2.5)[level], (0, 0, 0, 0.1, 0.2)[level])


def elastic_transform(rng: Rng, x: Pixels, level: int) -> Pixels:
    height, width = x.shape[:2]
    side = min(height, width)
    corners = np.array([[1, 1], [-1, 1], [-1, -1]]) * (side // 3) + [height // 2, width // 2]
    moved = corners + side * (0.08, 0.07, 0.06, 0.05, 0.03)[level] * rng.uniform(-1, 1, (3, 2))
    warp = cv2.getAffineTransform(*(p[:, ::-1].astype(np.float32) for p in (corners, moved)))
    x = cv2.warpAffine(
        x.astype(np.float32), warp, (width, height), borderMode=cv2.BORDER_REFLECT_101
    )
    stddev = side * (0, 0.2, 0.06, 0.04, 0.03)[level]
    field = ndimage.gaussian_filter(
        rng.uniform(-1, 1, (height, width, 2)), (stddev, stddev, 0), truncate=3
    )
    places = np.indices((height, width)) + side * (0, 0.05, 0.08, 0.1, 0.1)[level] * np.moveaxis(
        field, 2, 0
    )
    return np.dstack(
        [ndimage.map_coordinates(x[..., c], places, order=1, mode="reflect") for c in range(3)]
    )


def pixelate(rng: Rng, x: Pixels, level: int) -> Pixels:
    image, pixels = Image.fromarray(_bytes(x)), (30, 28, 27, 24, 20)[level]
    small = image.resize(
        (image.width * pixels // 32, image.height * pixels // 32), Image.Resampling.BOX
    )
    return np.asarray(small.resize(image.size, Image.Resampling.BOX)) / 255


def jpeg_compression(rng: Rng, x: Pixels, level: int) -> Pixels:
    file = io.BytesIO()
    Image.fromarray(_bytes(x)).save(file, "JPEG", quality=(80, 65, 58, 50, 40)[level])
    return np.asarray(Image.open(file)) / 255


# Frost is missing: it needs the benchmark's photographs.
CORRUPTIONS: dict[str, Callable[[Rng, Pixels, int], Pixels]] = {
    function.__name__: function
    for function in (
        *(gaussian_noise, shot_noise, impulse_noise, speckle_noise),
        *(gaussian_blur, defocus_blur, glass_blur, motion_blur, zoom_blur),
        *(snow, fog, spatter, brightness, contrast, saturate),
        *(elastic_transform, pixelate, jpeg_compression),
    )
}

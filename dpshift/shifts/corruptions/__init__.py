"""The 19 corruptions of CIFAR-10-C (Hendrycks and Dietterich, 2019), for any images.

A corruption is a function of a key, float NHWC images in [0, 1] and a level, which is the severity
less one. The level is traced, so that a corruption compiles once for all five.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from dpshift import checks
from dpshift.shifts import check_images, check_severity
from dpshift.shifts.corruptions import blur, digital, noise, weather
from dpshift.shifts.corruptions.ops import to_bytes

CORRUPTIONS: dict[str, Callable[[jax.Array, jax.Array, jax.Array], jax.Array]] = {
    "gaussian_noise": noise.gaussian,
    "shot_noise": noise.shot,
    "impulse_noise": noise.impulse,
    "speckle_noise": noise.speckle,
    "gaussian_blur": blur.gaussian,
    "defocus_blur": blur.defocus,
    "glass_blur": blur.glass,
    "motion_blur": blur.motion,
    "zoom_blur": blur.zoom,
    "snow": weather.snow,
    "frost": weather.frost,
    "fog": weather.fog,
    "spatter": weather.spatter,
    "brightness": digital.brightness,
    "contrast": digital.contrast,
    "saturate": digital.saturate,
    "elastic_transform": digital.elastic,
    "pixelate": digital.pixelate,
    "jpeg_compression": digital.jpeg,
}
# These differ from the benchmark's, whose frost is pasted from photographs.
APPROXIMATED = ("frost",)


def corrupt(key: jax.Array, images: ArrayLike, name: str, severity: int | jax.Array) -> jax.Array:
    """Applies one of CIFAR-10-C's corruptions to a batch of images.

    Each image gets its own random draws, and its result depends on no other image's pixels.

    Args:
      key: draws the corruption's randomness.
      images: (n, height, width, channels) uint8 pixels. Unless there are three channels, each is
        taken as a grey image.
      name: gaussian_noise, shot_noise, impulse_noise, speckle_noise, gaussian_blur, defocus_blur,
        glass_blur, motion_blur, zoom_blur, snow, frost, fog, spatter, brightness, contrast,
        saturate, elastic_transform, pixelate or jpeg_compression. It is static under `jit`.
      severity: from 1 to 5. It may be traced.

    Returns:
      uint8 images of the same shape.

    Raises:
      DpshiftError: if the name or severity is unknown, or the images are not a uint8 batch.

    Example:
      >>> import jax
      >>> import numpy as np
      >>> import dpshift
      >>> grey = np.full((2, 8, 8, 3), 100, np.uint8)
      >>> dpshift.corrupt(jax.random.key(0), grey, "brightness", 4)[0, 0, 0].tolist()
      [151, 151, 151]
    """
    checks.one_of("corruption", name, CORRUPTIONS)
    check_images(images)
    if not isinstance(severity, jax.core.Tracer):
        severity = check_severity(severity)
    return _corrupt(key, images, name, severity)


@functools.partial(jax.jit, static_argnums=2)
def _corrupt(key: jax.Array, images: jax.Array, name: str, severity: jax.Array) -> jax.Array:
    if images.size == 0:
        return images
    x = CORRUPTIONS[name](key, images.astype(jnp.float32) / 255, jnp.asarray(severity) - 1)
    return to_bytes(x).astype(jnp.uint8)

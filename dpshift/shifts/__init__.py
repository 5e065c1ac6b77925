"""Pure functions that shift inputs, labels or subpopulations.

Every shift has five severities, and every shift of images takes uint8 NHWC batches.
"""

from typing import Any

import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError

SEVERITIES = (1, 2, 3, 4, 5)


def check_severity(severity: Any) -> int:
    """Returns `severity` as an integer, or raises an error if it is not from 1 to 5."""
    return checks.integer("severity", severity, at_least=SEVERITIES[0], at_most=SEVERITIES[-1])


def is_images(x: Any) -> bool:
    """Returns whether `x` is a uint8 NHWC batch."""
    return getattr(x, "ndim", 0) == 4 and x.dtype == np.uint8


def check_images(images: Any) -> None:
    """Raises an error unless `images` is a uint8 NHWC batch."""
    if not is_images(images):
        is_one = hasattr(images, "shape")
        raise DpshiftError(
            "this shift needs uint8 images shaped (n, height, width, channels), not "
            + (f"{images.dtype} of shape {images.shape}" if is_one else "several inputs")
        )

"""Pure functions that shift inputs, labels or subpopulations."""

from typing import Any

import numpy as np

from dpshift import checks
from dpshift.checks import DpshiftError

SEVERITIES = (1, 2, 3, 4, 5)


def check_severity(severity: Any) -> int:
    return checks.integer("severity", severity, at_least=SEVERITIES[0], at_most=SEVERITIES[-1])


def is_images(x: Any) -> bool:
    return x.ndim == 4 and x.dtype == np.uint8


def check_images(images: Any) -> None:
    if not is_images(images):
        raise DpshiftError(
            "this shift needs uint8 images shaped (n, height, width, channels), not "
            f"{images.dtype} of shape {images.shape}"
        )

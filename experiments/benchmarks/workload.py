"""The step that every contender takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from dpshift.models import CifarCNN

LEARNING_RATE, MOMENTUM, CLIP_NORM = 0.1, 0.9, 1.0


class Workload(NamedTuple):
    params: Any
    images: np.ndarray
    labels: np.ndarray

    @classmethod
    def create(cls, batch_size: int) -> "Workload":
        rng = np.random.default_rng(0)
        images = rng.random((batch_size, 32, 32, 3), np.float32)
        params = CifarCNN().init(jax.random.key(0), images[:1])
        return cls(params, images, rng.integers(10, size=batch_size, dtype=np.int32))


class Contender(NamedTuple):
    """`step(noise_multiplier)` waits for its update, and returns the last layer's change so far.

    Clipping scales that change by a norm over all layers, so it shows any disagreement on them.
    """

    name: str
    chunk_size: int | None
    step: Callable[[float], np.ndarray]
    is_private: bool = True
    has_fixed_batch: bool = True

    @property
    def label(self) -> str:
        return f"{self.name} in chunks of {self.chunk_size or 'its default size'}"

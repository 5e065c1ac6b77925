"""The models, the synthetic data and the step that every contender takes."""

import dataclasses
import functools
from typing import Any, Protocol

import flax.linen as nn
import jax
import numpy as np

from dpshift import models

LEARNING_RATE, MOMENTUM, CLIP_NORM, SIGMA = 0.01, 0.9, 1.0, 1.0
ROWS = 50_000
IS_CPU = jax.default_backend() == "cpu"


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """`batch_sizes` and the peers' `chunk_sizes` are for a CPU. Inputs are pixels or tokens."""

    name: str
    model: nn.Module
    row_shape: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    chunk_sizes: tuple[int, ...]

    @functools.cached_property
    def data(self) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng(0), (ROWS, *self.row_shape)
        if isinstance(self.model, models.Transformer):
            x: np.ndarray = rng.integers(self.model.vocabulary, size=shape, dtype=np.int32)
        else:
            x = rng.integers(256, size=shape, dtype=np.uint8)
        return x, rng.integers(10, size=ROWS, dtype=np.int32)

    @functools.cached_property
    def on_device(self) -> tuple[jax.Array, jax.Array]:
        return jax.block_until_ready(jax.device_put(self.data))

    @functools.cached_property
    def params(self) -> Any:
        x = self.data[0][:1]
        x = x.astype(np.float32) if x.dtype == np.uint8 else x
        return jax.device_get(jax.jit(self.model.init)(jax.random.key(0), x)["params"])


WORKLOADS = {
    w.name: w
    for w in (
        Workload(
            "logistic", models.LogisticRegression(10), (28, 28, 1), (32, 1024), (48, 256, 1120)
        ),
        Workload("grey_cnn", models.GreyCNN(), (28, 28, 1), (32, 1024), (16, 48, 256)),
        Workload("cifar_cnn", models.CifarCNN(), (32, 32, 3), (32, 256), (8, 40)),
        Workload("resnet18", models.ResNet18(10), (32, 32, 3), (32, 128), (8, 40)),
        Workload("transformer", models.Transformer(10), (64,), (32, 256), (8, 40)),
    )
}


class Contender(Protocol):
    """Trains the workload with Nesterov momentum, from its parameters, on Poisson batches."""

    def first_gradient(self, rows: np.ndarray) -> Any:
        """The noiseless mean gradient that it applies for these rows, laid out as Flax has it."""

    def steps(self, count: int) -> int:
        """Takes noisy steps, waits for them, and returns how many rows they drew."""

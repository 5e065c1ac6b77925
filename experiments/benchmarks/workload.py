"""The models, the synthetic data and the step that every contender takes."""

import dataclasses
import functools
import math
from typing import Any, Protocol

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from dpshift import models
from flax_models import CLASSES, GPT2, MLP, Recurrent, ViT

LEARNING_RATE, MOMENTUM, CLIP_NORM, SIGMA = 0.01, 0.9, 1.0, 1.0
ROWS = 50_000
IS_CPU = jax.default_backend() == "cpu"
_RANK = 8
_MOST_VALUES = 2**28  # of a dataset


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """Inputs are pixels or tokens.

    Attributes:
      chunk_sizes: those that the peers try on a CPU.
      adapted: the layers of each block that get LoRA, as `W + A @ B`. All else is then frozen.
    """

    name: str
    model: Any
    row_shape: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    chunk_sizes: tuple[int, ...]
    adapted: tuple[str, ...] = ()

    @property
    def rows(self) -> int:
        return min(ROWS, _MOST_VALUES // math.prod(self.row_shape))

    def _made(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng(0), (rows, *self.row_shape)
        if vocabulary := getattr(self.model, "vocabulary", None):
            x: np.ndarray = rng.integers(vocabulary, size=shape, dtype=np.int32)
        else:
            x = rng.integers(256, size=shape, dtype=np.uint8)
        if isinstance(self.model, GPT2):
            return x, np.roll(x, -1, axis=1)
        return x, rng.integers(CLASSES, size=rows, dtype=np.int32)

    @functools.cached_property
    def data(self) -> tuple[np.ndarray, np.ndarray]:
        return self._made(self.rows)

    @functools.cached_property
    def on_device(self) -> tuple[jax.Array, jax.Array]:
        return jax.block_until_ready(jax.device_put(self.data))

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """Those that are "trained", and those that are "frozen"."""
        x = self._made(1)[0]
        x = x.astype(np.float32) if x.dtype == np.uint8 else x
        params = jax.device_get(jax.jit(self.model.init)(jax.random.key(0), x)["params"])
        if not self.adapted:
            return {"trained": params, "frozen": {}}
        rng, adapters = np.random.default_rng(0), {}
        for (*layer, role), kernel in traverse_util.flatten_dict(params).items():
            if len(layer) == 2 and layer[1] in self.adapted and role == "kernel":
                shapes = {"down": (len(kernel), _RANK), "up": (_RANK, kernel.shape[1])}
                for name, shape in shapes.items():
                    adapters[*layer, name] = rng.standard_normal(shape, np.float32) / 50
        return {"trained": traverse_util.unflatten_dict(adapters), "frozen": params}

    @property
    def params(self) -> Any:
        return self.variables["trained"]

    def merged(self, variables: Any) -> Any:
        """The model's own parameters."""
        if not self.adapted:
            return variables["trained"]
        params = traverse_util.flatten_dict(variables["frozen"])
        for block, layers in variables["trained"].items():
            for layer, adapter in layers.items():
                params[block, layer, "kernel"] += adapter["down"] @ adapter["up"]
        return traverse_util.unflatten_dict(params)


def flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _sized(on_a_cpu: Any, in_earnest: Any) -> Any:
    return on_a_cpu if IS_CPU else in_earnest


def _shipped(name: str, model: Any, shape: Any, batch: int, chunks: tuple[int, ...]) -> Workload:
    return Workload(name, model, shape, _sized((32, batch), (64, 1024)), chunks)


def _gpt2(name: str, layout: str = "unrolled", adapted: tuple[str, ...] = ()) -> Workload:
    model = GPT2(*_sized((16384, 256, 4), (50304, 768, 12)), layout)  # type: ignore[call-arg]
    return Workload(name, model, (_sized(32, 128),), (32,), (8, 40), adapted)


def _mlp(name: str, adapted: tuple[str, ...] = (), **options: Any) -> Workload:
    model = MLP(_sized(768, 2048), _sized(4, 8), **options)
    return Workload(
        name, model, (16, 16, 1), _sized((256, 1024), (4096,)), (32, 304, 1120), adapted
    )


def _recurrent(name: str, cell: Any) -> Workload:
    model = Recurrent(cell, _sized(5000, 10_000), _sized(256, 512))
    return Workload(name, model, (_sized(32, 128),), (_sized(64, 256),), (16, 88))


WORKLOADS = {
    w.name: w
    for w in (
        _shipped("logistic", models.LogisticRegression(10), (28, 28, 1), 1024, (48, 256, 1120)),
        _shipped("grey_cnn", models.GreyCNN(), (28, 28, 1), 1024, (16, 48, 256)),
        _shipped("cifar_cnn", models.CifarCNN(), (32, 32, 3), 256, (8, 40)),
        _shipped("resnet18", models.ResNet18(10), (32, 32, 3), 128, (8, 40)),
        _shipped("transformer", models.Transformer(10), (64,), 256, (8, 40)),
        _gpt2("gpt2"),
        _gpt2("gpt2_scanned", "scanned"),
        _gpt2("gpt2_lora", adapted=("Dense_0", "Dense_1")),
        Workload(
            "vit",
            _sized(ViT(256, 4), ViT(768, 12)),
            _sized((96, 96, 3), (224, 224, 3)),
            (_sized(32, 64),),
            (8, 40),
        ),
        _mlp("mlp_repeated", layout="repeated"),
        _mlp("mlp_scanned", layout="scanned"),
        _mlp("mlp_lora", adapted=("Dense_0",)),
        _mlp("mlp_weight_norm", is_weight_normed=True),
        _recurrent("lstm", nn.OptimizedLSTMCell),
        _recurrent("gru", nn.GRUCell),
        Workload(
            "wrn", models.WideResNet(width=_sized(2, 4)), (32, 32, 3), (_sized(32, 512),), (8, 40)
        ),
    )
}


class Contender(Protocol):
    """Trains the workload with Nesterov momentum, from its parameters, on Poisson batches."""

    def first_gradient(self, rows: np.ndarray) -> Any:
        """The noiseless mean gradient that it applies for these rows, laid out as Flax has it."""

    def steps(self, count: int) -> int:
        """Takes noisy steps, waits for them, and returns how many rows they drew."""

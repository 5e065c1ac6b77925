"""dpshift's models in PyTorch, with the same weights under the same names."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

# The axes of a Flax weight, in PyTorch's order.
_AXES = {"Conv": (3, 2, 0, 1), "Dense": (1, 0)}
_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight", "bias": "bias"}

# (the kind of the next layer, its input) -> its output
Next = Callable[[str, Any], Any]


def _logistic(layer: Next, x: Any) -> Any:
    return layer("Dense", _flat(x))


def _flat(x: Any) -> Any:
    return x.permute(0, 2, 3, 1).flatten(1)


def _grey_cnn(layer: Next, x: Any) -> Any:
    for _ in range(2):
        x = functional.max_pool2d(layer("Conv", x).tanh(), 2, 1)
    return layer("Dense", layer("Dense", _flat(x)).tanh())


def _cifar_cnn(layer: Next, x: Any) -> Any:
    x = (x - 0.45) / 0.225
    for _ in range(3):
        x = functional.max_pool2d(layer("Conv", layer("Conv", x).tanh()), 2).tanh()
    return layer("Dense", layer("Dense", _flat(x)).tanh())


def _resnet18(layer: Next, x: Any) -> Any:
    def normed(x: Any) -> Any:
        return layer("GroupNorm", layer("Conv", x))

    x = functional.max_pool2d(normed(x).relu(), 3, 2, 1)
    for _ in range(8):
        y = normed(normed(x).relu())
        x = (y + (x if x.shape == y.shape else normed(x))).relu()
    return layer("Dense", x.mean((2, 3)))


def _transformer(layer: Next, tokens: Any) -> Any:
    rows, length = tokens.shape
    places = torch.arange(length, device=tokens.device).repeat(rows, 1)
    x = layer("Embed", tokens) + layer("Embed", places)
    for _ in range(2):
        projected = layer("Dense", layer("LayerNorm", x))
        heads = projected.reshape(rows, length, 3, 4, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*heads)
        x = x + layer("Dense", attended.transpose(1, 2).reshape(rows, length, -1))
        hidden = functional.gelu(layer("Dense", layer("LayerNorm", x)), approximate="tanh")
        x = x + layer("Dense", hidden)
    return layer("Dense", layer("LayerNorm", x).mean(1))


_FORWARD = {f.__name__[1:]: f for f in (_logistic, _grey_cnn, _cifar_cnn, _resnet18, _transformer)}


def _convolution(model: str, name: str, side: int, inputs: int, outputs: int, bias: bool) -> Any:
    stride, padding = 1, side // 2
    if model == "grey_cnn":
        stride, padding = 2, 2 if name == "Conv_0" else 0
    elif model == "resnet18" and inputs != outputs:
        stride = 2
    return nn.Conv2d(inputs, outputs, side, stride, padding, bias=bias)


def _layer(model: str, name: str, weights: dict[str, np.ndarray]) -> Any:
    kind, shape = name.split("_")[0], max((w.shape for w in weights.values()), key=len)
    if kind == "Conv":
        return _convolution(model, name, shape[0], shape[2], shape[3], "bias" in weights)
    return {
        "Dense": nn.Linear,
        "Embed": nn.Embedding,
        "GroupNorm": lambda channels: nn.GroupNorm(32, channels),
        "LayerNorm": lambda width: nn.LayerNorm(width, eps=1e-6),
    }[kind](*shape)


class Twin(nn.Module):
    """Flax numbers the layers of each kind in the order of their use, and so does `forward`."""

    def __init__(self, model: str, params: dict[str, Any]) -> None:
        super().__init__()
        self._forward, self._weights = _FORWARD[model], dict(params)
        if "positions" in params:
            self._weights["Embed_1"] = {"embedding": self._weights.pop("positions")}
        self.layers = nn.ModuleDict({n: _layer(model, n, w) for n, w in self._weights.items()})
        for name, weights in self._weights.items():
            for role, weight in weights.items():
                moved = weight.transpose(self._axes(name, role, weight.ndim))
                getattr(self.layers[name], _NAMES[role]).data = torch.tensor(moved.copy())

    @staticmethod
    def _axes(name: str, role: str, ndim: int) -> tuple[int, ...]:
        return _AXES[name.split("_")[0]] if role == "kernel" else tuple(range(ndim))

    def forward(self, x: Any) -> Any:
        used: collections.Counter[str] = collections.Counter()

        def layer(kind: str, x: Any) -> Any:
            used[kind] += 1
            return self.layers[f"{kind}_{used[kind] - 1}"](x)

        return self._forward(layer, x / 255 if x.dtype == torch.uint8 else x)

    def as_flax(self, value_of: Callable[[Any], Any]) -> dict[str, Any]:
        """`value_of(parameter)` for every parameter, laid out like the Flax model's."""

        def restored(name: str, role: str) -> np.ndarray:
            value = value_of(getattr(self.layers[name], _NAMES[role])).cpu().numpy()
            return value.transpose(np.argsort(self._axes(name, role, value.ndim)))

        tree: dict[str, Any] = {
            name: {role: restored(name, role) for role in weights}
            for name, weights in self._weights.items()
        }
        if "Embed_1" in tree:
            tree["positions"] = tree.pop("Embed_1")["embedding"]
        return tree

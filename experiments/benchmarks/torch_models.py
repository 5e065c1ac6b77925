"""The benchmark's models in PyTorch, with the same weights under the same names."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from flax import traverse_util
from torch import nn
from torch.nn import functional

from flax_models import HEAD_WIDTH, PATCH
from workload import Workload, flat

# The axes of a Flax kernel, in PyTorch's order.
_AXES = {4: (3, 2, 0, 1), 2: (1, 0)}
_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}

# (a layer's name, or the kind of the next one; its input) -> its output
Next = Callable[[str, Any], Any]
Layers = dict[str, dict[str, np.ndarray]]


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


def _wrn(layer: Next, x: Any) -> Any:
    def normed(x: Any) -> Any:
        return layer("StandardisedConv", layer("GroupNorm", x.relu()))

    x = layer("StandardisedConv", (x - 0.47) / 0.25)
    for _ in range(3):
        x = normed(x) + normed(normed(x))
        x = x + normed(normed(x))
    return layer("Dense", layer("GroupNorm", x.relu()).mean((2, 3)))


def _with_places(layer: Next, x: Any) -> Any:
    return x + layer("Embed", torch.arange(x.shape[1], device=x.device).repeat(len(x), 1))


def _attention(layer: Next, x: Any, depth: int, heads: int, *, is_causal: bool = False) -> Any:
    rows, length, _ = x.shape
    for _ in range(depth):
        projected = layer("Dense", layer("LayerNorm", x))
        by_head = projected.reshape(rows, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(*by_head, is_causal=is_causal)
        x = x + layer("Dense", attended.transpose(1, 2).reshape(rows, length, -1))
        hidden = functional.gelu(layer("Dense", layer("LayerNorm", x)), approximate="tanh")
        x = x + layer("Dense", hidden)
    return x


def _transformer(layer: Next, tokens: Any) -> Any:
    x = _attention(layer, _with_places(layer, layer("Embed", tokens)), 2, 4)
    return layer("Dense", layer("LayerNorm", x).mean(1))


def _gpt2(layer: Next, tokens: Any, model: Any) -> Any:
    x = _with_places(layer, layer("Embed", tokens))
    x = _attention(layer, x, model.depth, model.width // HEAD_WIDTH, is_causal=True)
    return layer("Tied", layer("LayerNorm", x))


def _vit(layer: Next, images: Any, model: Any) -> Any:
    # Opacus's `ew` needs the convolution's gradient contiguous, which a transpose would not give.
    x = functional.pad(torch.stack(layer("Conv", images).flatten(2).unbind(2), 1), (0, 0, 1, 0))
    x = _attention(layer, _with_places(layer, x), model.depth, model.width // HEAD_WIDTH)
    return layer("Dense", layer("LayerNorm", x[:, 0]))


def _mlp(layer: Next, images: Any, model: Any) -> Any:
    x, is_repeated = layer("Dense", _flat(images)), model.layout == "repeated"
    for _ in range(model.depth):
        x = x + layer("Dense_1" if is_repeated else "Dense", x).tanh()
    return layer("Dense_2" if is_repeated else "Dense", x)


# As in Opacus's DPLSTM and DPGRU, a cell is a loop over linear layers that serve all its gates.
def _lstm(layer: Next, tokens: Any, model: Any) -> Any:
    state = memory = torch.zeros(len(tokens), model.width, device=tokens.device)
    for x in layer("Dense_1", layer("Embed", tokens)).unbind(1):
        write, keep, new, read = (x + layer("Dense_2", state)).chunk(4, dim=1)
        memory = keep.sigmoid() * memory + write.sigmoid() * new.tanh()
        state = read.sigmoid() * memory.tanh()
    return layer("Dense_0", state)


def _gru(layer: Next, tokens: Any, model: Any) -> Any:
    state = torch.zeros(len(tokens), model.width, device=tokens.device)
    for x in layer("Dense_1", layer("Embed", tokens)).unbind(1):
        reset, keep = (x[:, : 2 * model.width] + layer("Dense_2", state)).sigmoid().chunk(2, dim=1)
        new = (x[:, 2 * model.width :] + reset * layer("Dense_3", state)).tanh()
        state = new + keep * (state - new)
    return layer("Dense_0", state)


_SHIPPED = {
    f.__name__[1:]: f for f in (_logistic, _grey_cnn, _cifar_cnn, _resnet18, _transformer, _wrn)
}
_OTHERS = {f.__name__[1:]: f for f in (_gpt2, _vit, _mlp, _lstm, _gru)}
_GATES = {
    "lstm": (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),
    "gru": (("ir", "iz", "in"), ("hr", "hz"), ("hn",)),
}


class _Standardised(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, side: int, stride: int) -> None:
        super().__init__(inputs, outputs, side, stride)
        self.gain = nn.Parameter(torch.ones(outputs))

    def forward(self, x: Any) -> Any:
        centred = self.weight - self.weight.mean((1, 2, 3), keepdim=True)
        scales = self.gain * centred.square().sum((1, 2, 3)).clamp(min=1e-4).rsqrt()
        margin = self.kernel_size[0] // 2
        if self.stride[0] == 2 and margin:  # JAX pads only the far sides
            x, margin = functional.pad(x, (0, 1, 0, 1)), 0
        kernel = centred * scales.reshape(-1, 1, 1, 1)
        return functional.conv2d(x, kernel, self.bias, self.stride, margin)


class _WeightNormed(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.gain = nn.Parameter(torch.ones(outputs))

    def forward(self, x: Any) -> Any:
        kernel = self.weight * (self.gain / self.weight.norm(dim=1))[:, None]
        return functional.linear(x, kernel, self.bias)


def _convolution(model: str, name: str, side: int, inputs: int, outputs: int, bias: bool) -> Any:
    stride, padding = 1, side // 2
    if model == "wrn":
        return _Standardised(inputs, outputs, side, 2 if 16 < inputs < outputs else 1)
    if model == "grey_cnn":
        stride, padding = 2, 2 if name == "Conv_0" else 0
    elif model == "resnet18" and inputs != outputs:
        stride = 2
    elif model == "vit":
        stride, padding = PATCH, 0
    return nn.Conv2d(inputs, outputs, side, stride, padding, bias=bias)


def _layer(model: str, name: str, weights: dict[str, np.ndarray]) -> Any:
    kind, shape = name.split("_")[0], max((w.shape for w in weights.values()), key=len)
    if kind.endswith("Conv"):
        return _convolution(model, name, shape[0], shape[2], shape[3], "bias" in weights)
    if kind == "Dense":
        return _WeightNormed(*shape) if "gain" in weights else nn.Linear(*shape, "bias" in weights)
    return {
        "Embed": nn.Embedding,
        "GroupNorm": lambda channels: nn.GroupNorm(16 if model == "wrn" else 32, channels),
        "LayerNorm": lambda width: nn.LayerNorm(width, eps=1e-6),
    }[kind](*shape)


def _as_layers(workload: Workload, variables: Any) -> Layers:
    """Takes blocks apart, and numbers the layers of each kind in the order of their first use.

    LoRA becomes two more layers beside the frozen one, as PyTorch's users have it.
    """
    parts = [traverse_util.flatten_dict(variables[part]) for part in ("frozen", "trained")]
    params = traverse_util.unflatten_dict(parts[0] | parts[1])
    if "positions" in params:
        params["Embed_1"] = {"embedding": params.pop("positions")}
    cell = params.pop("Cell", {})
    for number, gates in enumerate(_GATES.get(workload.name, ()), start=1):
        params[f"Dense_{number}"] = jax.tree.map(lambda *w: np.hstack(w), *map(cell.get, gates))
    blocks = [params.pop(name) for i in range(len(params)) if (name := f"Block_{i}") in params]
    if stack := params.pop("Blocks", None):
        blocks = [jax.tree.map(lambda w, i=i: w[i], stack) for i in range(workload.model.depth)]
    for block in blocks:
        for gain in block.pop("WeightNorm_0", {}).values():
            block["Dense_0"]["gain"] = gain
    stem = [{"Dense_0": params.pop("Dense_0")}] if workload.name.startswith("mlp") else []
    counters: dict[str, Any] = collections.defaultdict(itertools.count)
    layers: Layers = {}
    for group in (*stem, *blocks, params):
        for name in sorted(group, key=lambda name: int(name.split("_")[1])):
            kind, weights = name.split("_")[0], group[name]
            own = f"{kind}_{next(counters[kind])}"
            layers |= {
                f"{own}_{r}": {"kernel": weights.pop(r)} for r in ("down", "up") if r in weights
            }
            layers[own] = weights
    return layers


def _axes(role: str, ndim: int) -> tuple[int, ...]:
    return _AXES[ndim] if role == "kernel" else tuple(range(ndim))


class Twin(nn.Module):
    """A workload's model, out of layers that Opacus has rules for wherever it has any."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._workload, self._family = workload, workload.name.split("_")[0]
        layers = _as_layers(workload, workload.variables)
        self.layers = nn.ModuleDict({n: _layer(workload.name, n, w) for n, w in layers.items()})
        for name, weights in layers.items():
            for role, weight in weights.items():
                parameter = self._parameter(name, role)
                parameter.data = torch.tensor(weight.transpose(_axes(role, weight.ndim)).copy())
                parameter.requires_grad = not workload.adapted or name.endswith(("down", "up"))
        if self._family == "gpt2":
            table = self.layers["Embed_0"].weight
            self.layers["Tied"] = nn.Linear(*table.shape[::-1], bias=False)
            self.layers["Tied"].weight = table

    def _parameter(self, name: str, role: str) -> Any:
        return getattr(self.layers[name], _NAMES.get(role, role))

    def forward(self, x: Any) -> Any:
        used: collections.Counter[str] = collections.Counter()

        def layer(name: str, x: Any) -> Any:
            if name not in self.layers:
                used[name] += 1
                name = f"{name}_{used[name] - 1}"
            if f"{name}_up" in self.layers:
                return self.layers[name](x) + layer(f"{name}_up", layer(f"{name}_down", x))
            return self.layers[name](x)

        x = x / 255 if x.dtype == torch.uint8 else x
        if self._family in _OTHERS:
            return _OTHERS[self._family](layer, x, self._workload.model)
        return _SHIPPED[self._workload.name](layer, x)

    def as_flax(self, value_of: Callable[[Any], Any]) -> np.ndarray:
        """`value_of(parameter)` for the trained parameters, in the order of the Flax model's."""
        leaves, structure = jax.tree.flatten(self._workload.params)
        found = np.zeros_like(flat(leaves))
        # Each entry's own number goes the way that the weights went.
        numbers = np.split(np.arange(len(found)), np.cumsum([leaf.size for leaf in leaves])[:-1])
        places = jax.tree.unflatten(
            structure, [n.reshape(x.shape) for n, x in zip(numbers, leaves, strict=True)]
        )
        layers = _as_layers(self._workload, self._workload.variables | {"trained": places})
        for name, weights in layers.items():
            for role, place in weights.items():
                if (parameter := self._parameter(name, role)).requires_grad:
                    found[place.transpose(_axes(role, place.ndim))] = value_of(parameter).cpu()
        return found

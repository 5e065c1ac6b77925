"""The forward pass of a pretrained ResNet, from weights under timm's and torchvision's names."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from dpshift.models.resnet import padding_for, stem_pool

# Each convolution's kernel (HWIO) and bias, by its name.
Layers = dict[str, tuple[Any, Any]]


def folded(weights: Mapping[str, np.ndarray]) -> Layers:
    """Folds each frozen BatchNorm into the convolution before it."""
    layers = {}
    for name, kernel in weights.items():
        if kernel.ndim == 4:
            name = name.removesuffix(".weight")
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            scale, shift, mean, variance = (
                weights[f"{norm}.{part}"].astype(np.float32)
                for part in ("weight", "bias", "running_mean", "running_var")
            )
            scale /= np.sqrt(variance + 1e-5)
            layers[name] = (kernel.transpose(2, 3, 1, 0) * scale, shift - mean * scale)
    return layers


def pooled_features(layers: Layers, x: jax.Array) -> jax.Array:
    """The mean of the last block's output over a batch of normalised RGB images."""

    def conv(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel, bias = layers[name]
        x, padding = padding_for(x, len(kernel), is_forward_only=True)
        layout = ("NHWC", "HWIO", "NHWC")
        convolve = functools.partial(jax.lax.conv_general_dilated, dimension_numbers=layout)
        return convolve(x, kernel, (stride, stride), padding) + bias

    x = stem_pool(jax.nn.relu(conv("conv1", x, 2)))
    places = {tuple(map(int, n[5:].split(".")[:2])) for n in layers if n.startswith("layer")}
    for stage, number in sorted(places):
        block, stride = f"layer{stage}.{number}", 2 if stage > 1 and number == 0 else 1
        if f"{block}.conv3" in layers:
            y = jax.nn.relu(conv(f"{block}.conv1", x))
            y = conv(f"{block}.conv3", jax.nn.relu(conv(f"{block}.conv2", y, stride)))
        else:
            y = conv(f"{block}.conv2", jax.nn.relu(conv(f"{block}.conv1", x, stride)))
        if f"{block}.downsample.0" in layers:
            x = conv(f"{block}.downsample.0", x, stride)
        x = jax.nn.relu(x + y)
    return x.mean(axis=(1, 2))

"""A pretrained ResNet: its weights from Hugging Face or a folder, and its forward pass.

The weights go by timm's and torchvision's names, in a safetensors file, which holds no code.
"""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from dpshift.checks import DpshiftError
from dpshift.data.readers import files
from dpshift.models.pretrained.hub import CONFIG, WEIGHTS, ModelFiles
from dpshift.models.resnet import padding_for, stem_pool

_ARCHITECTURES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_FIX = "name a timm ResNet, such as timm/resnet18.a1_in1k, or a folder with a copy of one"

# Each convolution's kernel (HWIO) and bias, by its name.
Layers = dict[str, tuple[Any, Any]]


class ResNetWeights(NamedTuple):
    """A pretrained ResNet, ready for `pooled_features`.

    Attributes:
      layers: the convolutions, with BatchNorm folded in.
      mean, stddev: of each RGB channel in the model's training images, with pixels in [0, 1].
      digest: a hash of all of these, which tells one model's cached features from another's.
    """

    layers: Layers
    mean: list[float]
    stddev: list[float]
    digest: str


def load_weights(model: ModelFiles) -> ResNetWeights:
    """Loads a model from its files."""
    config = model.settings(CONFIG)
    if config.get("architecture") not in _ARCHITECTURES:
        raise DpshiftError(f"{model.name} is not a plain ResNet; {_FIX}")
    try:
        mean, stddev = (config["pretrained_cfg"][name] for name in ("mean", "std"))
    except (KeyError, TypeError) as error:
        raise files.damaged(model.path(CONFIG), repr(error)) from error
    try:
        layers = fold_batch_norms(dict(model.tensors()))
        layers["conv1"]  # a file without it holds no ResNet
    except KeyError as error:
        raise files.damaged(model.path(WEIGHTS), repr(error)) from error
    digest = hashlib.sha256(model.path(WEIGHTS).read_bytes() + repr((mean, stddev)).encode())
    return ResNetWeights(layers, mean, stddev, digest.hexdigest()[:16])


def fold_batch_norms(weights: Mapping[str, np.ndarray]) -> Layers:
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
    """Returns the last block's output, averaged over positions, for normalised RGB images."""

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

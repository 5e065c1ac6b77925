"""A pretrained ResNet: its weights from Hugging Face or a folder, and its forward pass.

The weights go by timm's and torchvision's names, in a safetensors file, which holds no code.
"""

import functools
import hashlib
import importlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.readers import files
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


def load_weights(model: str) -> ResNetWeights:
    """Loads a model by its name on Hugging Face, or from a folder that holds its two files."""
    path = _model_file(model, "config.json")
    limits.CONFIG_BYTES.check_file(path)
    try:
        config = json.loads(path.read_bytes())
        if config.get("architecture") not in _ARCHITECTURES:
            raise DpshiftError(f"{model} is not a plain ResNet; {_FIX}")
        mean, stddev = (config["pretrained_cfg"][name] for name in ("mean", "std"))
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise files.damaged(path, repr(error)) from error
    path, safetensors = _model_file(model, "model.safetensors"), _import_extra("safetensors")
    limits.FILE_BYTES.check_file(path)
    raw = path.read_bytes()
    try:
        layers = fold_batch_norms(_import_extra("safetensors.numpy").load(raw))
        layers["conv1"]  # a file without it holds no ResNet
    except (safetensors.SafetensorError, KeyError) as error:
        raise files.damaged(path, repr(error)) from error
    digest = hashlib.sha256(raw + repr((mean, stddev)).encode()).hexdigest()
    return ResNetWeights(layers, mean, stddev, digest[:16])


def _model_file(model: str, name: str) -> Path:
    """Returns the path of one of the model's files, and downloads it if needed."""
    if (folder := Path(model).expanduser()).exists():
        if not (folder / name).is_file():
            raise DpshiftError(f"there is no {folder / name}; {_FIX}")
        return folder / name
    hub = _import_extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(model, name))
    except Exception as error:  # the client raises its HTTP library's errors too
        raise DpshiftError(
            f"cannot get {name} of {model} from Hugging Face ({type(error).__name__}); check the "
            f"connection, and {_FIX}"
        ) from error


def _import_extra(module: str) -> Any:
    """Imports a module that only the `features` extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DpshiftError(
            f"pretrained features need {module}; run `pip install 'dpshift[features]'`"
        ) from error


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

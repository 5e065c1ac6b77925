"""A pretrained ResNet from Hugging Face or a folder. Safetensors files hold no code."""

import hashlib
import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.readers import files
from dpshift.features import resnet

_ARCHITECTURES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_FIX = "name a timm ResNet, such as timm/resnet18.a1_in1k, or a folder with a copy of one"


class Weights(NamedTuple):
    """`mean` and `stddev` are of the RGB pixels, from 0 to 1, that the model was trained on."""

    layers: resnet.Layers
    mean: list[float]
    stddev: list[float]
    digest: str


def load(model: str) -> Weights:
    path = _file(model, "config.json")
    limits.CONFIG_BYTES.check_file(path)
    try:
        config = json.loads(path.read_bytes())
        if config.get("architecture") not in _ARCHITECTURES:
            raise DpshiftError(f"{model} is not a plain ResNet; {_FIX}")
        mean, stddev = (config["pretrained_cfg"][name] for name in ("mean", "std"))
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise files.damaged(path, repr(error)) from error
    path, safetensors = _file(model, "model.safetensors"), _extra("safetensors")
    limits.FILE_BYTES.check_file(path)
    raw = path.read_bytes()
    try:
        layers = resnet.folded(_extra("safetensors.numpy").load(raw))
        layers["conv1"]
    except (safetensors.SafetensorError, KeyError) as error:
        raise files.damaged(path, repr(error)) from error
    digest = hashlib.sha256(raw + repr((mean, stddev)).encode()).hexdigest()
    return Weights(layers, mean, stddev, digest[:16])


def _extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DpshiftError(
            f"pretrained features need {module}; run `pip install 'dpshift[features]'`"
        ) from error


def _file(model: str, name: str) -> Path:
    if (folder := Path(model).expanduser()).exists():
        if not (folder / name).is_file():
            raise DpshiftError(f"there is no {folder / name}; {_FIX}")
        return folder / name
    hub = _extra("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(model, name))
    except Exception as error:  # the client raises its HTTP library's errors too
        raise DpshiftError(
            f"cannot get {name} of {model} from Hugging Face ({type(error).__name__}); check the "
            f"connection, and {_FIX}"
        ) from error

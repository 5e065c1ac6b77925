"""Flax models by name. Each maps a batch of inputs to logits."""

from collections.abc import Callable

import flax.linen as nn

from dpshift.models.cnn import CifarCNN, GreyCNN
from dpshift.models.linear import LogisticRegression
from dpshift.models.resnet import ResNet18
from dpshift.models.transformer import Transformer
from dpshift.models.wide_resnet import WideResNet

# Each is called with the number of classes, or with 1 for regression.
MODELS: dict[str, Callable[[int], nn.Module]] = {
    "logistic": LogisticRegression,
    "cifar_cnn": CifarCNN,
    "grey_cnn": GreyCNN,
    "resnet18": ResNet18,
    "wrn16_4": WideResNet,
}

__all__ = [
    "MODELS",
    "CifarCNN",
    "GreyCNN",
    "LogisticRegression",
    "ResNet18",
    "Transformer",
    "WideResNet",
]

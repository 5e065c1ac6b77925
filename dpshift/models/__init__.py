"""Flax models by name. Each maps a batch of inputs to logits."""

from collections.abc import Callable

import flax.linen as nn

from dpshift.models.cnn import CifarCNN, GreyCNN
from dpshift.models.linear import LogisticRegression

# Each is called with the number of classes.
MODELS: dict[str, Callable[[int], nn.Module]] = {
    "logistic": LogisticRegression,
    "cifar_cnn": CifarCNN,
    "grey_cnn": GreyCNN,
}

__all__ = ["MODELS", "CifarCNN", "GreyCNN", "LogisticRegression"]

"""Flax models, each of which maps a batch of inputs to logits, and pretrained features.

To add a model, write a linen module in a file of its own, import it here and give it a line in
`MODELS`. Studies and `dpshift train` then take its name, and released files of it can be loaded.
Its first field is the number of outputs. Any other fields need defaults and must be positive
integers, since a released file stores them as such.

Example:
  >>> from dpshift import models
  >>> models.MODELS["logistic"](3).num_classes
  3
"""

import flax.linen as nn

from dpshift.models.cnn import CifarCNN, GreyCNN
from dpshift.models.linear import LogisticRegression
from dpshift.models.resnet import ResNet18
from dpshift.models.transformer import Transformer
from dpshift.models.wide_resnet import WideResNet

# By the name that `--model` and a study's `model` take. Each is called with the number of classes,
# or with 1 for regression.
MODELS: dict[str, type[nn.Module]] = {
    "logistic": LogisticRegression,
    "cifar_cnn": CifarCNN,
    "grey_cnn": GreyCNN,
    "resnet18": ResNet18,
    "wrn16_4": WideResNet,
}

# Every model that a released file can rebuild without holding code. Files store these class names
# and the names of each model's fields and parameters, so none of them may change. The transformer
# is not in `MODELS` because no dataset or command gives it token numbers.
ARCHITECTURES = {model.__name__: model for model in (*MODELS.values(), Transformer)}

__all__ = ["MODELS", *ARCHITECTURES]

"""Logistic regression on frozen ResNet-18 features, under all 95 generated corruptions.

dpshift covariate --config configs/cifar10_features.py --data_dir DIR --out runs/cifar10_features

Its features take about 20 minutes on one CPU core, and are cached.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "cifar10", "train_examples": 10_000, "test_examples": 500},
            "features": {"model": "timm/resnet18.a1_in1k", "size": 128},
            "sl": {"batch_size": 512, "noise_multipliers": (0.1, 0.5, 1.5)},
        }
    )

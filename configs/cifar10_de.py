"""De et al.'s (2022) recipe for WRN-16-4 on CIFAR-10 at epsilon 1, which needs a GPU.

dpshift covariate --config configs/cifar10_de.py --data_dir DIR --out runs/cifar10_de

A private run takes 875 steps of plain SGD on 4,096 images, each seen in 16 views, and averages its
parameters. A view here moves by up to 2 pixels, where theirs moves by up to 4. ERM has no momentum
either, and its settings are not theirs.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "cifar10"},
            "model": "wrn16_4",
            "methods": ("erm", "augmented"),
            "seeds": (0, 1, 2),
            "train": {
                "epochs": 71.65,  # 875 steps
                "patience": 0,
                "validation_fraction": 0,
                "momentum": 0.0,
                "nesterov": False,
            },
            "erm": {"batch_size": 128, "learning_rate": 0.1},
            "sl": {"batch_size": 4096, "learning_rate": 2.0, "clip_norm": 1.0, "epsilons": (1.0,)},
            "augmented": {"multiplicity": 16, "averaging": 0.999},
        }
    )

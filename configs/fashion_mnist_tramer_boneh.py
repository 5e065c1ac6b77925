"""Tramer and Boneh's private Fashion-MNIST CNN. Published: 86.0% with no shift.

dpshift covariate --config configs/fashion_mnist_tramer_boneh.py --data_dir DIR --out runs/fashion

About 9 minutes on one CPU core. Add --config.methods=erm,sl to compare with ordinary training.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "fashion_mnist"},
            "model": "grey_cnn",
            "methods": ("sl",),
            "seeds": (0,),
            "train": {"epochs": 40, "patience": 0, "validation_fraction": 0, "nesterov": False},
            "sl": {
                "batch_size": 2048,
                "learning_rate": 4.0,
                "clip_norm": 0.1,
                "noise_multipliers": (2.15,),
            },
        }
    )

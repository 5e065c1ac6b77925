"""Tramer and Boneh's linear model on Fashion-MNIST's ScatterNet features. Published: 89.7%.

dpshift label --config configs/fashion_mnist_scatternet.py --data_dir DIR --out runs/fashion_scatter

About 90 seconds on one CPU core.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "fashion_mnist"},
            "features": {"model": "scatternet"},
            "methods": ("sl",),
            "seeds": (0,),
            "train": {"epochs": 40, "patience": 0, "validation_fraction": 0, "nesterov": False},
            "sl": {
                "batch_size": 8192,
                "learning_rate": 16.0,
                "clip_norm": 0.1,
                "noise_multipliers": (4.05,),
            },
        }
    )

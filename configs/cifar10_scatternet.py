"""Tramer and Boneh's linear model on CIFAR-10's ScatterNet features. Published: 67.0%.

dpshift label --config configs/cifar10_scatternet.py --data_dir DIR --out runs/cifar10_scatter

About 4 minutes on one CPU core, in 5 GB of memory.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "cifar10"},
            "features": {"model": "scatternet", "normalization": "private", "noise_multiplier": 8},
            "methods": ("sl",),
            "seeds": (0,),
            "train": {"epochs": 60, "patience": 0, "validation_fraction": 0, "nesterov": False},
            "sl": {
                "batch_size": 8192,
                "learning_rate": 4.0,
                "clip_norm": 0.1,
                "noise_multipliers": (5.67,),
            },
        }
    )

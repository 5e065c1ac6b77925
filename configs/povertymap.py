"""PovertyMap: ResNet-18 regression on five folds of countries.

dpshift subpopulation --config configs/povertymap.py --data_dir DIR --out runs/povertymap

The grid is that of "Limits of Algorithmic Stability for Distributional Generalization".
1,500 runs of up to 100 epochs, which needs a GPU, and 32 GB for the cache.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    grid = {"learning_rate": (0.001, 0.005, 0.01, 0.05, 0.1), "batch_size": (16, 32, 64, 128)}
    privacy = {"clip_norm": 1.0, "noise_multipliers": (0.1, 0.5, 1.0, 1.5)}
    return ConfigDict(
        {
            "data": {"name": "povertymap"},
            "model": "resnet18",
            "seeds": (0, 1, 2),
            "train": {"epochs": 100, "patience": 10},
            "erm": grid,
            "sl": grid | privacy,
        }
    )

"""Label shift: the CIFAR-10 CNN on test sets with imbalanced classes.

dpshift label --config configs/imbalanced_cifar.py --data_dir DIR --out runs/imbalanced_cifar

The grid is that of "Limits of Algorithmic Stability for Distributional Generalization".
1,944 runs of up to 100 epochs, which needs a GPU.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    grid = {"learning_rate": (0.1, 0.01, 0.001), "batch_size": (16, 32, 64, 512, 1024, 2048)}
    privacy = {
        "clip_norm": (0.1, 1, 3, 5, 10),
        "noise_multipliers": (0.0001, 0.001, 0.01, 0.1, 0.5, 1.0, 1.5),
    }
    return ConfigDict(
        {
            "data": {"name": "cifar10"},
            "model": "cifar_cnn",
            "seeds": (0, 1, 2),
            "train": {"epochs": 100, "patience": 10},
            "erm": grid,
            "sl": grid | privacy,
        }
    )

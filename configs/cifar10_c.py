"""Covariate shift: the CIFAR-10 CNN on the released CIFAR-10-C.

dpshift covariate --config configs/cifar10_c.py --data_dir DIR --out runs/cifar10_c

The grid is that of "Limits of Algorithmic Stability for Distributional Generalization".
1,944 runs of up to 100 epochs, which needs a GPU. Add `--dataset cifar10` to generate the
corruptions instead. The paper lists sigma 0.001 twice; the second is read as 0.01.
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
            "data": {"name": "cifar10_c"},
            "model": "cifar_cnn",
            "seeds": (0, 1, 2),
            "train": {"epochs": 100, "patience": 10},
            "erm": grid,
            "sl": grid | privacy,
        }
    )

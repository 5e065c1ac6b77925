"""The Fashion-MNIST CNN at three noise levels, on a schedule for a CPU.

dpshift covariate --config configs/fashion_mnist_cnn.py --data_dir DIR --out runs/fashion_covariate

About 55 minutes on one CPU core. Settings are fixed beforehand: DP-SGD's are Tramer and Boneh's.
The sigmas are from "Limits of Algorithmic Stability for Distributional Generalization".
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "fashion_mnist", "test_examples": 1000},
            "seeds": (0, 1, 2),
            "train": {"epochs": 20},
            # For the controls, which `--config.methods` adds.
            "noise_only": {"learning_rate": 0.2, "noise_multipliers": (1.5,)},
            "weight_decay": {"weight_decay": 0.001},
            "augmented": {"multiplicity": 2, "noise_multipliers": (1.5,)},
        }
    )

"""MIMIC-III: logistic regression on tf-idf, with AUC by group.

dpshift subpopulation --config configs/mimic3.py --data_dir DIR --out runs/mimic3

The grid is that of "Limits of Algorithmic Stability for Distributional Generalization".
300 runs of up to 100 epochs, which a CPU can do.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    grid = {"learning_rate": (0.001, 0.005, 0.01, 0.05, 0.1), "batch_size": (16, 32, 64, 128)}
    privacy = {"clip_norm": 1.0, "noise_multipliers": (0.1, 0.5, 1.0, 1.5)}
    return ConfigDict(
        {
            "data": {"name": "mimic3"},
            "model": "logistic",
            "seeds": (0, 1, 2),
            "train": {"epochs": 100, "patience": 10},
            "erm": grid,
            "sl": grid | privacy,
        }
    )

"""Waterbirds: logistic regression at five severities, and with no shift.

dpshift subpopulation --config configs/waterbirds.py --data_dir DIR --out runs/waterbirds

The grid is that of "Limits of Algorithmic Stability for Distributional Generalization".
1,800 runs on 460 images each. For frozen features in place of pixels, add
`--config.features.model=timm/resnet18.a1_in1k`.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    grid = {"learning_rate": (0.001, 0.005, 0.01, 0.05, 0.1), "batch_size": (16, 32, 64, 128)}
    privacy = {"clip_norm": 1.0, "noise_multipliers": (0.1, 0.5, 1.0, 1.5)}
    return ConfigDict(
        {
            "data": {"name": "waterbirds"},
            "model": "logistic",
            "seeds": (0, 1, 2),
            "train": {"epochs": 100, "patience": 10},
            "erm": grid,
            "sl": grid | privacy,
        }
    )

"""Margin against the number of outliers removed, on three pairs of CIFAR-10 classes.

dpshift margin --config configs/margin_outliers.py --data_dir DIR --out runs/outliers

About 3 minutes on one CPU core. The one seed shuffles the control's labels.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {"data": {"name": "cifar10"}, "seeds": (0,), "margin": {"experiment": "outliers"}}
    )

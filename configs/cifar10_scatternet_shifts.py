"""Linear models on the ScatterNet features of all 50,000 CIFAR-10 images, under shift.

dpshift label --config configs/cifar10_scatternet_shifts.py --data_dir DIR --out runs/scatter_label

About 11 minutes on one CPU core, in 5 GB of memory. For `dpshift covariate`, add
`--config.shift.examples=1000`: the features of so many corrupted images take 6 GB of disk, and the
study about half an hour.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "cifar10"},
            "features": {"model": "scatternet", "normalization": "private"},
            "seeds": (0, 1, 2),
            "train": {"epochs": 20, "patience": 0, "validation_fraction": 0},
            "erm": {"batch_size": 256, "learning_rate": 0.003, "epochs": 8},
            "sl": {
                "batch_size": 2048,
                "learning_rate": 2.0,
                "clip_norm": 0.1,
                "epsilons": (1, 3, 8),
            },
        }
    )

"""Tramer and Boneh's private CIFAR-10 CNN at its full schedule. Published: 59.2% with no shift.

dpshift covariate --config configs/cifar10_tramer_boneh.py --data_dir DIR --out runs/cifar10

These settings are for a CPU: one seed, a short ERM run, and corruptions of 1,000 test images. On a
GPU add --config.seeds=0,1,2 --config.erm.epochs=30 --config.shift.examples=0
--config.train.checkpoints=12, which a verdict needs.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "cifar10"},
            "model": "cifar_cnn",
            "seeds": (0,),
            "shift": {"examples": 1000},
            "train": {
                "epochs": 30,
                "patience": 0,
                "validation_fraction": 0,
                "nesterov": False,
                "checkpoints": 0,
            },
            "erm": {"batch_size": 128, "learning_rate": 0.01, "epochs": 4},
            "sl": {
                "batch_size": 1024,
                "learning_rate": 1.0,
                "clip_norm": 0.1,
                "noise_multipliers": (1.54,),
            },
        }
    )

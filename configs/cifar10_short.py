"""The CIFAR-10 CNN on a schedule for a CPU: half an epoch, one seed, 500 test images.

dpshift covariate --config configs/cifar10_short.py --data_dir DIR --out runs/cifar10

About 8 minutes on one CPU core. Both models are far from converged.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "cifar10", "test_examples": 500},
            "seeds": (0,),
            "train": {
                "epochs": 0.5,
                "patience": 0,
                "validation_fraction": 0,
                "scored_examples": 2000,
            },
            "sl": {"batch_size": 512, "noise_multipliers": (1.54,)},
        }
    )

"""The CIFAR-10 CNN on a schedule that a CPU can finish: one epoch, one seed, 500 test images.

dpshift covariate --config configs/cifar10_short.py --data_dir DIR --out runs/cifar10

About 20 minutes on 2 CPU cores. Both models are far from converged.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "cifar10", "test_examples": 500},
            "seeds": (0,),
            "train": {
                "epochs": 1,
                "patience": 0,
                "validation_fraction": 0,
                "scored_examples": 2000,
            },
            "sl": {"noise_multipliers": (1.54,)},
        }
    )

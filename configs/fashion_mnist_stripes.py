"""The Fashion-MNIST CNN with stripes that predict the label, and every remedy for groups.

dpshift subpopulation --config configs/fashion_mnist_stripes.py --data_dir DIR --out runs/stripes

About 6 minutes a seed on one CPU core.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "fashion_mnist", "train_examples": 10_000, "test_examples": 2000},
            "shift": {"severities": (5,)},
            "methods": ("erm", "sl", "dp_is_sgd", "dp_balanced", "reweighting", "group_dro"),
            "corrections": ("last_layer",),
            "train": {"epochs": 15},
            "sl": {"epsilons": (3.0,), "batch_size": 512, "learning_rate": (0.3, 1.0)},
            "dp_balanced": {"learning_rate": 1.5},
        }
    )

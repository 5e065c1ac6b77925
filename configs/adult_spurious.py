"""Adult, resampled so that sex predicts income in training, with every remedy for groups.

dpshift subpopulation --config configs/adult_spurious.py --data_dir DIR --out runs/adult_spurious

Under 10 minutes on one CPU core.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "adult"},
            "shift": {"kind": "resampled", "severities": (3, 5)},
            "methods": ("erm", "sl", "dp_is_sgd", "dp_balanced", "reweighting", "group_dro"),
            "corrections": ("last_layer",),
            "sl": {"epsilons": (3.0,)},
            # Chosen on rows of the training file; the smallest group has too few validation rows.
            "dp_balanced": {"batch_size": 1024, "clip_norm": 0.5, "learning_rate": 1.5},
        }
    )

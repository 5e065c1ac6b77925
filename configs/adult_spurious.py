"""Adult, resampled so that sex predicts income in training, with every remedy for groups.

dpshift subpopulation --config configs/adult_spurious.py --data_dir DIR --out runs/adult_spurious

About 5 minutes on one CPU core.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "data": {"name": "adult"},
            "shift": {"kind": "resampled", "severities": (3, 5)},
            "methods": ("erm", "sl", "dp_is_sgd", "reweighting", "group_dro"),
            "corrections": ("last_layer",),
            "sl": {"epsilons": (3.0,)},
        }
    )

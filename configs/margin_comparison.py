"""Eight linear classifiers on six real tasks, at three epsilons and five seeds.

dpshift margin --config configs/margin_comparison.py --data_dir DIR --out runs/comparison \\
    --config.margin.comparison.diffprivlib_python=PYTHON

About 75 minutes on one CPU core. docs/margin-experiments.md says what DIR and PYTHON must hold.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "seeds": (0, 1, 2, 3, 4),
            "margin": {"experiment": "comparison", "epsilons": (0.1, 1.0, 8.0)},
        }
    )

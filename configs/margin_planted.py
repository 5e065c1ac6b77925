"""Error on planted data against rows, epsilon, margin, outliers and dimension, over five seeds.

dpshift margin --config configs/margin_planted.py --out runs/planted

About 10 minutes on one CPU core, and 5 GB of memory at 100,000 dimensions.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"seeds": (0, 1, 2, 3, 4), "margin": {"experiment": "planted"}})

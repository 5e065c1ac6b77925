"""Film reviews: trained on originals, tested on held-out originals and on their edits.

dpshift covariate --config configs/imdb_edited.py --data_dir DIR --out runs/imdb_edited

A few minutes on a CPU.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"data": {"name": "imdb_edited"}})

"""Film reviews: trained on originals, tested on held-out originals and on their edits.

dpshift covariate --config configs/imdb_edited.py --data_dir DIR --out runs/imdb_edited

About 1,300 training rows of 10,000 words, which a CPU can do.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"data": {"name": "imdb_edited"}})

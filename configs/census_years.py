"""Incomes over 50,000 dollars: trained on 2018 and tested on 2019, in all three samples.

dpshift covariate --config configs/census_years.py --data_dir DIR --out runs/census_years

About 22,000 training rows, which a CPU can do.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    years = {"domain": "year", "train_domains": ("2018",), "test_domains": ("2019",)}
    return ConfigDict({"data": {"name": "census", **years}})

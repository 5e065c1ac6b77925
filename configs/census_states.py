"""Incomes over 50,000 dollars: trained on Massachusetts, tested on Texas and a national sample.

dpshift covariate --config configs/census_states.py --data_dir DIR --out runs/census_states

About 8,000 training rows, which a CPU can do. `--dataset census` alone tests on Texas only.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict({"data": {"name": "census", "test_domains": ("Texas", "national")}})

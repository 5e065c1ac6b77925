"""The datasets that have names. To add one, write its module and list it in `_MODULES`."""

import importlib

from dpshift.data.benchmarks.base import Benchmark

# Each has a dict `BENCHMARKS`, by dataset name. `dpshift datasets` lists them in this order.
_MODULES = (
    "digits",
    "mnist",
    "cifar10",
    "cifar10_c",
    "waterbirds",
    "coos",
    "poverty",
    "mimic",
    "uci",
    "census",
    "imdb_edited",
)
DATASETS: dict[str, Benchmark] = {
    name: benchmark
    for module in _MODULES
    for name, benchmark in importlib.import_module(f"{__name__}.{module}").BENCHMARKS.items()
}

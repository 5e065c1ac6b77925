"""The datasets that have names."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dpshift.checks import DpshiftError
from dpshift.data.benchmarks import (
    addresses,
    cifar10,
    cifar10_c,
    coos,
    digits,
    mimic,
    mnist,
    poverty,
    uci,
    waterbirds,
)
from dpshift.data.benchmarks.download import Download
from dpshift.data.dataset import Dataset
from dpshift.data.options import LAYOUT, TABLE, DataOptions


class Benchmark(NamedTuple):
    """`load` and `find` get the user's folder, or None, and refuse one without the files.

    Attributes:
      reads: the options that `load` heeds.
      presets: its own defaults for them.
      folds: its official divisions, if it has several.
      by_hand: how to get it where dpshift cannot.
      needs: another dataset that it is built on.
    """

    about: str
    load: Callable[[Any, DataOptions], Dataset]
    find: Callable[[Any], object]
    reads: tuple[str, ...] = ()
    presets: Mapping[str, Any] = {}
    folds: tuple[str, ...] = ()
    downloads: tuple[Download, ...] = ()
    by_hand: str = ""
    needs: str = ""

    def is_in(self, folder: Path | None) -> bool:
        try:
            self.find(folder)
        except DpshiftError:
            return False
        return True


def _idx(name: str, about: str, downloads: tuple[Download, ...]) -> Benchmark:
    find = functools.partial(mnist.find, name)
    return Benchmark(about, lambda folder, _: mnist.load(name, folder), find, downloads=downloads)


def _uci(name: str, about: str, download: Download) -> Benchmark:
    load = functools.partial(uci.load, name)
    find = functools.partial(uci.find, name)
    presets = uci.OPTIONS[name]
    return Benchmark(about, load, find, (*TABLE, *LAYOUT), presets, downloads=(download,))


DATASETS = {
    "digits": Benchmark(
        "8x8 handwritten digits", lambda folder, _: digits.load(folder), lambda _: None
    ),
    "mnist": _idx("mnist", "28x28 handwritten digits", addresses.MNIST),
    "fashion_mnist": _idx("fashion_mnist", "28x28 clothes", addresses.FASHION_MNIST),
    "cifar10": Benchmark(
        "32x32 photographs",
        lambda folder, _: cifar10.load(folder),
        cifar10.find,
        downloads=addresses.CIFAR10,
    ),
    "cifar10_c": Benchmark(
        "CIFAR-10 with 95 released corrupted test sets (2.9 GB)",
        cifar10_c.load,
        cifar10_c.find,
        downloads=addresses.CIFAR10_C,
        needs="cifar10",
    ),
    "waterbirds": Benchmark(
        "birds on land and on water",
        waterbirds.load,
        waterbirds.find,
        ("image_size",),
        by_hand="unpack https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz",
    ),
    "coos7": Benchmark(
        "two-channel images of cells",
        coos.load,
        coos.find,
        by_hand="save the five .hdf5 files of 'Cells Out Of Sample' from zenodo.org in coos7/",
    ),
    "povertymap": Benchmark(
        "wealth from eight-band satellite images (13 GB)",
        poverty.load,
        poverty.find,
        ("image_size", "fold"),
        folds=tuple(poverty.FOLDS),
        by_hand="with the wilds package, get_dataset('poverty', download=True, root_dir=DIR)",
    ),
    "mimic3": Benchmark(
        "death in hospital, from clinical notes",
        mimic.load,
        mimic.find,
        TABLE,
        mimic.OPTIONS,
        by_hand="get credentials at physionet.org; save MIMIC-III v1.4's tables in mimic3/",
    ),
    "adult": _uci("adult", "census incomes, by kind of employer", addresses.ADULT),
    "diabetes130": _uci(
        "diabetes130", "readmission, by source of admission", addresses.DIABETES130
    ),
    "sentiment": _uci("sentiment", "sentences of reviews, by site", addresses.SENTIMENT),
}

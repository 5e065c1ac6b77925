"""What dpshift needs to know of a named dataset: how to find, load and download it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dpshift.checks import DpshiftError
from dpshift.data.benchmarks.download import Download
from dpshift.data.dataset import Dataset
from dpshift.data.options import DataOptions


class Benchmark(NamedTuple):
    """One entry of the catalogue.

    Attributes:
      about: its line in `dpshift datasets`.
      load: from the data folder and the options to the dataset. The folder is None if the user
        named none and the files are not in the usual one.
      find: given that folder, raises `DpshiftError` if the files are not there, without reading
        them. `readers.files.locate` does so. A dataset that needs no files leaves this out.
      reads: the options that `load` uses. Setting any other is an error.
      presets: its own defaults for those options.
      folds: the names of its official divisions, if it has several.
      downloads: what `dpshift datasets --download` fetches.
      by_hand: how to get it, where dpshift cannot.
      needs: the name of another dataset that it is built on.
    """

    about: str
    load: Callable[[Any, DataOptions], Dataset]
    find: Callable[[Any], object] = lambda folder: None
    reads: tuple[str, ...] = ()
    presets: Mapping[str, Any] = {}
    folds: tuple[str, ...] = ()
    downloads: tuple[Download, ...] = ()
    by_hand: str = ""
    needs: str = ""

    def is_in(self, folder: Path | None) -> bool:
        """Returns whether the dataset's files are in `folder`; for None, whether it needs none."""
        try:
            self.find(folder)
        except DpshiftError:
            return False
        return True

"""What a shift gives the pipeline: training sets, each with the test sets that it serves."""

import dataclasses
from collections.abc import Callable, Sequence

from ml_collections import ConfigDict

from dpshift.data.dataset import Dataset, ShiftedSet


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    """A model is trained once on `dataset.train` and scored on every one of `tests`.

    Attributes:
      dataset: the training and validation rows, and the class names.
      tests: the shifted sets.
      name: tells a study's scenarios apart.
      group_names: a name for each number in the splits' `groups`; by default the dataset's.
      about: how the shift was made, for the report.
    """

    dataset: Dataset
    tests: Sequence[ShiftedSet]
    name: str = "original"
    group_names: Sequence[str] = ()
    about: str = "The shift was supplied from Python."

    def __post_init__(self) -> None:
        object.__setattr__(self, "group_names", self.group_names or self.dataset.group_names)


Shift = Callable[[Dataset, ConfigDict], Sequence[Scenario]]


def unshifted(dataset: Dataset) -> ShiftedSet:
    return ShiftedSet("none", 0, lambda: dataset.test, origin="held out")

"""What a shift gives the pipeline: training sets, each with the test sets that it serves."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from dpshift.data.dataset import Dataset, Split


@dataclasses.dataclass(frozen=True, eq=False)
class ShiftedSet:
    """A named test set.

    Attributes:
      name: the kind of shift. Sets of one severity are averaged in the report.
      severity: 0 for no shift.
      load: makes the rows when they are needed, the same ones each time.
      rows: a subset of them. Consecutive sets with one `load` share one pass of the model.
    """

    name: str
    severity: int
    load: Callable[[], Split]
    rows: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Scenario:
    """A model is trained once on `dataset.train` and scored on every one of `tests`.

    Attributes:
      dataset: the training and validation rows, and the class names.
      tests: the shifted sets.
      name: tells a study's scenarios apart.
      group_names: a name for each number in the splits' `groups`.
    """

    dataset: Dataset
    tests: Sequence[ShiftedSet]
    name: str = "original"
    group_names: Sequence[str] = ()


Shift = Callable[[Dataset, ConfigDict], Sequence[Scenario]]

"""The kinds of study, by name. The commands, the defaults and the report all read this table.

It imports only the standard library, so that `dpshift --help` answers at once.
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class StudyKind(NamedTuple):
    """One kind of study, and so one command.

    Attributes:
      module: the module under `dpshift.studies` that defines it. `dpshift.studies.shift` says what
        the module of a shift holds.
      summary: its line in `dpshift --help`.
      remedy: the flags that its report suggests when the study tried no remedy.
    """

    module: str
    summary: str
    remedy: str = ""

    @property
    def section(self) -> str:
        """The section of the config that holds its own settings: "shift" or "margin"."""
        return self.module.partition(".")[0]

    def load(self) -> ModuleType:
        """Imports its module."""
        return importlib.import_module(f"dpshift.studies.{self.module}")


STUDIES = {
    "covariate": StudyKind(
        "shift.covariate",
        "compare private and ordinary training on corrupted images or other domains",
        remedy="--config.methods=erm,sl,augmented",
    ),
    "label": StudyKind(
        "shift.label",
        "compare them on test sets with imbalanced classes",
        remedy="--config.corrections=label_shift",
    ),
    "subpopulation": StudyKind(
        "shift.subpopulation",
        "compare them on groups, and when an attribute stops predicting the label",
        remedy="--config.methods=erm,sl,dp_balanced or --config.corrections=last_layer",
    ),
    "margin": StudyKind("margin", "run the adaptive-margin classifier's experiments"),
}

"""The studies by name."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from dpshift.data.dataset import Dataset
from dpshift.studies import margin
from dpshift.studies.base import CustomParts, PlannedStudy
from dpshift.studies.shift import covariate, label, subpopulation
from dpshift.studies.shift.plan import plan_shift_study


class StudyKind(NamedTuple):
    """`defaults` fills the config's `section`, which is "shift" for those that train networks.

    `plan_on_own_data` is asked first, and returns None where the config's dataset is needed.
    """

    section: str
    defaults: dict[str, Any]
    plan: Callable[[Sequence[Dataset], ConfigDict, CustomParts], PlannedStudy]
    plan_on_own_data: Callable[[ConfigDict, CustomParts], PlannedStudy | None] = lambda *_: None


def _shift_study(module: ModuleType) -> StudyKind:
    plan = functools.partial(plan_shift_study, module.scenarios)
    return StudyKind("shift", module.DEFAULTS, plan)


STUDIES = {
    "covariate": _shift_study(covariate),
    "label": _shift_study(label),
    "subpopulation": _shift_study(subpopulation),
    "margin": StudyKind(
        "margin", margin.DEFAULTS, margin.plan_margin_study, margin.plan_on_own_data
    ),
}

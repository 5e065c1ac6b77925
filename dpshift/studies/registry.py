"""The studies by name."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from dpshift.data.dataset import Dataset
from dpshift.studies import covariate, label, margin, subpopulation
from dpshift.studies.runs import OwnParts, PlannedStudy
from dpshift.studies.shift_plan import plan_shift_study


class Study(NamedTuple):
    """`defaults` fills the config's `section`, which is "shift" for those that train networks.

    `plan_on_own_data` is asked first, and returns None where the config's dataset is needed.
    """

    section: str
    defaults: dict[str, Any]
    plan: Callable[[Sequence[Dataset], ConfigDict, OwnParts], PlannedStudy]
    plan_on_own_data: Callable[[ConfigDict, OwnParts], PlannedStudy | None] = lambda *_: None


def _shift_study(module: ModuleType) -> Study:
    plan = functools.partial(plan_shift_study, module.scenarios)
    return Study("shift", module.DEFAULTS, plan)


STUDIES = {
    "covariate": _shift_study(covariate),
    "label": _shift_study(label),
    "subpopulation": _shift_study(subpopulation),
    "margin": Study("margin", margin.DEFAULTS, margin.plan_margin_study, margin.plan_on_own_data),
}

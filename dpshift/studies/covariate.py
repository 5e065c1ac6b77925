"""Covariate shift: one training set, and its test images under each corruption and severity."""

import functools

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.data.dataset import Dataset, Split
from dpshift.shifts.corruptions import CORRUPTIONS, corrupt
from dpshift.shifts.images import SEVERITIES, check_images
from dpshift.studies.scenario import Scenario, ShiftedSet
from dpshift.studies.seeding import key_for

DEFAULTS = {"corruptions": tuple(CORRUPTIONS), "severities": SEVERITIES}
ABOUT = (
    "Models are trained on clean images and tested on corrupted ones. The corruptions are "
    "generated to the definitions of CIFAR-10-C; they are not its released files."
)


def scenarios(dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    test = dataset.test
    check_images(test.x)

    def corrupted(name: str, severity: int) -> Split:
        key = key_for(config.data.seed, name, severity)
        return Split(np.asarray(corrupt(key, test.x, name, severity)), test.y, test.groups)

    tests = [ShiftedSet("none", 0, lambda: test)]
    for name in config.shift.corruptions:
        checks.one_of("corruption", name, CORRUPTIONS)
        for severity in config.shift.severities:
            tests.append(ShiftedSet(name, severity, functools.partial(corrupted, name, severity)))
    return [Scenario(dataset, tests)]

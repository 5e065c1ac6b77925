"""Subpopulation shift: one training set for each severity, and one test set of equal groups."""

import dataclasses

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.data.dataset import Dataset, Split
from dpshift.shifts import spurious
from dpshift.shifts.images import SEVERITIES
from dpshift.studies.scenario import Scenario, ShiftedSet
from dpshift.studies.seeding import rng_for

DEFAULTS = {"strength": 0.1, "severities": SEVERITIES}
ABOUT = (
    "The task is the lower half of the classes against the upper half. Stripes are painted on "
    "every image, and their direction disagrees with the label in 50% of training images with no "
    "shift and in 40, 30, 20, 10 and 5% at severities 1 to 5. The four test groups are equal. The "
    "guarantee is for a row of the painted training set."
)


def scenarios(dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    strength = checks.number("shift.strength", config.shift.strength, above=0, below=1)
    task, seed = dataset.halves(), config.data.seed
    test = spurious.balanced(rng_for(seed, "test stripes"), task.test, strength)
    groups = [f"{name} with {look}" for name in task.class_names for look in spurious.ATTRIBUTES]

    def scenario(severity: int) -> Scenario:
        share = spurious.MINORITY_SHARES[severity]

        def painted(split: Split) -> Split:
            return spurious.correlated(rng_for(seed, "stripes"), split, share, strength)

        validation = task.validation and painted(task.validation)
        shifted = dataclasses.replace(
            task, train=painted(task.train), validation=validation, test=test
        )
        tests = [ShiftedSet("stripes" if severity else "none", severity, lambda: test)]
        return Scenario(shifted, tests, f"minority {share:.0%}", groups)

    return [scenario(severity) for severity in (0, *config.shift.severities)]

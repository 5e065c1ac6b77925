"""Label shift: one training set, and test sets whose classes are out of balance."""

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset, ShiftedSet
from dpshift.shifts import SEVERITIES
from dpshift.shifts.imbalance import imbalances_by_severity
from dpshift.studies.base import Scenario, rng_for, unshifted

DEFAULTS = {"draws": 10, "severities": SEVERITIES}
_ABOUT = (
    "Each test set keeps a random 10-100% of every class. The draws are ranked into severities by "
    "the total variation between their class shares and the original ones. A draw is as likely to "
    "favour easy classes as hard ones, so mean accuracy should move little."
)


def scenarios(dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    """One scenario, tested on `shift.draws` random subsets of the test set at each severity."""
    if dataset.is_regression:
        raise DpshiftError(f"{dataset} has no classes to put out of balance; use another study")
    draws = checks.integer("shift.draws", config.shift.draws, at_least=1, at_most=1000)
    ranked = imbalances_by_severity(rng_for(config.data.seed, "imbalance"), dataset.test.y, draws)

    whole = unshifted(dataset)
    shifted = [
        ShiftedSet(
            f"draw {number} (TV {draw.distance:.3f})", severity, whole.load, draw.rows, "resampled"
        )
        for severity in config.shift.severities
        for number, draw in enumerate(ranked[severity], start=1)
    ]
    return [Scenario(dataset, [whole, *shifted], about=_ABOUT)]

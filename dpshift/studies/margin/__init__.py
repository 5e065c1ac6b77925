"""The margin study: four experiments on the adaptive-margin classifier.

`margin.experiment` picks `accuracy`, `comparison`, `planted` or `outliers`. Each is a module with a
`plan` that checks its settings and lists its runs.
"""

from collections.abc import Sequence

from ml_collections import ConfigDict

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.studies.base import CustomParts, PlannedStudy
from dpshift.studies.inputs import PretrainedInputs
from dpshift.studies.margin import accuracy, comparison, learners, outliers, planted

_ON_A_DATASET = {"accuracy": accuracy.plan, "outliers": outliers.plan}
_ON_OWN_DATA = {"comparison": comparison.plan, "planted": planted.plan}
DEFAULTS = {
    "experiment": "accuracy",
    "epsilons": (0.5, 1.0, 2.0, 4.0, 8.0),
    "classes": (),
    "conversion": "exact",
    "max_steps": 1000,
    "outliers": outliers.DEFAULTS,
    "planted": planted.DEFAULTS,
    "comparison": comparison.DEFAULTS,
}


def plan_margin_study(
    folds: Sequence[Dataset], config: ConfigDict, own: CustomParts
) -> PlannedStudy:
    """Plans an experiment that reads the config's dataset, of which it uses the first fold."""
    featuriser = PretrainedInputs.of(config)
    planned = _ON_A_DATASET[_checked(config, own)](featuriser.dataset(folds[0]), config)
    about = " ".join(filter(None, [planned.about, folds[0].about, featuriser.about]))
    return planned._replace(about=about, weights=featuriser.weights)


def plan_on_own_data(config: ConfigDict, own: CustomParts) -> PlannedStudy | None:
    """Plans an experiment that brings its own data. Returns None for the other kind."""
    experiment = _checked(config, own)
    if experiment not in _ON_OWN_DATA:
        return None
    if config.data.name != "digits" or config.features.model:
        raise DpshiftError(
            f"the {experiment} experiment brings its own data; name no dataset or features"
        )
    return _ON_OWN_DATA[experiment](config)


def _checked(config: ConfigDict, own: CustomParts) -> str:
    """Checks the settings that all experiments share, and returns the experiment's name."""
    if given := own.given():
        raise DpshiftError(f"the margin study takes no {next(iter(given))}; leave it out")
    settings = config.margin
    experiment = checks.one_of("experiment", settings.experiment, [*_ON_A_DATASET, *_ON_OWN_DATA])
    if settings.classes and experiment != "accuracy":
        raise DpshiftError(
            f"the {experiment} experiment does not read margin.classes; leave it out"
        )
    checks.integer("margin.max_steps", settings.max_steps, at_least=1, at_most=10**6)
    limits.check_runs(len(config.seeds) * len(settings.epsilons))
    for epsilon in settings.epsilons:
        learners.budget("paper", epsilon, config)
    return experiment

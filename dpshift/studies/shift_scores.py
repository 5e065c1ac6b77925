"""Scores one trained model on everything that its scenario asks for."""

from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from dpshift.data.dataset import Split
from dpshift.studies import metrics
from dpshift.studies.metrics import Row
from dpshift.studies.scenario import Scenario
from dpshift.studies.seeding import rng_for

_FORWARD_COST = 0.25  # of scoring an example, where training on it costs 1


def scoring_work(scenario: Scenario) -> float:
    passes = len({test.load for test in scenario.tests})
    return _FORWARD_COST * passes * len(scenario.dataset.test)


def score(
    outputs: Callable[[np.ndarray], np.ndarray],
    scenario: Scenario,
    config: ConfigDict,
    on_share: Callable[[float], None],
) -> list[Row]:
    """`outputs` gives each input a number for each class."""
    dataset, names = scenario.dataset, scenario.group_names

    def judge(split: Split) -> np.ndarray:
        return metrics.correctness(outputs(split.x), split.y)

    def measured(where: Row, correct: np.ndarray, groups: np.ndarray | None) -> Sequence[Row]:
        return [where | r for r in metrics.accuracy_rows(correct, groups, names, dataset.train)]

    rng = rng_for(config.data.seed, "scored training rows")
    seen = dataset.train.sample(rng, config.train.scored_examples)
    rows: list[Row] = []
    for role, split in (("train", seen), ("validation", dataset.validation)):
        if split is not None:
            rows += measured({"split": role}, judge(split), split.groups)

    loaded = None
    for number, test in enumerate(scenario.tests, start=1):
        if test.load is not loaded:
            loaded, base = test.load, test.load()
            correct = judge(base)
        subset = slice(None) if test.rows is None else test.rows
        where = {"split": "test", "shift": test.name, "severity": test.severity}
        groups = None if base.groups is None else base.groups[subset]
        rows += measured(where, correct[subset], groups)
        on_share(number / len(scenario.tests))
    return rows

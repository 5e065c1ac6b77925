"""Scores one trained model on everything that its scenario asks for."""

from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from dpshift.data.dataset import Split
from dpshift.data.lazy import Inputs
from dpshift.studies import metrics
from dpshift.studies.metrics import Row
from dpshift.studies.scenario import Scenario
from dpshift.studies.seeding import rng_for

_FORWARD_COST = 0.25  # of scoring an example, where training on it costs 1


def scoring_work(scenario: Scenario) -> float:
    passes = len({test.load for test in scenario.tests})
    return _FORWARD_COST * passes * len(scenario.dataset.test)


def score(
    outputs: Callable[[Inputs], np.ndarray],
    scenario: Scenario,
    config: ConfigDict,
    on_share: Callable[[float], None],
) -> list[Row]:
    """`outputs` gives each input a number for each class, or its one prediction."""
    dataset = scenario.dataset
    names = metrics.chosen_metrics(config.metrics, dataset)

    def measured(where: Row, found: np.ndarray, split: Split) -> list[Row]:
        rows = metrics.measurements(names, found, split, scenario.group_names, dataset.train)
        return [where | row for row in rows]

    rng = rng_for(config.data.seed, "scored training rows")
    seen = dataset.train.sample(rng, config.train.scored_examples)
    rows: list[Row] = []
    for role, split in (("train", seen), ("validation", dataset.validation)):
        if split is not None:
            rows += measured({"split": role}, outputs(split.x), split)

    loaded = None
    for number, test in enumerate(scenario.tests, start=1):
        if test.load is not loaded:
            loaded, base = test.load, test.load()
            found = outputs(base.x)
        where = {
            "split": "test",
            "shift": test.name,
            "severity": test.severity,
            "origin": test.origin,
        }
        if test.rows is None:
            rows += measured(where, found, base)
        else:
            rows += measured(where, found[test.rows], base.take(test.rows))
        on_share(number / len(scenario.tests))
    return rows

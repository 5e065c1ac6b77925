"""Scores one run's models on the training, validation and test sets of its scenario."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from dpshift.data import lazy
from dpshift.data.dataset import Split
from dpshift.data.lazy import Inputs, LazyRows
from dpshift.studies import halves, metrics
from dpshift.studies.base import CustomParts, Row, Scenario, rng_for

# Gives each input a number for each class, or its one prediction.
Outputs = Callable[[Inputs], np.ndarray]
_FORWARD_COST = 0.25  # of scoring an example, where training on it costs 1


class ScoredModel(NamedTuple):
    """A model to score: the run's own, or a variant of it.

    Attributes:
      outputs: computes the model's outputs for some inputs.
      variant: "" for the run's own model; else a correction's name, "checkpoint" or "slow".
      adjust: changes the outputs of a whole set, whose labels it never sees.
      step: the training step, if it is a checkpoint.
    """

    outputs: Outputs
    variant: str = ""
    adjust: Callable[[np.ndarray], np.ndarray] | None = None
    step: int | None = None


def scored_rows(scenario: Scenario) -> int:
    """About how many test rows each model sees."""
    return sum({t.load: t.examples or len(scenario.dataset.test) for t in scenario.tests}.values())


def scoring_work(scenario: Scenario, models: int = 1) -> float:
    """The cost of scoring that many `models`, where training on one example costs 1."""
    return _FORWARD_COST * models * scored_rows(scenario)


def score(
    method: str,
    models: Sequence[ScoredModel],
    scenario: Scenario,
    config: ConfigDict,
    custom: CustomParts,
    on_share: Callable[[float], None],
) -> list[Row]:
    """Returns the rows of measurements of all `models`, of which the first is the run's own.

    Checkpoints are not scored on the training rows or by single groups. `on_share` is called with
    the share of the test sets that is done.
    """
    dataset = scenario.dataset
    rows: list[Row] = []
    names = metrics.chosen_metrics(config.metrics, dataset, config.verdict_metric, custom.metrics)
    functions = {name: metrics.computed_by(name, custom.metrics) for name in names}

    def scorer(split: Split, blocks: np.ndarray | None = None) -> metrics.Scorer:
        return metrics.Scorer(functions, split, scenario.group_names, dataset.train, blocks)

    def measure(where: Row, model: ScoredModel, found: np.ndarray, by: metrics.Scorer) -> None:
        if model.adjust and np.isfinite(found).all():
            found = model.adjust(found)
        who = {"method": "+".join(filter(None, (method, model.variant))), "step": model.step}
        rows.extend(who | where | row for row in by(found, by_group=model.step is None))

    seen = dataset.train.sample(
        rng_for(config.data.seed, "scored training rows"), config.train.scored_examples
    )
    on_seen, held = scorer(seen), dataset.validation
    on_held = held and scorer(held, halves.blocks_in(held))
    for model in models:
        if model.step is None:
            measure({"split": "train"}, model, model.outputs(seen.x), on_seen)
        # A correction has learnt from these rows, and would flatter itself on them.
        if held and on_held and not (model.variant and model.step is None):
            measure({"split": "validation"}, model, model.outputs(held.x), on_held)

    loaded = None
    for number, test in enumerate(scenario.tests, start=1):
        if test.load is not loaded:
            loaded, base = test.load, test.load()
            outputs, blocks = _all_outputs(models, base.x), halves.blocks_in(base)
        where = {
            "split": "test",
            "shift": test.name,
            "severity": test.severity,
            "origin": test.origin,
        }
        split, kept = (
            (base, slice(None)) if test.rows is None else (base.take(test.rows), test.rows)
        )
        on_test = scorer(split, blocks[kept])
        for model in models:
            measure(where, model, outputs[model.outputs][kept], on_test)
        if models[0].step is None and not dataset.is_regression:
            sizes = metrics.rarest_classes(split, scenario.group_names)
            rows += [{"method": method} | where | row for row in sizes]
        on_share(number / len(scenario.tests))
    return rows


def _all_outputs(models: Sequence[ScoredModel], x: Inputs) -> dict[Outputs, np.ndarray]:
    """Every model's outputs, in one pass, so that lazy rows such as corruptions are made once."""
    parts: dict[Outputs, list[np.ndarray]] = {model.outputs: [] for model in models}
    is_lazy = any(isinstance(array, LazyRows) for array in jax.tree.leaves(x))
    for block in lazy.blocks(x) if is_lazy else [x]:
        for outputs, found in parts.items():
            found.append(outputs(block))
    return {outputs: np.concatenate(found) for outputs, found in parts.items()}

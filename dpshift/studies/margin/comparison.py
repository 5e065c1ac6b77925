"""Every method on the same features of six real tasks. Baselines are tuned on the test rows."""

import functools
import hashlib
import math
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict
from scipy import sparse

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset, Split
from dpshift.margin.goal import RARE
from dpshift.studies.base import PlannedRun, PlannedStudy, Row, key_for, rng_for
from dpshift.studies.margin import baselines, learners, peer, tasks
from dpshift.studies.margin.baselines import BaselineSetting, TrainedGrid

_TUNED = {
    "dp_sgd": baselines.dp_sgd,
    "known_margin": baselines.known_margin,
    "surrogate_loss": baselines.surrogate_loss,
}
_REFERENCES = {"svm": baselines.svm, "majority": baselines.majority}
METHODS = (*learners.ADAPTIVE, *_TUNED, "diffprivlib", *_REFERENCES)
DEFAULTS = {
    "tasks": tuple(tasks.TASKS),
    "methods": METHODS,
    "sgd_steps": (12, 50, 200, 800, 3200),
    "diffprivlib_python": "",
}
ABOUT = (
    "Private linear classifiers on the same rows of unit length. The two adaptive-margin methods "
    "pay for every choice they make. The others get their best setting on the test rows for free, "
    "which their epsilon does not cover and which flatters them. The features are not covered "
    "either: tables use category lists from the training rows and fixed bounds on numbers. The "
    "count of training examples below is the largest task's."
)


def plan(config: ConfigDict) -> PlannedStudy:
    """Plans a run for each task, method and epsilon."""
    settings, about = config.margin.comparison, ABOUT
    methods = [checks.one_of("method", method, METHODS) for method in settings.methods]
    for name in settings.tasks:
        checks.one_of("task", name, tasks.TASKS)
    for steps in settings.sgd_steps:
        checks.integer("margin.comparison.sgd_steps", steps, at_least=1, at_most=10**6)
    if "diffprivlib" in methods and settings.diffprivlib_python:
        about += f" The peer is {peer.versions(settings.diffprivlib_python)}."
    elif "diffprivlib" in methods and tuple(methods) != METHODS:  # it was asked for by name
        raise DpshiftError(
            f"diffprivlib cannot run; set {peer.SETTING} to a Python that has it, or take it out "
            "of margin.comparison.methods"
        )
    else:
        methods = [method for method in methods if method != "diffprivlib"]
    loaded = {name: tasks.load_task(name, config.data) for name in settings.tasks}
    runs = [
        PlannedRun(
            f"{name}, {method}, epsilon {epsilon:g}",
            task.train.x.size,
            functools.partial(_run, task, method, epsilon, config),
        )
        for name, task in loaded.items()
        for method in methods
        for epsilon in ((math.inf,) if method in _REFERENCES else config.margin.epsilons)
    ]
    described = "; ".join(
        f"{name}, {' against '.join(task.class_names)}" for name, task in loaded.items()
    )
    prints = "".join(task.fingerprint() for task in loaded.values())
    source = (", ".join(loaded), hashlib.sha256(prints.encode()).hexdigest()[:16])
    largest = max(len(task.train) for task in loaded.values())
    return PlannedStudy(runs, "linear", described, largest, about, source)


def _run(
    task: Dataset,
    method: str,
    epsilon: float,
    config: ConfigDict,
    on_share: Callable[[float], None],
) -> list[Row]:
    """Runs all seeds together, since a baseline's setting is chosen by their mean."""
    train, seeds = task.train, list(config.seeds)
    if method in _REFERENCES:
        seeds, grids = [None], [_REFERENCES[method](train)]
    elif method == "diffprivlib":
        states = [int(rng_for(s, task.name, method, epsilon).integers(2**32)) for s in seeds]
        python = config.margin.comparison.diffprivlib_python
        grids = peer.diffprivlib(states, train, epsilon, python)
    else:
        grids = []
        for seed in seeds:
            grids.append(_grid(task, method, epsilon, seed, config))
            on_share(len(grids) / len(seeds))
    run = {"dataset": task.name, "scenario": task.name, "method": method}
    rows = tuned_on_test(dict(zip(seeds, grids, strict=True)), task.test, _metrics(train))
    size = {"split": "train", "metric": "features", "value": train.x.shape[1], "count": len(train)}
    return [run | row for row in [*rows, size]]


def _grid(task: Dataset, method: str, epsilon: float, seed: int, config: ConfigDict) -> TrainedGrid:
    key, x = key_for(seed, task.name, method, epsilon), task.train.x
    if method in _TUNED:
        return _TUNED[method](key, task.train, epsilon, config)
    if np.count_nonzero(x) < 0.02 * x.size:
        x = sparse.csr_array(x)
    model, _ = learners.fit(key, method, x, task.train.y, epsilon, config)
    setting = BaselineSetting("", learners.guarantee(method, epsilon, config))
    return TrainedGrid([setting], model)


def _metrics(train: Split) -> list[str]:
    """Adds AUC for a rare class, where accuracy hides whether anything was learnt."""
    return ["accuracy"] if RARE <= train.y.mean() <= 1 - RARE else ["accuracy", "auc"]


def tuned_on_test(
    grids: dict[int | None, TrainedGrid], test: Split, metrics: list[str]
) -> list[Row]:
    """Returns each seed's result at the setting with the best mean, chosen anew for each metric.

    `METRIC_edge_gain` is what that mean would lose without the grid's edges. Near zero, it shows
    that the grid was wide enough.
    """
    settings, rows = next(iter(grids.values())).settings, []
    inside = np.array([not setting.is_edge for setting in settings])
    for metric in metrics:
        values = np.array(  # (seeds, settings)
            [
                [learners.measure(metric, s, test.y) for s in grid.models.scores(test.x).T]
                for grid in grids.values()
            ]
        )
        means = values.mean(axis=0)
        best = means.argmax()
        shared = settings[best].guarantee | {"split": "test", "count": len(test)}
        shared |= {"group": settings[best].text}
        rows += [
            shared | {"seed": seed, "metric": metric, "value": value}
            for seed, value in zip(grids, values[:, best], strict=True)
        ]
        if len(settings) > 1:
            gain = means[best] - means[inside].max() if inside.any() else np.nan
            rows.append(shared | {"metric": f"{metric}_edge_gain", "value": gain})
    return rows

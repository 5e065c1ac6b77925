"""The margin study: the adaptive-margin classifier at several epsilons, beside two references."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset, Split
from dpshift.margin.search import margin_search, search_mu
from dpshift.privacy.gaussian import gaussian_total_variation
from dpshift.privacy.guarantee import Guarantee
from dpshift.studies.metrics import Row
from dpshift.studies.runs import OwnParts, PlannedStudy, Run
from dpshift.studies.seeding import key_for
from dpshift.training.network import as_inputs

DEFAULTS = {
    "epsilons": (0.5, 1.0, 2.0, 4.0, 8.0),
    "classes": (),
    "conversion": "exact",
    "max_steps": 1000,
}
ABOUT = (
    "The adaptive-margin classifier trains a linear model at every margin of a geometric grid and "
    "picks one by noisy training error. Its epsilon covers that whole search. Each input is scaled "
    "to unit length, and each image first loses its own mean, so no row's features depend on "
    "another row."
)


def features(x: np.ndarray) -> np.ndarray:
    """Unit rows, with a constant column that stands in for an intercept."""
    flat = np.asarray(as_inputs(x), np.float32).reshape(len(x), -1)
    if x.dtype == np.uint8:
        flat = flat - flat.mean(axis=1, keepdims=True)
    flat = np.hstack([flat, np.ones((len(flat), 1), np.float32)])
    return flat / np.linalg.norm(flat, axis=1, keepdims=True)


def plan_margin_study(dataset: Dataset, config: ConfigDict, own: OwnParts) -> PlannedStudy:
    if given := own.given():
        raise DpshiftError(f"the margin study takes no {next(iter(given))}; leave it out")
    settings, task = config.margin, _task(dataset, config.margin.classes)
    checks.integer("margin.max_steps", settings.max_steps, at_least=1)
    mus = {e: search_mu(e, config.delta, settings.conversion) for e in settings.epsilons}
    train, test = (Split(features(split.x), split.y) for split in (task.train, task.test))

    def accuracies(run: Row, predict: Callable[[np.ndarray], np.ndarray]) -> list[Row]:
        return [
            run
            | {"split": role, "metric": "accuracy", "count": len(split)}
            | {"value": float(np.mean(predict(split.x) == split.y))}
            for role, split in (("train", train), ("test", test))
        ]

    def references(on_share: Callable[[float], None]) -> list[Row]:
        from sklearn.svm import LinearSVC  # slow to import

        svm = LinearSVC(random_state=0).fit(train.x, train.y)
        majority = np.bincount(train.y).argmax()
        return [
            *accuracies({"method": "svm", "epsilon": np.inf}, svm.predict),
            *accuracies(
                {"method": "majority", "epsilon": np.inf}, lambda x: np.full(len(x), majority)
            ),
        ]

    def private(epsilon: float, seed: int, on_share: Callable[[float], None]) -> list[Row]:
        fit = margin_search(
            key_for(seed, "margin", epsilon),
            train.x,
            train.y,
            epsilon=epsilon,
            delta=config.delta,
            conversion=settings.conversion,
            max_steps=settings.max_steps,
        )
        run = dataclasses.asdict(Guarantee(epsilon, config.delta, "Gaussian DP")) | {
            "method": "adaptive_margin",
            "seed": seed,
            "tv_add_remove": gaussian_total_variation(mus[epsilon]),
            "tv_replace_one": gaussian_total_variation(2 * mus[epsilon]),
        }
        chosen = {"margin": float(fit.margin), "projection_dim": int(fit.dim)}
        rows = [run | {"split": "train", "metric": m, "value": v} for m, v in chosen.items()]
        return rows + accuracies(run, lambda x: x @ np.asarray(fit.weights) > 0)

    runs = [
        Run(f"epsilon {epsilon:g}, seed {seed}", 1, functools.partial(private, epsilon, seed))
        for seed in config.seeds
        for epsilon in settings.epsilons
    ]
    runs = [Run("references", 1, references), *runs]
    return PlannedStudy(runs, "linear", " against ".join(task.class_names), len(train), ABOUT)


def _task(dataset: Dataset, classes: tuple[int, ...]) -> Dataset:
    if len(classes) not in (0, 2):
        raise DpshiftError(f"margin.classes takes two class numbers, such as 3,8, not {classes}")
    for number in classes:
        checks.integer("margin.classes", number, at_least=0, at_most=len(dataset.class_names) - 1)
    task = dataset.two_classes(classes[:1], classes[1:]) if classes else dataset.halves()
    if len(np.unique(task.train.y)) < 2:
        raise DpshiftError("the training rows hold only one of the two classes; use more of them")
    return task

"""Both adaptive-margin methods at several epsilons on one dataset, beside two references."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ml_collections import ConfigDict

from dpshift import hardware
from dpshift.data.dataset import Dataset, Split
from dpshift.margin.model import LinearModel
from dpshift.studies import inputs
from dpshift.studies.base import PlannedRun, PlannedStudy, Row, key_for
from dpshift.studies.margin import baselines, learners, tasks

ABOUT = (
    "The method of Wang, Zhu and Wang's paper trains a linear model at every margin of a geometric "
    "grid and picks one by noisy training error. The default method is dpshift's refinement of it. "
    "Each epsilon covers a whole search. Each input is scaled to unit length, and each image first "
    "loses its own mean; that scaling reads no other row."
)
# The paper's method keeps the name that stored results know it by.
_STORED_AS = {"paper": "adaptive_margin"}


def plan(dataset: Dataset, config: ConfigDict) -> PlannedStudy:
    """Plans a run for each seed and epsilon, and one for the references that are not private."""
    task = tasks.two_classes(dataset, config.margin.classes, "margin.classes")
    train, test = (Split(tasks.unit_rows(split.x), split.y) for split in (task.train, task.test))
    units, person = inputs.protected(config, task.train)

    def measured(run: Row, model: LinearModel, chosen: dict[str, float]) -> list[Row]:
        rows: list[Row] = [{"split": "train", "metric": m, "value": v} for m, v in chosen.items()]
        for role, split in (("train", train), ("test", test)):
            value = learners.measure("accuracy", model.scores(split.x), split.y)
            rows.append({"split": role, "metric": "accuracy", "count": len(split), "value": value})
        return [run | row for row in rows]

    def references(on_share: Callable[[float], None]) -> list[Row]:
        from sklearn.svm import LinearSVC  # slow to import

        svm = LinearSVC(random_state=0).fit(train.x, train.y)
        models = {
            "svm": LinearModel.of_hyperplanes(svm.coef_, svm.intercept_),
            "majority": baselines.majority(train).models,
        }
        return [
            row
            for method, model in models.items()
            for row in measured({"method": method, "epsilon": np.inf}, model, {})
        ]

    def private(epsilon: float, seed: int, on_share: Callable[[float], None]) -> list[Row]:
        def one(method: str) -> list[Row]:
            key = key_for(seed, "margin", method, epsilon)
            run = {"method": _STORED_AS.get(method, method), "seed": seed}
            run |= learners.guarantee(method, epsilon, config, person)
            return measured(
                run, *learners.fit(key, method, train.x, train.y, epsilon, config, units)
            )

        # A small fit, and its compilation, keep only one core busy.
        with ThreadPoolExecutor(hardware.cores()) as pool:
            return [row for rows in pool.map(one, learners.ADAPTIVE) for row in rows]

    runs = [
        PlannedRun(
            f"epsilon {epsilon:g}, seed {seed}", 1, functools.partial(private, epsilon, seed)
        )
        for seed in config.seeds
        for epsilon in config.margin.epsilons
    ]
    runs = [PlannedRun("references", 1, references), *runs]
    return PlannedStudy(runs, "linear", " against ".join(task.class_names), len(train), ABOUT)

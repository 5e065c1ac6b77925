"""Both adaptive-margin methods at several epsilons on one dataset, beside two references."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from ml_collections import ConfigDict

from dpshift import hardware
from dpshift.data.dataset import Dataset, Split
from dpshift.studies import inputs
from dpshift.studies.base import PlannedRun, PlannedStudy, Row, key_for
from dpshift.studies.margin import learners, tasks
from dpshift.studies.margin.learners import Fitted

ABOUT = (
    "The poster's method trains a linear model at every margin of a geometric grid and picks one "
    "by noisy training error. The default method is dpshift's refinement of it. Each epsilon "
    "covers a whole search. Each input is scaled to unit length, and each image first loses its "
    "own mean; that scaling reads no other row."
)
# The poster's method keeps the name that stored results know it by.
_STORED_AS = {"paper": "adaptive_margin"}


def plan(dataset: Dataset, config: ConfigDict) -> PlannedStudy:
    task = tasks.two_classes(dataset, config.margin.classes, "margin.classes")
    train, test = (Split(tasks.unit_rows(split.x), split.y) for split in (task.train, task.test))
    units, person = inputs.protected(config, task.train)

    def measured(run: Row, fitted: Fitted) -> list[Row]:
        chosen = [{"split": "train", "metric": m, "value": v} for m, v in fitted.chosen.items()]
        accuracies = [
            {"split": role, "metric": "accuracy", "count": len(split)}
            | {"value": fitted.accuracy(split.x, split.y)}
            for role, split in (("train", train), ("test", test))
        ]
        return [run | row for row in chosen + accuracies]

    def references(on_share: Callable[[float], None]) -> list[Row]:
        from sklearn.svm import LinearSVC  # slow to import

        svm = LinearSVC(random_state=0).fit(train.x, train.y)
        majority = Fitted(np.zeros(train.x.shape[1]), np.bincount(train.y).argmax() - 0.5, {})
        return [
            *measured(
                {"method": "svm", "epsilon": np.inf}, Fitted(svm.coef_[0], svm.intercept_[0], {})
            ),
            *measured({"method": "majority", "epsilon": np.inf}, majority),
        ]

    def private(epsilon: float, seed: int, on_share: Callable[[float], None]) -> list[Row]:
        def one(method: str) -> list[Row]:
            key = key_for(seed, "margin", method, epsilon)
            run = {"method": _STORED_AS.get(method, method), "seed": seed}
            run |= learners.guarantee(method, epsilon, config, person)
            return measured(
                run, learners.fit(key, method, train.x, train.y, epsilon, config, units)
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

"""Training methods: each turns its section of the config into the points of a grid."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.plan import Plan
from dpshift.studies.selection import SETTINGS
from dpshift.training.loop import steps_for


class Point(NamedTuple):
    plan: Plan
    learning_rate: float

    @property
    def settings(self) -> dict[str, float]:
        values = (self.learning_rate, self.plan.batch_size, self.plan.clip_norm)
        return dict(zip(SETTINGS, map(float, values), strict=True))


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, tuple) else (value,)


def _points(config: ConfigDict, method: str, n: int, sigma: float, clip_norm: float) -> list[Point]:
    points = []
    for batch_size in _listed(config[method].batch_size):
        if checks.integer(f"{method}.batch_size", batch_size, at_least=1) > n:
            raise DpshiftError(
                f"{method}.batch_size is {batch_size} but there are {n} training examples; set "
                "erm.batch_size and sl.batch_size to that or less"
            )
        plan = Plan(
            num_examples=n,
            batch_size=batch_size,
            steps=steps_for(config.train.epochs, n, batch_size),
            noise_multiplier=sigma,
            clip_norm=clip_norm,
            delta=config.delta,
        )
        points += [
            Point(plan, checks.number(f"{method}.learning_rate", rate, above=0))
            for rate in _listed(config[method].learning_rate)
        ]
    return points


def _erm(config: ConfigDict, n: int) -> list[Point]:
    return _points(config, "erm", n, 0.0, math.inf)


def _stable_learning(config: ConfigDict, n: int) -> list[Point]:
    sigmas = [
        checks.number("sl.noise_multipliers", s, at_least=0) for s in config.sl.noise_multipliers
    ]
    norms = [checks.number("sl.clip_norm", norm, above=0) for norm in _listed(config.sl.clip_norm)]
    return [point for s in sigmas for norm in norms for point in _points(config, "sl", n, s, norm)]


# Each is called with the config and the number of training examples.
METHODS: dict[str, Callable[[ConfigDict, int], list[Point]]] = {"erm": _erm, "sl": _stable_learning}

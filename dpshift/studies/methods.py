"""Training methods: each turns its section of the config into plans."""

import math
from collections.abc import Callable

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.plan import Plan
from dpshift.training.loop import steps_for


def _plan(config: ConfigDict, method: str, n: int, sigma: float, clip_norm: float) -> Plan:
    batch_size = checks.integer(f"{method}.batch_size", config[method].batch_size, at_least=1)
    if batch_size > n:
        raise DpshiftError(
            f"{method}.batch_size is {batch_size} but there are {n} training examples; lower it"
        )
    return Plan(
        num_examples=n,
        batch_size=batch_size,
        steps=steps_for(config.train.epochs, n, batch_size),
        noise_multiplier=sigma,
        clip_norm=clip_norm,
        delta=config.delta,
    )


def _erm(config: ConfigDict, n: int) -> list[Plan]:
    return [_plan(config, "erm", n, 0.0, math.inf)]


def _stable_learning(config: ConfigDict, n: int) -> list[Plan]:
    clip_norm = checks.number("sl.clip_norm", config.sl.clip_norm, above=0)
    return [
        _plan(config, "sl", n, checks.number("sl.noise_multipliers", s, at_least=0), clip_norm)
        for s in config.sl.noise_multipliers
    ]


# Each is called with the config and the number of training examples.
METHODS: dict[str, Callable[[ConfigDict, int], list[Plan]]] = {"erm": _erm, "sl": _stable_learning}

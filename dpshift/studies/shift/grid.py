"""A method's grid: each of its noise levels, with every combination of its hyperparameters."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.plan import Plan, steps_for
from dpshift.privacy.search import Search
from dpshift.studies.inputs import Protected, spent_mu
from dpshift.studies.shift.methods import LEVELS, SETTINGS, is_like_erm, known

WIDENINGS, _WIDER = 2, 3  # how often a default grid may be widened, and by what factor
_plan_for_epsilon = functools.lru_cache(maxsize=1024)(Plan.for_epsilon)


class Trial(NamedTuple):
    """A run's place in a private search."""

    number: int
    search: Search


class GridPoint(NamedTuple):
    """One method at one noise level, with one value of each hyperparameter.

    Attributes:
      method: its name in the config.
      is_clipped: whether the method runs DP-SGD's clipping and noise.
      nominal_plan: the plan that the config describes. The noise-only control has DP-SGD's here,
        but does not clip and has no guarantee; `plan` is what really runs.
      learning_rate: of the optimiser.
      weight_decay: 0 for none.
      target_epsilon: the budget from which the noise was calibrated, or None if a sigma was given.
      trial: its place in a search, under private tuning.
    """

    method: str
    is_clipped: bool
    nominal_plan: Plan
    learning_rate: float
    weight_decay: float
    target_epsilon: float | None
    trial: Trial | None = None

    @property
    def plan(self) -> Plan:
        """The plan that runs and is accounted."""
        if self.is_clipped:
            return self.nominal_plan
        return dataclasses.replace(self.nominal_plan, noise_multiplier=0.0, clip_norm=math.inf)

    @property
    def unclipped_noise(self) -> float:
        """The standard deviation that the noise-only control adds to a mean gradient."""
        return (
            self.nominal_plan.noise_stddev - self.plan.noise_stddev
        ) / self.nominal_plan.batch_size

    @property
    def level(self) -> tuple[float | None, float | None]:
        """Its noise level: a target epsilon and None, or None and a sigma."""
        return (
            self.target_epsilon,
            None if self.target_epsilon else self.nominal_plan.noise_multiplier,
        )

    @property
    def settings(self) -> dict[str, float]:
        """Its hyperparameters, under their names in the results table."""
        values = (
            self.learning_rate,
            self.nominal_plan.batch_size,
            self.nominal_plan.clip_norm,
            self.weight_decay,
        )
        return dict(zip(SETTINGS, map(float, values), strict=True))


def size(config: ConfigDict, method: str) -> int:
    """An upper bound on the number of a method's points, found without calibrating any noise."""
    lengths = (max(len(_given(config, method, name)[1]), 1) for name in SETTINGS)
    return len(_levels(config, method)) * math.prod(lengths)


def epochs(config: ConfigDict, method: str) -> float:
    """The epochs that a method trains for: `erm.epochs` if that applies, or else `train.epochs`."""
    own = checks.number("erm.epochs", config.erm.epochs, at_least=0)
    return own * is_like_erm(config, method) or config.train.epochs


def points(
    config: ConfigDict,
    method: str,
    rows: int,
    group_sizes: tuple[float, ...],
    persons: Protected | None = None,
    *,
    num_groups: int = 0,
    is_widest: bool = False,
) -> list[GridPoint]:
    """Lists a method's grid, and calibrates the noise for each target epsilon.

    Args:
      config: the study's config.
      method: its name.
      rows: the size of the training set.
      group_sizes: the size of each group if the method is balanced, and otherwise empty.
      persons: if given, batches are drawn and counted in persons.
      num_groups: the number of groups if the method counts them with noise, and otherwise 0.
      is_widest: also lists the values to which a default grid may be widened.
    """
    n = persons.units.count if persons else rows
    # No unit joins a batch twice, so the smallest group limits a balanced one.
    most = min(int(len(group_sizes) * min(group_sizes)), n) if group_sizes else n

    def positive(name: str, absent: float = math.nan) -> list[float]:
        source, values = _given(config, method, name)
        found = [checks.number(f"{source}.{name}", value, above=0) for value in values]
        if is_widest and f"{source}.{name}" in config.widen:
            ends = [(min(found), 1 / _WIDER), (max(found), _WIDER)]
            wider = (end * by**n for end, by in ends for n in range(1, WIDENINGS + 1))
            found += [float(f"{value:.1g}") for value in wider]
        return found or [absent]

    found = []
    for (sigma, epsilon), clip_norm, batch_size in itertools.product(
        _levels(config, method),
        positive("clip_norm", math.inf),
        _batch_sizes(config, method, rows, most),
    ):
        shape: dict[str, Any] = {
            "num_examples": n,
            "batch_size": batch_size,
            "steps": steps_for(epochs(config, method), n, batch_size),
            "clip_norm": clip_norm,
            "delta": config.delta,
            "group_sizes": group_sizes,
            "unit": persons and persons.person,
            "spent_mu": spent_mu(config),
        }
        if num_groups:
            balance = checks.number(
                f"{method}.balance", config[method].balance, at_least=0, at_most=1
            )
            shape |= {"num_groups": num_groups, "balance": balance}
        plan = (
            _plan_for_epsilon(epsilon, **shape)
            if epsilon
            else Plan(noise_multiplier=sigma, **shape)
        )
        found += [
            GridPoint(method, known(config)[method].is_clipped, plan, rate, decay, epsilon)
            for rate in positive("learning_rate")
            for decay in positive("weight_decay", 0.0)
        ]
    return found


def slow_erm(points: Sequence[GridPoint]) -> list[GridPoint]:
    """One more point for ERM, at a much lower learning rate, unless the grid already has one.

    A fast run's first checkpoints swing about, and any smoother method would seem to beat them.
    """
    erm = [point for point in points if point.method == "erm"]
    rates = [point.learning_rate for point in erm]
    if not erm or min(rates) <= max(rates) / 10:
        return []
    return [erm[0]._replace(learning_rate=max(rates) / 30)]


def source(config: ConfigDict, method: str, name: str) -> str:
    """The section of the config from which a method takes the setting `name`.

    Noise multipliers and epsilons are inherited together, or not at all.
    """
    names = LEVELS if name in LEVELS else [name]
    is_given = any(config[method].get(n, ()) != () for n in names)
    parent = known(config)[method].parents.get(name)
    return method if is_given or not parent else source(config, parent, name)


def _given(config: ConfigDict, method: str, name: str) -> tuple[str, tuple[Any, ...]]:
    """The section that a setting comes from, and its values."""
    method = source(config, method, name)
    values = config[method].get(name, ())
    return method, values if isinstance(values, tuple) else (values,)


def _levels(config: ConfigDict, method: str) -> list[tuple[float, float | None]]:
    """A method's noise levels, each as (sigma, None) or (0, target epsilon)."""
    if LEVELS[0] not in config[method]:
        return [(0.0, None)]
    method = source(config, method, LEVELS[0])
    sigmas, epsilons = (config[method][name] for name in LEVELS)
    if sigmas or epsilons:
        return [
            *((checks.number(f"{method}.{LEVELS[0]}", s, at_least=0), None) for s in sigmas),
            *((0.0, checks.number(f"{method}.{LEVELS[1]}", e, above=0)) for e in epsilons),
        ]
    raise DpshiftError(f"{method}.{LEVELS[0]} is empty; give some, or {method}.{LEVELS[1]}")


def _batch_sizes(config: ConfigDict, method: str, rows: int, most: int) -> list[int]:
    source, values = _given(config, method, "batch_size")
    sizes = [checks.integer(f"{source}.batch_size", size, at_least=1) for size in values]
    if max(sizes) > rows:
        raise DpshiftError(
            f"{source}.batch_size is {max(sizes)} but there are {rows} training examples; set "
            "erm.batch_size and sl.batch_size to that or less"
        )
    return list(dict.fromkeys(min(size, most) for size in sizes))

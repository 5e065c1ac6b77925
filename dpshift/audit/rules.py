"""The choice of an attack and a threshold, which must not see the trials that it is scored on."""

import itertools
from typing import NamedTuple

import numpy as np

from dpshift.audit import bounds
from dpshift.audit.target import Scores

_RANKS = 150  # thresholds in each tail of each side


class Rule(NamedTuple):
    """The event that `sign` times an attack's score exceeds `threshold`.

    `points_to_canary` says on which neighbour it should be the likelier.
    """

    attack: str
    sign: int
    threshold: float
    points_to_canary: bool

    def counts(self, canary: Scores, blank: Scores) -> tuple[int, int]:
        """How often it happened where it should be likelier, and how often on the other side."""
        often, seldom = (
            int(np.sum(self.sign * _tamed(side[self.attack]) > self.threshold))
            for side in ((canary, blank) if self.points_to_canary else (blank, canary))
        )
        return often, seldom


def best_rule(canary: Scores, blank: Scores, risk: float, delta: float | None) -> Rule:
    """The rule with the highest bound on these trials; of equals, the first attack's."""
    # Far in a tail, the best of many counts is mostly luck; a stricter risk discounts it. Where
    # that leaves nothing, a faint signal may still show in the more numerous scored trials.
    for doubt in (risk**2, risk, risk**0.5):
        merit, rule = _best_at(canary, blank, doubt, delta)
        if merit > 0:
            break
    return rule


def _best_at(canary: Scores, blank: Scores, risk: float, delta: float | None) -> tuple[float, Rule]:
    found = []
    for attack, sign in itertools.product(canary, (1, -1)):
        sides = [np.sort(sign * _tamed(side[attack])) for side in (canary, blank)]
        thresholds, trials = _thresholds(sides), len(sides[0])
        counts = [trials - np.searchsorted(side, thresholds, "right") for side in sides]
        for points_to_canary, (often, seldom) in ((True, counts), (False, counts[::-1])):
            merits = bounds.lower_bound(often, seldom, trials, risk, delta)
            rule = Rule(attack, sign, float(thresholds[merits.argmax()]), points_to_canary)
            found.append((merits.max(), rule))
    return max(found, key=lambda pair: pair[0])


def _tamed(scores: np.ndarray) -> np.ndarray:
    """The same order, with NaN highest, on a scale where a midpoint is not lost to one outlier."""
    return np.arcsinh(np.nan_to_num(scores.astype(np.float64), nan=np.finfo(np.float64).max))


def _thresholds(sides: list[np.ndarray]) -> np.ndarray:
    """Midway between scores, and closer together in the upper tail of each sorted side."""
    values = np.unique(np.concatenate(sides))
    ranks = np.geomspace(1, len(sides[0]), _RANKS).round().astype(int)
    places = np.unique(np.searchsorted(values, [side[-ranks] for side in sides]))
    return (values[places] + values[np.minimum(places + 1, len(values) - 1)]) / 2

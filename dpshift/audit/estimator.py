"""From an attack's scores to lower confidence bounds on epsilon and mu.

An attack and a threshold are chosen on some trials, and scored on separate ones, so that the choice
cannot inflate the bound. The bounds assume only that a neighbour's trials are independent and
identically distributed.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import special

from dpshift.audit.report import AuditBound, Finding
from dpshift.audit.target import AuditTarget, Claim, Game, Scores

_FEWEST_TUNING_TRIALS = 5
_RANKS = 150  # thresholds tried in each tail of each neighbour's scores
_TINY = 1e-300


def audit(
    key: jax.Array,
    name: str,
    target: AuditTarget,
    trials: int,
    risk: float,
    on_progress: Callable[[float], None],
) -> Finding:
    """Audits both claims of one mechanism.

    Args:
      key: from which every trial's key is made.
      name: the mechanism's name in the report.
      target: its claims and games.
      trials: how many are scored on each neighbour. A third as many more choose the attack.
      risk: the probability, at most, that either of the two lower bounds is too high.
      on_progress: called with the share of the trials that are done.
    """
    claims = (Claim(target.guarantee.epsilon, target.guarantee.delta), target.second)
    tuning, risk = max(trials // 3, _FEWEST_TUNING_TRIALS), risk / len(claims)
    tuning_key, scoring_key = jax.random.split(key)
    done, planned = 0, 2 * (len(target.games) * tuning + trials)

    def count(more: int) -> None:
        nonlocal done
        done += more
        on_progress(done / planned)

    def play(key: jax.Array, numbers: set[int], trials: int) -> dict[int, list[Scores]]:
        return {
            number: _both_sides(jax.random.fold_in(key, number), game, trials, count)
            for number, game in enumerate(target.games)
            if number in numbers
        }

    tuned = play(tuning_key, set(range(len(target.games))), tuning)
    game_of = {attack: number for number, (canary, _) in tuned.items() for attack in canary}
    canary, blank = ({a: tuned[n][side][a] for a, n in game_of.items()} for side in (0, 1))
    chosen = [best_rule(canary, blank, risk, claim.delta) for claim in claims]
    needed = {game_of[rule.attack] for rule in chosen}
    planned += 2 * trials * (len(needed) - 1)
    scored = play(scoring_key, needed, trials)

    def bound(claim: Claim, rule: Rule) -> AuditBound:
        lower, ceiling = (
            max(float(lower_bound(often, seldom, trials, risk, claim.delta)), 0.0)
            for often, seldom in (rule.counts(*scored[game_of[rule.attack]]), (trials, 0))
        )
        return AuditBound(claim.value, lower, ceiling, claim.delta, rule.attack)

    return Finding(name, trials, target.guarantee, *map(bound, claims, chosen))


def _both_sides(
    key: jax.Array, game: Game, trials: int, count: Callable[[int], None]
) -> list[Scores]:
    """Plays a game `trials` times with the canary, and as often with its unit blanked."""

    def side(key: jax.Array, has_canary: bool) -> Scores:
        blocks: list[Scores] = []
        left = trials
        while left:
            blocks.append(game(jax.random.fold_in(key, len(blocks)), has_canary))
            count(size := min(len(next(iter(blocks[-1].values()))), left))
            left -= size
        return {name: np.concatenate([b[name] for b in blocks])[:trials] for name in blocks[0]}

    return list(map(side, jax.random.split(key), (True, False)))


class Rule(NamedTuple):
    """A test that tells the neighbours apart: whether `sign` times a score exceeds `threshold`.

    `points_to_canary` is True if that should happen more often with the canary than without.
    """

    attack: str
    sign: int
    threshold: float
    points_to_canary: bool

    def counts(self, canary: Scores, blank: Scores) -> tuple[int, int]:
        """How often the test fires on the neighbour that it points to, and on the other."""
        often, seldom = (
            int(np.sum(self.sign * _rescaled(side[self.attack]) > self.threshold))
            for side in ((canary, blank) if self.points_to_canary else (blank, canary))
        )
        return often, seldom


def best_rule(canary: Scores, blank: Scores, risk: float, delta: float | None) -> Rule:
    """The rule with the highest lower bound on these trials. A tie goes to the first attack."""
    # Far in a tail, the best of many counts is mostly luck; a stricter risk discounts it. Where
    # that leaves nothing, a faint signal may still show in the more numerous scored trials.
    for level in (risk**2, risk, risk**0.5):
        bound, rule = _best_at(canary, blank, level, delta)
        if bound > 0:
            break
    return rule


def _best_at(canary: Scores, blank: Scores, risk: float, delta: float | None) -> tuple[float, Rule]:
    found = []
    for attack, sign in itertools.product(canary, (1, -1)):
        sides = [np.sort(sign * _rescaled(side[attack])) for side in (canary, blank)]
        thresholds, trials = _thresholds(sides), len(sides[0])
        counts = [trials - np.searchsorted(side, thresholds, "right") for side in sides]
        for points_to_canary, (often, seldom) in ((True, counts), (False, counts[::-1])):
            bounds = lower_bound(often, seldom, trials, risk, delta)
            rule = Rule(attack, sign, float(thresholds[bounds.argmax()]), points_to_canary)
            found.append((bounds.max(), rule))
    return max(found, key=lambda pair: pair[0])


def _rescaled(scores: np.ndarray) -> np.ndarray:
    """Keeps the scores' order, with NaN highest, on a scale that one outlier cannot dominate."""
    return np.arcsinh(np.nan_to_num(scores.astype(np.float64), nan=np.finfo(np.float64).max))


def _thresholds(sides: list[np.ndarray]) -> np.ndarray:
    """Candidates midway between scores, densest in the upper tail of each sorted side."""
    values = np.unique(np.concatenate(sides))
    ranks = np.geomspace(1, len(sides[0]), _RANKS).round().astype(int)
    places = np.unique(np.searchsorted(values, [side[-ranks] for side in sides]))
    return (values[places] + values[np.minimum(places + 1, len(values) - 1)]) / 2


def least_rate(hits: Any, trials: int, risk: float) -> np.ndarray:
    """The Clopper-Pearson lower bound on a rate. It is too high with probability at most `risk`."""
    rate = special.betaincinv(np.maximum(hits, 1), trials - np.asarray(hits) + 1, risk)
    return np.where(hits, rate, 0)


def lower_bound(often: Any, seldom: Any, trials: int, risk: float, delta: float | None) -> Any:
    """A lower bound on epsilon at `delta`, or on the mu of Gaussian DP if `delta` is None.

    An event happened `often` times on one neighbour and `seldom` times on the other, in `trials` on
    each. The bound is too high with probability at most `risk`, and is negative where the counts
    show nothing.
    """
    high = least_rate(often, trials, risk / 2)
    low = 1 - least_rate(trials - np.asarray(seldom), trials, risk / 2)
    if delta is None:
        return special.ndtri(high) - special.ndtri(low)
    return np.log(np.maximum(high - delta, _TINY) / low)

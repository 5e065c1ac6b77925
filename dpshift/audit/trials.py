"""One mechanism's audit: choose the rules on some trials, and score them on others."""

from collections.abc import Callable

import jax
import numpy as np

from dpshift.audit import bounds, rules
from dpshift.audit.report import Bound, Finding
from dpshift.audit.target import Claim, Game, Scores, Target

_FEWEST_TUNING_TRIALS = 5


def audit(
    key: jax.Array,
    name: str,
    target: Target,
    trials: int,
    risk: float,
    on_progress: Callable[[float], None],
) -> Finding:
    """With probability 1 - `risk`, both of the finding's bounds are true."""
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
    chosen = [rules.best_rule(canary, blank, risk, claim.delta) for claim in claims]
    needed = {game_of[rule.attack] for rule in chosen}
    planned += 2 * trials * (len(needed) - 1)
    scored = play(scoring_key, needed, trials)

    def bound(claim: Claim, rule: rules.Rule) -> Bound:
        lower, ceiling = (
            max(float(bounds.lower_bound(often, seldom, trials, risk, claim.delta)), 0.0)
            for often, seldom in (rule.counts(*scored[game_of[rule.attack]]), (trials, 0))
        )
        return Bound(claim.value, lower, ceiling, claim.delta, rule.attack)

    return Finding(name, trials, target.guarantee, *map(bound, claims, chosen))


def _both_sides(
    key: jax.Array, game: Game, trials: int, count: Callable[[int], None]
) -> list[Scores]:
    """The scores with the canary, and those with its unit blanked."""

    def side(key: jax.Array, has_canary: bool) -> Scores:
        blocks: list[Scores] = []
        left = trials
        while left:
            blocks.append(game(jax.random.fold_in(key, len(blocks)), has_canary))
            count(size := min(len(next(iter(blocks[-1].values()))), left))
            left -= size
        return {name: np.concatenate([b[name] for b in blocks])[:trials] for name in blocks[0]}

    return list(map(side, jax.random.split(key), (True, False)))

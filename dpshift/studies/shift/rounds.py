"""Chooses a shift study's runs a round at a time, from the results of the rounds before.

The first round has the first seeds on every method's grid. Then default grids are widened where the
best value lies at an edge, and seeds are added until the primary questions are settled. The choice
is a function of the results alone, so a study that is resumed takes the same rounds.
"""

import collections
from collections.abc import Callable, Iterator, Sequence

from ml_collections import ConfigDict

from dpshift.studies.base import PlannedRun
from dpshift.studies.results import CONTEST, FIRST_SEEDS, Results, with_keys
from dpshift.studies.shift import grid
from dpshift.studies.shift.run import ShiftRun
from dpshift.studies.verdict.judge import Judge

FEWEST_SEEDS, SEEDS_A_DRAW = 3, 4
# A balanced method's batch size depends on its training set, so it is left out.
_CHOSEN_BY = ["learning_rate", "clip_norm", "weight_decay"]
# The winning settings of each contest.
_Winners = dict[tuple, dict[str, float]]


def _seeds_by_look(config: ConfigDict, seeds: Sequence[int]) -> list[Sequence[int]]:
    """The seeds that have run at each look at the verdict: 8, 16, 32 and so on, or those given."""
    if config.seeds:
        return [seeds]
    doubled = (FIRST_SEEDS * 2**n for n in range(len(seeds).bit_length()))
    return [*(seeds[:count] for count in doubled if count < len(seeds)), seeds]


def rounds(
    runs: Sequence[PlannedRun],
    config: ConfigDict,
    seeds: Sequence[int],
    results_so_far: Callable[[], Results],
) -> Iterator[list[int]]:
    """Yields the places in `runs` of each round. It must have finished before the next is asked."""
    first, *later = _seeds_by_look(config, seeds)
    places = {place: run for place, run in enumerate(runs) if run.key.seed in first}
    made = {place for place, run in places.items() if not run.is_reserve}
    yield sorted(made)
    networks = {p: run.source for p, run in places.items() if run.source and run.key.draw < 0}
    for _ in range(grid.WIDENINGS if len(networks.keys() - made) else 0):
        if not (wider := _widened(networks, made, _winners(results_so_far()))):
            break
        made |= wider
        yield sorted(wider)
    if not later and not config.training_draws:
        return
    winners = _winners(results_so_far())
    tried = {(run.contest, run.point.learning_rate) for p, run in networks.items() if p in made}

    def goes_on(run: ShiftRun | None) -> bool:
        """Settings that validation rows rejected need no more seeds, unless they give a curve."""
        if run is None or run.point.trial:
            return True
        if run.point.method == "erm" or config.selection == "oracle":
            return (run.contest, run.point.learning_rate) in tried
        best = winners.get(run.contest, {})
        return all(run.point.settings[name] == best.get(name) for name in _CHOSEN_BY)

    yield [place for place, run in places.items() if run.key.draw >= 0 and goes_on(run.source)]
    done = first
    for look in later:
        if not Judge.of(results_so_far()).wants_more_seeds():
            return
        new, done = set(look) - set(done), look
        yield [
            place for place, run in enumerate(runs) if run.key.seed in new and goes_on(run.source)
        ]


def _winners(results: Results) -> _Winners:
    chosen = results.validated
    chosen = with_keys(chosen[(chosen.metric == "steps") & chosen.step.isna()])
    return {tuple(row[name] for name in CONTEST): row for row in chosen.to_dict("records")}


def _widened(networks: dict[int, ShiftRun], made: set[int], winners: _Winners) -> set[int]:
    """The runs that add one value to each grid whose winner lies at an edge that can be moved."""
    tried, possible = collections.defaultdict(set), collections.defaultdict(set)
    for place, run in networks.items():
        for name, value in run.point.settings.items():
            possible[run.contest, name].add(value)
            if place in made:
                tried[run.contest, name].add(value)
    for (contest, name), values in tried.items():
        if contest in winners:
            best, reserve = winners[contest][name], sorted(possible[contest, name])
            beyond = [value for value in reserve if value > best][:1] * int(best == max(values))
            beyond += [value for value in reserve if value < best][-1:] * int(best == min(values))
            values.update(beyond)
    return {
        place
        for place, run in networks.items()
        if place not in made
        and all(value in tried[run.contest, name] for name, value in run.point.settings.items())
    }

"""Private tuning: a private method's grid, as searches whose epsilon covers the choice too."""

import collections
import dataclasses
import functools
from collections.abc import Sequence

from dpshift.privacy.plan import Plan
from dpshift.privacy.search import Search
from dpshift.studies.grid import Point, Trial
from dpshift.studies.methods import METHODS
from dpshift.studies.seeding import rng_for

TUNINGS = ("free", "private")


def trials(points: Sequence[Point], seed: int) -> list[Point]:
    """`points`, with one search's trials in place of each private method's at each level."""
    contests = collections.defaultdict(list)
    for point in points:
        contests[point.method, point.level].append(point)
    searches = {
        (method, level): _search(level[0], tuple(point.twin for point in rivals))
        for (method, level), rivals in contests.items()
        if METHODS[method].role == "private"
    }
    found = []
    for (method, level), rivals in contests.items():
        if search := searches.get((method, level)):
            drawn = search.trials(rng_for(seed, method, *level, "trials"))
            found += [
                rivals[place]._replace(twin=search.plans[place], trial=Trial(number, search))
                for number, place in enumerate(drawn)
            ]
        elif method == "noise_only" and (search := searches.get(("sl", level))):
            found += [_as_noisy_as(search, point) for point in rivals]
        else:
            found += rivals
    return found


@functools.lru_cache(maxsize=256)
def _search(target_epsilon: float | None, plans: tuple[Plan, ...]) -> Search:
    return Search.for_epsilon(target_epsilon, plans) if target_epsilon else Search(plans)


def _as_noisy_as(search: Search, control: Point) -> Point:
    """A target for a whole search takes more noise than the same for one run."""
    for plan in search.plans:
        if plan.batch_size == control.twin.batch_size:
            twin = dataclasses.replace(control.twin, noise_multiplier=plan.noise_multiplier)
            return control._replace(twin=twin)
    return control

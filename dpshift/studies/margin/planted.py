"""Error on planted data, as one quantity at a time moves away from a base point."""

import functools
import hashlib
from collections.abc import Callable
from typing import NamedTuple

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.benchmarks.planted import LEAST_DIMENSION, planted
from dpshift.margin.search import search_dims
from dpshift.studies.base import PlannedRun, PlannedStudy, Row, key_for, rng_for
from dpshift.studies.margin import learners


class Point(NamedTuple):
    """One size of planted problem.

    Its `repr` seeds the data and the noise, so renaming the class or a field changes the results.
    """

    examples: int
    epsilon: float
    margin: float
    outliers: int
    dimension: int


DEFAULTS = {
    "sweeps": Point._fields,
    "base": Point(examples=4000, epsilon=1.0, margin=0.05, outliers=0, dimension=1000)._asdict(),
    "tried": {
        "examples": (500, 1000, 2000, 4000, 8000),
        "epsilon": (0.25, 0.5, 1.0, 2.0, 4.0),
        "margin": (0.0125, 0.025, 0.05, 0.1, 0.2),
        "outliers": (0, 10, 40, 160, 640),
        "dimension": (1000, 3000, 10_000, 30_000, 100_000),
    },
}
ABOUT = (
    "Every row has unit length and lies at exactly the planted margin from a known separator. The "
    "rest of its length is random signs, most of them on features drawn from the whole "
    "dimension. Outliers have the wrong label, and the test rows have the same share of them. Each "
    "seed draws new data."
)
_TEST_ROWS = 20_000


def stated_rate(point: Point) -> float:
    """Returns the error bound of Wang, Zhu and Wang, without its constants and log factors."""
    n, epsilon, margin, outliers, _ = point
    return min(1, 1 / (n * margin**2 * min(epsilon, 1)) + outliers / (n * margin))


def plan(config: ConfigDict) -> PlannedStudy:
    """Plans a run for each value of each sweep."""
    settings, data = config.margin.planted, config.data
    if data.dir or data.train_examples:
        raise DpshiftError(
            "planted data is made, not read; size it by margin.planted.base.examples"
        )
    base = Point(**settings.base)
    points = [
        (sweep, value, _checked(base._replace(**{sweep: value}), config))
        for sweep in (checks.one_of("sweep", name, Point._fields) for name in settings.sweeps)
        for value in sorted(settings.tried[sweep])
    ]
    # Every sweep passes through the base point, which is fitted once.
    measure = functools.cache(functools.partial(_measure, config))

    def run(sweep: str, value: float, point: Point, on_share: Callable[[float], None]) -> list[Row]:
        rows = [{"method": "rate", "split": "test", "metric": "error", "value": stated_rate(point)}]
        for done, seed in enumerate(config.seeds, start=1):
            rows += measure(point, seed)
            on_share(done / len(config.seeds))
        return [{"scenario": sweep, "group": str(value)} | row for row in rows]

    runs = [
        PlannedRun(
            f"{sweep} {value:g}", point.examples, functools.partial(run, sweep, value, point)
        )
        for sweep, value, point in points
    ]
    source = ("planted", hashlib.sha256(repr(points).encode()).hexdigest()[:16])
    return PlannedStudy(runs, "linear", "", base.examples, ABOUT, source)


def _checked(point: Point, config: ConfigDict) -> Point:
    checks.integer("a planted number of examples", point.examples, at_least=2, at_most=10**7)
    checks.number("a planted margin", point.margin, at_least=1e-6, at_most=1)
    checks.integer(
        "a planted outlier count", point.outliers, at_least=0, at_most=point.examples // 2
    )
    checks.integer("a planted dimension", point.dimension, at_least=LEAST_DIMENSION, at_most=10**7)
    learners.budget("paper", point.epsilon, config)
    try:
        search_dims(point.examples, point.dimension, is_sparse=True)
    except DpshiftError as error:
        raise DpshiftError(
            f"{point.examples:,} planted rows in {point.dimension:,} dimensions are too many for "
            "the paper's projections; lower either"
        ) from error
    return point


def _measure(config: ConfigDict, point: Point, seed: int) -> list[Row]:
    """Draws one seed's data, and returns both methods' errors on it."""
    n, epsilon, margin, outliers, dim = point
    sizes = {"train": n, "test": config.data.test_examples or _TEST_ROWS}
    splits = {
        role: planted(rng_for(seed, role, point), size, dim, margin, round(outliers * size / n))
        for role, size in sizes.items()
    }
    train, rows = splits["train"], []
    for method in learners.ADAPTIVE:
        key = key_for(seed, "planted", method, point)
        model, chosen = learners.fit(key, method, train.x, train.y, epsilon, config)
        run = learners.guarantee(method, epsilon, config) | {"method": method, "seed": seed}
        rows += [run | {"split": "train", "metric": m, "value": v} for m, v in chosen.items()]
        rows += [
            run
            | {"split": role, "metric": "error", "count": sizes[role]}
            | {"value": 1 - learners.measure("accuracy", model.scores(split.x), split.y)}
            for role, split in splits.items()
        ]
    return rows

"""Covariate shift: one training set, tested on corrupted images or on other domains."""

import functools
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data import lazy
from dpshift.data.cache import TemporaryCache
from dpshift.data.dataset import Dataset, ShiftedSet, Split
from dpshift.shifts import SEVERITIES, is_images
from dpshift.shifts.corruptions import APPROXIMATED, CORRUPTIONS, corrupt
from dpshift.studies.base import Scenario, Unused, key_for, rng_for, unshifted

DEFAULTS = {
    "kind": "auto",
    "corruptions": tuple(CORRUPTIONS),
    "severities": SEVERITIES,
    "examples": 0,
}
_GENERATED = (
    "Models are trained on clean images and tested on corrupted ones. The corruptions are "
    "generated to the definitions of CIFAR-10-C; they are not its released files."
)
_GIVEN = "Models are tested on held-out rows, and on the dataset's own shifted test sets."


def scenarios(dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    """One scenario, tested on the dataset's own shifted sets or on generated corruptions."""
    kind = checks.one_of("shift.kind", config.shift.kind, ("auto", "generated", "given"))
    for name in config.shift.corruptions:
        checks.one_of("corruption", name, CORRUPTIONS)
    # Naming corruptions asks for them, which natural shifts cannot give.
    is_named = config.shift.corruptions != DEFAULTS["corruptions"]
    has_own = any(test.origin == "released" or not is_named for test in dataset.shifted)
    if kind == "given" or (kind == "auto" and has_own):
        tests, about = _given(dataset, config), _GIVEN
        if any(test.origin == "released" for test in tests):
            about += " These are the released files of CIFAR-10-C."
    else:
        tests, about = _generated(dataset, config), _GENERATED
        if approximated := [name for name in APPROXIMATED if name in config.shift.corruptions]:
            about += f" Approximated: {', '.join(approximated)}."
    return [Scenario(dataset, [unshifted(dataset), *tests], about=about)]


def unused_settings(scenarios: Sequence[Scenario]) -> Unused:
    """The settings that had no effect on these scenarios."""
    origins = {test.origin for scenario in scenarios for test in scenario.tests}
    if origins.isdisjoint(("generated", "resampled", "released")):
        yield ["shift.severities", "shift.corruptions"], "the shift is the dataset's own"


def _given(dataset: Dataset, config: ConfigDict) -> list[ShiftedSet]:
    if not dataset.shifted:
        raise DpshiftError(
            f"{dataset} has no shifted test sets; set data.domain and data.train_domains, or "
            "shift.kind=generated for images"
        )
    tests = [
        test
        for test in dataset.shifted
        if test.origin != "released"
        or (test.name in config.shift.corruptions and test.severity in config.shift.severities)
    ]
    for test in tests:
        dataset.check(test.name, test.load())
    if config.shift.examples:
        raise DpshiftError("shift.examples is for generated corruptions; set it to 0")
    return tests


def _subset(test: Split, config: ConfigDict) -> Split:
    examples = checks.integer("shift.examples", config.shift.examples, at_least=0)
    return test.sample(rng_for(config.data.seed, "corrupted rows"), examples)


def _generated(dataset: Dataset, config: ConfigDict) -> list[ShiftedSet]:
    if not is_images(dataset.test.x):
        x = dataset.test.x
        has = f"{x.dtype} rows of shape {x.shape[1:]}" if lazy.is_single(x) else "several inputs"
        raise DpshiftError(
            f"corruptions need uint8 images, but {dataset} has {has}; for a natural shift set "
            "data.domain and data.train_domains"
        )
    made = TemporaryCache()
    test = _subset(dataset.test, config)
    return [
        ShiftedSet(
            name,
            severity,
            functools.partial(_corrupted, made, test, config.data.seed, name, severity),
            origin="generated",
            examples=len(test),
        )
        for name in config.shift.corruptions
        for severity in config.shift.severities
    ]


def _corrupted(made: TemporaryCache, test: Split, seed: int, name: str, severity: int) -> Split:
    """A corrupted test set, made in blocks on first use so that no row depends on what is read."""
    row_shape = test.x.shape[1:]
    size = min(lazy.block_rows(row_shape, np.float32), len(test))

    def make(number: int) -> np.ndarray:
        clean = lazy.padded(test.x[number * size : (number + 1) * size], size)
        return np.asarray(corrupt(key_for(seed, name, severity, number), clean, name, severity))

    @functools.lru_cache(maxsize=1)
    def block(number: int) -> np.ndarray:
        return made.get((name, severity, number), lambda: make(number))

    def read(rows: np.ndarray) -> np.ndarray:
        found = np.empty((len(rows), *row_shape), np.uint8)
        for number in np.unique(rows // size).tolist():
            within = rows // size == number
            found[within] = block(number)[rows[within] % size]
        return found

    return test.with_inputs(lazy.LazyRows(read, np.arange(len(test)), row_shape, test.x.dtype))

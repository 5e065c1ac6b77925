"""Subpopulation shift: the groups have other shares in training than in the test set."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import NO_GROUP, Dataset, ShiftedSet, Split
from dpshift.shifts import SEVERITIES, is_images, subpopulation
from dpshift.shifts.subpopulation import MINORITY_SHARES
from dpshift.studies.base import Scenario, Unused, rng_for, unshifted

DEFAULTS = {"kind": "auto", "strength": 0.1, "severities": SEVERITIES}
DEFAULTS_BY_DATASET = {"waterbirds": {"kind": "resampled"}}
IS_JUDGED_BY_WORST_GROUP = True  # an average hides what this study is about
_SHARES = "50% with no shift and 40, 30, 20, 10 and 5% at severities 1 to 5"
_STRIPES = (
    "The task is the lower half of the classes against the upper half. Stripes are painted on "
    "every image. The share of training images whose stripes disagree with the label is "
    f"{_SHARES}. The four test groups are equal. The guarantee is for a row of the painted "
    "training set."
)
_RESAMPLED = (
    "Every training set has {} rows of '{}' and {} of '{}'. The share of each that is '{}' or '{}' "
    f"is {_SHARES}; validation rows follow it. The four test groups are equal. Choosing the rows "
    "reads the group sizes, so the guarantee is for a row of the chosen training set."
)
_NATURAL = "Models are trained on the rows as they are, and scored on each group."


def scenarios(dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    """One scenario for each severity of a spurious attribute, or one for the data as it is."""
    kinds = {"stripes": _stripes, "resampled": _resampled, "natural": _natural}
    kind = checks.one_of("shift.kind", config.shift.kind, ["auto", *kinds])
    if kind == "auto":
        kind = "natural" if dataset.group_names or not is_images(dataset.test.x) else "stripes"
    if kind != "stripes" and not dataset.group_names:
        raise DpshiftError(
            f"{dataset} has no groups; name their column in data.groups, or from Python give "
            "groups and group_names"
        )
    return kinds[kind](dataset, config)


def unused_settings(scenarios: Sequence[Scenario]) -> Unused:
    """The settings that had no effect on these scenarios."""
    origins = {test.origin for scenario in scenarios for test in scenario.tests}
    if origins.isdisjoint(("generated", "resampled")):
        yield ["shift.severities"], "the shift is the dataset's own"
    if "generated" not in origins:
        yield ["shift.strength"], "no stripes are painted"


def _natural(dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    natural = [test for test in dataset.shifted if test.origin != "released"]
    return [Scenario(dataset, [unshifted(dataset), *natural], about=_NATURAL)]


def _by_severity(
    task: Dataset,
    config: ConfigDict,
    skew: Callable[[Split, float], Split],
    test: ShiftedSet,
    groups: Sequence[str],
    about: str,
) -> list[Scenario]:
    """Makes a training set for each severity with `skew`. All share the one `test` set."""

    def scenario(severity: int) -> Scenario:
        share = MINORITY_SHARES[severity]
        validation = task.validation and skew(task.validation, share)
        shifted = dataclasses.replace(
            task, train=skew(task.train, share), validation=validation, test=test.load(), shifted=()
        )
        named = dataclasses.replace(test, name=test.name if severity else "none", severity=severity)
        return Scenario(shifted, [named], f"minority {share:.0%}", groups, about)

    return [scenario(severity) for severity in (0, *config.shift.severities)]


def _stripes(dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    strength = checks.number("shift.strength", config.shift.strength, above=0, below=1)
    task, seed = dataset.halves(), config.data.seed
    test = subpopulation.striped_test_set(rng_for(seed, "test stripes"), task.test, strength)
    groups = [
        f"{name} with {look}" for name in task.class_names for look in subpopulation.ATTRIBUTES
    ]

    def painted(split: Split, share: float) -> Split:
        return subpopulation.striped_training_set(rng_for(seed, "stripes"), split, share, strength)

    tested = ShiftedSet("stripes", 0, lambda: test, origin="generated")
    return _by_severity(task, config, painted, tested, groups, _STRIPES)


def _resampled(dataset: Dataset, config: ConfigDict) -> list[Scenario]:
    task, seed = _in_cells(dataset), config.data.seed

    def sizes(split: Split) -> list[int]:
        return subpopulation.class_sizes(_cells(split), MINORITY_SHARES.values())

    def skewed(split: Split, share: float) -> Split:
        return split.take(
            subpopulation.rows_at_minority_share(
                rng_for(seed, "skew"), _cells(split), share, sizes(split)
            )
        )

    test = task.test.take(
        subpopulation.rows_of_equal_groups(rng_for(seed, "equal groups"), _cells(task.test))
    )
    (first, second), classes, groups = sizes(task.train), task.class_names, task.group_names
    if min(first, second) < subpopulation.STEP:
        count, name = min(zip(np.bincount(_cells(task.train)), groups, strict=True))
        raise DpshiftError(
            f"{task} has too few training rows for a 5% minority: the group "
            f"'{name}' has {count}; use more rows, or set "
            "shift.kind=natural"
        )
    about = _RESAMPLED.format(f"{first:,}", classes[0], f"{second:,}", classes[1], *groups[1:3])
    tested = ShiftedSet("equal groups", 0, lambda: test, origin="resampled")
    return _by_severity(task, config, skewed, tested, groups, about)


def _cells(split: Split) -> np.ndarray:
    assert split.groups is not None
    return split.groups


def _in_cells(dataset: Dataset) -> Dataset:
    """Renumbers the groups as 2 * label + attribute; the attribute mostly agrees with the label."""
    train, names = dataset.train, dataset.group_names
    is_flat = train.groups is not None and train.groups.ndim == 1
    if len(dataset.class_names) != 2 or len(names) not in (2, 4) or not is_flat:
        raise DpshiftError(
            f"resampling needs two classes and an attribute of two values, but {dataset} has "
            f"{len(dataset.class_names)} classes and {len(names)} groups; name one such column in "
            "data.groups, or set shift.kind=natural"
        )
    # Groups are the attribute's two values, or those crossed with the classes.
    counts = np.array(
        [[np.sum(train.in_group(g) & (train.y == y)) for g in range(len(names))] for y in (0, 1)]
    )
    pairs = np.sort(np.argsort(-counts, axis=1, kind="stable")[:, :2])
    (a, b), (c, d) = np.take_along_axis(counts, pairs, 1).tolist()
    if a + b + c + d < counts.sum():
        raise DpshiftError(
            f"{dataset} has four groups within a class; name a column of two values in "
            "data.groups, or set shift.kind=natural"
        )
    groups = (pairs if a * d >= b * c else pairs[:, ::-1]).ravel().tolist()
    labels = [
        names[group] if len(names) == 4 else f"{dataset.class_names[cell // 2]}, {names[group]}"
        for cell, group in enumerate(groups)
    ]

    def in_cells(split: Split) -> Split:
        cells = np.full(len(split), NO_GROUP)
        for cell, group in enumerate(groups):
            cells[split.in_group(group) & (split.y == cell // 2)] = cell
        if len(absent := np.setdiff1d(range(4), cells)):
            role = (
                "training" if split is train else "test" if split is dataset.test else "validation"
            )
            raise DpshiftError(
                f"{dataset} has no {role} row in the group '{labels[absent[0]]}'; add some, or "
                "set shift.kind=natural"
            )
        return dataclasses.replace(split, groups=cells).take(cells != NO_GROUP)

    return dataclasses.replace(dataset, shifted=()).changed(in_cells, group_names=labels)

"""The training methods that a shift study compares, and the groups that some of them balance."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import NO_GROUP, Dataset, Split
from dpshift.privacy.balancing import BALANCE
from dpshift.privacy.units import Units
from dpshift.shifts import augmentation
from dpshift.studies.base import Scenario


class Numbers(tuple[float, ...]):
    """Marks a default as a list of floats that may be empty."""


# The two ways to give a method's noise levels.
LEVELS = ("noise_multipliers", "epsilons")
# In a config, each takes one value or a list to choose from.
SETTINGS = ["learning_rate", "batch_size", "clip_norm", "weight_decay"]


class TrainingMethod(NamedTuple):
    """One way to train a network, and its section of the config.

    Attributes:
      title: its name in reports.
      role: "baseline", "private", "control" (a part of DP-SGD, or a rival to it) or "reference" (a
        remedy that is not private).
      parents: for each hyperparameter, the method whose value it inherits unless its own section
        gives one.
      defaults: its further settings, with their default values.
      is_clipped: whether it runs DP-SGD's clipping and noise. Only then can its epsilon be finite.
      is_balanced: whether every group fills an equal share of a batch.
      counts_groups: whether it is Balanced DP-SGD, which learns of the groups only with noise.
      options: from its section of the config and the dataset, further keyword arguments of `train`,
        such as `loss` or `augment`. Epsilon does not cover what this reads of the rows.
      note: a sentence that the report prints wherever the method ran.
      not_covered: a sentence on what it reads outside its epsilon, for the report.
    """

    title: str
    role: str
    parents: dict[str, str]
    defaults: dict[str, Any] = {}  # noqa: RUF012
    is_clipped: bool = False
    is_balanced: bool = False
    counts_groups: bool = False
    options: Callable[[ConfigDict, Dataset], dict[str, Any]] = lambda *_: {}
    note: str = ""
    not_covered: str = ""

    @property
    def is_by_person(self) -> bool:
        """Whether it samples persons where a study protects them, as DP-SGD and its controls do."""
        return self.is_clipped or "clip_norm" in self.parents

    @property
    def section(self) -> dict[str, Any]:
        """Its default section of the config, in which an inherited hyperparameter is empty."""
        return dict.fromkeys(self.parents, Numbers()) | self.defaults


def _group_dro(section: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    return {"group_step_size": checks.number("group_dro.step_size", section.step_size, above=0)}


def _dp_balanced(section: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    return {
        "averaging": checks.number("dp_balanced.averaging", section.averaging, at_least=0, below=1)
    }


def _augmented(section: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    views = (
        augmentation.random_translation_and_flip
        if section.mirror
        else augmentation.random_translation
    )
    return {
        "augment": views if getattr(dataset.train.x, "ndim", 0) == 4 else None,
        "multiplicity": checks.integer("augmented.multiplicity", section.multiplicity, at_least=1),
        "averaging": checks.number("augmented.averaging", section.averaging, at_least=0, below=1),
    }


# Usual values of `parents`.
_LIKE_ERM = dict.fromkeys(("learning_rate", "batch_size"), "erm")
_CLIPPED_LIKE_DP_SGD = dict.fromkeys(("learning_rate", "batch_size", "clip_norm"), "sl")
_LIKE_DP_SGD = _CLIPPED_LIKE_DP_SGD | dict.fromkeys(LEVELS, "sl")
METHODS = {
    "erm": TrainingMethod("ERM", "baseline", {}),
    "sl": TrainingMethod("DP-SGD", "private", {}, is_clipped=True),
    "clip_only": TrainingMethod("Clipping only", "control", _CLIPPED_LIKE_DP_SGD, is_clipped=True),
    # Its gradients are ERM's, for which DP-SGD's learning rate would be far too large.
    "noise_only": TrainingMethod(
        "Noise only",
        "control",
        _LIKE_DP_SGD | {"learning_rate": "erm"},
        note="Noise only adds DP-SGD's noise to unclipped gradients, which gives no privacy.",
    ),
    "weight_decay": TrainingMethod(
        "ERM with weight decay", "control", _LIKE_ERM, {"weight_decay": (0.0001, 0.001, 0.01)}
    ),
    "dp_is_sgd": TrainingMethod(
        "DP-IS-SGD",
        "private",
        _LIKE_DP_SGD,
        is_clipped=True,
        is_balanced=True,
        not_covered="DP-IS-SGD is accounted at its smallest group's sampling rate. It reads the "
        "sizes of the groups, which epsilon does not cover.",
    ),
    "dp_balanced": TrainingMethod(
        "Balanced DP-SGD",
        "private",
        _LIKE_DP_SGD,
        {"balance": BALANCE, "averaging": 0.99},
        is_clipped=True,
        counts_groups=True,
        options=_dp_balanced,
        note="Balanced DP-SGD's epsilon covers the groups' sizes and errors. It takes the list of "
        "groups as public, and does not stop early.",
    ),
    "augmented": TrainingMethod(
        "Augmented DP-SGD",
        "private",
        _LIKE_DP_SGD,
        {"multiplicity": 4, "averaging": 0.99, "mirror": True},
        is_clipped=True,
        options=_augmented,
    ),
    "reweighting": TrainingMethod("Reweighting", "reference", _LIKE_ERM, is_balanced=True),
    "group_dro": TrainingMethod(
        "GroupDRO",
        "reference",
        _LIKE_ERM,
        {"step_size": 0.01},
        is_balanced=True,
        options=_group_dro,
    ),
}
MARGIN = "adaptive_margin"  # it trains no network, and plans its own runs
TITLES = {name: method.title for name, method in METHODS.items()} | {MARGIN: "Adaptive margin"}


def own_method(name: str, like: str) -> TrainingMethod:
    """A user's method, which is ERM or DP-SGD with parts of its own."""
    if checks.one_of(f"{name}.like", like, ("erm", "sl")) == "erm":
        return TrainingMethod(name, "reference", _LIKE_ERM, {"like": like})
    return TrainingMethod(name, "private", _LIKE_DP_SGD, {"like": like}, is_clipped=True)


def known(config: ConfigDict | Mapping[str, Any]) -> dict[str, TrainingMethod]:
    """`METHODS`, and the user's own in this config."""
    own = (name for name in config.get("methods", ()) if name not in TITLES and name in config)
    return METHODS | {name: own_method(name, config[name].get("like")) for name in own}


def is_like_erm(config: ConfigDict | Mapping[str, Any], method: str) -> bool:
    """Whether a method is ERM or inherits ERM's batch size, and so runs for `erm.epochs` too."""
    found = known(config).get(method)
    return "erm" in (method, found and found.parents.get("batch_size"))


def title_of(method: str) -> str:
    """A method's name in reports. A user's method keeps the name that it was given."""
    return TITLES.get(method, method)


def name_at(method: str, target_epsilon: float | None, sigma: float | None) -> str:
    """A method's title at one noise level, such as "DP-IS-SGD, sigma 1.5"."""
    if target_epsilon and method != MARGIN:
        aim = "as for" if method == "noise_only" else "target"
        return f"{title_of(method)}, {aim} epsilon {target_epsilon:g}"
    has_levels = method == "sl" or (method in METHODS and LEVELS[0] in METHODS[method].parents)
    has_levels |= method not in TITLES and (sigma or 0) > 0
    return f"{title_of(method)}, sigma {sigma:g}" if has_levels else title_of(method)


def _groups_or_classes(dataset: Dataset, split: Split) -> np.ndarray:
    if split.groups is None and dataset.is_regression:
        raise DpshiftError(f"{dataset} has no groups or classes to balance; set data.groups")
    return split.y if split.groups is None else split.groups.reshape(len(split), -1)[:, 0]


def listed_groups(scenario: Scenario) -> tuple[np.ndarray, int]:
    """Each training row's group for Balanced DP-SGD, and the number of groups.

    Unlike in `balance_groups`, no row has a say in another's number. Empty groups keep theirs, and
    rows of no group form a last one.
    """
    dataset = scenario.dataset
    numbers = _groups_or_classes(dataset, dataset.train)
    if dataset.train.groups is None:
        return numbers, len(dataset.class_names)
    listed = len(scenario.group_names) or int(numbers.max()) + 1
    return np.where(numbers == NO_GROUP, listed, numbers), listed + 1


def balance_groups(dataset: Dataset, split: Split) -> np.ndarray:
    """The group in which each row is balanced, or its class if there are no groups.

    They are numbered from 0 with no gap. Of several ways of grouping, the first counts.
    """
    numbers = _groups_or_classes(dataset, split)
    # A few rows of no group would otherwise set the sampling rate of all.
    largest = np.bincount(numbers[numbers != NO_GROUP], minlength=1).argmax()
    return np.unique(np.where(numbers == NO_GROUP, largest, numbers), return_inverse=True)[1]


def balance_group_sizes(dataset: Dataset, persons: Units | None = None) -> tuple[float, ...]:
    """The size of each such group in the training set.

    With `persons` it counts persons, each of whom is in a group by the share of their rows there.
    """
    numbers = balance_groups(dataset, dataset.train)
    if persons is None:
        return tuple(np.bincount(numbers).tolist())
    return tuple(np.bincount(numbers, persons.counted(1)).round(6).clip(1).tolist())


def with_equal_groups(rng: np.random.Generator, dataset: Dataset, split: Split) -> Split:
    """Resamples a split to about the same size, repeating small groups and thinning others."""
    numbers = balance_groups(dataset, split)
    members = [rng.permutation(np.flatnonzero(numbers == cell)) for cell in np.unique(numbers)]
    kept = [np.resize(rows, len(split) // len(members)) for rows in members]
    return split.take(np.sort(np.concatenate(kept)))

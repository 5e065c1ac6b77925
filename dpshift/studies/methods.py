"""The training methods, and what their sections of a config hold."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.data.dataset import Dataset
from dpshift.shifts import augmentation


class Numbers(tuple[float, ...]):
    """Marks a default as a list of floats that may be empty."""


LEVELS = ("noise_multipliers", "epsilons")
# In a config, each takes one value or a list to choose from.
SETTINGS = ["learning_rate", "batch_size", "clip_norm", "weight_decay"]


class Method(NamedTuple):
    """One way to train.

    Attributes:
      role: "baseline", "private", "control" (a part of DP-SGD, or a rival) or "reference" (a
        remedy that is not private).
      parents: by setting, the method whose value it takes unless its own section gives one.
      own: the defaults of its other settings.
      is_balanced: whether every group fills an equal share of a batch.
      options: further arguments of `train`, from its section and the dataset.
    """

    title: str
    role: str
    parents: dict[str, str]
    own: dict[str, Any] = {}  # noqa: RUF012
    is_clipped: bool = False
    is_balanced: bool = False
    options: Callable[[ConfigDict, Dataset], dict[str, Any]] = lambda *_: {}

    @property
    def is_by_person(self) -> bool:
        """Whether it draws persons where a study protects them, as DP-SGD and its parts do."""
        return self.is_clipped or "clip_norm" in self.parents

    @property
    def section(self) -> dict[str, Any]:
        return dict.fromkeys(self.parents, Numbers()) | self.own


def _group_dro(section: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    return {"group_step_size": checks.number("group_dro.step_size", section.step_size, above=0)}


def _augmented(section: ConfigDict, dataset: Dataset) -> dict[str, Any]:
    views = (
        augmentation.random_translation_and_flip
        if section.mirror
        else augmentation.random_translation
    )
    return {
        "augment": views if dataset.train.x.ndim == 4 else None,
        "multiplicity": checks.integer("augmented.multiplicity", section.multiplicity, at_least=1),
        "averaging": checks.number("augmented.averaging", section.averaging, at_least=0, below=1),
    }


_LIKE_ERM = dict.fromkeys(("learning_rate", "batch_size"), "erm")
_CLIPPED_LIKE_SL = dict.fromkeys(("learning_rate", "batch_size", "clip_norm"), "sl")
_LIKE_SL = _CLIPPED_LIKE_SL | dict.fromkeys(LEVELS, "sl")
METHODS = {
    "erm": Method("ERM", "baseline", {}),
    "sl": Method("SL", "private", {}, is_clipped=True),
    "clip_only": Method("Clipping only", "control", _CLIPPED_LIKE_SL, is_clipped=True),
    # Its gradients are ERM's, for which SL's learning rate would be far too large.
    "noise_only": Method("Noise only", "control", _LIKE_SL | {"learning_rate": "erm"}),
    "weight_decay": Method(
        "ERM with weight decay", "control", _LIKE_ERM, {"weight_decay": (0.0001, 0.001, 0.01)}
    ),
    "dp_is_sgd": Method("DP-IS-SGD", "private", _LIKE_SL, is_clipped=True, is_balanced=True),
    "augmented": Method(
        "Augmented SL",
        "private",
        _LIKE_SL,
        {"multiplicity": 4, "averaging": 0.99, "mirror": True},
        is_clipped=True,
        options=_augmented,
    ),
    "reweighting": Method("Reweighting", "reference", _LIKE_ERM, is_balanced=True),
    "group_dro": Method(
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


def is_like_erm(method: str) -> bool:
    """Whether it is ERM or takes ERM's batch size, and so `erm.epochs` too."""
    parents = METHODS[method].parents if method in METHODS else {}
    return "erm" in (method, parents.get("batch_size"))


def name_at(method: str, target_epsilon: float | None, sigma: float | None) -> str:
    if target_epsilon and method != MARGIN:
        aim = "as for" if method == "noise_only" else "target"
        return f"{TITLES[method]}, {aim} epsilon {target_epsilon:g}"
    has_levels = method == "sl" or (method in METHODS and LEVELS[0] in METHODS[method].parents)
    return f"{TITLES[method]}, sigma {sigma:g}" if has_levels else TITLES[method]

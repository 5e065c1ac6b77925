"""Finds the settings that would have no effect on a study, each with the reason."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from dpshift.data.dataset import Dataset
from dpshift.studies import config as configs
from dpshift.studies.base import CustomParts, PlannedStudy, Unused
from dpshift.studies.registry import STUDIES
from dpshift.studies.shift import corrections, grid
from dpshift.studies.shift.methods import LEVELS, SETTINGS, TITLES, is_like_erm, known

_SUBSETS = ("data.name", "data.seed", "data.train_examples", "data.test_examples")
_TRAINED = ("model", "loss", "optimizer", "augment")
_WITH_VALIDATION = ("waterbirds", "povertymap")
_OFF_AT_ZERO = ("train.checkpoints", "train.patience")


def find(
    given: Mapping[str, Any],
    config: ConfigDict,
    custom: CustomParts,
    planned: PlannedStudy,
    dataset: Dataset | None,
) -> dict[str, str]:
    """Maps each of the `given` settings and `custom` parts that nothing reads to the reason.

    `given` has dotted names. `dataset` is the one that was given from Python, if any.
    """
    values = configs.flatten(config)
    defaults = configs.flatten(configs.defaults_under(values))
    chosen = configs.chosen_settings(given, values, defaults)
    meant = [name for name in chosen if values[name] or name not in _OFF_AT_ZERO]
    meant += [f"the {part} given from Python" for part in custom.given()]
    is_shift = STUDIES[config.study].section == "shift"
    rules = _shift(config, custom, planned) if is_shift else _margin(config)
    found: dict[str, str] = {}
    for names, reason in (*_inputs(config, dataset), *rules):
        sections = tuple(name for name in names if name.endswith("."))
        found = {n: reason for n in meant if n in names or n.startswith(sections)} | found
    return found


def _data_but(config: ConfigDict, *read: str) -> list[str]:
    return [name for name in configs.flatten(config.data, "data.") if name not in read]


def _inputs(config: ConfigDict, dataset: Dataset | None) -> Unused:
    if not config.features.model:
        yield ["features.size"], "features.model is not set"
    if config.features.normalization != "private":
        yield ["features.noise_multiplier"], "features.normalization is not private"
    if config.features.model:
        yield ["data.vocabulary"], "features.model takes the place of tf-idf"
    if dataset:  # a unit only names the persons
        yield _data_but(config, *_SUBSETS, "data.unit"), "the dataset is given from Python"
    if dataset.validation if dataset else config.data.name in _WITH_VALIDATION:
        yield ["train.validation_fraction"], "the dataset brings its own validation rows"


def _shift(config: ConfigDict, custom: CustomParts, planned: PlannedStudy) -> Unused:
    networks = [name for name in config.methods if name in known(config)]
    yield from _methods(config, networks)
    for name in corrections.DEFAULTS.keys() - config.corrections:
        yield [f"{name}."], f"{name} is not in corrections"
    if not networks:
        names = [f"train.{name}" for name in ("epochs", "patience", "momentum", "nesterov")]
        names += ["train.precision", *(f"the {part} given from Python" for part in _TRAINED)]
        names += ["corrections"] * ("last_layer" in config.corrections)
        yield names, "no method in methods trains a network"
    elif config.erm.epochs and all(is_like_erm(config, name) for name in networks):
        yield ["train.epochs"], "erm.epochs replaces it for every method"
    if config.seeds:
        yield ["max_seeds", "max_steps"], "seeds names the seeds to run"
    for method, parts in custom.by_method.items():
        if method not in networks:
            names = [f"the {method}.{part} given from Python" for part in parts]
            yield names, f"{method} is not in methods"
    if "erm" not in networks:
        yield ["train.checkpoints"], "erm is not in methods"
    is_searched = [known(config)[name].role == "private" for name in networks]
    if config.tuning == "private" and not any(is_searched):
        yield ["tuning"], "no private method in methods has settings to tune"
    if config.tuning == "private" and all(is_searched):
        yield ["train.patience"], "the runs of a private search never stop early"
    replaced = {
        "model": ["model"],
        "optimizer": ["train.momentum", "train.nesterov"],
        "augment": ["augmented.mirror"],
    }
    for part in replaced.keys() & custom.given():
        yield replaced[part], f"the {part} is given from Python"
    shift = STUDIES[config.study].load()
    if hasattr(shift, "unused_settings") and not custom.shift:  # the user's may read any setting
        yield from shift.unused_settings(planned.scenarios)


def _methods(config: ConfigDict, networks: list[str]) -> Unused:
    """Sections of methods that do not run, except the settings that another method inherits."""
    read = {"erm.epochs"} if any(is_like_erm(config, name) for name in networks) else set()
    for method in networks:
        read |= {f"{grid.source(config, method, name)}.{name}" for name in (*SETTINGS, *LEVELS)}
    own = {name.removesuffix(".like") for name in configs.flatten(config) if name.endswith(".like")}
    for method in (TITLES.keys() | own) - {*config.methods}:
        names = configs.flatten(config[method], f"{method}.").keys() - read
        yield list(names), f"{method} is not in methods"


def _margin(config: ConfigDict) -> Unused:
    settings, kind = config.margin, config.margin.experiment
    methods, sweeps = settings.comparison.methods, settings.planted.sweeps
    others = [f"margin.{name}." for name in ("outliers", "planted", "comparison") if name != kind]
    reason = f"the experiment is {kind}"
    yield [*others, "data.folds"], reason
    if kind == "outliers":
        yield ["margin.epsilons", "margin.conversion", "margin.max_steps", "delta"], reason
    if kind == "planted":
        yield ["margin.epsilons", *_data_but(config, "data.name", "data.test_examples")], reason
        for name in set(settings.planted.tried) - set(sweeps):
            yield [f"margin.planted.tried.{name}"], f"{name} is not in margin.planted.sweeps"
        if len(sweeps) == 1:
            yield [f"margin.planted.base.{sweeps[0]}"], "the only sweep replaces it"
    if kind == "comparison":
        yield _data_but(config, *_SUBSETS, "data.dir"), reason
        readers = {
            "margin.comparison.sgd_steps": {"dp_sgd"},
            "margin.comparison.diffprivlib_python": {"diffprivlib"},
            "margin.conversion": {"paper"},
            "margin.max_steps": {"paper", "known_margin", "surrogate_loss"},
        }
        for name in (name for name, users in readers.items() if users.isdisjoint(methods)):
            yield [name], "no method in margin.comparison.methods reads it"

"""A study's config: the defaults that suit its dataset, with the user's settings laid over them."""

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data import DATASETS, default_options
from dpshift.data.options import TEXTS, Texts
from dpshift.models import features
from dpshift.studies.inputs import PROTECTED
from dpshift.studies.registry import STUDIES
from dpshift.studies.results import EQUAL_WITHIN
from dpshift.studies.shift import adaptive_margin, corrections
from dpshift.studies.shift.methods import LEVELS, MARGIN, METHODS, SETTINGS, Numbers, own_method

_COMMON = {
    "seeds": (0, 1, 2),
    "delta": 1e-5,
    "protect": "person",
    "features": {
        "model": "",
        "size": features.DEFAULT_SIZE,
        "normalization": "row",
        "noise_multiplier": 8.0,
    },
}
_TRAINING = {
    "seeds": (),
    "max_seeds": 32,
    "max_steps": 0,
    "equal_within": EQUAL_WITHIN,
    "training_draws": 0,
    "model": "logistic",
    "methods": ("erm", "sl"),
    "corrections": TEXTS,
    "metrics": TEXTS,
    "verdict_metric": "",
    "selection": "validation",
    "tuning": "free",
    "train": {
        "epochs": 30.0,
        "patience": 10,
        "validation_fraction": 0.1,
        "momentum": 0.9,
        "nesterov": True,
        "scored_examples": 10_000,
        "checkpoints": 16,
        "precision": "float32",
    },
    "erm": {"learning_rate": 0.3, "batch_size": 128, "epochs": 0.0},
    "sl": {
        "learning_rate": 0.1,
        "batch_size": 128,
        "clip_norm": 1.0,
        "noise_multipliers": (0.5, 1.5, 4.0),
        "epsilons": Numbers(),
    },
    **{name: method.section for name, method in METHODS.items() if method.parents},
    MARGIN: adaptive_margin.DEFAULTS,
    **corrections.DEFAULTS,
}
# Where no learning rate is known to work, validation rows choose one.
_SEARCHED = {
    "erm": {"learning_rate": (0.003, 0.03, 0.3)},
    "sl": {"learning_rate": (0.01, 0.1, 1.0), "noise_multipliers": Numbers()},
}
# Its thousands of features each have a variance of 1, so gradients are long.
_ON_SCATTERNET = {
    "max_steps": 100_000,  # as for a CNN, since a step costs about as much
    "erm": {"learning_rate": (0.0001, 0.001, 0.01)},
    "sl": {"learning_rate": (0.001, 0.01, 0.1), "noise_multipliers": Numbers()},
}
_ROUND_EPSILONS = (1.0, 3.0, 8.0)  # the noise levels where no sigma is a default
# Accuracy hides everything on a rare label.
_FOR_RARE_LABELS = {"metrics": ("auc", "accuracy", "balanced_accuracy", "calibration_error")}


def _cnn(model: str, erm_rate: float, sl_rate: float, sl_batch: int) -> dict[str, Any]:
    """DP-SGD's hyperparameters follow Tramer and Boneh, at three of the source paper's sigmas."""
    return {
        "model": model,
        "erm": {"learning_rate": erm_rate, "batch_size": 128},
        "sl": {
            "learning_rate": sl_rate,
            "batch_size": sl_batch,
            "clip_norm": 0.1,
            "noise_multipliers": (0.1, 0.5, 1.5),
        },
    }


def _paper_grid(model: str) -> dict[str, Any]:
    """Part of the grid in "Limits of Algorithmic Stability for Distributional Generalization"."""
    grid = {"learning_rate": (0.001, 0.01, 0.1), "batch_size": 64}
    return {"model": model, "erm": grid, "sl": grid | {"noise_multipliers": (0.1, 0.5, 1.5)}}


_TRAINING_BY_DATASET = {
    "digits": {},
    **dict.fromkeys(("cifar10", "cifar10_c"), _cnn("cifar_cnn", 0.01, 1.0, 1024)),
    "fashion_mnist": _cnn("grey_cnn", 0.02, 4.0, 2048),
    "mnist": _cnn("grey_cnn", 0.02, 0.5, 512),
    **dict.fromkeys(("waterbirds", "mimic3"), _paper_grid("logistic")),
    **dict.fromkeys(("coos7", "povertymap"), _paper_grid("resnet18")),
}
_TASK_BY_DATASET = {
    **{digits: {"augmented": {"mirror": False}} for digits in ("digits", "mnist")},
    **dict.fromkeys(("mimic3", "diabetes130"), _FOR_RARE_LABELS),
}
_WIDENABLE = ("erm.learning_rate", "sl.learning_rate", "weight_decay.weight_decay")


def default_config(
    study: str, dataset: str = "digits", *, on_features: bool | str = False
) -> ConfigDict:
    """Returns every setting of a study, with a model and learning rates that suit the dataset.

    Args:
      study: the kind of study: "covariate", "label", "subpopulation" or "margin".
      dataset: a dataset's name, or the path of your own data.
      on_features: to train a linear model on frozen features, the name of their model, such as
        "scatternet". True stands for a pretrained ResNet-18.

    Returns:
      A new config to edit and pass to `run_study`. It is locked, so a misspelt name is an error.

    Raises:
      DpshiftError: if there is no such kind of study.

    Example:
      >>> import dpshift
      >>> config = dpshift.default_config("covariate", "cifar10")
      >>> config.model, config.sl.batch_size
      ('cifar_cnn', 1024)
      >>> config.seeds = (0, 1, 2, 3, 4)
    """
    model = features.DEFAULT_MODEL if on_features is True else on_features or ""
    return _defaults(study, dataset, model)


def _defaults(
    study: str, dataset: str, on_features: str, *, is_from_python: bool = False
) -> ConfigDict:
    kind = STUDIES[checks.one_of("study", study, STUDIES)]
    module = kind.load()
    layers: list[Any] = [{"study": study, **_COMMON, "data": _data_section(dataset)}]
    layers.append({kind.section: getattr(module, "DEFAULTS", {})})
    layers.append({kind.section: getattr(module, "DEFAULTS_BY_DATASET", {}).get(dataset, {})})
    if kind.section == "shift":
        is_known = dataset in _TRAINING_BY_DATASET and not (on_features or is_from_python)
        training = _TRAINING_BY_DATASET[dataset] if is_known else _SEARCHED
        training = _ON_SCATTERNET if on_features == features.SCATTERNET else training
        layers += [_TRAINING, training, _TASK_BY_DATASET.get(dataset, {})]
        values = flatten(_merged(layers))
        layers.append({"widen": Texts(n for n in _WIDENABLE if isinstance(values[n], tuple))})
    if on_features:
        size = features.default_size(on_features)
        layers.append({"features": {"model": on_features, "size": size}})
    # `resolve` checks types, with clearer messages and without refusing 1 for (1,).
    return ConfigDict(_merged(layers), type_safe=False).lock()


def resolve(
    settings: Mapping[str, Any] | ConfigDict, *, is_from_python: bool = False
) -> ConfigDict:
    """Lays `settings` over the defaults of the study and dataset that they name, and checks them.

    Settings may be nested or dotted, and a value may be text as typed on a command line. Data that
    `is_from_python` gets the defaults of a user's own files.
    """
    given = flatten(settings)
    if "study" not in given:
        raise DpshiftError(f"the config names no study; set study to one of {', '.join(STUDIES)}")
    config = defaults_under(given, is_from_python=is_from_python)
    defaults = flatten(config)
    # Target epsilons replace the default noise multipliers.
    if _sequence_like(Numbers(), "sl.epsilons", given.get("sl.epsilons", ())):
        given.setdefault("sl.noise_multipliers", ())
    for name, value in given.items():
        if name not in defaults:
            near = difflib.get_close_matches(name, defaults, n=1)
            hint = f"did you mean {near[0]}?" if near else "--help lists its settings"
            raise DpshiftError(f"the {config.study} study has no setting {name}; {hint}")
        section, _, last = name.partition(".")
        is_method = section in METHODS or f"{section}.like" in defaults
        like = _grid_like if is_method and last in SETTINGS else _like
        default = Numbers() if is_method and last in LEVELS else defaults[name]
        config.update_from_flattened_dict({name: like(default, name, value)})
    if "widen" in config:
        _settle_grids(config, defaults, given)
    checks.number("delta", config.delta, above=0, below=1)
    checks.one_of("protect", config.protect, PROTECTED)
    for seed in config.seeds:
        checks.integer("seeds", seed, at_least=0, at_most=2**32 - 1)
    for name in ("train_examples", "test_examples"):
        checks.integer(f"data.{name}", config.data[name], at_least=0)
    if "train" in config:
        checks.number(
            "train.validation_fraction", config.train.validation_fraction, at_least=0, below=1
        )
    return config


def _settle_grids(config: ConfigDict, defaults: dict[str, Any], given: dict[str, Any]) -> None:
    """Fills in the round epsilons, and keeps the user's own grids from being widened."""
    if not any((defaults["sl.noise_multipliers"], config.sl.noise_multipliers, config.sl.epsilons)):
        config.sl.epsilons = _ROUND_EPSILONS
    meant = chosen_settings(given, flatten(config), defaults)
    names = [checks.one_of("widen", name, _WIDENABLE) for name in config.widen]
    is_default = [name for name in names if name in defaults["widen"] and name not in meant]
    config.widen = tuple(is_default if config.tuning == "free" else ())


def chosen_settings(
    given: Mapping[str, Any], values: Mapping[str, Any], defaults: Mapping[str, Any]
) -> list[str]:
    """Those `given` that the user meant. A copy of the defaults means only its changes."""
    is_copy = len(given) > len(defaults) / 2
    return [name for name in given if not (is_copy and values[name] == defaults[name])]


def flatten(settings: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Turns nested settings into one dictionary with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def defaults_under(given: Mapping[str, Any], *, is_from_python: bool = False) -> ConfigDict:
    """The default config for the study, dataset, features and own methods in dotted settings."""
    dataset, model = str(given.get("data.name", "digits")), str(given.get("features.model") or "")
    config = _defaults(given["study"], dataset, model, is_from_python=is_from_python)
    for name in (name.removesuffix(".like") for name in given if name.endswith(".like")):
        if name in (*config, *corrections.TITLES) or not re.fullmatch("[a-z][a-z0-9_]*", name):
            raise DpshiftError(
                f"your method cannot be called {name!r}; choose a new name of small letters, "
                "digits and underscores"
            )
        with config.unlocked():
            config[name] = own_method(name, given[f"{name}.like"]).section
    return config


def _data_section(dataset: str) -> dict[str, Any]:
    options = dataclasses.asdict(default_options(dataset))
    del options["validation_fraction"], options["fold"], options["text_encoder"]
    folds = DATASETS[dataset].folds if dataset in DATASETS else ()
    section = {"name": dataset, "dir": "", "train_examples": 0, "test_examples": 0, "folds": folds}
    return {k: Texts(v) if isinstance(v, tuple) else v for k, v in (section | options).items()}


def _merged(layers: list[Any]) -> Any:
    """Merges nested dictionaries; a later layer's value wins."""
    if not isinstance(layers[-1], dict):
        return layers[-1]
    names = dict.fromkeys(name for layer in layers for name in layer)
    return {name: _merged([layer[name] for layer in layers if name in layer]) for name in names}


def _like(default: Any, name: str, value: Any) -> Any:
    """Converts `value` to the type of `default`."""
    if isinstance(default, tuple):
        return _sequence_like(default, name, value)
    if isinstance(default, str):
        return "" if value is None else str(value)
    if isinstance(default, bool):
        spelled = {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())
        if spelled is None:
            raise DpshiftError(f"{name} must be true or false, not {value!r}")
        return spelled
    number = checks.number(name, checks.parse_number(value), allow_inf=True)
    if isinstance(default, float):
        return number
    return checks.integer(name, checks.parse_number(value), at_least=0)


def _grid_like(default: Any, name: str, value: Any) -> Any:
    """Converts a hyperparameter, which may be one value or a list to search."""
    values = _sequence_like(default if isinstance(default, tuple) else (default,), name, value)
    return values[0] if len(values) == 1 else values


def _sequence_like(default: tuple[Any, ...], name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = checks.split_list(value)
    elif not isinstance(value, list | tuple | range | np.ndarray):
        value = [value]
    is_text = isinstance(default, Texts)
    if not is_text:  # the names of columns have a limit of their own
        limits.check_list(name, len(value))
    sample = "" if is_text else 0.0 if isinstance(default, Numbers) else next(iter(default), 0)
    items = tuple(_like(sample, name, item) for item in value)
    if default and not items and not is_text:
        raise DpshiftError(f"{name} is empty; give at least one value")
    if len(set(items)) < len(items):
        raise DpshiftError(f"{name} repeats a value in {items}; list each once")
    return items

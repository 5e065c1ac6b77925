"""Default configs, and the one way that settings are laid over them."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.studies import shift_margin
from dpshift.studies.registry import STUDIES

_COMMON = {
    "seeds": (0, 1, 2),
    "delta": 1e-5,
    "data": {"name": "digits", "dir": "", "seed": 0, "train_examples": 0, "test_examples": 0},
}
_TRAINING = {
    "model": "logistic",
    "methods": ("erm", "sl"),
    "train": {
        "epochs": 30.0,
        "patience": 10,
        "validation_fraction": 0.1,
        "momentum": 0.9,
        "nesterov": True,
        "scored_examples": 10_000,
    },
    "erm": {"learning_rate": 0.3, "batch_size": 128},
    "sl": {
        "learning_rate": 0.1,
        "batch_size": 128,
        "clip_norm": 1.0,
        "noise_multipliers": (0.5, 1.5, 4.0),
    },
    shift_margin.METHOD: shift_margin.DEFAULTS,
}


def _cnn(model: str, erm_rate: float, sl_rate: float, sl_batch: int) -> dict[str, Any]:
    """SL follows Tramer and Boneh; the noise levels are the appendix's."""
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


_TRAINING_BY_DATASET = {
    "cifar10": _cnn("cifar_cnn", 0.01, 1.0, 1024),
    "fashion_mnist": _cnn("grey_cnn", 0.02, 4.0, 2048),
    "mnist": _cnn("grey_cnn", 0.02, 0.5, 512),
}


def default_config(study: str, dataset: str = "digits") -> ConfigDict:
    """Every setting of a study, with a model and learning rates that suit the dataset."""
    definition = STUDIES[checks.one_of("study", study, STUDIES)]
    config = ConfigDict({"study": study, **_COMMON, definition.section: definition.defaults})
    config.data.name = dataset
    if definition.section == "shift":
        config.update(ConfigDict(_TRAINING))
        config.update(ConfigDict(_TRAINING_BY_DATASET.get(dataset, {})))
    # `resolve` checks types, with clearer messages and without refusing 1 for (1,).
    return ConfigDict(config.to_dict(), type_safe=False).lock()


def flatten(settings: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def resolve(settings: Mapping[str, Any] | ConfigDict) -> ConfigDict:
    """The defaults of the study and dataset that `settings` names, with `settings` laid over them.

    Settings may be nested or dotted, and a value may be text as typed on a command line.
    """
    given = flatten(settings)
    if "study" not in given:
        raise DpshiftError(f"the config names no study; set study to one of {', '.join(STUDIES)}")
    config = default_config(given["study"], str(given.get("data.name", "digits")))
    defaults = flatten(config)
    for name, value in given.items():
        if name not in defaults:
            near = difflib.get_close_matches(name, defaults, n=1)
            hint = f"did you mean {near[0]}?" if near else "--help lists its settings"
            raise DpshiftError(f"the {config.study} study has no setting {name}; {hint}")
        config.update_from_flattened_dict({name: _like(defaults[name], name, value)})
    checks.number("delta", config.delta, above=0, below=1)
    for seed in config.seeds:
        checks.integer("seeds", seed, at_least=0, at_most=2**32 - 1)
    for name in ("train_examples", "test_examples"):
        checks.integer(f"data.{name}", config.data[name], at_least=0)
    return config


def _like(default: Any, name: str, value: Any) -> Any:
    """`value` in the type of `default`."""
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


def _sequence_like(default: tuple[Any, ...], name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = [part.strip(" '\"") for part in value.strip("()[] ").split(",") if part.strip()]
    elif not isinstance(value, list | tuple | range | np.ndarray):
        value = [value]
    items = tuple(_like(default[0] if default else 0, name, item) for item in value)
    if default and not items:
        raise DpshiftError(f"{name} is empty; give at least one value")
    if len(set(items)) < len(items):
        raise DpshiftError(f"{name} repeats a value in {items}; list each once")
    return items

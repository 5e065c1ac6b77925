"""The one way that settings are laid over a study's defaults."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.data.options import Texts
from dpshift.studies.defaults import default_config
from dpshift.studies.methods import LEVELS, METHODS, SETTINGS, Numbers
from dpshift.studies.persons import PROTECTED
from dpshift.studies.registry import STUDIES

_GRIDS = {f"{method}.{name}" for method in METHODS for name in SETTINGS}
_LEVELS = {f"{method}.{name}" for method in METHODS for name in LEVELS}


def flatten(settings: Mapping[str, Any] | ConfigDict, prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping | ConfigDict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def defaults_under(given: Mapping[str, Any]) -> ConfigDict:
    """The defaults that go with the study, dataset and features of some dotted settings."""
    dataset, on_features = str(given.get("data.name", "digits")), bool(given.get("features.model"))
    return default_config(given["study"], dataset, on_features=on_features)


def resolve(settings: Mapping[str, Any] | ConfigDict) -> ConfigDict:
    """The defaults of the study and dataset that `settings` names, with `settings` laid over them.

    Settings may be nested or dotted, and a value may be text as typed on a command line.
    """
    given = flatten(settings)
    if "study" not in given:
        raise DpshiftError(f"the config names no study; set study to one of {', '.join(STUDIES)}")
    config = defaults_under(given)
    defaults = flatten(config)
    # Targets replace the default sigmas.
    if _sequence_like(Numbers(), "sl.epsilons", given.get("sl.epsilons", ())):
        given.setdefault("sl.noise_multipliers", ())
    for name, value in given.items():
        if name not in defaults:
            near = difflib.get_close_matches(name, defaults, n=1)
            hint = f"did you mean {near[0]}?" if near else "--help lists its settings"
            raise DpshiftError(f"the {config.study} study has no setting {name}; {hint}")
        like = _grid_like if name in _GRIDS else _like
        default = Numbers() if name in _LEVELS else defaults[name]
        config.update_from_flattened_dict({name: like(default, name, value)})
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


def _grid_like(default: Any, name: str, value: Any) -> Any:
    """One value, or a tuple of several."""
    values = _sequence_like(default if isinstance(default, tuple) else (default,), name, value)
    return values[0] if len(values) == 1 else values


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

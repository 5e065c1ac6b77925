"""Extends a finished study in its own folder, with more seeds or methods."""

from collections.abc import Mapping, Sequence
from typing import Any

from dpshift.checks import DpshiftError
from dpshift.studies import config as configs
from dpshift.studies.base import PlannedRun, Row, RunKey
from dpshift.studies.results import Results, with_keys
from dpshift.studies.shift import methods

_GROWS = ("seeds", "methods", "max_seeds", "max_steps")
# The defaults before version 6 of the folder. The learning rates were those of data from Python.
_OLD_DEFAULTS = {
    "seeds": [0, 1, 2],
    "train.checkpoints": 12,
    "sl.noise_multipliers": [0.5, 1.5, 4.0],
    "erm.learning_rate": 0.3,
    "sl.learning_rate": 0.1,
}


def began_in(stored: dict[str, Any]) -> int:
    """The version of the format in which a stored study began."""
    return stored.get("began_in", stored["format_version"])


def with_old_defaults(given: Mapping[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Lets the command that began a study under other defaults find it again, and finish it."""
    if began_in(stored) >= 6 or stored["config"]["study"] == "margin":
        return dict(given)
    was = configs.flatten(stored["config"])
    kept = {name: old for name, old in _OLD_DEFAULTS.items() if was.get(name) == old}
    if given.get("sl.epsilons"):  # they replace the default sigmas
        kept.pop("sl.noise_multipliers", None)
    return {"widen": ()} | kept | dict(given)


def is_extensible(stored: dict[str, Any]) -> bool:
    """Whether a study's format and kind let further runs join it."""
    return stored["format_version"] >= 3 and stored["config"]["study"] != "margin"


def add_stored(config: Any, stored: dict[str, Any]) -> None:
    """Puts a finished study's methods and seeds before those that `config` adds."""
    was, seeds = stored["config"], stored.get("seeds", stored["config"]["seeds"])
    if lost := [name for name in was["methods"] if name not in config]:
        raise DpshiftError(
            f"the folder's study has your method {lost[0]}; describe it again, or choose another "
            "folder"
        )
    config.methods = tuple(dict.fromkeys((*was["methods"], *config.methods)))
    if config.seeds:
        is_new = set(config.seeds) - set(seeds)
        config.seeds = tuple(dict.fromkeys((*seeds, *config.seeds)) if is_new else was["seeds"])


def may_differ(name: str, stored: dict[str, Any]) -> bool:
    """Whether a setting may change as a study is extended, since none of its runs has read it."""
    config = stored["config"]
    known = methods.known(config)
    read = {*config["methods"]}
    read |= {p for one in read & known.keys() for p in known[one].parents.values()}
    section, dot, _ = name.partition(".")
    is_method = section in methods.TITLES or (section.isidentifier() and section not in config)
    return name in _GROWS or bool(dot and is_method and section not in read)


def stored_rows(results: Results, runs: Sequence[PlannedRun]) -> dict[int, list[Row]]:
    """Stored rows by the number of their run. Runs that are not planned come after all others."""
    numbers = {run.key: number for number, run in enumerate(runs)}
    keyed = with_keys(results.table).fillna({"draw": -1, "trial": -1})
    columns = ["trained_by" if name == "method" else name for name in RunKey._fields]
    found: dict[int, list[Row]] = {}
    keys = keyed[columns].itertuples(index=False, name=None)
    for key, row in zip(keys, results.table.to_dict("records"), strict=True):
        number = numbers.setdefault(RunKey(*key), len(runs) + len(numbers))
        found.setdefault(number, []).append(row)
    return found

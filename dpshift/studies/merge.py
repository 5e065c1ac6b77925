"""Loads results, and merges folders of one study that differ only in which runs they made."""

import functools
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from dpshift.checks import DpshiftError
from dpshift.storage.identity import differences
from dpshift.studies import journal, store
from dpshift.studies.config import flatten
from dpshift.studies.results import Results
from dpshift.studies.shift import corrections, fingerprints
from dpshift.studies.shift.methods import LEVELS, SETTINGS, TITLES, is_like_erm

Folder = str | os.PathLike[str]
_LISTS = ("seeds", "methods", "corrections")
_FREE: tuple[str, ...] = (*_LISTS, "data.dir", "selection", "verdict_metric", "protect")
_FREE += ("max_seeds", "max_steps", "widen", "data.numeric")
_RUN = ["scenario", "method", "seed", "noise_multiplier", "target_epsilon", "trial", "draw"]
_RUN += SETTINGS
_MEASUREMENT = [*_RUN, "step", "split", "shift", "severity", "group", "metric"]


def load_results(folder: Folder | list[Folder] | tuple[Folder, ...], *more: Folder) -> Results:
    """Loads the results that a study has stored, finished or not.

    Several folders are merged if they differ only in which seeds, methods, noise levels or grid
    points they ran. A run that two folders made counts once.

    Args:
      folder: a study's folder, a folder of such folders, or a list of either.
      *more: further folders.

    Returns:
      The `Results`. Their `table` is a DataFrame with one measurement a row.

    Raises:
      DpshiftError: if a folder holds no study, a file is damaged, or two folders are of different
        studies.

    Example:
      >>> import dpshift
      >>> config = {"study": "label", "methods": "sl", "shift.draws": 1, "data.train_examples": 200}
      >>> config |= {"train.epochs": 8, "sl.batch_size": 180, "sl.epsilons": 4}
      >>> for seed in (0, 1):
      ...     _ = dpshift.run_study(config | {"seeds": seed}, f"seeds/{seed}")
      >>> dpshift.load_results("seeds").table.seed.unique().tolist()
      [0, 1]
    """
    folders = folder if isinstance(folder, list | tuple) else [folder]
    found = {path: journal.load(path) for path in find([*folders, *more])}
    (paths, results), *others = pooled(found)
    if others:
        other = others[0][0][0]
        reason = next(filter(None, (difference(found[path], found[other]) for path in paths)))
        raise DpshiftError(f"{paths[0]} and {other} differ in {reason}; load them one at a time")
    return results


def find(folders: Sequence[Folder]) -> list[Path]:
    """The folders that hold a study: each of `folders` itself, or else its subfolders."""
    found: dict[Path, Path] = {}
    for folder in (Path(folder).expanduser() for folder in folders):
        places = [folder] if journal.holds_a_study(folder) else sorted(folder.glob("*/"))
        studies = [place for place in places if journal.holds_a_study(place)]
        if not studies:
            raise DpshiftError(
                f"{folder} holds no {store.CONFIG}; name a folder that a study wrote"
            )
        found |= {study.resolve(): study for study in studies}
    return list(found.values())


def pooled(found: Mapping[Path, Results]) -> list[tuple[list[Path], Results]]:
    """Groups the folders by study, and returns each study's folders with their merged results."""
    studies: list[list[Path]] = []
    for path, results in found.items():
        same = (s for s in studies if not any(difference(found[other], results) for other in s))
        if study := next(same, None):
            study.append(path)
        else:
            studies.append([path])
    return [(paths, _joined({path: found[path] for path in paths})) for paths in studies]


def difference(first: Results, second: Results) -> str:
    """The first thing that keeps two folders' results from being merged, or "" if nothing does."""
    one, other = _identity(first), _identity(second)
    differing = differences({name: one[name] for name in one if name in other}, other)
    if first.study == "margin" or first.record["format_version"] < 3:
        differing.append("their runs, which cannot be pooled for this study or format")
    differing += fingerprints.changed_parts(first.record, second.record)
    return differing[0] if differing else ""


def _identity(results: Results) -> dict[str, Any]:
    """What must agree for a merge. Unlike a resumed study, it may have other seeds or methods."""
    record, config = results.record, results.record["config"]
    own_parts = record.get("own_parts") or {}  # those of one method are compared where both ran it
    used = (*config.get("methods", ()), *config.get("corrections", ()))
    # A private search's epsilon is for its own grid alone.
    can_choose = (results.table.split == "validation").any() and results.tuning == "free"

    def matters(name: str) -> bool:
        section, _, setting = name.partition(".")
        if name == "erm.epochs":
            return any(is_like_erm(config, method) for method in used)
        if section in (*TITLES, *corrections.TITLES) or "like" in _section(config, section):
            if setting in SETTINGS:  # without validation rows nothing could choose among them
                return not can_choose
            return section in used and setting not in LEVELS
        return name not in _FREE

    return {
        "study": results.study,
        "the data": record["data"]["fingerprint"],
        journal.PERSONS: record["data"].get("persons_fingerprint"),
        "tuning": results.tuning,
        "train.precision": "float32",  # unless the folder is new enough to say
        **{name: 0 for name in ("erm.epochs", "shift.examples") if matters(name)},
        **{name: value for name, value in flatten(config).items() if matters(name)},
        "the stored metrics": set(results.metric_names),
        "the verdict's metric": results.verdict_metric,
        "selection": results.selection,
        "parts given from Python": {n: v for n, v in own_parts.items() if "." not in n},
        "equal_within": results.equal_within,
        "the format's version": min(record["format_version"], 3),  # later ones only add columns
    }


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    return config[name] if isinstance(config.get(name), dict) else {}


def _runs(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[table.metric.isin(["steps", "margin"]), _RUN]


def _joined(found: Mapping[Path, Results]) -> Results:
    """A run that two folders made counts once, or it would pass for another seed."""
    first, *others = found.values()
    if not others:
        return first
    records = [results.record for results in found.values()]
    table = pd.concat([results.table for results in found.values()], ignore_index=True)
    table = table.drop_duplicates(_MEASUREMENT, ignore_index=True)
    lists = {
        name: list(dict.fromkeys(item for record in records for item in record["config"][name]))
        for name in _LISTS
    }
    done, left = len(_runs(table)), sum(r["runs_planned"] - r["runs_done"] for r in records)
    record = first.record | {
        "config": functools.reduce(operator.or_, (r["config"] for r in records[::-1])) | lists,
        "looks": max(record.get("looks", 1) for record in records),
        "runs_done": done,
        "runs_planned": done + left,
        "rows": len(table),
        "merged": [{"folder": path.resolve().name} | r.record for path, r in found.items()],
    }
    return Results(table, record)

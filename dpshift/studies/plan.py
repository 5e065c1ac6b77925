"""Turns a study's settings into its list of runs, and checks everything before the first starts."""

import dataclasses
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.studies import config as configs
from dpshift.studies import inputs, journal, margin, store, unused
from dpshift.studies.base import CustomParts, PlannedRun, PlannedStudy
from dpshift.studies.registry import STUDIES
from dpshift.studies.shift import fingerprints
from dpshift.studies.shift.plan import plan_shift_study

# Python objects that a config may hold beside its settings.
_PARTS = ("dataset", *(field.name for field in dataclasses.fields(CustomParts)))


class PreparedStudy(NamedTuple):
    """A study that has passed every check.

    Attributes:
      runs: all its runs, finished or not.
      record: its config, data and environment, as `config.json` stores them.
      folder: where its results go, or None if they are not stored.
    """

    runs: list[PlannedRun]
    record: dict[str, Any]
    folder: Path | None


def prepare(
    settings: ConfigDict | Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    dataset: Dataset | None = None,
    custom: CustomParts | None = None,
    *,
    is_dry: bool = False,
) -> PreparedStudy:
    """Resolves the config, loads the data, plans the runs, and checks and makes the folder `out`.

    With `is_dry` the folder is checked but not made. `run_study` describes the other arguments.
    """
    given = configs.flatten(settings)
    # A model given as text is a setting. An argument wins over an object in the config.
    parts = {name: given.pop(name) for name in _PARTS if not isinstance(given.get(name, ""), str)}
    dataset = dataset or parts.get("dataset")
    parts = {name: getattr(custom, name, None) or parts.get(name) for name in _PARTS[1:]}
    config, custom = configs.resolve(given), CustomParts(**parts)
    if dataset is not None and not isinstance(dataset, Dataset):
        raise DpshiftError("dataset must be a dpshift.Dataset; a name or a path goes in data.name")
    planned, facts = _plan(config, dataset, custom)
    record = {
        "config": config.to_dict(),
        "data": facts | {"task": planned.task, "train_examples": planned.train_examples},
        "metric": planned.metric,
        "verdict_metric": planned.verdict_metric,
        "model": planned.model,
        "own_parts": custom.given(),
        "probes": {} if out is None else fingerprints.of(custom, planned),
        "about": planned.about,
        "runs_planned": len(planned.runs),
        "environment": store.environment(),
    }
    record = json.loads(json.dumps(record))
    folder = None if out is None else Path(out).expanduser()
    if folder:
        journal.check_folder(folder, record)
    _warn_of_unused(unused.find(given, config, custom, planned, dataset))
    if folder is None or is_dry:
        return PreparedStudy(planned.runs, record, None)
    journal.make_folder(folder)
    return PreparedStudy(planned.runs, record, folder)


def _plan(
    config: ConfigDict, dataset: Dataset | None, custom: CustomParts
) -> tuple[PlannedStudy, dict[str, Any]]:
    """The planned runs, and what the record says about their data."""
    is_shift = STUDIES[config.study].section == "shift"
    planned = None if is_shift else margin.plan_on_own_data(config, custom)
    if planned and planned.source:
        if dataset:
            raise DpshiftError("this experiment brings its own data; leave the dataset out")
        return planned, dict(zip(("name", "fingerprint"), planned.source, strict=True))
    folds = inputs.load_folds(config, dataset)
    planned = (plan_shift_study if is_shift else margin.plan_margin_study)(folds, config, custom)
    fingerprint = "+".join(fold.fingerprint() for fold in folds)
    facts: dict[str, Any] = {"name": folds[0].name, "fingerprint": fingerprint}
    facts |= {"is_from_python": True} if dataset else {}
    return planned, facts | inputs.person_facts(config, folds[0].train)


def _warn_of_unused(reasons: dict[str, str]) -> None:
    """It is no error, since one file of settings may serve several choices of methods."""
    for reason in sorted(set(reasons.values())):
        names = ", ".join(name for name in reasons if reasons[name] == reason)
        warnings.warn(f"not used, since {reason}: {names}", stacklevel=4)

"""The one path of every study: load its data, plan its runs, and check its folder."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import optax
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.studies import config as configs
from dpshift.studies import folder as folders
from dpshift.studies import inputs, persons, probes, store, unused
from dpshift.studies.execution import OnProgress, Prepared, execute
from dpshift.studies.registry import STUDIES
from dpshift.studies.runs import OwnParts, PlannedStudy
from dpshift.studies.scenario import Shift
from dpshift.studies.schedule import Layout
from dpshift.training.network import Model
from dpshift.training.objective import Augment, Loss

# Values that a config may hold beside its settings.
_PARTS = ("dataset", *(field.name for field in dataclasses.fields(OwnParts)))


def run_study(
    config: ConfigDict | Mapping[str, Any],
    out: str | os.PathLike[str] | None = None,
    *,
    dataset: Dataset | None = None,
    model: Model | Callable[[int], Model] | None = None,
    shift: Shift | None = None,
    loss: Loss | None = None,
    optimizer: Callable[[float], optax.GradientTransformation] | None = None,
    augment: Augment | None = None,
    on_progress: OnProgress | None = None,
    split: str | None = None,
    stack_size: int | None = None,
) -> store.Results:
    """Runs a study. Everything is checked before the first run starts.

    Args:
      config: from `default_config`, or only `study` and the settings that differ. It may also
        hold any of the values below, under their names.
      out: the folder for `results.csv` and `config.json`, which are saved as runs finish. The
        same study there goes on where it stopped.
      dataset: your own, in place of `config.data.name`.
      model: your own Flax model, or a function from the number of classes to one.
      shift: your own function from a dataset and the config to a list of `Scenario`.
      loss: of one example's output and label, in place of cross-entropy or squared error.
      optimizer: a function from a learning rate to an optax optimiser.
      augment: `augment(key, x)`, applied to one training input.
      on_progress: called with the current run's label and the share of the study that is done.
      split: what all processes and their devices divide: the "runs", or each "batch". By default
        this process works alone, and its devices divide the runs.
      stack_size: how many runs train at once; by default as many as suit the device.

    Returns:
      The results; their `table` is a DataFrame with one measurement a row, and
      `selected` holds the rows of the settings that validation chose.
    """
    own, layout = OwnParts(model, shift, loss, optimizer, augment), Layout(split, stack_size)
    return execute(prepare(config, out, dataset, own), on_progress, layout)


def prepare(
    settings: ConfigDict | Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    dataset: Dataset | None = None,
    own: OwnParts | None = None,
    *,
    is_dry: bool = False,
) -> Prepared:
    """If `is_dry`, `out` is only checked."""
    given = configs.flatten(settings)
    parts = {name: given.pop(name) for name in _PARTS if not isinstance(given.get(name, ""), str)}
    dataset = dataset or parts.get("dataset")
    parts = {name: getattr(own, name, None) or parts.get(name) for name in _PARTS[1:]}
    config, own = configs.resolve(given), OwnParts(**parts)
    if dataset is not None and not isinstance(dataset, Dataset):
        raise DpshiftError("dataset must be a dpshift.Dataset; a name or a path goes in data.name")
    planned, facts = _plan(config, dataset, own)
    record = {
        "config": config.to_dict(),
        "data": facts | {"task": planned.task, "train_examples": planned.train_examples},
        "metric": planned.metric,
        "verdict_metric": planned.verdict_metric,
        "model": planned.model,
        "own_parts": own.given(),
        "probes": {} if out is None else probes.of(own, planned),
        "about": planned.about,
        "runs_planned": len(planned.runs),
        "environment": store.environment(),
    }
    record = json.loads(json.dumps(record))
    folder = None if out is None else Path(out).expanduser()
    if folder:
        folders.check(folder, record)
    _point_out(unused.find(given, config, own, planned, dataset))
    if folder is None or is_dry:
        return Prepared(planned.runs, record, None)
    folders.make(folder)
    return Prepared(planned.runs, record, folder)


def _point_out(reasons: dict[str, str]) -> None:
    """A warning, since one file of settings may serve several choices of methods."""
    for reason in sorted(set(reasons.values())):
        names = ", ".join(name for name in reasons if reasons[name] == reason)
        warnings.warn(f"not used, since {reason}: {names}", stacklevel=4)


def _plan(
    config: ConfigDict, dataset: Dataset | None, own: OwnParts
) -> tuple[PlannedStudy, dict[str, Any]]:
    """The plan, and what the record says of its data."""
    planned = STUDIES[config.study].plan_on_own_data(config, own)
    if planned and planned.source:
        if dataset:
            raise DpshiftError("this experiment brings its own data; leave the dataset out")
        return planned, dict(zip(("name", "fingerprint"), planned.source, strict=True))
    folds = inputs.load_folds(config, dataset)
    planned = STUDIES[config.study].plan(folds, config, own)
    fingerprint = "+".join(fold.fingerprint() for fold in folds)
    facts: dict[str, Any] = {"name": folds[0].name, "fingerprint": fingerprint}
    facts |= {"is_from_python": True} if dataset else {}
    return planned, facts | persons.facts(config, folds[0].train)

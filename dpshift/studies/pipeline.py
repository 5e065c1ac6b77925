"""The one path of every study: load, plan, run, store."""

import dataclasses
import functools
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import optax
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.studies import config as configs
from dpshift.studies import inputs, store
from dpshift.studies.metrics import Row
from dpshift.studies.registry import STUDIES
from dpshift.studies.runs import OwnParts, PlannedStudy, Run
from dpshift.studies.scenario import Shift
from dpshift.training.losses import Augment, Loss
from dpshift.training.network import Model

# (the current run's label, the share of the study that is done)
OnProgress = Callable[[str, float], None]
_SAVE_RATIO = 20  # saving takes at most one part in this many of the time
# Values that a config may hold beside its settings.
_PARTS = ("dataset", *(field.name for field in dataclasses.fields(OwnParts)))


class Prepared(NamedTuple):
    """A study that has passed every check. `replaces_whole` if it will replace finished results."""

    runs: list[Run]
    record: dict[str, Any]
    folder: Path | None
    replaces_whole: bool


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
) -> store.Results:
    """Runs a study. Everything is checked before the first run starts.

    Args:
      config: from `default_config`, or only `study` and the settings that differ. It may also
        hold any of the values below, under their names.
      out: the folder for `results.csv` and `config.json`, which are saved as runs finish.
      dataset: your own, in place of `config.data.name`.
      model: your own Flax model, or a function from the number of classes to one.
      shift: your own function from a dataset and the config to a list of `Scenario`.
      loss: of one example's output and label, in place of cross-entropy or squared error.
      optimizer: a function from a learning rate to an optax optimiser.
      augment: `augment(key, x)`, applied to one training input.
      on_progress: called with the current run's label and the share of the study that is done.

    Returns:
      The results; their `table` is a DataFrame with one measurement a row, and
      `selected` holds the rows of the settings that validation chose.
    """
    own = OwnParts(model, shift, loss, optimizer, augment)
    return execute(prepare(config, out, dataset, own), on_progress)


def prepare(
    settings: ConfigDict | Mapping[str, Any],
    out: str | os.PathLike[str] | None,
    dataset: Dataset | None = None,
    own: OwnParts | None = None,
) -> Prepared:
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
        "about": planned.about,
        "runs_planned": len(planned.runs),
        "environment": store.environment(),
    }
    record = json.loads(json.dumps(record))
    if out is None:
        return Prepared(planned.runs, record, None, False)
    folder = Path(out).expanduser()
    replaces_whole = check_folder(folder, record)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DpshiftError(
            f"cannot write to the folder {folder} ({error.strerror}); choose another"
        ) from error
    return Prepared(planned.runs, record, folder, replaces_whole)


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
    if (units := folds[0].train.units) is not None:
        facts["rows_per_person"] = int(np.unique(units, return_counts=True)[1].max())
    return planned, facts


def execute(study: Prepared, on_progress: OnProgress | None = None) -> store.Results:
    record, total = study.record, sum(run.work for run in study.runs)
    shared = {
        "study": record["config"]["study"],
        "dataset": record["data"]["name"],
        "model": record["model"],
    }

    def report(run: Run, before: float, share: float) -> None:
        if on_progress:
            on_progress(run.label, (before + share * run.work) / total)

    rows: list[Row] = []
    runs_done, work_done, next_save = 0, 0.0, 0.0

    def save() -> store.Results:
        results = store.Results(store.as_table(rows), record | {"runs_done": runs_done})
        if study.folder and runs_done and (results.is_complete or not study.replaces_whole):
            store.save(study.folder, results)
        return results

    try:
        for run in study.runs:
            report(run, work_done, 0)
            measured = run.execute(functools.partial(report, run, work_done))
            report(run, work_done, 1)
            rows += [shared | row for row in measured]
            runs_done, work_done = runs_done + 1, work_done + run.work
            # Every save writes the whole table, which a large grid's runs would wait for.
            if (start := monotonic()) >= next_save:
                save()
                next_save = start + _SAVE_RATIO * (monotonic() - start)
    finally:
        results = save()
    return results


def _identity(record: dict[str, Any]) -> dict[str, Any]:
    data = {"data.dir": None, "the data": record["data"]["fingerprint"]}
    return configs.flatten(record["config"]) | data


def check_folder(folder: Path, record: dict[str, Any]) -> bool:
    """Refuses a folder with another study's results, and says whether it holds this one's whole."""
    stored = None
    if (folder / store.CONFIG).is_file():
        stored = store.read_record(folder / store.CONFIG)
        old, new = _identity(stored), _identity(record)
        # A setting that is newer than the folder was at its default.
        defaults = configs.defaults_under(new).to_json()
        old = configs.flatten(json.loads(defaults)) | old
        if changed := [name for name in ("study", *new) if old.get(name) != new[name]]:
            raise DpshiftError(
                f"{folder} holds results that differ in {changed[0]}; choose another folder, or "
                "delete that one"
            )
        if stored.get("own_parts") or record["own_parts"]:
            raise DpshiftError(
                f"{folder} holds results already, and parts given from Python cannot be compared "
                "with theirs; choose another folder, or delete that one"
            )
    elif (folder / store.RESULTS).is_file():
        raise DpshiftError(f"{folder} holds someone else's {store.RESULTS}; choose another folder")
    return stored is not None and stored["runs_done"] == stored["runs_planned"]

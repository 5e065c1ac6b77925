"""The one path of every study: load, plan, run, store."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.studies import config as configs
from dpshift.studies import inputs, journal, own_parts, schedule, store, team
from dpshift.studies.metrics import Row
from dpshift.studies.registry import STUDIES
from dpshift.studies.runs import OwnParts, PlannedStudy, Run
from dpshift.studies.scenario import Shift
from dpshift.studies.schedule import Layout
from dpshift.training.losses import Augment, Loss
from dpshift.training.network import Model

# (the current run's label, the share of the study that is done)
OnProgress = Callable[[str, float], None]
_SAVE_RATIO = 20  # saving takes at most one part in this many of the time
# Values that a config may hold beside its settings.
_PARTS = ("dataset", *(field.name for field in dataclasses.fields(OwnParts)))


class Prepared(NamedTuple):
    """A study that has passed every check. `replaces_whole` if it will replace finished results.

    `finished` holds the rows of the runs that an earlier attempt left in the folder.
    """

    runs: list[Run]
    record: dict[str, Any]
    folder: Path | None
    replaces_whole: bool
    finished: dict[int, list[Row]]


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
      out: the folder for `results.csv` and `config.json`, which are saved as runs finish. An
        unfinished study there goes on from its finished runs.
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
        "own_digest": own_parts.digest(own, planned.runs),
        "about": planned.about,
        "runs_planned": len(planned.runs),
        "environment": store.environment(),
    }
    record = json.loads(json.dumps(record))
    if out is None:
        return Prepared(planned.runs, record, None, False, {})
    folder = Path(out).expanduser()
    replaces_whole = check_folder(folder, record)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DpshiftError(
            f"cannot write to the folder {folder} ({error.strerror}); choose another"
        ) from error
    return Prepared(
        planned.runs, record, folder, replaces_whole, journal.finished(folder, record, planned.runs)
    )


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


def execute(
    study: Prepared,
    on_progress: OnProgress | None = None,
    layout: Layout | None = None,
    meet: Callable[[], None] = team.wait_for_all,
) -> store.Results:
    """Makes the runs that are not finished, or this process's share of them.

    Of several workers, the last to finish stores the results; the others' are partial. They
    `meet` once before any of them writes a run.
    """
    runs, record, layout = study.runs, study.record, layout or Layout()
    rows = dict(study.finished)
    mine, folder, is_shared = _own_part(study, layout.split, meet)
    shares, total, work_done = dict.fromkeys(mine, 0.0), sum(runs[n].work for n in mine), 0.0
    next_save, names = 0.0, (record["config"]["study"], record["data"]["name"], record["model"])
    shared = dict(zip(("study", "dataset", "model"), names, strict=True))

    def report(number: int, share: float) -> None:
        nonlocal work_done
        work_done += (share - shares[number]) * runs[number].work
        shares[number] = share
        if on_progress:
            on_progress(runs[number].label, work_done / total)

    def save() -> store.Results:
        results = journal.results(record, rows)
        # A worker's part could land on top of the whole that another has just stored.
        if folder and (results.is_complete or (rows and not (is_shared or study.replaces_whole))):
            store.save(folder, results)
            if results.is_complete:
                journal.remove(folder)
        return results

    def keep(number: int, measured: list[Row]) -> None:
        nonlocal next_save
        rows[number] = [shared | row for row in measured]
        if folder:
            journal.add(folder, record, number, runs[number], rows[number])
        # Every save writes the whole table, which a large grid's runs would wait for.
        if len(rows) < len(runs) and not is_shared and (start := monotonic()) >= next_save:
            save()
            next_save = start + _SAVE_RATIO * (monotonic() - start)
        report(number, 1)

    try:
        schedule.execute(runs, mine, layout, report, keep)
        if layout.split == "runs":
            team.wait_for_all()
            rows |= journal.finished(folder, record, runs) if is_shared and folder else {}
            team.wait_for_all()
    finally:
        results = save()
    return results


def _own_part(
    study: Prepared, split: str | None, meet: Callable[[], None]
) -> tuple[list[int], Path | None, bool]:
    """This process's runs, the folder that it writes to, and whether others write there too."""
    digest, me = journal.digest(study.record), jax.process_index()
    is_left = [number not in study.finished for number in range(len(study.runs))]
    if split == "batch":
        left = np.flatnonzero(team.in_lockstep(digest, is_left)).tolist()
        return left, study.folder if me == 0 else None, False
    members = team.sharing(study.folder, digest, meet) if split else [me]
    shares = schedule.deal(study.runs, np.flatnonzero(is_left).tolist(), len(members))
    return shares[members.index(me)], study.folder, len(members) > 1


def check_folder(folder: Path, record: dict[str, Any]) -> bool:
    """Refuses a folder with another study's results, and says whether it holds this one's whole."""
    paths = [
        path for path in (folder / store.CONFIG, journal.record_path(folder)) if path.is_file()
    ]
    if not paths and (folder / store.RESULTS).is_file():
        raise DpshiftError(f"{folder} holds someone else's {store.RESULTS}; choose another folder")
    records = [store.read_record(path) for path in paths]
    for stored in records:
        old, new = journal.identity(stored), journal.identity(record)
        # A setting that is newer than the folder was at its default.
        defaults = configs.defaults_under(new).to_json()
        old = configs.flatten(json.loads(defaults)) | old
        if changed := [name for name in ("study", *new) if old.get(name) != new[name]]:
            raise DpshiftError(
                f"{folder} holds results that differ in {changed[0]}; choose another folder, or "
                "delete that one"
            )
        is_same = record["own_digest"] and stored.get("own_digest") == record["own_digest"]
        can_go_on = is_same and not store.is_complete(stored)
        if (stored.get("own_parts") or record["own_parts"]) and not can_go_on:
            raise DpshiftError(
                f"{folder} holds results already, and parts given from Python cannot be compared "
                "with theirs, or differ; choose another folder, or delete that one"
            )
    return any(map(store.is_complete, records))

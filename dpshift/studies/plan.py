"""Turns a study's settings into its list of runs, and checks everything before the first starts."""

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.data.dataset import Dataset
from dpshift.studies import config as configs
from dpshift.studies import extension, inputs, journal, margin, metrics, store, unused
from dpshift.studies.base import METHOD_PARTS, PARTS, CustomParts, PlannedRun, PlannedStudy, Rounds
from dpshift.studies.registry import STUDIES
from dpshift.studies.results import is_complete
from dpshift.studies.shift import fingerprints
from dpshift.studies.shift.plan import plan_shift_study
from dpshift.training.network import is_model


class PreparedStudy(NamedTuple):
    """A study that has passed every check.

    Attributes:
      runs: all that it may make, finished or not.
      record: its config, data and environment, as `config.json` stores them.
      folder: where its results go, or None if they are not stored.
      rounds: chooses among the runs as their results come in.
    """

    runs: list[PlannedRun]
    record: dict[str, Any]
    folder: Path | None
    rounds: Rounds

    @property
    def first_runs(self) -> list[PlannedRun]:
        """The runs of the first round, which it makes whatever their results."""
        return [self.runs[number] for number in next(self.rounds(lambda: None))]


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
    given, dataset, custom = _split(configs.flatten(settings), dataset, custom or CustomParts())
    folder = None if out is None else Path(out).expanduser()
    stored = folder and journal.stored_record(folder)
    # Without validation rows nothing could choose from the grids that a user's data gets.
    fraction = checks.parse_number(given.get("train.validation_fraction", 1))
    is_own = bool(dataset and "data.name" not in given and (dataset.validation or fraction))
    config = configs.resolve(
        extension.with_old_defaults(given, stored) if stored else given, is_from_python=is_own
    )
    is_alike = stored and stored["config"]["study"] == config.study
    if stored and is_alike and is_complete(stored) and extension.is_extensible(stored):
        extension.add_stored(config, stored)
    if unknown := custom.by_method.keys() - {*config}:
        method = min(unknown)
        raise DpshiftError(f'there is no method {method}; for your own, set {method}.like="sl"')
    planned, facts = _plan(config, dataset, custom)
    rounds = planned.rounds or (lambda _: iter([list(range(len(planned.runs)))]))
    record = {
        "config": config.to_dict(),
        "data": facts | {"task": planned.task, "train_examples": planned.train_examples},
        "metric": planned.metric,
        "verdict_metric": planned.verdict_metric,
        "model": planned.model,
        "own_parts": custom.given(),
        "probes": {} if out is None else fingerprints.of(custom, planned),
        "about": planned.about,
        "runs_planned": len(next(rounds(lambda: None))),
        "most_seeds": len(planned.seeds or config.seeds),
        "began_in": extension.began_in(stored) if stored else store.FORMAT_VERSION,
        "environment": store.environment(),
    }
    record = json.loads(json.dumps(record))
    if folder:
        journal.check_folder(folder, record)
    _warn_of_unused(unused.find(given, config, custom, planned, dataset))
    if folder is None or is_dry:
        return PreparedStudy(planned.runs, record, None, rounds)
    journal.make_folder(folder)
    return PreparedStudy(planned.runs, record, folder, rounds)


def _split(
    given: dict[str, Any], dataset: Dataset | None, custom: CustomParts
) -> tuple[dict[str, Any], Dataset | None, CustomParts]:
    """Takes Python objects out of the settings. An argument wins over an object in the config."""
    objects = {name: value for name, value in given.items() if not isinstance(value, str | None)}
    dataset = dataset or objects.get("dataset")
    if dataset is not None and not isinstance(dataset, Dataset):
        raise DpshiftError("dataset must be a dpshift.Dataset; a name or a path goes in data.name")
    parts = objects | {name: part for name in PARTS if (part := getattr(custom, name)) is not None}
    # A model given as text is a setting.
    taken = {name for name in ("dataset", *PARTS) if not isinstance(given.get(name), str)}
    by_method: dict[str, dict[str, Any]] = {}
    for name, value in given.items():
        method, _, part = name.partition(".")
        if part in METHOD_PARTS and method != "features":
            if not (callable(value) or (part == "model" and is_model(value))):
                raise DpshiftError(
                    f"{name} must be a function or a model from Python, not {value!r}"
                )
            by_method.setdefault(method, {})[part] = value
            taken.add(name)
    own: dict[str, Any] = {}

    def named(metric: Any) -> Any:
        if callable(metric) and own.setdefault(metrics.own_name(metric), metric) is not metric:
            raise DpshiftError(f"two metrics are called {metric.__name__}; rename one")
        return metrics.own_name(metric) if callable(metric) else metric

    settings = {name: value for name, value in given.items() if name not in taken}
    for name in {"metrics", "verdict_metric"} & settings.keys():
        is_list = isinstance(settings[name], list | tuple)
        settings[name] = list(map(named, settings[name])) if is_list else named(settings[name])
    return (
        settings,
        dataset,
        CustomParts(**{name: parts.get(name) for name in PARTS}, by_method=by_method, metrics=own),
    )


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
    if planned.scenarios and not (tested := planned.scenarios[0].dataset).is_regression:
        facts["classes"] = len(set(tested.test.y.tolist()))
    facts |= {"is_from_python": True} if dataset else {}
    return planned, facts | inputs.person_facts(config, folds[0].train)


def _warn_of_unused(reasons: dict[str, str]) -> None:
    """It is no error, since one file of settings may serve several choices of methods."""
    for reason in sorted(set(reasons.values())):
        names = ", ".join(name for name in reasons if reasons[name] == reason)
        warnings.warn(f"not used, since {reason}: {names}", stacklevel=4)

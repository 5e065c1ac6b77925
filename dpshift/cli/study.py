"""`dpshift covariate`, `label`, `subpopulation` and `margin`."""

import json
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import arguments, cluster, compile_cache, progress, report, table_flags


def read_config(path: Path) -> Mapping[str, Any] | ConfigDict:
    path = path.expanduser()
    if not path.is_file():
        raise DpshiftError(f"there is no config file {path}")
    try:
        settings = (
            json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else _run_config(path)
        )
    except Exception as error:  # the user's own code can raise anything
        raise DpshiftError(f"cannot read {path}: {type(error).__name__}: {error}") from error
    if not isinstance(settings, Mapping | ConfigDict):
        raise DpshiftError(f"{path} must hold a JSON object, or a get_config() that returns a dict")
    if "format_version" not in settings:
        return settings
    own = list(settings.get("own_parts", ()))
    own += ["dataset"] if settings.get("data", {}).get("is_from_python") else []
    if own:
        raise DpshiftError(
            f"{path} does not hold the {own[0]} that its study got from Python; run that "
            "code, or its config file, again"
        )
    return settings.get("config", {})


def _run_config(path: Path) -> Any:
    """As a module that stays loaded, for its classes' sake, and can import its neighbours."""
    module = sys.modules["dpshift_config"] = types.ModuleType("dpshift_config")
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return getattr(module, "get_config", lambda: None)()


_OVERRIDE = "--config."
_FLAGS = {
    "out": "the folder for results.csv, config.json, report.html and exports/",
    "dataset": "a name from `dpshift datasets` (default digits), tfds:NAME, a file or a folder",
    "data_dir": "the folder that holds the dataset",
    "config": "a Python file with get_config(), or an earlier study's config.json",
}
# `dpshift report` has these too.
_JUDGING_FLAGS = {name: f"short for {_OVERRIDE}{name}" for name in ("verdict_metric", "selection")}
# Each is short for the `data.` setting of its name.
_COLUMN_FLAGS = {
    "label": "of your own table, the column to predict",
    "classes": "its values, in order (default: all that occur)",
    "groups": "the columns to score by",
    "unit": "the column that says whose row it is; epsilon is then for all of a person's rows",
    "domain": "the column that shifts",
    "train_domains": "its values to train on",
}


def run(command: str, argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    judging = {} if command == "margin" else _JUDGING_FLAGS
    for name, about in (_FLAGS | judging | _COLUMN_FLAGS).items():
        flags.DEFINE_string(name, None, about, flag_values=values)
    table_flags.define(values)
    cluster.define(values)
    about = "print the runs, each epsilon and an estimated time, and write nothing"
    flags.DEFINE_boolean("dry_run", False, about, flag_values=values)
    if arguments.wants_help(argv):
        _print_help(command, values)
        return
    overrides, rest = _split_overrides(argv)
    arguments.parse(command, values, rest)
    if not values.dry_run:
        arguments.require(values, "out")

    from dpshift.report import page
    from dpshift.studies import config, plan
    from dpshift.studies.run import execute, finished_runs
    from dpshift.studies.schedule import Parallelism

    layout = Parallelism(values.split, checks.parse_number(values.stack_size))
    compile_cache.enable()
    if not values.dry_run:
        cluster.join(values)  # before a config file can start JAX
    settings = config.flatten(read_config(Path(values.config))) if values.config else {}
    named = {"data.name": values.dataset, "data.dir": values.data_dir}
    named |= {name: values[name].value for name in judging}
    named |= {f"data.{name}": values[name].value for name in _COLUMN_FLAGS}
    named |= {f"data.{name}": value for name, value in table_flags.given(values).items()}
    settings |= overrides | {name: value for name, value in named.items() if value is not None}
    if settings.setdefault("study", command) != command:
        raise DpshiftError(f"this config is for `dpshift {settings['study']}`, not {command}")
    if values.out:
        page.refuse_foreign(Path(values.out).expanduser())
    study = plan.prepare(settings, values.out or None, is_dry=values.dry_run)
    if values.dry_run:
        from dpshift.cli import dry_run

        dry_run.show(study, layout.stack_size)
        return
    finished = f", of which {n} have finished" if (n := finished_runs(study)) else ""
    name = study.record["data"]["name"]
    print(f"{command} on {name}: {len(study.runs)} runs{finished}", file=sys.stderr)
    with progress.showing(command) as on_progress:
        results = execute(study, on_progress, layout, cluster.leave)
    if not results.is_complete and layout.split == "runs":
        print(
            "This worker has done its share, and the last to finish writes the report. If one was "
            "lost, run the same command again: it keeps the finished runs.",
            file=sys.stderr,
        )
    elif layout.split == "runs" or cluster.is_first():
        report.publish([values.out])


def _print_help(command: str, values: flags.FlagValues) -> None:
    from dpshift.studies import config

    print(arguments.help_text(f"{command} --out DIR [flags] [--config.NAME=VALUE ...]", values))
    print("\nSettings, with their defaults on digits:")
    for name, value in config.flatten(config.resolve({"study": command})).items():
        if name != "study":
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            print(f"  {_OVERRIDE}{name}={text}")


def _split_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Takes out `--config.x=1` and `--config.x 1`, whose names depend on the study."""
    overrides, rest, pending = {}, [], list(argv)
    while pending:
        argument = pending.pop(0)
        if not argument.startswith(_OVERRIDE):
            rest.append(argument)
            continue
        name, equals, value = argument.removeprefix(_OVERRIDE).partition("=")
        if not equals and (not pending or pending[0].startswith("--")):
            raise DpshiftError(f"{argument} needs a value, as in {argument}=VALUE")
        overrides[name] = value if equals else pending.pop(0)
    return overrides, rest

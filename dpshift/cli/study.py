"""The command of every study in the registry: `dpshift covariate`, `label` and the others."""

import functools
import json
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import cluster, compile_cache, progress, report, table_flags
from dpshift.cli.arguments import OVERRIDE, Arguments, Command, Flag
from dpshift.studies.registry import STUDIES

_MAIN_FLAGS = (
    Flag("out", "the folder for results.csv, config.json, report.html and exports/"),
    Flag(
        "dataset", "a name from `dpshift datasets` (default digits), tfds:NAME, a file or a folder"
    ),
    Flag("data_dir", "the folder that holds the dataset"),
    Flag("config", "a Python file with get_config(), or an earlier study's config.json"),
)
# Only a shift study has a verdict. `dpshift report` takes these too.
_VERDICT_FLAGS = (
    Flag("verdict_metric", f"short for {OVERRIDE}verdict_metric"),
    Flag("selection", f"short for {OVERRIDE}selection"),
)
# Each is short for the `data.` setting of its name.
_COLUMN_FLAGS = (
    Flag("label", "of your own table, the column to predict"),
    Flag("classes", "its values, in order (default: all that occur)"),
    Flag("groups", "the columns to score by"),
    Flag(
        "unit", "the column that says whose row it is; epsilon is then for all of a person's rows"
    ),
    Flag("domain", "the column that shifts"),
    Flag("train_domains", "its values to train on"),
)
_RUN_FLAGS = (
    Flag(
        "split",
        "what several devices or hosts divide: `runs` (the default), or each `batch`",
        default="runs",
    ),
    Flag("stack_size", "how many runs train at once (default: as many as suit the device)"),
    *cluster.FLAGS,
    Flag(
        "dry_run", "print the runs, each epsilon and an estimated time, and write nothing", "switch"
    ),
)


def command(name: str) -> Command:
    """The command that runs the study of this name."""
    verdict_flags = _VERDICT_FLAGS if STUDIES[name].section == "shift" else ()
    return Command(
        f"{name} --out DIR [flags] [{OVERRIDE}NAME=VALUE ...]",
        (*_MAIN_FLAGS, *verdict_flags, *_COLUMN_FLAGS, *table_flags.FLAGS, *_RUN_FLAGS),
        functools.partial(_run, name),
        takes_overrides=True,
        more_help=functools.partial(_settings_help, name),
    )


def _run(command: str, args: Arguments) -> None:
    if not args.dry_run:
        args.require("out")

    from dpshift.report import page
    from dpshift.studies import plan
    from dpshift.studies.run import execute, finished_runs
    from dpshift.studies.schedule import Parallelism

    parallelism = Parallelism(args.split, checks.parse_number(args.stack_size))
    compile_cache.enable()
    if not args.dry_run:
        cluster.join(args)  # before a config file can start JAX
    settings = _settings(command, args)
    if args.out:
        page.refuse_foreign(Path(args.out).expanduser())
    study = plan.prepare(settings, args.out or None, is_dry=args.dry_run)
    if args.dry_run:
        from dpshift.cli import dry_run

        dry_run.show(study, parallelism.stack_size)
        return
    finished = f"; {n} have finished" if (n := finished_runs(study)) else ""
    name = study.record["data"]["name"]
    print(f"{command} on {name}: {progress.planned(study)}{finished}", file=sys.stderr)
    with progress.showing(command) as on_progress:
        results = execute(study, on_progress, parallelism, cluster.leave)
    if not results.is_complete and parallelism.split == "runs":
        print(
            "This worker has done its share, and the last to finish writes the report. If one was "
            "lost, run the same command again: it keeps the finished runs.",
            file=sys.stderr,
        )
    elif parallelism.split == "runs" or cluster.is_first():
        report.publish([args.out])


def _settings(command: str, args: Arguments) -> dict[str, Any]:
    """The settings by dotted name. A flag beats `--config.NAME`, which beats the config file."""
    from dpshift.studies import config

    settings = config.flatten(_read_config(Path(args.config))) if args.config else {}
    named = {"data.name": args.dataset, "data.dir": args.data_dir}
    named |= {flag.name: args[flag.name] for flag in _VERDICT_FLAGS if flag.name in args.given}
    named |= {f"data.{flag.name}": args[flag.name] for flag in _COLUMN_FLAGS}
    named |= {f"data.{name}": value for name, value in table_flags.given(args).items()}
    settings |= args.overrides
    settings |= {name: value for name, value in named.items() if value is not None}
    if settings.setdefault("study", command) != command:
        raise DpshiftError(f"this config is for `dpshift {settings['study']}`, not {command}")
    return settings


def _read_config(path: Path) -> Any:
    """Reads `--config`. A Python file is the user's own program and is run; JSON is only data.

    The JSON may be the `config.json` of an earlier study, which holds the settings under `config`.
    """
    from ml_collections import ConfigDict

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
    """Runs a Python file, and returns what its `get_config()` does.

    It may import the files beside it. Its module stays loaded, since its classes refer to it.
    """
    module = sys.modules["dpshift_config"] = types.ModuleType("dpshift_config")
    module.__file__ = str(path)
    sys.path.append(str(path.resolve().parent))
    exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    return getattr(module, "get_config", lambda: None)()


def _settings_help(command: str) -> str:
    from dpshift.studies import config

    lines = ["Settings, with their defaults on digits:"]
    for name, value in config.flatten(config.resolve({"study": command})).items():
        if name != "study":
            text = ",".join(map(str, value)) if isinstance(value, tuple) else value
            lines.append(f"  {OVERRIDE}{name}={text}")
    return "\n".join(lines)

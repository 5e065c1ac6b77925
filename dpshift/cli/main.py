"""The `dpshift` command, which the scripts in `experiments/` call too."""

import errno
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from absl import app, flags, logging

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import arguments, progress
from dpshift.studies.registry import STUDIES
from dpshift.version import __version__

# Each command's line in `dpshift --help`. A study runs through `cli.study`; any other command is
# the `COMMAND` of the module of its name.
COMMANDS = {
    "fit": "fit a private model to a table, to predict a class or a number",
    "explain": "show what a model from `fit` has learnt",
    "train": "train a DP-SGD model to release, on a table, arrays or images",
    "finetune": "fine-tune a pretrained transformer privately, on texts or images",
    "predict": "classify the rows of a file with a model from `fit`, `train` or `finetune`",
    "demo": "run all four studies on the built-in digits",
    **{name: kind.summary for name, kind in STUDIES.items()},
    "datasets": "list the datasets, and download those that are openly hosted",
    "report": "rebuild or merge reports from stored results",
    "epsilon": "say what privacy a DP-SGD run has, or what noise a target needs",
    "audit": "attack dpshift's own mechanisms, and set the result beside their epsilon",
}


def _usage() -> str:
    lines = [f"  {name:15}{summary}" for name, summary in COMMANDS.items()]
    return "\n".join(["usage: dpshift COMMAND [flags]", "", *lines, "", "Each takes --help."])


def _load(name: str) -> arguments.Command:
    """Imports only the command that runs, so that help and errors come at once."""
    if name in STUDIES:
        return importlib.import_module("dpshift.cli.study").command(name)
    return importlib.import_module(f"dpshift.cli.{name}").COMMAND


def _dispatch(name: str, argv: Sequence[str]) -> int:
    command = _load(checks.one_of("command", name, COMMANDS))
    if arguments.wants_help(argv):
        print(arguments.help_text(command))
        return 0
    return command.run(arguments.parse(name, command, argv)) or 0


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"dpshift: warning: {message}", file=sys.stderr)


def _fail(message: object, status: int) -> int:
    print("dpshift:", *str(message).split(), file=sys.stderr)
    return status


def run(argv: Sequence[str]) -> int:
    """Runs a command line, without the program's name, and returns its exit status.

    The status is 2 for bad input, 1 for a file that cannot be read or written or for a refuted
    audit, 130 after an interruption, and 141 where the reader of standard output has gone.
    """
    logging.set_verbosity(logging.WARNING)
    progress.show_log()
    command, *rest = argv or ["--help"]
    if command in ("--help", "-h", "help", "--version"):
        print(f"dpshift {__version__}" if command == "--version" else _usage())
        return 0
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return _dispatch(command, rest)
    except DpshiftError as error:
        return _fail(error, 2)
    except BrokenPipeError:  # `| head` has seen enough; Python would fail again at its last flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "; free some space, and run the same command again" if is_full else ""
        return _fail(f"{error.filename or 'a file'}: {error.strerror or error}{fix}", 1)
    except KeyboardInterrupt:
        if command not in (*STUDIES, "demo"):
            return _fail("interrupted", 130)
        return _fail(
            "interrupted; `dpshift report` shows the finished runs, and the same command goes on",
            130,
        )


def run_script(*command: str) -> NoReturn:
    """Runs the process's arguments as an absl program, after `command` if one is given."""

    def leave_flags_to_the_command(argv: list[str]) -> list[str]:
        flags.FLAGS.mark_as_parsed()
        return [*command, *argv[1:]]

    # A console that cannot show a character must not lose the summary over it.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    app.run(run, flags_parser=leave_flags_to_the_command)


def main() -> NoReturn:
    """The entry point of the `dpshift` command."""
    run_script()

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
from dpshift.cli import progress
from dpshift.version import __version__

# A command's module is imported only when it runs, so that help and errors come at once.
COMMANDS = {
    "fit": ("fit", "train a private classifier on a CSV or TSV file"),
    "train": ("train", "train a DP-SGD model to release, on a table, arrays or images"),
    "predict": ("predict", "classify the rows of a file with a model from `fit` or `train`"),
    "demo": ("demo", "run all four studies on the built-in digits"),
    "covariate": (
        "study",
        "compare private and ordinary training on corrupted images or other domains",
    ),
    "label": ("study", "compare them on test sets with imbalanced classes"),
    "subpopulation": (
        "study",
        "compare them on groups, and when an attribute stops predicting the label",
    ),
    "margin": ("study", "run the adaptive-margin classifier's experiments"),
    "datasets": ("datasets", "list the datasets, and download those that are openly hosted"),
    "report": ("report", "rebuild or merge reports from stored results"),
    "epsilon": ("epsilon", "say what privacy a DP-SGD run has, or what noise a target needs"),
    "audit": ("audit", "attack dpshift's own mechanisms, and set the result beside their epsilon"),
}


def _usage() -> str:
    lines = [f"  {name:15}{about}" for name, (_, about) in COMMANDS.items()]
    return "\n".join(["usage: dpshift COMMAND [flags]", "", *lines, "", "Each takes --help."])


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(f"dpshift: warning: {message}", file=sys.stderr)


def _fail(message: object, status: int) -> int:
    print("dpshift:", *str(message).split(), file=sys.stderr)
    return status


def run(arguments: Sequence[str]) -> int:
    """Runs a command line and returns its exit status."""
    logging.set_verbosity(logging.WARNING)
    progress.show_news()
    command, *rest = arguments or ["--help"]
    if command in ("--help", "-h", "help", "--version"):
        print(f"dpshift {__version__}" if command == "--version" else _usage())
        return 0
    try:
        module, _ = COMMANDS[checks.one_of("command", command, COMMANDS)]
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            importlib.import_module(f"dpshift.cli.{module}").run(command, rest)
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
        if command not in COMMANDS or COMMANDS[command][0] not in ("study", "demo"):
            return _fail("interrupted", 130)
        return _fail(
            "interrupted; `dpshift report` shows the finished runs, and the same command goes on",
            130,
        )
    return 0


def run_script(*command: str) -> NoReturn:
    """Runs the process's arguments as an absl program, after `command` if one is given."""

    def leave_flags_to_the_command(argv: list[str]) -> list[str]:
        flags.FLAGS.mark_as_parsed()
        return [*command, *argv[1:]]

    # A console that cannot show a character must not lose the summary over it.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    app.run(run, flags_parser=leave_flags_to_the_command)


def main() -> NoReturn:
    run_script()

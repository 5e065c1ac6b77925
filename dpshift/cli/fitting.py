"""What `fit` and `train` share: their common flags, the checks of paths, and the test figures."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import arguments, table_flags

if TYPE_CHECKING:
    import numpy as np

    from dpshift.release.tables.labelled import ColumnRoles
    from dpshift.release.tables.profile import Profile

# Each flag's name, kind, default and help.
Flags = tuple[tuple[str, Any, Any, str], ...]
TEXT, LIST, NUMBER = flags.DEFINE_string, flags.DEFINE_multi_string, flags.DEFINE_float
_FLAGS: Flags = (
    ("label", TEXT, None, "the column to predict"),
    (
        "classes",
        LIST,
        None,
        "every label that can occur, as in no,yes; of two, the second is positive",
    ),
    ("epsilon", NUMBER, None, "the privacy budget: smaller is more private, and 1 is usual"),
    ("out", TEXT, None, "the model file to write"),
    ("overwrite", flags.DEFINE_bool, False, "replace the model in --out, spending a new budget"),
    ("delta", NUMBER, 1e-5, "well below 1 / rows, or 1 / persons (default 1e-5)"),
    ("unit", TEXT, None, "the column of person ids, to protect all of a person's rows together"),
    ("positive", TEXT, None, "the class to detect, against all the others"),
    ("test", TEXT, None, "a held-out file to report accuracy, balanced accuracy and AUC on"),
    ("accept", LIST, None, "columns that may have another form in --test than in training"),
    ("drop", LIST, None, "columns to leave out, such as ids"),
    ("text", LIST, None, "columns to read only as words"),
    ("categorical", LIST, None, "columns whose every cell is one category, numbers too"),
    ("bounds", LIST, None, "publicly known ranges, as in age=0:100,year=1990:2030"),
)


class Request(NamedTuple):
    values: flags.FlagValues
    train: Path
    test: Path | None
    out: Path


def parse(
    command: str, argv: Sequence[str], usage: str, own: Flags, *, needs_label: bool = True
) -> Request | None:
    """None if help was asked for, which is then printed."""
    values = flags.FlagValues()
    for name, define, default, about in (*_FLAGS, *own):
        define(name, default, about, flag_values=values)
    table_flags.define(values)
    if arguments.wants_help(argv):
        print(arguments.help_text(usage, values))
        return None
    paths = arguments.parse(command, values, argv, positional=1)
    if not paths:
        raise DpshiftError(f"name the training file: dpshift {usage.splitlines()[0]}")
    arguments.require(values, *["label"] * needs_label, "classes", "epsilon", "out")
    checks.number("--epsilon", values.epsilon, above=0, at_most=1e4)
    checks.number("--delta", values.delta, above=0, below=1)
    if values.accept and values.test is None:
        raise DpshiftError("--accept is for the columns of --test; leave it out")
    for name in values:
        if values[name].value == "":
            raise DpshiftError(f"--{name} is blank; give it a value, or leave it out")
    test = None if values.test is None else Path(values.test).expanduser()
    return Request(values, Path(paths[0]).expanduser(), test, Path(values.out).expanduser())


def check_paths(request: Request, *, example: str) -> None:
    _, train, test, out = request

    def same(first: Path, second: Path | None) -> bool:
        return second is not None and first.exists() and second.exists() and first.samefile(second)

    if same(out, train) or same(out, test):
        raise DpshiftError(f"--out {out} would overwrite an input; choose another name")
    if same(train, test):
        raise DpshiftError("--test names the training file; give it rows that were held out")
    if out.exists() and not out.is_file():
        raise DpshiftError(f"--out {out} is a folder or a device; name a file, such as {example}")
    try:
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise DpshiftError(
            f"cannot write --out {out} ({error.strerror}); create its folder or choose another"
        ) from error


def check_unused(request: Request, is_model: Callable[[Path], bool], note: str = "") -> None:
    """`is_model` knows the command's own kind of file, which alone may be replaced."""
    out = request.out
    if not (out.exists() and out.stat().st_size):
        return
    if not is_model(out):
        raise DpshiftError(
            f"--out {out} exists and is not a model of this command; remove it or choose another "
            "name"
        )
    if not request.values.overwrite:
        raise DpshiftError(
            f"--out {out} holds a finished model, and training again would spend a new budget; "
            f"use that model{note}, choose another --out, or pass --overwrite"
        )


def roles(values: flags.FlagValues) -> "ColumnRoles":
    from dpshift.release.tables.labelled import ColumnRoles, LabelSpec

    return ColumnRoles(
        LabelSpec(values.label, arguments.listed(values, "classes"), values.positive),
        unit=values.unit,
        text=arguments.listed(values, "text"),
        categorical=arguments.listed(values, "categorical"),
        drop=arguments.listed(values, "drop"),
        bounds=[_bounds(item) for item in arguments.listed(values, "bounds")],
    )


def _bounds(item: str) -> tuple[str, float, float]:
    name, _, span = item.rpartition("=")
    low, colon, high = map(checks.parse_number, span.partition(":"))
    if not (name and colon):
        raise DpshiftError(f"--bounds takes COLUMN=LOW:HIGH, as in age=0:100, not {item!r}")
    low = checks.number(f"the lower bound of {name}", low, at_least=-1e300)
    return name, low, checks.number(f"the upper bound of {name}", high, above=low, at_most=1e300)


def task(outcomes: Sequence[str]) -> str:
    return f"{outcomes[1]} against {outcomes[0]}" if len(outcomes) == 2 else ", ".join(outcomes)


def print_if_vague(profile: "Profile | None") -> None:
    from dpshift.release.tables.profile import is_vague

    if is_vague(profile):
        print("With so few units, privacy hides what each column holds, and predict may miss a")
        print("recoded one. Write new files with the training file's spellings and units.")


def print_test(labels: "np.ndarray", predicted: "np.ndarray", probabilities: "np.ndarray") -> None:
    from dpshift.release import prediction

    rows = {
        "this model": prediction.held_out_scores(labels, predicted, probabilities),
        "majority class": prediction.majority_scores(labels, probabilities.shape[1]),
    }
    print(f"\nOn {len(labels):,} test rows (exact figures, not covered by the guarantee):")
    print(f"  {'':14}{'accuracy':>10}{'balanced accuracy':>19}{'AUC':>8}")
    for name, figures in rows.items():
        accuracy, balanced, auc = ("n/a" if x is None else f"{x:.4f}" for x in figures)
        print(f"  {name:14}{accuracy:>10}{balanced:>19}{auc:>8}")
    if rows["this model"].auc is None:
        print("  n/a: the test file has no row of some class.")

"""What `fit` and `train` share: their common flags, the checks of paths, and the test figures."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import table_flags
from dpshift.cli.arguments import Arguments, Flag

if TYPE_CHECKING:
    import numpy as np

    from dpshift.release.tables.labelled import ColumnRoles
    from dpshift.release.tables.profile import Profile

_SHARED_FLAGS = (
    Flag("label", "the column to predict"),
    Flag(
        "classes",
        "every label that can occur, as in no,yes; of two, the second is positive",
        "list",
    ),
    Flag("epsilon", "the privacy budget: smaller is more private, and 1 is usual", "number"),
    Flag("out", "the model file to write"),
    Flag("overwrite", "replace the model in --out, spending a new budget", "switch"),
    Flag("delta", "well below 1 / rows, or 1 / persons (default 1e-5)", "number", 1e-5),
    Flag("unit", "the column of person ids, to protect all of a person's rows together"),
    Flag("positive", "the class to detect, against all the others"),
    Flag("test", "a held-out file to report exact scores on, which the guarantee does not cover"),
    Flag("accept", "columns that may have another form in --test than in training", "list"),
    Flag("drop", "columns to leave out, such as ids", "list"),
    Flag("text", "columns to read only as words", "list"),
    Flag("categorical", "columns whose every cell is one category, numbers too", "list"),
    Flag("bounds", "publicly known ranges, as in age=0:100,year=1990:2030", "list"),
)


class Request(NamedTuple):
    """A checked command line of `fit` or `train`, with the three paths that it names."""

    args: Arguments
    train: Path
    test: Path | None
    out: Path


def flags(*own: Flag) -> tuple[Flag, ...]:
    """The flags that both commands take, with one command's `own` among them."""
    return (*_SHARED_FLAGS, *own, *table_flags.FLAGS)


def checked_request(
    args: Arguments, usage: str, *, needs_label: bool = True, needs_classes: bool = True
) -> Request:
    """Checks the shared flags, without touching a file."""
    if not args.positional:
        raise DpshiftError(f"name the training file: dpshift {usage.splitlines()[0]}")
    args.require(*["label"] * needs_label, *["classes"] * needs_classes, "epsilon", "out")
    checks.number("--epsilon", args.epsilon, above=0, at_most=1e4)
    checks.number("--delta", args.delta, above=0, below=1)
    if args.accept and args.test is None:
        raise DpshiftError("--accept is for the columns of --test; leave it out")
    args.refuse_blanks()
    test = None if args.test is None else Path(args.test).expanduser()
    return Request(args, Path(args.positional[0]).expanduser(), test, Path(args.out).expanduser())


def check_paths(request: Request, *, example: str) -> None:
    """Refuses an `--out` that is an input or cannot be written, and a `--test` that is no test.

    `example` is the file name that the error suggests.
    """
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
    """Refuses to replace a file, unless it is a model and `--overwrite` was given.

    `is_model` recognises the command's own kind of model file. `note` is added to the advice.
    """
    out = request.out
    if not (out.exists() and out.stat().st_size):
        return
    if not is_model(out):
        raise DpshiftError(
            f"--out {out} exists and is not a model of this command; remove it or choose another "
            "name"
        )
    if not request.args.overwrite:
        raise DpshiftError(
            f"--out {out} holds a finished model, and training again would spend a new budget; "
            f"use that model{note}, choose another --out, or pass --overwrite"
        )


def roles(args: Arguments) -> "ColumnRoles":
    """What the flags say about each column of the table."""
    from dpshift.release.tables.labelled import ColumnRoles, LabelSpec

    return ColumnRoles(
        LabelSpec(args.label, args.classes, args.positive),
        unit=args.unit,
        text=args.text,
        categorical=args.categorical,
        drop=args.drop,
        bounds=[_bounds(item) for item in args.bounds],
    )


def _bounds(item: str) -> tuple[str, float, float]:
    name, _, span = item.rpartition("=")
    low, colon, high = map(checks.parse_number, span.partition(":"))
    if not (name and colon):
        raise DpshiftError(f"--bounds takes COLUMN=LOW:HIGH, as in age=0:100, not {item!r}")
    return name, low, high


def task(outcomes: Sequence[str]) -> str:
    """The classes in words, for a summary."""
    return f"{outcomes[1]} against {outcomes[0]}" if len(outcomes) == 2 else ", ".join(outcomes)


def print_if_vague(profile: "Profile | None") -> None:
    """Warns where the noisy column profile is too rough for `predict` to notice changed columns."""
    from dpshift.release.tables.profile import is_vague

    if is_vague(profile):
        print("With so few units, privacy hides what each column holds, and predict may miss a")
        print("recoded one. Write new files with the training file's spellings and units.")


def print_test(labels: "np.ndarray", predicted: "np.ndarray", probabilities: "np.ndarray") -> None:
    """Prints the model's scores on the `--test` rows, beside those of the majority class."""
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

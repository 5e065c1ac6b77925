"""`dpshift fit`: a private model of a raw table, which `dpshift explain` can show."""

import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import fitting, table_flags
from dpshift.cli.arguments import Arguments, Command, Flag, parse
from dpshift.storage import files

if TYPE_CHECKING:
    import numpy as np

    from dpshift.release.table_fit import FitSettings
    from dpshift.release.table_model import TableModel
    from dpshift.release.tables.labelled import LabelSpec

_USAGE = """fit TRAIN.csv --label COLUMN --classes A,B --epsilon E --out MODEL [flags]

The table may also be an Excel or Parquet file. To predict a number, give --task regression in
place of --classes."""
_FLAGS = fitting.flags(
    Flag("task", "classification (the default) or regression", default="classification"),
    Flag("categories", "public values to show by name, as in sex=f,m,ward=north,south", "list"),
    Flag("figures", "hold units out, and store noisy scores that may be handed over", "switch"),
    Flag("held_out", "the share of the units for --figures (default 0.2)", "number"),
    Flag("groups", "a column to get --figures by"),
    Flag("group_names", "the values of that column to get them for", "list"),
    Flag("ledger", "a file that adds up the fits on these people"),
    Flag("total_epsilon", "the most that the fits of a new --ledger may reach", "number"),
    Flag("threshold", "auto (the default), accuracy, balanced, or a probability", default="auto"),
    Flag("class_weight", "balanced, or weights as in yes=5,no=1", "list"),
    Flag("method", "default, or paper for the published margin search", default="default"),
    Flag("selection", "not used: the default method has no margin to pick"),
    Flag("seed", "for repeatable trials; the model then has no guarantee", "integer"),
)


def _run(args: Arguments) -> None:
    is_regression = args.task != "classification"
    request = fitting.checked_request(args, _USAGE, needs_classes=not is_regression)

    from dpshift.release.table_model import is_model

    fitting.check_paths(request, example="model.json")
    if args.ledger and Path(args.ledger).expanduser().resolve() == request.out.resolve():
        raise DpshiftError("--ledger and --out name one file; choose two names")
    with files.locked(request.out):
        fitting.check_unused(request, is_model)
        _fit(request)


def run_in_place_of_train(args: Arguments) -> None:
    """Runs `fit` on a command line of `train` that has only the flags which both take."""
    usual = parse("fit", COMMAND, [])
    values = {f.name: (args if f.name in args.given else usual)[f.name] for f in _FLAGS}
    _run(Arguments(values, args.given, args.positional, {}))


def _fit(request: fitting.Request) -> None:
    from dpshift.release import ledger_file, table_fit
    from dpshift.release.tables.labelled import HeldOutTable

    args, train, test, out = request
    target = table_fit.target_of(args.task, args.label, args.classes, args.positive)
    roles = dataclasses.replace(fitting.roles(args), categories=_categories(args.categories))
    settings, dialect = _settings(args, target), table_flags.dialect(args)
    data = settings.read(train, roles, dialect)
    held_out = None if test is None else HeldOutTable.read(test, data, dialect, args.accept)

    model = table_fit.fit_checked(data, settings)
    model.save(out)
    task = "a number" if target.is_regression else fitting.task(target.outcomes)
    print(f"Fitted {target.column} ({task}) on {data.units}.\n\n{model.statement}")
    if settings.ledger:
        print(f"Ledger: {ledger_file.LedgerFile.read(settings.ledger)}.")
    else:
        print("Each further fit on the same people spends a budget of its own; see --ledger.")
    fitting.print_if_vague(model.table_spec.profile)
    _print_threshold(model, was_asked_for=args.threshold != "auto" or bool(args.class_weight))
    if model.figures:
        print(f"\n{model.figures}")
    if held_out:
        features = model.table_spec.encoder.transform(held_out.columns)
        if target.is_regression:
            _print_errors(held_out.labels, model.numbers(features))
        else:
            fitting.print_test(held_out.labels, *model.classify(features))
    print(f"\nModel: {out.resolve()}")


def _settings(args: Arguments, target: "LabelSpec") -> "FitSettings":
    from dpshift.release import table_fit

    if args.selection:
        warnings.warn("not used, since no margin is picked by a score: --selection", stacklevel=1)
    held_out = table_fit.HELD_OUT * args.figures
    if args.held_out is not None:
        held_out = checks.number("--held_out", args.held_out, above=0, at_most=0.5)
    threshold = checks.parse_number(args.threshold)
    return table_fit.FitSettings(
        args.epsilon,
        args.delta,
        table_fit.goal_of(target, threshold, _class_weight(args.class_weight)),
        held_out=held_out,
        groups=table_fit.groups_of(args.groups, args.group_names),
        ledger=args.ledger and Path(args.ledger).expanduser(),
        total_epsilon=args.total_epsilon,
        seed=args.seed,
        method=args.method,
    )


def _categories(items: Sequence[str]) -> dict[str, list[str]]:
    """An item without `=` is a further value of the column before it."""
    found: dict[str, list[str]] = {}
    if items and "=" not in items[0]:
        raise DpshiftError("--categories takes COLUMN=VALUE,VALUE, as in sex=f,m")
    for item in items:
        if "=" in item:
            column, _, item = item.partition("=")
        found.setdefault(column, []).append(item)
    return found


def _class_weight(items: Sequence[str]) -> Any:
    from dpshift.data.readers.cells import identity

    if not items or items == ("balanced",):
        return "balanced" if items else None
    pairs = [item.rpartition("=") for item in items]
    if len({identity(name) for name, _, _ in pairs}) < len(items):
        raise DpshiftError("--class_weight names a class twice; give each one weight")
    return {name: checks.parse_number(weight) for name, _, weight in pairs}


def _print_threshold(model: "TableModel", *, was_asked_for: bool) -> None:
    from scipy.special import expit

    outcomes, cut = model.target.outcomes, model.linear.cut
    if cut.any():
        rule = "the predicted class is not always the likeliest one"
        if len(outcomes) == 2:
            rule = f"{outcomes[1]} is predicted above a probability of {expit(cut[0]):.3g}, not 0.5"
        print(f"\nThreshold: {rule}.")
        if not was_asked_for:
            print("A class is rare and most of it would be missed otherwise. This favours")
            print("balanced accuracy over accuracy; --threshold accuracy undoes it.")


def _print_errors(y: "np.ndarray", predicted: "np.ndarray") -> None:
    """Prints a regression's scores on the `--test` rows, beside those of their mean."""
    from sklearn import metrics

    print(f"\nOn {len(y):,} test rows (exact figures, not covered by the guarantee):")
    print(f"  {'':14}{'mean absolute error':>21}{'root mean squared error':>25}{'R2':>9}")
    for name, guess in (("this model", predicted), ("their mean", 0 * y + y.mean())):
        absolute = metrics.mean_absolute_error(y, guess)
        root = metrics.root_mean_squared_error(y, guess)
        r2 = f"{metrics.r2_score(y, guess):.4f}" if y.std() else "n/a"
        print(f"  {name:14}{absolute:>21.6g}{root:>25.6g}{r2:>9}")


COMMAND = Command(_USAGE, _FLAGS, _run, positional=1)

"""`dpshift fit`: a private classifier from a raw table."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import fitting, table_flags
from dpshift.cli.arguments import Arguments, Command, Flag
from dpshift.storage import files

if TYPE_CHECKING:
    from dpshift.release.table_model import TableModel

_USAGE = "fit TRAIN.csv --label COLUMN --classes A,B --epsilon E --out MODEL [flags]"
_FLAGS = fitting.flags(
    Flag("threshold", "auto (the default), accuracy, balanced, or a probability", default="auto"),
    Flag("class_weight", "balanced, or weights as in yes=5,no=1", "list"),
    Flag(
        "selection",
        "what picks the margin: auto, accuracy, balanced_accuracy, brier",
        default="auto",
    ),
    Flag("method", "default, or paper for the published algorithm", default="default"),
    Flag("seed", "for repeatable trials; the model then has no guarantee", "integer"),
)


def _run(args: Arguments) -> None:
    request = fitting.checked_request(args, _USAGE)
    if args.seed is not None:
        checks.integer("--seed", args.seed, at_least=0)

    from dpshift.release.table_model import is_model

    fitting.check_paths(request, example="model.json")
    with files.locked(request.out):
        fitting.check_unused(request, is_model)
        _fit(request)


def _fit(request: fitting.Request) -> None:
    from dpshift.margin.fit import cautions
    from dpshift.release import table_model
    from dpshift.release.tables import labelled
    from dpshift.release.tables.labelled import HeldOutTable

    args, train, test, out = request
    roles, dialect = fitting.roles(args), table_flags.dialect(args)
    options = _classifier_options(args, roles.target.outcomes)
    data = labelled.TrainingTable.read(train, roles, dialect)
    held_out = None if test is None else HeldOutTable.read(test, data, dialect, args.accept)
    if args.seed is not None:
        warnings.warn("--seed voids the guarantee; fit without it to release", stacklevel=1)
    for caution in cautions(args.epsilon, args.delta, data.units):
        warnings.warn(caution, stacklevel=1)

    model = table_model.fit_table(
        data, epsilon=args.epsilon, delta=args.delta, seed=args.seed, options=options
    )
    model.save(out)
    _print_summary(
        model,
        str(data.units),
        cut_was_asked_for=args.threshold != "auto" or bool(args.class_weight),
    )
    if held_out:
        features = model.table_spec.encoder.transform(held_out.columns)
        fitting.print_test(held_out.labels, *model.classify(features))
    print(f"\nModel: {out.resolve()}")


def _classifier_options(args: Arguments, outcomes: Sequence[str]) -> dict[str, Any]:
    from dpshift.margin.fit import METHODS
    from dpshift.margin.goal import SELECTIONS

    threshold = checks.parse_number(args.threshold)
    if isinstance(threshold, str):
        checks.one_of("--threshold", threshold, ("auto", "accuracy", "balanced"))
    elif len(outcomes) > 2:
        raise DpshiftError("a probability as --threshold needs two classes, or --positive")
    else:
        checks.number("--threshold", threshold, above=0, below=1)
    return {
        "method": checks.one_of("--method", args.method, METHODS),
        "selection": checks.one_of("--selection", args.selection, SELECTIONS),
        "threshold": None if threshold == "accuracy" else threshold,
        "class_weight": _class_weight(args.class_weight, outcomes),
    }


def _class_weight(items: Sequence[str], outcomes: Sequence[str]) -> Any:
    import numpy as np

    from dpshift.data.readers.cells import identity

    if not items or items == ("balanced",):
        return "balanced" if items else None
    weights = dict.fromkeys(map(identity, outcomes), 1.0)
    if len({identity(item.rpartition("=")[0]) for item in items}) < len(items):
        raise DpshiftError("--class_weight names a class twice; give each one weight")
    for item in items:
        name, _, weight = item.rpartition("=")
        if identity(name) not in weights:
            raise DpshiftError(
                f"--class_weight takes `balanced`, or CLASS=WEIGHT for classes among "
                f"{', '.join(outcomes)}; not {item!r}"
            )
        weights[identity(name)] = checks.number(
            f"the weight of {name}", checks.parse_number(weight), above=0
        )
    return np.array(list(weights.values()))


def _print_summary(model: "TableModel", units: str, *, cut_was_asked_for: bool) -> None:
    from scipy.special import expit

    outcomes, cut = model.target.outcomes, model.linear.cut
    print(f"Fitted {model.target.column} ({fitting.task(outcomes)}) on {units}.")
    print(f"\n{model.statement}")
    print("Each further fit on the same people spends a budget of its own.")
    fitting.print_if_vague(model.table_spec.profile)
    if cut.any():
        rule = "the predicted class is not always the likeliest one"
        if len(outcomes) == 2:
            rule = f"{outcomes[1]} is predicted above a probability of {expit(cut[0]):.3g}, not 0.5"
        print(f"\nThreshold: {rule}.")
        if not cut_was_asked_for:
            print("A class is rare and most of it would be missed otherwise. This favours")
            print("balanced accuracy over accuracy; --threshold accuracy undoes it.")


COMMAND = Command(_USAGE, _FLAGS, _run, positional=1)

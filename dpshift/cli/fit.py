"""`dpshift fit`: a private classifier from a raw table."""

import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import arguments, table_flags

if TYPE_CHECKING:
    from dpshift.tabular.evaluation import HeldOut
    from dpshift.tabular.fit import Roles
    from dpshift.tabular.model import TableModel

_USAGE = "fit TRAIN.csv --label COLUMN --classes A,B --epsilon E --out MODEL [flags]"
_TEXT, _LIST, _NUMBER = flags.DEFINE_string, flags.DEFINE_multi_string, flags.DEFINE_float
_FLAGS: tuple[tuple[str, Any, Any, str], ...] = (
    ("label", _TEXT, None, "the column to predict"),
    ("classes", _LIST, None, "every label that can occur; of two, the second is positive"),
    ("epsilon", _NUMBER, None, "the privacy budget: smaller is more private, and 1 is usual"),
    ("out", _TEXT, None, "the model file to write"),
    ("delta", _NUMBER, 1e-5, "well below 1 / rows, or 1 / persons (default 1e-5)"),
    ("unit", _TEXT, None, "the column of person ids, to protect all of a person's rows together"),
    ("positive", _TEXT, None, "the class to detect, against all the others"),
    ("test", _TEXT, None, "a held-out file to report accuracy, balanced accuracy and AUC on"),
    ("drop", _LIST, None, "columns to leave out, such as ids"),
    ("text", _LIST, None, "columns to read only as words"),
    ("categorical", _LIST, None, "columns whose every cell is one category, numbers too"),
    ("bounds", _LIST, None, "publicly known ranges, as in age=0:100,year=1990:2030"),
    ("threshold", _TEXT, "auto", "auto (the default), accuracy, balanced, or a probability"),
    ("class_weight", _LIST, None, "balanced, or weights as in yes=5,no=1"),
    ("selection", _TEXT, "auto", "what picks the margin: auto, accuracy, balanced_accuracy, brier"),
    ("method", _TEXT, "default", "default, or paper for the published algorithm"),
    ("seed", flags.DEFINE_integer, None, "for repeatable trials; a known seed voids the guarantee"),
)


def run(command: str, argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    for name, define, default, about in _FLAGS:
        define(name, default, about, flag_values=values)
    table_flags.define(values)
    if arguments.wants_help(argv):
        print(arguments.help_text(_USAGE, values))
        return
    paths = arguments.parse(command, values, argv, positional=1)
    if not paths:
        raise DpshiftError(f"name the training file: dpshift {_USAGE}")
    arguments.require(values, "label", "classes", "epsilon", "out")
    checks.number("--epsilon", values.epsilon, above=0, at_most=1e4)
    checks.number("--delta", values.delta, above=0, below=1)
    if values.seed is not None:
        checks.integer("--seed", values.seed, at_least=0)
    train, out = Path(paths[0]).expanduser(), Path(values.out).expanduser()
    test = None if values.test is None else Path(values.test).expanduser()
    _check_paths(train, test, out)

    from dpshift.margin.fit import cautions
    from dpshift.tabular import evaluation, fit, model_file

    roles, dialect = _roles(values), table_flags.dialect(values)
    options = _classifier_options(values, roles.target.outcomes)
    data = fit.TrainingSet.read(train, roles, dialect)
    held_out = None if test is None else evaluation.HeldOut.read(test, data, dialect)
    if values.seed is not None:
        warnings.warn(f"{model_file.SEED_CAVEAT}; fit without --seed to release", stacklevel=1)
    for caution in cautions(values.epsilon, values.delta, data.units):
        warnings.warn(caution, stacklevel=1)

    model = fit.fit_table(
        data, epsilon=values.epsilon, delta=values.delta, seed=values.seed, options=options
    )
    model_file.save(out, model)
    _print_summary(
        model,
        str(data.units),
        cut_was_asked_for=values.threshold != "auto" or bool(values.class_weight),
    )
    if held_out:
        _print_test(model, held_out)
    print(f"\nModel: {out.resolve()}")


def _check_paths(train: Path, test: Path | None, out: Path) -> None:
    from dpshift.tabular.model_file import is_model

    def same(first: Path, second: Path | None) -> bool:
        return second is not None and first.exists() and second.exists() and first.samefile(second)

    if same(out, train) or same(out, test):
        raise DpshiftError(f"--out {out} would overwrite an input; choose another name")
    if same(train, test):
        raise DpshiftError("--test names the training file; give it rows that were held out")
    if out.exists() and not out.is_file():
        raise DpshiftError(f"--out {out} is a folder or a device; name a file, such as model.json")
    if out.exists() and out.stat().st_size and not is_model(out):
        raise DpshiftError(
            f"--out {out} exists and is not a model; remove it or choose another name"
        )
    try:
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise DpshiftError(
            f"cannot write --out {out} ({error.strerror}); create its folder or choose another"
        ) from error


def _roles(values: flags.FlagValues) -> "Roles":
    from dpshift.tabular.fit import Roles
    from dpshift.tabular.labels import Target

    return Roles(
        Target(values.label, arguments.listed(values, "classes"), values.positive),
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


def _classifier_options(values: flags.FlagValues, outcomes: Sequence[str]) -> dict[str, Any]:
    from dpshift.margin.fit import METHODS
    from dpshift.margin.goal import SELECTIONS

    threshold = checks.parse_number(values.threshold)
    if isinstance(threshold, str):
        checks.one_of("--threshold", threshold, ("auto", "accuracy", "balanced"))
    elif len(outcomes) > 2:
        raise DpshiftError("a probability as --threshold needs two classes, or --positive")
    else:
        checks.number("--threshold", threshold, above=0, below=1)
    return {
        "method": checks.one_of("--method", values.method, METHODS),
        "selection": checks.one_of("--selection", values.selection, SELECTIONS),
        "threshold": None if threshold == "accuracy" else threshold,
        "class_weight": _class_weight(arguments.listed(values, "class_weight"), outcomes),
    }


def _class_weight(items: Sequence[str], outcomes: Sequence[str]) -> Any:
    import numpy as np

    from dpshift.data.cells import identity

    if not items or items == ("balanced",):
        return "balanced" if items else None
    weights = dict.fromkeys(map(identity, outcomes), 1.0)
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
    task = f"{outcomes[1]} against {outcomes[0]}" if len(outcomes) == 2 else ", ".join(outcomes)
    print(f"Fitted {model.target.column} ({task}) on {units}.")
    print(f"\nGuarantee{' (void if the seed is known)' if model.seeded else ''}: {model.ledger}")
    print("Each further fit on the same people spends a budget of its own.")
    if cut.any():
        rule = "the predicted class is not always the likeliest one"
        if len(outcomes) == 2:
            rule = f"{outcomes[1]} is predicted above a probability of {expit(cut[0]):.3g}, not 0.5"
        print(f"\nThreshold: {rule}.")
        if not cut_was_asked_for:
            print("A class is rare and most of it would be missed otherwise. This favours")
            print("balanced accuracy over accuracy; --threshold accuracy undoes it.")


def _print_test(model: "TableModel", held_out: "HeldOut") -> None:
    rows = {
        "this model": held_out.of_model(model),
        "majority class": held_out.of_majority(len(model.target.outcomes)),
    }
    print(f"\nOn {len(held_out.labels):,} test rows (exact figures, not covered by the guarantee):")
    print(f"  {'':14}{'accuracy':>10}{'balanced accuracy':>19}{'AUC':>8}")
    for name, figures in rows.items():
        accuracy, balanced, auc = ("n/a" if x is None else f"{x:.4f}" for x in figures)
        print(f"  {name:14}{accuracy:>10}{balanced:>19}{auc:>8}")
    if rows["this model"].auc is None:
        print("  n/a: the test file has no row of some class.")

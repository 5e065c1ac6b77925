"""`dpshift train`: a DP-SGD model to release, from a table, arrays or images."""

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dpshift import checks, limits
from dpshift.checks import DpshiftError
from dpshift.cli import compile_cache, fit, fitting, progress, table_flags
from dpshift.cli.arguments import Arguments, Command, Flag
from dpshift.cli.fitting import Request
from dpshift.storage import files

if TYPE_CHECKING:
    from dpshift.data.readers.images import Layout
    from dpshift.release.network_model import ReleasedModel
    from dpshift.release.sources import Source
    from dpshift.release.tables.labelled import LabelSpec

_USAGE = """train DATA --classes A,B --epsilon E --out MODEL [flags]

DATA is a table with --label; an .npz file with x, y and perhaps unit; or a folder of
CLASS/IMAGE, or with --unit of CLASS/PERSON/IMAGE. Several learning rates, clip norms or batch sizes
start a search, which --epsilon covers. After an interruption, the same command goes on.
A table goes to `dpshift fit`, unless --model or another flag of DP-SGD is given."""
_FLAGS = fitting.flags(
    Flag("model", "logistic, grey_cnn, cifar_cnn, resnet18, wrn16_4 (default: by the inputs)"),
    Flag(
        "features",
        "fit a linear model to frozen features: of images, scatternet or facebook/dinov2-small; of "
        "the --text columns, sentence-transformers/all-MiniLM-L6-v2; or such a model's folder",
    ),
    Flag(
        "feature_size",
        "the side of its images, or its most tokens (default 224; 32 for scatternet)",
        "integer",
    ),
    Flag("epochs", "how often a unit is drawn, on average (default 40)", "number"),
    Flag("learning_rate", "one or more (default: from a private probe)", "list"),
    Flag(
        "clip_norm",
        "one or more (default: from that probe, or for a table by its number of columns)",
        "list",
    ),
    Flag("batch_size", "one or more (default: that of 400 steps, from 256 to 8,192)", "list"),
    Flag(
        "score",
        "what a search maximises: auc (default for two classes), accuracy, or "
        "worst_group_accuracy (default with balancing)",
        default="auto",
    ),
    Flag("groups", "a column, or an array of an .npz file, whose groups to balance"),
    Flag("group_names", "every value that can occur there", "list"),
    Flag("balance_by", "groups (default with --groups), classes, or both: classes within groups"),
    Flag(
        "balance", "from 0 (rows start with equal weight) to 1 (groups do); default 0.75", "number"
    ),
    Flag("threshold", "the probability from which the positive class is predicted", "number"),
    Flag("buckets", "hashed features of a table (default 2,048)", "integer"),
    Flag("image_size", "what images are scaled and cut to: 64, or 64x48 (default 32)"),
    Flag("colour", "rgb (the default) or grey: what images are converted to"),
)
_TUNABLE = ("learning_rate", "clip_norm", "batch_size")
_TABLE_FLAGS = ("drop", "text", "categorical", "bounds", "buckets", "accept")
_IMAGE_FLAGS = ("image_size", "colour")


def _run(args: Arguments) -> None:
    request = fitting.checked_request(args, _USAGE, needs_label=False)
    train, out = request.train, request.out
    settings = _settings(args)
    if not train.exists():
        raise DpshiftError(f"there is no file or folder {train}; check its name")
    if _is_for_fit(request):
        print(
            "dpshift: running `fit`, the better route for a table; --model logistic picks DP-SGD",
            file=sys.stderr,
        )
        fit.run_in_place_of_train(args)
        return
    fitting.check_paths(request, example="model.npz")
    if train.resolve() in out.resolve().parents:
        raise DpshiftError(f"--out {out} is within the training images; choose another folder")

    from dpshift.release import journal
    from dpshift.release.network_model import is_model

    compile_cache.enable()
    checkpoint = checkpoint_of(out)
    with files.locked(out):
        left = f" (and remove {checkpoint}, which is private)" if checkpoint.exists() else ""
        fitting.check_unused(request, is_model, left)
        target = _target(args)
        source = _source(request, target)
        released = _trained(args, source, settings, checkpoint)
        released.save(out)
        journal.remove(checkpoint)

    name, task = released.architecture["name"], fitting.task(target.outcomes)
    print(f"Trained {name} ({task}) on {source.rows.units}.\n")
    for line in released.statement.splitlines():
        print(line if "epsilon = " in line else textwrap.fill(line, 100, subsequent_indent="  "))
    if released.input_spec.table:
        fitting.print_if_vague(released.input_spec.table.profile)
    if source.test:
        fitting.print_test(source.test[1], *released.classify(source.test[0]))
    print(f"\nModel: {out.resolve()}")


def _is_for_fit(request: Request) -> bool:
    """Whether the data is a table, with no flag and no unfinished run that asks for DP-SGD."""
    from dpshift.data.readers import arrays

    args, train, _, out = request
    shared = {"threshold", *(flag.name for flag in fitting.flags())}
    is_table = not (train.is_dir() or arrays.is_npz(train))
    return is_table and args.given <= shared and not checkpoint_of(out).exists()


def checkpoint_of(out: Path) -> Path:
    """The folder of an unfinished run that is to write `out`."""
    return out.with_name(f"{out.name}.checkpoint")


def hyperparameters(args: Arguments) -> dict[str, Any]:
    """The epochs, and the values to try of the other settings, where they were typed."""
    settings: dict[str, Any] = {
        name: [checks.number(f"--{name}", checks.parse_number(item), above=0) for item in items]
        for name in _TUNABLE
        if (items := args[name])
    }
    if args.epochs is not None:
        settings["epochs"] = checks.number("--epochs", args.epochs, above=0)
    return settings


def _settings(args: Arguments) -> dict[str, Any]:
    """The arguments of `release_model` that were typed."""
    settings = hyperparameters(args)
    if "score" in args.given and not is_search(settings):
        raise DpshiftError(
            "--score chooses among the trials of a search; give several values of "
            "--learning_rate, --clip_norm or --batch_size, or leave it out"
        )
    if args.features is None and args.feature_size is not None:
        raise DpshiftError("--feature_size needs --features; name their model, or leave it out")
    if args.features is not None and args.model not in (None, "logistic"):
        raise DpshiftError("--features are for the model logistic; leave --model out")
    return settings | _balancing(args)


def _balancing(args: Arguments) -> dict[str, Any]:
    """Those that ask for Balanced DP-SGD, checked here so that errors name the flags."""
    if (args.groups is None) != (not args.group_names):
        raise DpshiftError(
            "--groups and --group_names go together; name the column and list every value that can "
            "occur in it, as in --groups region --group_names north,south"
        )
    if args.balance_by is None and args.groups is None:
        if args.balance is not None:
            raise DpshiftError("--balance needs --groups, or --balance_by classes; add one")
        return {}
    by = checks.one_of("--balance_by", args.balance_by or "groups", ("groups", "classes", "both"))
    if (by == "classes") != (args.groups is None):
        fix = "add --groups and --group_names" if args.groups is None else "leave --groups out"
        raise DpshiftError(f"--balance_by is {by}, so {fix}")
    if args.balance is not None:
        checks.number("--balance", args.balance, at_least=0, at_most=1)
    return {"balance_by": by, "balance": args.balance, "group_names": args.group_names or None}


def is_search(settings: dict[str, Any]) -> bool:
    """Whether `hyperparameters` has several values of a setting."""
    return any(len(settings.get(name, ())) > 1 for name in _TUNABLE)


def _target(args: Arguments) -> "LabelSpec":
    from dpshift.release.tables.labelled import LabelSpec

    target = LabelSpec("the label", args.classes, args.positive)
    if args.threshold is not None:
        checks.number("--threshold", args.threshold, above=0, below=1)
        if len(target.outcomes) > 2:
            raise DpshiftError("--threshold needs two classes, or --positive")
    return target


def _source(request: Request, target: "LabelSpec") -> "Source":
    """Reads the training data, and refuses the flags that do not apply to its kind."""
    from dpshift.data.readers import arrays
    from dpshift.release import features, sources
    from dpshift.release.tables.labelled import GroupSpec

    args, train, test, _ = request

    def refuse(kind: str, *names: str) -> None:
        for name in names:
            if name in args.given:
                raise DpshiftError(f"--{name} does not apply to {kind}; leave it out")

    if args.unit is not None and not args.unit.strip():
        raise DpshiftError("--unit is blank; name the person ids, or leave it out")
    of_tables = (*_TABLE_FLAGS, *table_flags.given(args))
    groups = None if args.groups is None else GroupSpec(args.groups, args.group_names)
    is_table, extractor = not (train.is_dir() or arrays.is_npz(train)), None
    if args.features is not None:
        refuse("--features, which have --feature_size", "image_size")
        extractor = features.extractor_of(args.features, args.feature_size)
        if extractor.reads_texts != is_table:
            kind = "a table with --text" if extractor.reads_texts else "images, not a table"
            raise DpshiftError(f"--features {args.features} needs {kind}; change one of the two")
        if is_table and not args.text:
            raise DpshiftError("--features needs --text; name the columns to encode")
    if is_table:
        refuse("a table", *_IMAGE_FLAGS)
        args.require("label")
        buckets = sources.BUCKETS if args.buckets is None else args.buckets
        checks.integer("--buckets", buckets, at_least=1, at_most=2**18)
        roles, dialect = fitting.roles(args), table_flags.dialect(args)
        return sources.of_table(
            train, test, roles, dialect, buckets, args.accept, groups, extractor
        )
    if train.is_dir():
        refuse("a folder of images", "label", "groups", *of_tables)
        if test and not test.is_dir():
            raise DpshiftError(f"--test {test} is no folder; lay the test images out like {train}")
        layout = _layout(args, extractor.size if extractor else 32)
        source = sources.of_images(train, test, target, args.unit, layout)
    else:
        refuse("an .npz file", *of_tables, *_IMAGE_FLAGS)
        label = args.label or arrays.LABELS
        source = sources.of_arrays(train, test, target, label, args.unit, groups)
    return source.with_features(extractor) if extractor else source


def _layout(args: Arguments, side: int) -> "Layout":
    from dpshift.data.readers.images import Layout

    width, _, height = (args.image_size or str(side)).partition("x")
    sides = [
        checks.integer("--image_size", checks.parse_number(side), at_least=1)
        for side in (width, height or width)
    ]
    limits.IMAGE_SIDE.check("--image_size", max(sides), "is")
    colour = checks.one_of("--colour", args.colour or "rgb", ("rgb", "grey"))
    return Layout(sides[0], sides[1], colour == "grey")


def _trained(
    args: Arguments, source: "Source", settings: dict[str, Any], checkpoint: Path
) -> "ReleasedModel":
    from dpshift.models import MODELS
    from dpshift.release import journal, sources, tuning

    build = MODELS[checks.one_of("--model", args.model or source.default_model, MODELS)]
    # The progress of a search tells how many trials it took, so it must not reach a log.
    is_silent = not sys.stderr.isatty() and is_search(settings)
    if journal.is_at(checkpoint):
        print(f"Found an unfinished run in {checkpoint}.", file=sys.stderr)
    with progress.showing("training") as show:
        return sources.release_source(
            source,
            build(len(source.classes)),
            epsilon=args.epsilon,
            delta=args.delta,
            threshold=args.threshold,
            score=checks.one_of("--score", args.score, tuning.SCORES),
            checkpoint=checkpoint,
            on_progress=None if is_silent else lambda share: show("DP-SGD", share),
            **settings,
        )


COMMAND = Command(_USAGE, _FLAGS, _run, positional=1)

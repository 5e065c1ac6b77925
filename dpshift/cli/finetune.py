"""`dpshift finetune`: a pretrained transformer, tuned on a table of texts or a folder of images."""

import dataclasses
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import compile_cache, fitting, progress, table_flags
from dpshift.cli.arguments import Arguments, Command, Flag
from dpshift.cli.fitting import Request
from dpshift.cli.train import checkpoint_of, hyperparameters, is_search
from dpshift.storage import files

if TYPE_CHECKING:
    from dpshift.models.pretrained import Pretrained
    from dpshift.privacy.units import Units
    from dpshift.release.finetuned_model import FinetunedModel
    from dpshift.release.tables.labelled import LabelSpec
    from dpshift.release.texts import TextSpec

_USAGE = """finetune DATA --model NAME --epsilon E --out MODEL [flags]

DATA is a table of texts with --text, --label and --classes; or a folder of CLASS/IMAGE, or with
--unit of CLASS/PERSON/IMAGE, with --classes. Without a label, a causal language model learns the
texts themselves. Several learning rates, clip norms or batch sizes start a search, which --epsilon
covers. After an interruption, the same command goes on. It needs the extra `pretrained`."""
_MODELS = "intfloat/e5-small-v2, distilbert/distilgpt2 or facebook/dinov2-small"
_SHARED = ("label", "classes", "epsilon", "out", "overwrite", "delta", "unit", "positive", "test")
_OF_TABLES = tuple(flag for flag in table_flags.FLAGS if flag.name not in ("decimal", "dates"))
_FLAGS = (
    Flag("model", f"a folder, or a name on Hugging Face: {_MODELS}"),
    Flag("text", "the column of texts; several are joined", "list"),
    *(flag for flag in fitting.flags() if flag.name in _SHARED),
    Flag("method", "lora (the default), head (by far the fastest) or whole", default="lora"),
    Flag("rank", "of LoRA (default 8)", "integer"),
    Flag("length", "the tokens read of each text (default 128); time grows with it", "integer"),
    Flag("image_size", "the side that images are scaled to (default: the model's)", "integer"),
    Flag("epochs", "how often a unit is drawn, on average (default 5; 20 for a head)", "number"),
    Flag("learning_rate", "Adam's; one or more (default: 0.1 over the root of the steps)", "list"),
    Flag("clip_norm", "one or more (default 1)", "list"),
    Flag("batch_size", "one or more (default: a 25th of the units, from 256 to 4,096)", "list"),
    Flag("export", "a new folder for the weights as safetensors, which transformers opens"),
    *_OF_TABLES,
)
_DIALECT = tuple(flag.name for flag in _OF_TABLES)


class _Examples(NamedTuple):
    """What the files hold. Labels are class numbers, or None for a language model."""

    x: Any
    labels: Any
    units: "Units"
    test: tuple[Any, Any] | None
    texts: "TextSpec | None" = None


def _run(args: Arguments) -> None:
    request, settings = _request(args), hyperparameters(args)

    from dpshift.models import pretrained
    from dpshift.models.pretrained import tuning
    from dpshift.release import finetuned_model, journal

    tuning.checked_rank(checks.one_of("--method", args.method, tuning.METHODS), args.rank)
    compile_cache.enable()
    out, target = request.out, _target(request)
    checkpoint = checkpoint_of(out)
    with files.locked(out):
        left = f" (and remove {checkpoint}, which is private)" if checkpoint.exists() else ""
        fitting.check_unused(request, finetuned_model.is_model, left)
        export = args.export and finetuned_model.check_export(args.export)
        if export and {out.resolve(), checkpoint.resolve()} & {export, export / out.name}:
            raise DpshiftError("--export needs a folder of its own; keep --out outside it")
        base = pretrained.load(args.model, image_size=args.image_size)
        examples = _examples(request, base, target)
        tuned = _tuned(args, base, examples, target, settings | {"checkpoint": checkpoint})
        tuned.save(out)
        journal.remove(checkpoint)

    task = fitting.task(target.outcomes) if target else "a language model"
    print(f"Fine-tuned {tuned.network.files.name} ({task}) on {examples.units}.")
    size = tuned.input_spec.shape[0]
    if examples.texts:
        print(f"It reads the first {size} tokens of a text, which --length sets.\n")
    else:
        print(f"It reads an image's central square at {size} pixels, which --image_size sets.\n")
    for line in tuned.statement.splitlines():
        print(line if "epsilon = " in line else textwrap.fill(line, 100, subsequent_indent="  "))
    if examples.test and target:
        fitting.print_test(examples.test[1], *tuned.classify(examples.test[0]))
    elif examples.test:
        _print_losses(examples.test[0], base, tuned)
    print(f"\nModel: {out.resolve()}")
    if export:
        tuned.export(export)
        print(f"Safetensors: {export}")


def _request(args: Arguments) -> Request:
    """Checks the flags against the kind of data, before anything is downloaded."""
    if not args.positional:
        raise DpshiftError(f"name the training data: dpshift {_USAGE.splitlines()[0]}")
    args.refuse_blanks()
    if args.model is None:
        raise DpshiftError(f"missing --model; name one such as {_MODELS}")
    args.require("epsilon", "out")
    checks.number("--epsilon", args.epsilon, above=0, at_most=1e4)
    checks.number("--delta", args.delta, above=0, below=1)
    train, out = Path(args.positional[0]).expanduser(), Path(args.out).expanduser()
    request = Request(args, train, args.test and Path(args.test).expanduser(), out)
    for path in (train, request.test):
        if path and not path.exists():
            raise DpshiftError(f"there is no file or folder {path}; check its name")
    if request.test and request.test.is_dir() != train.is_dir():
        raise DpshiftError(f"--test is another kind of data than {train}; lay it out alike")
    fitting.check_paths(request, example="model.npz")
    kind, unfit = "a table", ["image_size"]
    if train.is_dir():
        kind, unfit = "a folder of images", ["text", "label", "length", *_DIALECT]
    if wrong := [name for name in unfit if name in args.given]:
        raise DpshiftError(f"--{wrong[0]} does not apply to {kind}; leave it out")
    has_labels = not args.given.isdisjoint(("label", "classes", "positive"))
    args.require(*["classes"] if train.is_dir() else ["text", *["label", "classes"] * has_labels])
    for written in filter(None, (args.out, args.export)):
        if train.resolve() in Path(written).expanduser().resolve().parents:
            raise DpshiftError(f"{written} is within the training images; choose another folder")
    return request


def _target(request: Request) -> "LabelSpec | None":
    from dpshift.release.tables.labelled import LabelSpec

    args = request.args
    return (
        LabelSpec(args.label or "the label", args.classes, args.positive) if args.classes else None
    )


def _examples(request: Request, base: "Pretrained", target: "LabelSpec | None") -> _Examples:
    from dpshift.data.readers.delimited import Dialect
    from dpshift.data.readers.images import Layout
    from dpshift.release import sources, texts

    args, train, test, _ = request
    if train.is_dir() != bool(side := base.image_size):
        wanted = "a folder of images" if side else "a table of texts"
        raise DpshiftError(f"{args.model} is a {base.kind}; give it {wanted}, or change --model")
    if side:
        assert target
        source = sources.of_images(train, test, target, args.unit, Layout(side, side, False))
        return _Examples(source.rows.x, source.rows.y, source.rows.units, source.test)
    dialect = Dialect(**{name: args[name] for name in _DIALECT if args[name]})
    table = texts.of_table(train, test, args.text, target, args.unit, dialect)
    return _Examples(table.texts, table.labels, table.units, table.test, table.spec)


def _tuned(
    args: Arguments,
    base: "Pretrained",
    examples: _Examples,
    target: "LabelSpec | None",
    settings: dict[str, Any],
) -> "FinetunedModel":
    from dpshift.release import finetuning, journal

    if journal.is_at(settings["checkpoint"]):
        print(f"Found an unfinished run in {settings['checkpoint']}.", file=sys.stderr)
    # The progress of a search tells how many trials it took, so it must not reach a log.
    is_silent = not sys.stderr.isatty() and is_search(hyperparameters(args))
    with progress.showing("fine-tuning") as show:
        tuned = finetuning.finetune(
            base,
            examples.x,
            target and [target.outcomes[number] for number in examples.labels],
            epsilon=args.epsilon,
            delta=args.delta,
            classes=target.outcomes if target else None,
            method=args.method,
            rank=args.rank,
            length=args.length,
            units=examples.units.index,
            unit=args.unit,
            on_progress=None if is_silent else lambda share: show(args.method, share),
            **settings,
        )
    if not examples.texts:
        return tuned
    spec = dataclasses.replace(examples.texts, shape=tuned.input_spec.shape)
    return dataclasses.replace(tuned, input_spec=spec)


def _print_losses(texts: list[str], base: "Pretrained", tuned: "FinetunedModel") -> None:
    import numpy as np

    print(f"\nOn {len(texts):,} test texts (exact figures, not covered by the guarantee):")
    print(f"  {'':14}{'loss a token':>14}{'perplexity':>12}")
    for name, network in (("this model", tuned.network), ("before tuning", base)):
        loss = dataclasses.replace(tuned, network=network).losses(texts).mean()
        print(f"  {name:14}{loss:>14.4f}{np.exp(loss):>12.1f}")


COMMAND = Command(_USAGE, _FLAGS, _run, positional=1)

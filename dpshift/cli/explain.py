"""`dpshift explain`: what a model from `dpshift fit` has learnt."""

from pathlib import Path

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli import table_flags
from dpshift.cli.arguments import Arguments, Command, Flag

_USAGE = """explain MODEL [NEW.csv] [flags]

Prints each column's importance and effects. It reads only the model, so it spends no budget. With
a table it also gives the reasons for one row's prediction."""
_FLAGS = (
    Flag("out", "an HTML page to write, with every curve and category"),
    Flag("row", "the row of the table to give reasons for, from 1 (default 1)", "integer", 1),
    Flag("accept", "columns that may have another form than in training", "list"),
    *table_flags.FLAGS,
)


def _run(args: Arguments) -> None:
    if not args.positional:
        raise DpshiftError("name the model: dpshift explain MODEL")
    args.refuse_blanks()
    model, *table = args.positional
    if not table and (unused := sorted(args.given - {"out"})):
        raise DpshiftError(f"--{unused[0]} needs a table of rows; name it after the model")
    row = checks.integer("--row", args.row, at_least=1)

    from dpshift.report.explanation import explain

    explanation = explain(model)
    given = {"accept": args.accept, **table_flags.given(args)}
    reasons = explanation.reasons(table[0], row - 1, **given) if table else None
    if args.out:
        explanation.save(args.out, reasons)
    print(explanation)
    if reasons:
        print(f"\nRow {row}, which the guarantee does not cover. {reasons}")
    if args.out:
        print(f"\nPage: {Path(args.out).expanduser().resolve()}")


COMMAND = Command(_USAGE, _FLAGS, _run, positional=2)

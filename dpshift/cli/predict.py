"""`dpshift predict`: a saved model's classes and probabilities, as CSV."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dpshift.checks import DpshiftError
from dpshift.cli import table_flags
from dpshift.cli.arguments import Arguments, Command, Flag
from dpshift.storage.files import as_text_cell

if TYPE_CHECKING:
    import numpy as np

# Each column's name and cells.
_Columns = Sequence[tuple[str, Iterable[str]]]
_USAGE = """predict MODEL NEW.csv [flags]

Writes CSV to standard output: for each row, `prediction` and the probability of each class.
A regression gives only `prediction`. A table may also be an Excel or Parquet file.
A model that `dpshift train` made from arrays or images takes an .npz file, an image or a folder.
A language model from `dpshift finetune` gives each text's `loss` a token."""
_FLAGS = (
    Flag("keep", "columns to copy to the output, such as an id", "list"),
    Flag("accept", "columns that may have another form than in training", "list"),
    *table_flags.FLAGS,
)


def _run(args: Arguments) -> None:
    paths = [Path(path).expanduser() for path in args.positional]
    if len(paths) < 2:
        raise DpshiftError("name the model and the table: dpshift predict MODEL NEW.csv")

    from dpshift.release.loading import load_model

    model = load_model(paths[0])
    of_tables = [*table_flags.given(args), *["accept"] * bool(args.accept)]
    if of_tables and not model.input_spec.table:
        raise DpshiftError(f"--{of_tables[0]} applies only to a model of a table; leave it out")
    dialect = table_flags.dialect(args)
    rows = model.input_spec.read(paths[1], dialect=dialect, keep=args.keep, accept=args.accept)
    if model.classes is None and hasattr(model, "losses"):  # a language model
        _write_columns([*_as_text(rows.kept), ("loss", map("{:.6f}".format, model.losses(rows.x)))])
        return
    if model.classes is None and hasattr(model, "numbers"):  # a regression
        numbers = map("{:.12g}".format, model.numbers(rows.x).tolist())
        _write_columns([*_as_text(rows.kept), ("prediction", numbers)])
        return
    predicted, probabilities = model.classify(rows.x)
    files = [("file", map(str, rows.files))] if rows.files else []
    _write(list(map(str, model.classes or ())), predicted, probabilities, rows.kept, files)


def _write(
    outcomes: Sequence[str],
    predicted: "np.ndarray",
    probabilities: "np.ndarray",
    before: _Columns,
    after: _Columns = (),
) -> None:
    """Writes the predictions as CSV, between the columns `before` and `after`."""
    cells = list(map(_cell, outcomes))
    chances = zip(outcomes, probabilities.T.tolist(), strict=True)
    columns = [
        *_as_text(before),
        ("prediction", (cells[outcome] for outcome in predicted.tolist())),
        *((f"probability_{name}", map("{:.6f}".format, column)) for name, column in chances),
        *_as_text(after),
    ]
    _write_columns(columns)


def _as_text(columns: _Columns) -> list[tuple[str, Iterable[str]]]:
    return [(_cell(name), map(_cell, cells)) for name, cells in columns]


def _write_columns(columns: _Columns) -> None:
    # This is data: a class name must not lose letters to the console's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(name for name, _ in columns)
    writer.writerows(zip(*(column for _, column in columns), strict=True))
    sys.stdout.flush()


def _cell(name: str) -> str:
    """Text that a spreadsheet will not run. A signed number, or a sign alone, is safe as it is."""
    return name if re.fullmatch(r"[+-][\d.]*", name) else as_text_cell(name)


COMMAND = Command(_USAGE, _FLAGS, _run, positional=2)

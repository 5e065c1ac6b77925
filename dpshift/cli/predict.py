"""`dpshift predict`: a saved model's classes and probabilities, as CSV."""

import csv
import io
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from dpshift.checks import DpshiftError
from dpshift.cli import arguments, table_flags
from dpshift.outputs import as_text_cell

_USAGE = """predict MODEL NEW.csv [flags]

Writes CSV to standard output: for each row, `prediction` and the probability of each class."""


def run(command: str, argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    flags.DEFINE_multi_string(
        "keep", None, "columns to copy to the output, such as an id", flag_values=values
    )
    table_flags.define(values)
    if arguments.wants_help(argv):
        print(arguments.help_text(_USAGE, values))
        return
    paths = [
        Path(path).expanduser() for path in arguments.parse(command, values, argv, positional=2)
    ]
    if len(paths) < 2:
        raise DpshiftError("name the model and the table: dpshift predict MODEL NEW.csv")

    from dpshift.data.cells import fold
    from dpshift.tabular import model_file
    from dpshift.tabular.model import read_like

    dialect = table_flags.dialect(values)
    model = model_file.load(paths[0])
    kept = arguments.listed(values, "keep")
    table = read_like(paths[1], [*model.featurizer.names, *kept], dialect, model.dialect)
    if table.skipped:
        warnings.warn(
            f"{table.path}: blank lines get no prediction ({len(table.skipped):,}, the first at "
            f"line {table.skipped[0]}); match rows by an id with --keep, not by position",
            stacklevel=1,
        )
    columns = model.featurizer.parse(table)
    if len(odd := model.featurizer.doubtful_rows(columns)):
        warnings.warn(
            f"{table.path}: line {table.line_numbers[odd[0]]} has only missing cells, or words in "
            f"place of numbers (rows like it: {len(odd):,}); remove it if it is not data",
            stacklevel=1,
        )
    predicted, probabilities = model.predict(columns)

    # This is data: a class name must not lose letters to the console's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    outcomes = model.target.outcomes
    cells, copied = list(map(_cell, outcomes)), [table.columns[fold(name)] for name in kept]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(
        [*map(_cell, kept), "prediction", *(f"probability_{name}" for name in outcomes)]
    )
    for outcome, row, *own in zip(predicted.tolist(), probabilities.tolist(), *copied, strict=True):
        writer.writerow([*map(_cell, own), cells[outcome], *(f"{chance:.6f}" for chance in row)])
    sys.stdout.flush()


def _cell(name: str) -> str:
    """A signed number, or a sign alone, is no formula."""
    return name if re.fullmatch(r"[+-][\d.]*", name) else as_text_cell(name)

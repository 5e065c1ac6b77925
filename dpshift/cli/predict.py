"""`dpshift predict`: a saved model's classes and probabilities, as CSV."""

import csv
import io
import re
import sys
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
    table_flags.define(values)
    if arguments.wants_help(argv):
        print(arguments.help_text(_USAGE, values))
        return
    paths = [
        Path(path).expanduser() for path in arguments.parse(command, values, argv, positional=2)
    ]
    if len(paths) < 2:
        raise DpshiftError("name the model and the table: dpshift predict MODEL NEW.csv")

    from dpshift.tabular import model_file
    from dpshift.tabular.model import read_like

    dialect = table_flags.dialect(values)
    model = model_file.load(paths[0])
    table = read_like(paths[1], model.featurizer.names, dialect, model.dialect)
    predicted, probabilities = model.predict(model.featurizer.parse(table))

    # This is data: a class name must not lose letters to the console's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    outcomes = model.target.outcomes
    cells = [_class_cell(name) for name in outcomes]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["prediction", *(f"probability_{name}" for name in outcomes)])
    for outcome, row in zip(predicted.tolist(), probabilities.tolist(), strict=True):
        writer.writerow([cells[outcome], *(f"{probability:.6f}" for probability in row)])
    sys.stdout.flush()


def _class_cell(name: str) -> str:
    """A signed number, or a sign alone, is no formula."""
    return name if re.fullmatch(r"[+-][\d.]*", name) else as_text_cell(name)

"""`dpshift predict`: a saved model's classes and probabilities, as CSV."""

import csv
import io
import re
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dpshift.checks import DpshiftError
from dpshift.cli import table_flags
from dpshift.cli.arguments import Arguments, Command, Flag
from dpshift.storage.files import as_text_cell

if TYPE_CHECKING:
    import numpy as np

    from dpshift.data.readers.columns import Column
    from dpshift.data.readers.delimited import Dialect
    from dpshift.release.tables.encoder import TableEncoder
    from dpshift.release.tables.profile import Profile

# Each one's name and cells.
_Columns = Sequence[tuple[str, Iterable[str]]]
_GARBLED = re.compile("[\xa1-\xff]{4}")  # a word of another script, read as Windows-1252
_USAGE = """predict MODEL NEW.csv [flags]

Writes CSV to standard output: for each row, `prediction` and the probability of each class.
A model that `dpshift train` made from arrays or images takes an .npz file, an image or a folder."""
_FLAGS = (
    Flag("keep", "columns to copy to the output, such as an id", "list"),
    Flag("accept", "columns that may have another form than in training", "list"),
    *table_flags.FLAGS,
)


def _run(args: Arguments) -> None:
    paths = [Path(path).expanduser() for path in args.positional]
    if len(paths) < 2:
        raise DpshiftError("name the model and the table: dpshift predict MODEL NEW.csv")

    if _is_zip(paths[0]):
        _predict_released(paths[0], paths[1], args)
        return

    from dpshift.release import table_model

    model = table_model.load(paths[0])
    columns, copied = _read_table(paths[1], args, model.dialect, model.featurizer, model.profile)
    _write(model.target.outcomes, *model.predict(columns), copied)


def _is_zip(path: Path) -> bool:
    """As a model from `train` is. Asking its own module would import Flax for every model."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _predict_released(path: Path, new: Path, args: Arguments) -> None:
    from dpshift.data.readers.images import holds_images, list_images, read_pixels
    from dpshift.release import sources
    from dpshift.release.network_model import classified, load_model

    model, kept = load_model(path), args.keep
    of_tables = [*table_flags.given(args), *["accept"] * bool(args.accept)]
    files: _Columns = []
    if table := model.intake.table:
        columns, copied = _read_table(new, args, *table)
        x = table.rows(columns)
    elif of_tables:
        raise DpshiftError(f"--{of_tables[0]} applies only to a model of a table; leave it out")
    elif holds_images(new):
        if kept:
            raise DpshiftError("images have no column to --keep; the output names each one's file")
        images = list_images(new)
        x, copied = read_pixels(images, model.intake.layout), []
        files = [("file", list(map(str, images)))]
    else:
        x = model.intake.rows(new)
        copied = [(name, sources.array_cells(new, name, len(x))[0]) for name in kept]
    predicted, probabilities = classified(model, x)
    _write(list(map(str, model.classes or ())), predicted, probabilities, copied, files)


def _read_table(
    path: Path,
    args: Arguments,
    training: "Dialect",
    featurizer: "TableEncoder",
    profile: "Profile | None",
) -> tuple[list["Column"], _Columns]:
    """The model's columns, and the kept ones."""
    from dpshift.data.readers.cells import fold
    from dpshift.release.tables.spec import checked_columns, read_like, warn_of_skipped_lines

    given, kept = table_flags.dialect(args), args.keep
    table = read_like(path, [*featurizer.names, *kept], given, training)
    warn_of_skipped_lines(table)
    columns = checked_columns(table, featurizer, profile, args.accept)
    copied = [(name, table.columns[fold(name)]) for name in kept]
    # The model's own columns were compared with its profile; these are just copied.
    if garbled := [name for name, cells in copied if any(map(_GARBLED.search, cells))]:
        warnings.warn(
            f"{table.path}: column {garbled[0]!r} looks garbled; name the file's --encoding",
            stacklevel=1,
        )
    return columns, copied


def _write(
    outcomes: Sequence[str],
    predicted: "np.ndarray",
    probabilities: "np.ndarray",
    before: _Columns,
    after: _Columns = (),
) -> None:
    # This is data: a class name must not lose letters to the console's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")

    def as_text(columns: _Columns) -> list[tuple[str, Iterable[str]]]:
        return [(_cell(name), map(_cell, cells)) for name, cells in columns]

    cells = list(map(_cell, outcomes))
    chances = zip(outcomes, probabilities.T.tolist(), strict=True)
    columns = [
        *as_text(before),
        ("prediction", (cells[outcome] for outcome in predicted.tolist())),
        *((f"probability_{name}", map("{:.6f}".format, column)) for name, column in chances),
        *as_text(after),
    ]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(name for name, _ in columns)
    writer.writerows(zip(*(column for _, column in columns), strict=True))
    sys.stdout.flush()


def _cell(name: str) -> str:
    """A signed number, or a sign alone, is no formula."""
    return name if re.fullmatch(r"[+-][\d.]*", name) else as_text_cell(name)


COMMAND = Command(_USAGE, _FLAGS, _run, positional=2)

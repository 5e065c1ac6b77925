"""The flags that say how a table's file is laid out."""

from typing import TYPE_CHECKING, Any

from dpshift.cli.arguments import Arguments, Flag

if TYPE_CHECKING:
    from dpshift.data.readers.delimited import Dialect

FLAGS = (
    Flag("columns", "the column names, in order, of a file without a header", "list"),
    Flag("delimiter", "a character, or `tab` (default: the header's)"),
    Flag("decimal", "point or comma: how to read 1.234 and 1,234"),
    Flag("dates", "day_first or month_first: how to read 01/02/2024"),
    Flag("quoting", "auto, standard (cells may span lines) or none (quotes are text)"),
    Flag("encoding", "needed for any but UTF-8, UTF-16 and Windows-1252, as in cp1251"),
    Flag("sheet", "the sheet of a workbook (default: the one that has the columns)"),
)


def given(args: Arguments) -> dict[str, Any]:
    """The values of those `FLAGS` that were typed, by name."""
    return {flag.name: args[flag.name] for flag in FLAGS if args[flag.name] not in (None, ())}


def dialect(args: Arguments) -> "Dialect":
    """The layout that was typed. The reader works out the rest from the file."""
    from dpshift.data.readers.delimited import Dialect

    return Dialect(**given(args))

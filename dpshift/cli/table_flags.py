"""The flags with which `fit` and `predict` are told how a file is laid out."""

from typing import TYPE_CHECKING

from absl import flags

from dpshift.cli import arguments

if TYPE_CHECKING:
    from dpshift.data.delimited import Dialect


def define(values: flags.FlagValues) -> None:
    about = "the column names, in order, of a file without a header"
    flags.DEFINE_multi_string("columns", None, about, flag_values=values)
    for name, default, about in (
        ("delimiter", None, "a character, or `tab` (default: the header's)"),
        ("decimal", None, "point or comma: how to read 1.234 and 1,234"),
        ("dates", None, "day_first or month_first: how to read 01/02/2024"),
        ("quoting", "auto", "auto, standard (cells may span lines) or none (quotes are text)"),
        ("encoding", None, "the encoding of lines that are not UTF-8 (default cp1252)"),
    ):
        flags.DEFINE_string(name, default, about, flag_values=values)


def dialect(values: flags.FlagValues) -> "Dialect":
    from dpshift.data.delimited import Dialect

    return Dialect(
        columns=arguments.listed(values, "columns") or None,
        delimiter="\t" if values.delimiter in ("tab", "\\t") else values.delimiter,
        quoting=values.quoting,
        encoding=values.encoding,
        decimal=values.decimal,
        dates=values.dates,
    )

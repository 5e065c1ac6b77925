"""The flags that say how a table's file is laid out."""

from typing import TYPE_CHECKING, Any

from absl import flags

from dpshift.cli import arguments

if TYPE_CHECKING:
    from dpshift.data.readers.delimited import Dialect

_FLAGS = (
    ("delimiter", None, "a character, or `tab` (default: the header's)"),
    ("decimal", None, "point or comma: how to read 1.234 and 1,234"),
    ("dates", None, "day_first or month_first: how to read 01/02/2024"),
    ("quoting", "auto", "auto, standard (cells may span lines) or none (quotes are text)"),
    ("encoding", None, "needed for any but UTF-8, UTF-16 and Windows-1252, as in cp1251"),
)


def define(values: flags.FlagValues) -> None:
    about = "the column names, in order, of a file without a header"
    flags.DEFINE_multi_string("columns", None, about, flag_values=values)
    for name, default, about in _FLAGS:
        flags.DEFINE_string(name, default, about, flag_values=values)


def given(values: flags.FlagValues) -> dict[str, Any]:
    """Those that were typed."""
    layout = {name: values[name].value for name, _, _ in _FLAGS if values[name].present}
    return layout | ({"columns": names} if (names := arguments.listed(values, "columns")) else {})


def dialect(values: flags.FlagValues) -> "Dialect":
    from dpshift.data.readers.delimited import Dialect

    return Dialect(**given(values))

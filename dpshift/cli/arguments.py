"""absl flags, private to one command, with errors of one line."""

import csv
from collections.abc import Sequence

from absl import flags

from dpshift.checks import DpshiftError


def wants_help(arguments: Sequence[str]) -> bool:
    return not {"--help", "-h", "--helpfull", "--helpshort"}.isdisjoint(arguments)


def help_text(usage: str, values: flags.FlagValues) -> str:
    # absl adds a second line to the help of each flag that can be repeated.
    helps = {name: (values[name].help or "").partition(";\n")[0] for name in values}
    lines = [f"  --{name:18}{text}" for name, text in helps.items()]
    return "\n".join([f"usage: dpshift {usage}", "", *lines]).rstrip()


def parse(
    command: str, values: flags.FlagValues, arguments: Sequence[str], *, positional: int = 0
) -> list[str]:
    """Fills `values`, and returns the arguments that are not flags."""
    values.set_gnu_getopt()
    try:
        _, *rest = values([command, *arguments])
    except flags.Error as error:
        raise DpshiftError(f"{str(error).rstrip('.')}; see `dpshift {command} --help`") from error
    if len(rest) > positional:
        raise DpshiftError(
            f"unexpected argument {rest[positional]!r}; see `dpshift {command} --help`"
        )
    return rest


def require(values: flags.FlagValues, *names: str) -> None:
    if missing := [f"--{name}" for name in names if values[name].value in (None, "")]:
        raise DpshiftError(f"missing {' and '.join(missing)}; --help explains each flag")


def listed(values: flags.FlagValues, name: str) -> tuple[str, ...]:
    """The items of a flag that can be repeated, each time with a comma-separated list."""
    lists = (" ".join(text.splitlines()) for text in values[name].value or ())
    return tuple(item.strip() for row in csv.reader(lists, skipinitialspace=True) for item in row)

"""How a command declares its flags, and how a command line is parsed against them.

A command is a `Command`: its usage line, a tuple of `Flag`s, and a function to run on the parsed
`Arguments`. absl does the parsing, on flags that are private to that one command.
"""

import csv
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from absl import flags

from dpshift.checks import DpshiftError

OVERRIDE = "--config."
_HELP = {"--help", "-h", "--helpfull", "--helpshort"}
_DEFINE: dict[str, Callable[..., Any]] = {
    "text": flags.DEFINE_string,
    "list": flags.DEFINE_multi_string,
    "number": flags.DEFINE_float,
    "integer": flags.DEFINE_integer,
    "switch": flags.DEFINE_boolean,
}


class Flag(NamedTuple):
    """One `--name` of a command.

    Attributes:
      name: without the dashes.
      help: its line in `--help`.
      kind: the type of its value. A list is comma-separated, may be given more than once, and is
        parsed to one tuple of strings. A switch takes no value.
      default: its value when it is not given. That of a list is `()`, and that of a switch False.
    """

    name: str
    help: str
    kind: Literal["text", "list", "number", "integer", "switch"] = "text"
    default: Any = None


class Arguments:
    """A parsed command line. Each flag's value is an attribute, and also `arguments[name]`.

    Attributes:
      positional: the arguments that are not flags.
      overrides: the value of each `--config.NAME`, by `NAME`.
      given: the names of the flags that were typed.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        given: frozenset[str],
        positional: Sequence[str],
        overrides: Mapping[str, str],
    ) -> None:
        self._values, self.given = values, given
        self.positional, self.overrides = positional, overrides

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._values:
            raise AttributeError(f"this command has no flag --{name}")
        return self._values[name]

    def require(self, *names: str) -> None:
        """Refuses a command line on which any of these flags is absent or blank."""
        if missing := [f"--{name}" for name in names if self[name] in (None, "", ())]:
            raise DpshiftError(f"missing {' and '.join(missing)}; --help explains each flag")

    def refuse_blanks(self) -> None:
        """Refuses a flag that was given empty text, as an unset shell variable leaves it."""
        for name, value in self._values.items():
            if value == "":
                raise DpshiftError(f"--{name} is blank; give it a value, or leave it out")


class Command(NamedTuple):
    """What `dpshift NAME` accepts and does.

    Attributes:
      usage: the text of `--help` that follows "usage: dpshift".
      flags: in the order in which `--help` lists them.
      run: does the work. It returns the exit status, or None for success.
      positional: the most positional arguments that it takes; None for any number.
      takes_overrides: whether it takes `--config.NAME=VALUE` for any `NAME`.
      more_help: returns the text that ends `--help`. It is called only then, so it may be slow.
    """

    usage: str
    flags: Sequence[Flag]
    run: Callable[[Arguments], int | None]
    positional: int | None = 0
    takes_overrides: bool = False
    more_help: Callable[[], str] | None = None


def wants_help(argv: Sequence[str]) -> bool:
    """Whether a command line asks for help anywhere."""
    return not _HELP.isdisjoint(argv)


def help_text(command: Command) -> str:
    """The usage, a line for each flag, and the command's `more_help`."""
    lines = "\n".join(f"  --{flag.name:18}{flag.help}" for flag in command.flags)
    more = [command.more_help()] if command.more_help else []
    return "\n\n".join([f"usage: dpshift {command.usage}", lines, *more])


def parse(name: str, command: Command, argv: Sequence[str]) -> Arguments:
    """Parses what follows `dpshift NAME`. A mistake raises a `DpshiftError` of one line."""
    parser, see_help = flags.FlagValues(), f"see `dpshift {name} --help`"
    parser.set_gnu_getopt()
    for flag in command.flags:
        default = bool(flag.default) if flag.kind == "switch" else flag.default
        _DEFINE[flag.kind](flag.name, default, flag.help, flag_values=parser)
    overrides, argv = _split_overrides(argv) if command.takes_overrides else ({}, argv)
    try:
        _, *positional = parser([name, *argv])
    except flags.Error as error:
        raise DpshiftError(f"{str(error).rstrip('.')}; {see_help}") from error
    if command.positional is not None and len(positional) > command.positional:
        raise DpshiftError(f"unexpected argument {positional[command.positional]!r}; {see_help}")

    def value(flag: Flag) -> Any:
        parsed = parser[flag.name].value
        return _items(parsed or ()) if flag.kind == "list" else parsed

    given = frozenset(flag.name for flag in command.flags if parser[flag.name].present)
    values = {flag.name: value(flag) for flag in command.flags}
    return Arguments(values, given, positional, overrides)


def _items(lists: Sequence[str]) -> tuple[str, ...]:
    """The items of several comma-separated lists. A quoted item may hold commas."""
    lines = (" ".join(text.splitlines()) for text in lists)
    return tuple(item.strip() for row in csv.reader(lines, skipinitialspace=True) for item in row)


def _split_overrides(argv: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Separates `--config.x=1` and `--config.x 1`, which absl cannot know, from the rest."""
    overrides, rest, pending = {}, [], list(argv)
    while pending:
        argument = pending.pop(0)
        if not argument.startswith(OVERRIDE):
            rest.append(argument)
            continue
        name, equals, value = argument.removeprefix(OVERRIDE).partition("=")
        if not equals and (not pending or pending[0].startswith("--")):
            raise DpshiftError(f"{argument} needs a value, as in {argument}=VALUE")
        overrides[name] = value if equals else pending.pop(0)
    return overrides, rest

"""`dpshift report`, and the summary that every study prints."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from dpshift.checks import DpshiftError
from dpshift.cli import arguments

_USAGE = "report DIR\n\nRebuilds DIR/report.html from the study in DIR, or those in its subfolders."


def run(command: str, argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    if arguments.wants_help(argv):
        print(arguments.help_text(_USAGE, values))
        return
    folders = arguments.parse(command, values, argv, positional=1)
    if not folders:
        raise DpshiftError("name the folder of results: dpshift report DIR")
    publish(Path(folders[0]).expanduser())


def publish(folder: Path) -> None:
    """Writes a folder's report, and prints its summary and path."""
    from dpshift.report import page

    sections = page.write_pages(folder)
    for section in sections:
        summary = section.summary
        print(f"{section.title}. {summary.caption}.", *section.warnings, sep="\n")
        print(*aligned([summary.header, *summary.rows]), "", sep="\n")
    notes = dict.fromkeys(note for section in sections for note in section.summary.notes)
    print(*(textwrap.fill(note, 100) for note in notes), sep="\n")
    print(f"\nReport: {(folder / page.REPORT).resolve()}")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]

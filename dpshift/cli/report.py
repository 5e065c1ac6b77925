"""`dpshift report`, and the summary that every study prints."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from absl import flags

from dpshift.checks import DpshiftError
from dpshift.cli import arguments

_USAGE = """report DIR [DIR ...] [flags]

Rebuilds report.html and exports/ from the study in each DIR, or those in its subfolders.
Folders of one study, with other seeds, methods or grid points, are pooled."""
_FLAGS = {
    "out": "where to write (default DIR; several folders need it)",
    "verdict_metric": "judge by another stored score, such as worst_group_accuracy or auc",
    "selection": "validation, or oracle to choose settings on each test set",
}


def run(command: str, argv: Sequence[str]) -> None:
    values = flags.FlagValues()
    for name, about in _FLAGS.items():
        flags.DEFINE_string(name, None, about, flag_values=values)
    if arguments.wants_help(argv):
        print(arguments.help_text(_USAGE, values))
        return
    folders = arguments.parse(command, values, argv, positional=len(argv))
    if not folders:
        raise DpshiftError("name the folder of results: dpshift report DIR")
    publish(folders, **{name: values[name].value or None for name in _FLAGS})


def publish(folders: Sequence[str | Path], **options: str | None) -> None:
    """Writes a report, and prints its findings, summaries and path."""
    from dpshift.report import exports, page

    path, sections = page.write_pages(folders, **options)
    for section in sections:
        summary = section.summary
        print(f"{section.title}. {summary.caption}.", *section.warnings, sep="\n")
        print(*aligned([summary.header, *summary.rows]), "", sep="\n")
        if section.findings:
            print(f"Robustness, as shifted {section.judged_by} at ERM's in-distribution score:")
            wrapper = textwrap.TextWrapper(100, "  ", "    ", break_on_hyphens=False)
            print(*map(wrapper.fill, section.findings), "", sep="\n")
    notes = dict.fromkeys(note for section in sections for note in section.summary.notes)
    print(*(textwrap.fill(note, 100) for note in notes), sep="\n")
    print(f"\nTables and figures: {path.resolve().with_name(exports.FOLDER)}")
    print(f"Report: {path.resolve()}")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]

"""`dpshift report`, and the summary that every study prints."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from dpshift.checks import DpshiftError
from dpshift.cli.arguments import Arguments, Command, Flag

_USAGE = """report DIR [DIR ...] [flags]

Rebuilds report.html and exports/ from the study in each DIR, or those in its subfolders.
Folders of one study, with other seeds, methods or grid points, are pooled."""
_FLAGS = (
    Flag("out", "where to write (default DIR; several folders need it)"),
    Flag("verdict_metric", "judge by another stored score, such as worst_group_accuracy or auc"),
    Flag("selection", "validation, or oracle to choose settings on each test set"),
    Flag("scores", "a table of scores from elsewhere, to judge beside DIR's or alone"),
)


def _run(args: Arguments) -> None:
    folders, options = args.positional, {flag.name: args[flag.name] or None for flag in _FLAGS}
    if scores := options.pop("scores"):
        if len(folders) > 1 or not (out := options.pop("out")):
            raise DpshiftError("--scores takes at most one DIR, and a new folder as --out")
        from dpshift.studies.imported import import_scores

        import_scores(scores, out, beside=next(iter(folders), None))
        folders = [out]
    if not folders:
        raise DpshiftError("name the folder of results: dpshift report DIR")
    publish(folders, **options)


def publish(folders: Sequence[str | Path], **options: str | None) -> None:
    """Writes a report, and prints its findings, summaries and path."""
    from dpshift.report import exports, page

    path, sections = page.write_pages(folders, **options)
    for section in sections:
        summary = section.summary
        print(f"{section.title}.", *section.warnings, sep="\n")
        wrapper = textwrap.TextWrapper(100, "  ", "    ", break_on_hyphens=False)
        if section.findings:
            print(f"Robustness, as shifted {section.judged_by} at ERM's in-distribution score:")
            print(*(wrapper.fill(str(finding)) for finding in section.findings), sep="\n")
        print(f"{summary.caption}:", *aligned([summary.header, *summary.rows]), "", sep="\n")
    notes = dict.fromkeys(note for section in sections for note in section.summary.notes)
    print(*(textwrap.fill(note, 100) for note in notes), sep="\n")
    print(f"\nTables and figures: {path.resolve().with_name(exports.FOLDER)}")
    print(f"Report: {path.resolve()}")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table for a terminal, indented and with its columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]


COMMAND = Command(_USAGE, _FLAGS, _run, positional=None)

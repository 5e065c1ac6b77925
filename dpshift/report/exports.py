"""A report's tables as CSV, Markdown and LaTeX, and its figures as PDF and PNG."""

import csv
import html
import io
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dpshift.outputs import as_text_cell, write_bytes, write_text
from dpshift.report.estimates import Number
from dpshift.report.parts import Table
from dpshift.report.sections import Section

FOLDER = "exports"
_INDEX = "files.txt"
_OWN_FILE = re.compile(r"[a-z0-9-]+\.(csv|md|tex|pdf|png)")
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    # After a line break these would be read as its arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


def write(folder: Path, sections: Sequence[Section]) -> None:
    """Replaces the last report's files, so that none is left to contradict the page."""
    folder.mkdir(exist_ok=True)
    index = folder / _INDEX
    old = index.read_text(errors="replace").split() if index.is_file() else []
    files: dict[str, bytes] = {}
    for number, section in enumerate(sections, start=1):
        prefix = f"{number}-{section.results.study}-" if len(sections) > 1 else ""
        files |= {prefix + name: content for name, content in _files(section)}
    for name, content in files.items():
        write_bytes(folder / name, content)
    for name in set(old) - set(files):
        if _OWN_FILE.fullmatch(name):
            (folder / name).unlink(missing_ok=True)
    write_text(index, "".join(f"{name}\n" for name in files))


def _files(section: Section) -> Iterator[tuple[str, bytes]]:
    for number, table in enumerate((section.summary, *section.tables), start=1):
        name = f"table-{number:02}-{'summary' if number == 1 else _slug(table.caption)}"
        notes = (*section.warnings, *table.notes, *section.terms(table))
        whole = table._replace(caption=f"{section.title}. {table.caption}", notes=notes)
        yield f"{name}.csv", as_csv(table, section.caveat).encode()
        yield f"{name}.md", as_markdown(whole).encode()
        yield f"{name}.tex", as_latex(whole).encode()
    for number, (caption, plot) in enumerate(section.figures.items(), start=1):
        for kind in ("pdf", "png"):
            yield f"figure-{number:02}-{_slug(caption)}.{kind}", plot.saved(kind, section.caveat)


def _slug(caption: str) -> str:
    words = re.findall("[a-z0-9]+", caption.lower().replace("'s", "").partition(": epsilon")[0])
    return "-".join(words[:9])[:60]


def as_csv(table: Table, caveat: str = "") -> str:
    """Numbers come in full, with a column for a deviation and for each end of an interval."""
    suffixes = [
        list(dict.fromkeys(key for cell in cells for key in getattr(cell, "values", ()))) or [""]
        for _, *cells in zip(table.header, *table.rows, strict=True)
    ]

    def cell_of(cell: str, suffix: str) -> str:
        if isinstance(cell, Number):
            value = cell.values.get(suffix, math.nan)
            return "" if math.isnan(value) else f"{value:.10g}"
        return "" if suffix else as_text_cell(cell)

    header = [
        as_text_cell(f"{name} {suffix}".strip())
        for name, own in zip(table.header, suffixes, strict=True)
        for suffix in own
    ]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header + ["Caveat"] * bool(caveat))
    for row in table.rows:
        cells = [cell_of(cell, key) for cell, own in zip(row, suffixes, strict=True) for key in own]
        writer.writerow(cells + [caveat] * bool(caveat))
    return text.getvalue()


def as_markdown(table: Table) -> str:
    def escaped(text: str) -> str:
        if isinstance(text, Number):
            return text
        return re.sub(
            r"([\\`*_\[\]|~$#])", r"\\\1", html.escape(" ".join(text.split()), quote=False)
        )

    rows = [map(escaped, table.header), ["---"] * len(table.header)]
    rows += [map(escaped, row) for row in table.rows]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    parts = (f"**{escaped(table.caption)}**", grid, escaped(" ".join(table.notes)))
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(table: Table) -> str:
    def escaped(text: str) -> str:
        plain = "".join(
            _LATEX.get(char, char) for char in " ".join(text.split()) if char.isprintable()
        )
        return plain.replace("-", "$-$") if isinstance(text, Number) else plain

    def line(row: Sequence[str]) -> str:
        return " & ".join(map(escaped, row)) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,longtable}",
        r"\begin{longtable}{l" + "r" * (len(table.header) - 1) + "}",
        rf"\caption{{{escaped(table.caption)}.}} \\",
        rf"\toprule {line(table.header)} \midrule \endfirsthead",
        rf"\toprule {line(table.header)} \midrule \endhead",
        *map(line, table.rows),
        r"\bottomrule",
        r"\end{longtable}",
        *([rf"{{\footnotesize {escaped(' '.join(table.notes))}\par}}"] if table.notes else []),
    ]
    return "\n".join(lines) + "\n"

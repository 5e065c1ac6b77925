"""A report's tables as CSV, Markdown and LaTeX, and its figures as PDF and PNG."""

import csv
import html
import io
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from dpshift.report.estimates import Cell
from dpshift.report.parts import ReportTable
from dpshift.report.sections import Section
from dpshift.storage.files import as_text_cell, refuse_foreign, write_bytes, write_text

FOLDER = "exports"
_LATEX_LINES = 36  # to a page
_INDEX = "files.txt"
_OWN_FILE = re.compile(r"(\d+-[a-z]+-)?(table|figure)-\d\d+-[a-z0-9-]*\.(csv|md|tex|pdf|png)")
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


def written(folder: Path) -> list[str]:
    """The names of the files that the last report wrote into `folder`, from its index.

    Raises:
      DpshiftError: if a user's own file stands in the place of the folder or of its index.
    """
    index = folder / _INDEX
    names = index.read_text(errors="replace").split() if index.is_file() else []
    if names and all(map(_OWN_FILE.fullmatch, names)):
        return names
    refuse_foreign(index if folder.is_dir() else folder)
    return []


def write(folder: Path, sections: Sequence[Section]) -> None:
    """Writes the sections' files, and removes older ones, which could contradict the page."""
    files: dict[str, bytes] = {}
    for number, section in enumerate(sections, start=1):
        prefix = f"{number}-{section.results.study}-" if len(sections) > 1 else ""
        files |= {prefix + name: content for name, content in _files(section)}
    # List the folder before reading the index: another worker writes its index before its files.
    present, old = {path.name for path in folder.glob("*")}, written(folder)
    for name in present & files.keys() - set(old):
        refuse_foreign(folder / name)
    folder.mkdir(exist_ok=True)
    # Name both the old and the new files first, so that an interrupted write leaves none unlisted.
    write_text(folder / _INDEX, "".join(f"{name}\n" for name in dict.fromkeys([*old, *files])))
    for name, content in files.items():
        write_bytes(folder / name, content)
    for name in set(old) - set(files):
        (folder / name).unlink(missing_ok=True)
    write_text(folder / _INDEX, "".join(f"{name}\n" for name in files))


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
    """The first words of a caption, as part of a file's name."""
    text = caption.lower().replace("'s", "").partition(": epsilon")[0]
    words = re.findall("[a-z0-9]+", text)
    return "-".join(words[:9])[:60]


def as_csv(table: ReportTable, caveat: str = "") -> str:
    """A table as CSV, with unrounded numbers and a column for each deviation and interval end.

    A `caveat` is repeated in a last column.
    """
    suffixes = [
        list(dict.fromkeys(key for cell in cells for key in getattr(cell, "values", ()))) or [""]
        for _, *cells in zip(table.header, *table.rows, strict=True)
    ]

    def cell_of(cell: str, suffix: str) -> str:
        value = getattr(cell, "values", {"": cell}).get(suffix, math.nan)
        if isinstance(value, str):
            return as_text_cell(value)
        return "" if math.isnan(value) else str(value)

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


def _is_number(cell: str) -> bool:
    return isinstance(cell, Cell) and not isinstance(cell.values[""], str)


def as_markdown(table: ReportTable) -> str:
    """A table as Markdown, with its caption and notes. Users' names are escaped."""

    def escaped(text: str) -> str:
        if _is_number(text):
            return text
        return re.sub(
            r"([\\`*_\[\]|~$#])", r"\\\1", html.escape(" ".join(text.split()), quote=False)
        )

    rows = [map(escaped, table.header), ["---"] * len(table.header)]
    rows += [map(escaped, row) for row in table.rows]
    grid = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    parts = (f"**{escaped(table.caption)}**", grid, escaped(" ".join(table.notes)))
    return "\n\n".join(filter(None, parts)) + "\n"


def as_latex(table: ReportTable) -> str:
    """A table as LaTeX. Long cells wrap, a wide table is scaled, and a long one is continued."""

    def escaped(text: str) -> str:
        return "".join(_LATEX.get(c, c) for c in " ".join(text.split()) if c.isprintable())

    def cell(text: str, width: int) -> str:
        if _is_number(text):
            return escaped(text).replace("-", "$-$")
        lines = list(map(escaped, textwrap.wrap(text, width, break_on_hyphens=False)))
        stacked = r"\begin{tabular}[t]{@{}l@{}}" + r"\\".join(lines) + r"\end{tabular}"
        return stacked if len(lines) > 1 else "".join(lines)

    def line(row: Sequence[str], width: int) -> str:
        return " & ".join(cell(text, width) for text in row) + r" \\"

    pages: list[list[str]] = [[]]
    for number, row in enumerate(table.rows):
        if "".join(pages[-1]).count(r"\\") >= _LATEX_LINES:
            pages.append([])
        is_repeat = pages[-1] and row[0] == table.rows[number - 1][0]
        pages[-1].append(line(("" if is_repeat else row[0], *row[1:]), 28))
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for page in pages:
        lines += [
            r"\begin{table}[htbp] \centering",
            rf"\caption{{{escaped(table.caption)}{'' if page is pages[0] else ' (continued)'}.}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{\small",
            r"\begin{tabular}{l" + "r" * (len(table.header) - 1) + "}",
            rf"\toprule {line(table.header, 14)} \midrule",
            *page,
            r"\bottomrule \end{tabular}}",
        ]
        if page is pages[-1] and table.notes:
            notes = escaped(" ".join(table.notes))
            lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {notes}}}")
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"

"""The report: one HTML file that needs no network."""

import json
import os
from pathlib import Path

import jinja2

from dpshift.checks import DpshiftError
from dpshift.outputs import write_text
from dpshift.report import sections
from dpshift.report.sections import Section
from dpshift.studies import store

REPORT = "report.html"


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Builds `report.html` from the study in a folder, or those in its subfolders."""
    folder = Path(folder).expanduser()
    write_pages(folder)
    return folder / REPORT


def write_pages(folder: Path) -> list[Section]:
    """Gives each study found its own page, and `folder` a page of them all."""
    folders = [folder]
    if not (folder / store.CONFIG).is_file():
        folders = [path.parent for path in sorted(folder.glob(f"*/{store.CONFIG}"))]
    if not folders:
        raise DpshiftError(f"{folder} holds no {store.CONFIG}; name a folder that a study wrote")
    described = {path: sections.describe(store.load(path)) for path in folders}
    content = sorted(described.values(), key=lambda section: section.results.study == "margin")
    for path, shown in ({path: [s] for path, s in described.items()} | {folder: content}).items():
        write_text(path / REPORT, _render(shown))
    return content


def _render(content: list[Section]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dpshift.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["json"] = lambda value: json.dumps(value, indent=2)
    return templates.get_template("page.html.jinja").render(sections=content)

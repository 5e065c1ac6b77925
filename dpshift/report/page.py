"""The report: one HTML file that needs no network."""

import json
import os
from pathlib import Path

import jinja2

from dpshift.checks import DpshiftError
from dpshift.report import sections
from dpshift.report.sections import Section
from dpshift.studies import store

REPORT = "report.html"


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Builds `report.html` from the study in a folder, or those in its subfolders."""
    folder = Path(folder).expanduser()
    return write_page(folder, read_sections(folder))


def read_sections(folder: Path) -> list[Section]:
    if (folder / store.CONFIG).is_file():
        return [sections.describe(store.load(folder))]
    studies = [store.load(path.parent) for path in sorted(folder.glob(f"*/{store.CONFIG}"))]
    if not studies:
        raise DpshiftError(f"{folder} holds no {store.CONFIG}; name a folder that a study wrote")
    studies.sort(key=lambda results: results.record["config"]["study"] == "margin")
    return [sections.describe(results) for results in studies]


def write_page(folder: Path, content: list[Section]) -> Path:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dpshift.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["json"] = lambda value: json.dumps(value, indent=2)
    html = templates.get_template("page.html.jinja").render(sections=content)
    store.write_text(folder / REPORT, html)
    return folder / REPORT

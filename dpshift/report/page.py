"""The report: one HTML file that needs no network, and its exports."""

import json
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from dpshift.checks import DpshiftError
from dpshift.report import exports, sections
from dpshift.report.sections import Section
from dpshift.report.templates import environment
from dpshift.storage import files
from dpshift.studies import journal, merge
from dpshift.studies.merge import Folder

REPORT = "report.html"


def write_report(
    folder: Folder,
    *more: Folder,
    out: Folder | None = None,
    verdict_metric: str | None = None,
    selection: str | None = None,
) -> Path:
    """Writes `report.html` and `exports/` from stored results. It trains nothing.

    The report is not private: it shows exact scores of seeded runs, and non-private baselines.

    Args:
      folder: the folder of a study, or one that has studies in its subfolders.
      *more: further such folders. Those of one study, with other seeds or methods, are pooled.
      out: the folder to write to; by default `folder`. It is required with several folders.
      verdict_metric: a stored score to judge by, such as "auc"; by default the study's own.
      selection: "validation", or "oracle" to choose settings on each test set; by default the
        study's own.

    Returns:
      The path of `report.html`.

    Raises:
      DpshiftError: if a folder holds no study, a score was not stored, or the report would replace
        another study's or a file that dpshift did not write.

    Example:
      >>> import dpshift
      >>> config = {"study": "label", "methods": "erm", "seeds": 0, "shift.severities": 5}
      >>> _ = dpshift.run_study(config | {"train.epochs": 1, "train.checkpoints": 0}, "label")
      >>> dpshift.write_report("label").as_posix()
      'label/report.html'
    """
    return write_pages([folder, *more], out, verdict_metric, selection)[0]


def write_pages(
    folders: Sequence[Folder],
    out: Folder | None = None,
    verdict_metric: str | None = None,
    selection: str | None = None,
) -> tuple[Path, list[Section]]:
    """Does what `write_report` does, and returns the page's sections along with its path.

    Without `out`, each study in a subfolder also gets a page of its own.
    """
    if out is None and len(folders) > 1:
        raise DpshiftError("a report of several folders needs a folder of its own; add --out DIR")
    target = Path(folders[0] if out is None else out).expanduser()
    paths = merge.find(folders)
    if journal.holds_a_study(target) and target.resolve() not in map(Path.resolve, paths):
        raise DpshiftError(f"{target} holds another study and its report; choose another folder")
    for path in (target, *paths) if out is None else [target]:
        refuse_foreign(path)
    found = {path: journal.load(path) for path in paths}
    if (verdict_metric or selection) and all(r.study == "margin" for r in found.values()):
        raise DpshiftError("a margin study has no verdict; leave verdict_metric and selection out")
    for path, results in found.items():
        try:
            found[path] = results.judged(verdict_metric, selection)
        except DpshiftError as error:
            raise DpshiftError(f"{path}: {error}") from error
    own = {path: sections.describe(results) for path, results in found.items() if out is None}
    studies = {
        paths[0]: own[paths[0]] if own and len(paths) == 1 else sections.describe(results)
        for paths, results in merge.pooled(found)
    }
    content = sorted(_told_apart(studies), key=lambda section: section.results.study == "margin")
    target.mkdir(parents=True, exist_ok=True)
    for path, shown in (
        {path: [section] for path, section in own.items()} | {target: content}
    ).items():
        exports.write(path / exports.FOLDER, shown)
        files.write_text(path / REPORT, _render(shown))
    return target / REPORT, content


def refuse_foreign(folder: Path) -> None:
    """Refuses a folder in which a report would replace a file that dpshift did not write."""
    files.refuse_foreign(folder / REPORT, b"<title>dpshift report</title>")
    exports.written(folder / exports.FOLDER)


def _told_apart(studies: dict[Path, Section]) -> list[Section]:
    """Adds its folder to each title that is shared, and says why those were not pooled."""
    content = []
    for path, section in studies.items():
        twins = (s for s in studies.values() if s is not section and s.title == section.title)
        if twin := next(twins, None):
            reason = merge.difference(section.results, twin.results) or "their settings"
            section = section._replace(
                title=f"{section.title}, in {path.resolve().name}",
                warnings=[
                    *section.warnings,
                    f"Not pooled with its namesake: they differ in {reason}.",
                ],
            )
        content.append(section)
    return content


def _render(content: list[Section]) -> str:
    templates = environment()
    templates.filters["json"] = lambda value: json.dumps(value, indent=2)
    # Rows that begin alike share their first cell.
    templates.filters["alike"] = lambda rows: [list(g) for _, g in groupby(rows, itemgetter(0))]
    return templates.get_template("page.html.jinja").render(sections=content)

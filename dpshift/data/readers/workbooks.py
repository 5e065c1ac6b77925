"""Reads the sheets of an Excel or OpenDocument workbook as lines of tab-separated text."""

import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.readers import files
from dpshift.data.readers.cells import fold

_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_SEPARATORS = str.maketrans("\t\r\n", "   ")
# A formula that no spreadsheet program has computed, as libraries write them, would read as blank.
_NO_RESULT = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>'
)


def is_workbook(path: Path) -> bool:
    """Returns whether a file begins as a workbook does."""
    if not path.is_file():  # reading from a pipe would use its first bytes up
        return False
    with path.open("rb") as file:
        return file.read(4) in _STARTS


def sheet_lines(path: Path, wanted: str | None, decimal_mark: str | None) -> dict[str, list[str]]:
    """Returns a line for each row of the `wanted` sheet, or of every visible one that has cells."""
    import python_calamine as calamine

    from dpshift.data.readers.frames import cell_writer  # which imports pandas

    limits.FILE_BYTES.check_file(path)
    try:
        _check_archive(path)
        with path.open("rb") as file:  # by its content, whatever its name ends in
            book = calamine.CalamineWorkbook.from_filelike(file)
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise DpshiftError(
            f"{path} is no workbook, or is damaged or locked by a password; unpack it if it is a "
            "zip archive, or save the table again"
        ) from error
    sheets = [s for s in book.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible]
    if wanted:
        names = [sheet.name for sheet in sheets if fold(sheet.name) == fold(wanted)]
    if wanted and not names:
        listed = ", ".join(map(repr, book.sheet_names))
        raise DpshiftError(f"{path} has no sheet {wanted!r}; give --sheet one of {listed}")
    with files.decoding(path):
        found = {name: _lines(path, book, name, cell_writer(decimal_mark)) for name in names}
    if not (filled := {name: lines for name, lines in found.items() if any(map(str.strip, lines))}):
        raise DpshiftError(f"{path} is empty; export the table again")
    return filled


def _check_archive(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with files.decoding(path), zipfile.ZipFile(path) as archive:
        limits.FILE_BYTES.check(path, sum(f.file_size for f in archive.infolist()), "unpacks to")
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and (
                cell := _NO_RESULT.search(archive.read(name))
            ):
                raise DpshiftError(
                    f"{path}: cell {cell[1].decode()} has a formula that was never computed; open "
                    "the workbook in a spreadsheet program and save it"
                )


def _lines(path: Path, book: Any, name: str, write: Callable[[Any], str]) -> list[str]:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged = sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # OpenDocument
        sheet, merged = book.get_sheet_by_name(name, load_merged_cells=False), []
    last_row, last_column = sheet.end or (0, 0)
    limits.CELLS.check(path, (last_row + 1) * (last_column + 1))
    rows = sheet.to_python(skip_empty_area=False)
    # A cell that is merged down a column shows its value in each of those rows.
    for (top, left), (bottom, right) in merged:
        for row in rows[top + 1 : bottom + 1] if left == right <= last_column else ():
            row[left] = rows[top][left]
    return ["\t".join(write(cell).translate(_SEPARATORS) for cell in row) for row in rows]

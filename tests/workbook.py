"""Writes the least of an .xlsx file that a spreadsheet program would."""

import datetime
import zipfile
from xml.sax.saxutils import escape

_MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def _cell(place, value):
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        days = (value - datetime.datetime(1899, 12, 30)) / datetime.timedelta(days=1)
        return f'<c r="{place}" s="1"><v>{days}</v></c>'
    if isinstance(value, bool):
        return f'<c r="{place}" t="b"><v>{value:d}</v></c>'
    if not isinstance(value, str):
        return f'<c r="{place}"><v>{value}</v></c>'
    if value.startswith("="):  # never computed
        return f'<c r="{place}"><f>{value[1:]}</f><v/></c>'
    return f'<c r="{place}" t="inlineStr"><is><t>{escape(value)}</t></is></c>'


def write(path, merged="", **sheets):
    """Each sheet is a list of rows. `merged` is a range of cells, such as A2:A3."""
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>' if merged else ""
    listed = links = ""
    with zipfile.ZipFile(path, "w") as file:
        for number, (name, rows) in enumerate(sheets.items(), 1):
            listed += f'<sheet name="{name}" sheetId="{number}" r:id="r{number}"/>'
            links += f'<Relationship Id="r{number}" Type="{_LINKS}/worksheet" '
            links += f'Target="worksheets/sheet{number}.xml"/>'
            data = ""
            for line, row in enumerate(rows, 1):
                cells = (_cell(f"{chr(65 + place)}{line}", v) for place, v in enumerate(row))
                data += f'<row r="{line}">{"".join(cells)}</row>'
            sheet = f"<worksheet {_MAIN}><sheetData>{data}</sheetData>{merges}</worksheet>"
            file.writestr(f"xl/worksheets/sheet{number}.xml", sheet)
        book = f'<workbook {_MAIN} xmlns:r="{_LINKS}"><sheets>{listed}</sheets></workbook>'
        file.writestr("xl/workbook.xml", book)
        file.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        root = f'<Relationship Id="r" Type="{_LINKS}/officeDocument" Target="xl/workbook.xml"/>'
        file.writestr("_rels/.rels", f"<Relationships>{root}</Relationships>")
        formats = '<cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs>'
        file.writestr("xl/styles.xml", f"<styleSheet {_MAIN}>{formats}</styleSheet>")
    return path

"""Writing files that people keep, and may open in a spreadsheet."""

import re
from pathlib import Path

_FORMULA_START = re.compile(r"^(?=[=+\-@\t\r'])")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces the file whole, so that an interrupted write leaves the old one."""
    draft = path.with_name(f".{path.name}.tmp")
    draft.write_bytes(content)
    draft.replace(path)


def as_text_cell(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return _FORMULA_START.sub("'", text)

"""Writing files that people keep, and may open in a spreadsheet."""

import os
import re
import uuid
from pathlib import Path

_FORMULA_START = re.compile(r"^(?=[=+\-@\t\r'])")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces the file whole, so that an interrupted write leaves the old one."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")  # workers may race
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # or a host that fails could leave the new name empty
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_text_cell(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return _FORMULA_START.sub("'", text)

"""A text file as lines, each decoded without regard to the others."""

from collections.abc import Iterator
from pathlib import Path

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data import text
from dpshift.data.files import read_blocks

_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
}


def read_lines(path: Path, named: str | None, usual: str | None = None) -> list[str]:
    """In the `named` encoding. The `usual` one serves only a file that is not in Unicode."""
    if not path.exists() or path.is_dir():
        raise DpshiftError(f"there is no file {path}; give the path of a CSV or TSV file")
    raw = b"".join(_checked_blocks(path))
    for start, kind in _OTHER_FORMATS.items():
        if raw.startswith(start):
            raise DpshiftError(f"{path} is {kind}; save the table as CSV")
    if usual and not named and not text.is_unicode(raw):
        named = usual
    elif named and not named.lower().startswith("u") and not raw.isascii() and text.is_unicode(raw):
        raise DpshiftError(f"{path} is in UTF-8 or UTF-16, not {named}; leave --encoding out")
    try:
        lines = text.decoded_lines(raw, named)
    except DpshiftError as error:
        raise DpshiftError(f"{path}: {error}") from error
    if not any(map(str.strip, lines)):
        raise DpshiftError(f"{path} is empty; export the table again")
    return lines


def _checked_blocks(path: Path) -> Iterator[bytes]:
    """Stops at a line without end, or at too many lines, before the rest is read."""
    feeds = returns = unended = 0
    for block in read_blocks(path):
        feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
        limits.ROWS.check(path, max(feeds, returns) - 1, "has at least")
        last_end = max(block.rfind(b"\n"), block.rfind(b"\r"))
        unended = unended + len(block) if last_end < 0 else len(block) - last_end - 1
        limits.LINE_BYTES.check(path, unended, "has a line of at least")
        yield block

"""A text file as lines, each decoded without regard to the others."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.files import read_blocks

_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
}
# Matched against a file's first bytes: a byte-order mark, or the zeros of two ASCII letters.
_WIDE_ENCODINGS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "utf-32",
    rb"\xff\xfe|\xfe\xff": "utf-16",
    rb"[^\0]\0[^\0]\0": "utf-16-le",
    rb"\0[^\0]\0[^\0]": "utf-16-be",
}


def check_encoding(name: str) -> None:
    try:
        b"a".decode(name, "replace")
    except (LookupError, ValueError) as error:
        raise DpshiftError(f"unknown encoding {name!r}; give one such as cp1251 or gbk") from error


def wide_encoding(start: bytes) -> str | None:
    return next((name for mark, name in _WIDE_ENCODINGS.items() if re.match(mark, start)), None)


def read_lines(path: Path, legacy_encoding: str) -> list[str]:
    """Lines are UTF-8 where they can be, so that one stray byte changes only its own line."""
    if not path.exists() or path.is_dir():
        raise DpshiftError(f"there is no file {path}; give the path of a CSV or TSV file")
    raw = b"".join(_checked_blocks(path))
    for start, kind in _OTHER_FORMATS.items():
        if raw.startswith(start):
            raise DpshiftError(f"{path} is {kind}; save the table as CSV")
    if wide := wide_encoding(raw):
        raw = raw.decode(wide, "replace").encode()
    # Bytes split only at CR and LF; text would also split at U+0085 and U+2028.
    lines = [_decode(line, legacy_encoding) for line in raw.splitlines()]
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


def _decode(line: bytes, legacy_encoding: str) -> str:
    line = line.removeprefix(codecs.BOM_UTF8)
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode(legacy_encoding, "replace")

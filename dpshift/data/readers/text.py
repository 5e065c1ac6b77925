"""Decodes a text file into lines, each without regard to the others."""

import functools
import io
import json
from collections.abc import Iterator
from pathlib import Path

import ftfy

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.readers.files import read_blocks

_PACKED_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1\x15")


def read_lines(path: Path, named: str | None, usual: str | None = None) -> list[str]:
    """Reads a table's file as lines, and refuses one that is empty or not text.

    Args:
      path: the file, which may be gzipped.
      named: the encoding that the user named for this file.
      usual: an encoding to use only if the file is not in Unicode, such as the training file's.
    """
    if not path.exists() or path.is_dir():
        raise DpshiftError(f"there is no file {path}; give the path of a table's file")
    raw = b"".join(_checked_blocks(path))
    if raw.startswith(_PACKED_STARTS):
        raise DpshiftError(f"{path} is a workbook or a Parquet file; name it as a plain file")
    if usual and not named and not is_unicode(raw):
        named = usual
    elif named and not named.lower().startswith("u") and not raw.isascii() and is_unicode(raw):
        raise DpshiftError(f"{path} is in UTF-8 or UTF-16, not {named}; leave --encoding out")
    try:
        lines = decoded_lines(raw, named)
    except DpshiftError as error:
        raise DpshiftError(f"{path}: {error}") from error
    if not any(map(str.strip, lines)):
        raise DpshiftError(f"{path} is empty; export the table again")
    return lines


def decoded_lines(raw: bytes, encoding: str | None = None) -> list[str]:
    """Splits bytes into lines of text, without their ends.

    Each line is decoded alone, so no row changes how another is read. With no `encoding`, a line is
    UTF-8 if it can be, and else Windows-1252.
    """
    lines: list[str] = []
    try:
        encoding = encoding or wide_encoding(raw)
        if encoding and b"\r\n".decode(encoding, "replace") != "\r\n":
            raw, encoding = raw.decode(encoding).encode(), "utf-8"

        @functools.lru_cache(2**16)  # so that equal lines share their memory
        def decoded(line: str) -> str:
            own = line.removesuffix("\n").encode("latin-1")
            text = own.decode(encoding) if encoding else ftfy.guess_bytes(own)[0]
            return text.removeprefix("\ufeff")

        # Latin-1 keeps each byte as it is, and only finds the lines.
        lines.extend(map(decoded, io.TextIOWrapper(io.BytesIO(raw), "latin-1")))
    except UnicodeError as error:
        raise DpshiftError(
            f"it is not {encoding or 'text'} from line {len(lines) + 1} on; name its encoding with "
            "--encoding, or save it as UTF-8"
        ) from error
    return lines


def check_encoding(name: str) -> None:
    """Refuses a name that is not one of Python's text encodings."""
    try:
        b"a".decode(name, "replace")
    except (LookupError, ValueError) as error:
        raise DpshiftError(f"unknown encoding {name!r}; give one such as cp1251 or gbk") from error


def wide_encoding(start: bytes) -> str | None:
    """Returns the name of UTF-16 or UTF-32 if a file's first bytes show it, or else None.

    Such a file has to be decoded before its lines can be found.
    """
    name = json.detect_encoding(start[:4])
    return None if name.startswith("utf-8") else name


def is_unicode(raw: bytes) -> bool:
    """Returns whether a whole file is in UTF-8, UTF-16 or UTF-32."""
    return bool(wide_encoding(raw)) or raw.decode(errors="ignore").encode() == raw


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

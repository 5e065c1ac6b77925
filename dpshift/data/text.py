"""The one place where bytes become text."""

import json

import ftfy

from dpshift.checks import DpshiftError


def check_encoding(name: str) -> None:
    try:
        b"a".decode(name, "replace")
    except (LookupError, ValueError) as error:
        raise DpshiftError(f"unknown encoding {name!r}; give one such as cp1251 or gbk") from error


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, by a file's first bytes. Its lines cannot be found before it is decoded."""
    name = json.detect_encoding(start[:4])
    return None if name.startswith("utf-8") else name


def is_unicode(raw: bytes) -> bool:
    """Whether a whole file is in UTF-8, UTF-16 or UTF-32."""
    return bool(wide_encoding(raw)) or raw.decode(errors="ignore").encode() == raw


def decoded_lines(raw: bytes, encoding: str | None = None) -> list[str]:
    """Without their ends. Each line is decoded alone, so no row changes how another is read.

    With no `encoding`, a line is UTF-8 if it can be, and else Windows-1252.
    """
    lines: list[str] = []
    try:
        encoding = encoding or wide_encoding(raw)
        if encoding and b"\r\n".decode(encoding, "replace") != "\r\n":
            raw, encoding = raw.decode(encoding).encode(), "utf-8"
        # Bytes split only at CR and LF; text would also split at U+0085 and U+2028.
        for line in raw.splitlines():
            text = line.decode(encoding) if encoding else ftfy.guess_bytes(line)[0]
            lines.append(text.removeprefix("\ufeff"))
    except UnicodeError as error:
        raise DpshiftError(
            f"it is not {encoding or 'text'} from line {len(lines) + 1} on; name its encoding with "
            "--encoding, or save it as UTF-8"
        ) from error
    return lines

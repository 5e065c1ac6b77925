"""Finding and reading a dataset's files."""

import gzip
import zlib
from collections.abc import Iterable
from pathlib import Path

from dpshift.checks import DpshiftError


def first_file(candidates: Iterable[Path]) -> Path | None:
    return next((path for path in candidates if path.is_file()), None)


def damaged(path: Path | str, problem: object) -> DpshiftError:
    return DpshiftError(f"{path} is damaged or is another kind of file ({problem}); get it again")


def read_bytes(path: Path) -> bytes:
    """Unpacks gzip by content, since browsers may unpack a download and keep its name."""
    raw = path.read_bytes()
    try:
        return gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(path, error) from error

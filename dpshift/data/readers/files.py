"""Finds a dataset's files, and reads their bytes within the limits on size."""

import contextlib
import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dpshift import limits
from dpshift.checks import DpshiftError

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
_BLOCK_BYTES = 2**20
# Past this much, a packed file's whole size is projected from how well it has packed so far.
_SAMPLE_BYTES = 64 * 2**20


def first_file(candidates: Iterable[Path]) -> Path | None:
    """Returns the first of the paths that is a file, or None."""
    return next((path for path in candidates if path.is_file()), None)


def locate(folder: Path | None, subfolders: Sequence[str], name: str, *spellings: str) -> Path:
    """Finds a file in `folder` or in one of its `subfolders`.

    Args:
      folder: the user's data folder, if one was named.
      subfolders: where the dataset is usually kept within it.
      name: the file's usual name.
      *spellings: its other names, which may be patterns.

    Raises:
      DpshiftError: if it is not there. If it is a level or two away, the message names that folder.
    """
    fix = f"set data_dir to the folder that holds {subfolders[0]}/{name}; see `dpshift datasets`"
    if folder is None:
        raise DpshiftError(f"found no {name}; {fix}")

    def matches(places: Iterable[Path], depth: str = "") -> Iterator[Path]:
        patterns = [depth + spelling for spelling in (name, *spellings)]
        found = (path for place in places for p in patterns for path in sorted(place.glob(p)))
        return (path for path in found if not path.name.startswith("."))

    if path := first_file(matches([*(folder / sub for sub in subfolders), folder])):
        return path
    nearby = (matches([folder / ".."]), matches([folder], "*/"), matches([folder], "*/*/"))
    if path := first_file(itertools.chain(*nearby)):
        above = name.count("/") if path.match(name) else 0  # the name may include its folder
        fix = f"if it is {path.resolve()}, set data_dir to {path.resolve().parents[above]}"
    raise DpshiftError(f"{folder} has no {name}; {fix}")


def damaged(path: Path | str, problem: object) -> DpshiftError:
    """Returns the error for a file whose content is not as its format requires."""
    return DpshiftError(f"{path} is damaged or is another kind of file ({problem}); get it again")


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Names the file when a library fails on its content, whatever kind of error it raises."""
    try:
        yield
    except (DpshiftError, ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise damaged(path, str(error).strip().partition("\n")[0][:120]) from error


def unpacked(raw: io.BufferedReader) -> io.BufferedReader | gzip.GzipFile:
    """Returns `raw`, or its content if it is gzipped.

    The first bytes decide, since a browser may unpack a download and keep its name.
    """
    return gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw


def read_bytes(path: Path) -> bytes:
    """Reads a whole file, unpacked if it is gzipped."""
    return b"".join(read_blocks(path))


def read_blocks(path: Path) -> Iterator[bytes]:
    """Yields a file's unpacked bytes, and stops early if they would be too many to hold."""
    stored, size = path.stat().st_size, 0  # a pipe has no size
    limits.FILE_BYTES.check(path, stored)
    with path.open("rb") as raw:
        file = unpacked(raw)
        try:
            while block := file.read(_BLOCK_BYTES):
                size += len(block)
                limits.FILE_BYTES.check(path, size, "holds at least")
                if file is not raw and stored and size > _SAMPLE_BYTES:
                    limits.FILE_BYTES.check(path, size * stored // raw.tell(), "unpacks to about")
                yield block
        except GZIP_ERRORS as error:
            raise damaged(path, error) from error

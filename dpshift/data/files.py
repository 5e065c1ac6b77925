"""Finding and reading a dataset's files."""

import contextlib
import gzip
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dpshift.checks import DpshiftError


def first_file(candidates: Iterable[Path]) -> Path | None:
    return next((path for path in candidates if path.is_file()), None)


def locate(folder: Path | None, subfolders: Sequence[str], name: str, *spellings: str) -> Path:
    """A file in `folder` or in one of its `subfolders`. Other spellings may be patterns."""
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
        fix = f"if it is {path.resolve()}, set data_dir to {path.resolve().parent}"
    raise DpshiftError(f"{folder} has no {name}; {fix}")


def damaged(path: Path | str, problem: object) -> DpshiftError:
    return DpshiftError(f"{path} is damaged or is another kind of file ({problem}); get it again")


@contextlib.contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Names the file when a library fails on its content, whatever kind of error it raises."""
    try:
        yield
    except (DpshiftError, MemoryError, PermissionError):
        raise
    except Exception as error:
        raise damaged(path, str(error).strip().partition("\n")[0][:120]) from error


def read_bytes(path: Path) -> bytes:
    """Unpacks gzip by content, since browsers may unpack a download and keep its name."""
    raw = path.read_bytes()
    try:
        return gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        raise damaged(path, error) from error

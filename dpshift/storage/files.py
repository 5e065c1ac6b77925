"""Writing files that people keep: whole or not at all, by one writer, and over none of theirs."""

import contextlib
import errno
import os
import re
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from dpshift.checks import DpshiftError

_FORMULA_START = re.compile(r"^(?=[=+\-@\t\r'])")
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def write_text(path: Path, text: str) -> None:
    """Replaces the file whole with `text` in UTF-8."""
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces the file whole with `content`."""
    with replacing(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, *, is_secret: bool = False) -> Iterator[BinaryIO]:
    """Opens a draft that replaces the file once it is whole, so a crash leaves the old one.

    Only its owner may read a file that `is_secret`.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")  # workers may race
    mode = 0o600 if is_secret else 0o666
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # or a host that fails could leave the new name empty
        draft.replace(path)
    except OSError as error:
        error.filename = str(path)  # a full disk names no file, and a draft means nothing to users
        raise
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path, of: str | re.Pattern[str] | None = None) -> None:
    """Removes the drafts that a killed writer left. No other writer may be at work.

    `of` is one file's name, a pattern of names, or None for all.
    """
    names = re.escape(of) if isinstance(of, str) else of.pattern if of else ".+"
    for draft in folder.glob(".*.tmp"):
        if re.fullmatch(rf"\.(?:{names})\.[0-9a-f]{{8}}\.tmp", draft.name):
            draft.unlink(missing_ok=True)


def require_parent(path: Path) -> None:
    """Refuses a path whose folder does not exist."""
    if not path.parent.is_dir():
        raise DpshiftError(f"there is no folder {path.parent}; create it or choose another")


def refuse_foreign(path: Path, mark: bytes | None = None) -> None:
    """Refuses to go on if `path` holds something that dpshift did not write.

    dpshift's own files match the pattern `mark` in their first 4 kB. Without a `mark`, whatever is
    there is someone else's.
    """
    if mark and path.is_file():
        with path.open("rb") as file:
            if re.search(mark, file.read(4096)):
                return
    if os.path.lexists(path):
        raise DpshiftError(f"dpshift did not write {path}; move it, or choose another folder")


@contextlib.contextmanager
def holding(lock_file: Path, guarded: Path) -> Iterator[None]:
    """Holds a lock that refuses a second writer of `guarded`. It ends with its process."""
    # A soft lock is a marker, which no other host would reclaim from a killed job.
    lock = filelock.FileLock(lock_file, timeout=0, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise DpshiftError(
            f"another process is writing to {guarded}; wait for it, stop it, or write elsewhere"
        ) from error
    except (NotImplementedError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise
        warnings.warn(f"the disk of {guarded} has no locks; start no second writer", stacklevel=1)
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Makes this process the only writer of a file, and clears away its old drafts."""
    with holding(path.with_name(f".{path.name}.lock"), path):
        remove_drafts(path.parent, path.name)
        yield


def as_text_cell(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    return _FORMULA_START.sub("'", text)

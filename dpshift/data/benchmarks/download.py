"""Downloads a dataset's files. Nothing is kept before its checksum matches."""

import hashlib
import http.client
import os
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.progress import LOGGER, ProgressLog
from dpshift.version import __version__

_HEADERS = {"User-Agent": f"dpshift/{__version__}"}  # some hosts turn urllib's own away


class Download(NamedTuple):
    """One address, whose files go to `subfolder`. A tar archive is unpacked.

    Attributes:
      checksums: SHA-256 by file name. For a zip archive they are those of the members to keep,
        since its publisher may pack them anew.
    """

    url: str
    subfolder: str
    checksums: Mapping[str, str]


def fetch(downloads: Sequence[Download], folder: Path) -> None:
    """Downloads into `folder`, and replaces no file there.

    It keeps all the files or none, since a part would pass for the dataset.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
        drafts = Path(scratch)
        for download in downloads:
            try:
                _unpacked(download, drafts / download.subfolder)
            except DpshiftError as error:
                raise DpshiftError(
                    f"{error}, or fetch it by hand into {folder / download.subfolder}"
                ) from error
        for path in sorted(path for path in drafts.rglob("*") if path.is_file()):
            kept = folder / path.relative_to(drafts)
            if not os.path.lexists(kept):
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, kept)


def _unpacked(download: Download, drafts: Path) -> None:
    drafts.mkdir(parents=True, exist_ok=True)
    received = drafts / PurePosixPath(download.url).name
    _receive(download.url, received)
    if received.suffix == ".zip":
        _unzip(download, received)
    for name, wanted in download.checksums.items():
        with (drafts / name).open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != wanted:
            raise DpshiftError(
                f"{name} from {download.url} has SHA-256 {found}, not {wanted}, and was "
                "discarded; try again"
            )
    if ".tar" in received.suffixes:
        _untar(received)


def _untar(path: Path) -> None:
    """Unpacks plain files only. `extractall` has no safe filter before Python 3.11.4."""
    with tarfile.open(path) as archive:
        for member in archive:
            if not (packed := member.isfile() and archive.extractfile(member)):
                continue
            target = (path.parent / member.name).resolve()
            if not target.is_relative_to(path.parent.resolve()):
                raise DpshiftError(f"{path.name} would write outside its folder; try again")
            target.parent.mkdir(parents=True, exist_ok=True)
            with packed, target.open("wb") as file:
                shutil.copyfileobj(packed, file)
    path.unlink()


def _receive(url: str, path: Path) -> None:
    LOGGER.info("downloading %s", url)
    request = urllib.request.Request(url, headers=_HEADERS)
    try:
        with urllib.request.urlopen(request, timeout=60) as response, path.open("wb") as file:
            length = response.headers.get("Content-Length", "")
            announced = int(length) if length.isdecimal() else 0
            limits.DOWNLOAD_BYTES.check(url, announced)
            progress = ProgressLog(path.name, announced)
            while block := response.read(2**20):
                limits.DOWNLOAD_BYTES.check(url, file.tell() + len(block), "has at least")
                file.write(block)
                progress.show(file.tell())
    except (OSError, http.client.HTTPException) as error:
        raise DpshiftError(
            f"cannot download {url} ({error}); its host may be down, so check the connection and "
            "the free space and try later"
        ) from error


def _unzip(download: Download, path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(member).name: member for member in archive.namelist()}
            for name in download.checksums:
                member = archive.getinfo(members[name])
                limits.DOWNLOAD_BYTES.check(f"{download.url}: {name}", member.file_size)
                with archive.open(member) as packed, (path.parent / name).open("wb") as file:
                    shutil.copyfileobj(packed, file)
    except (zipfile.BadZipFile, KeyError, EOFError, zlib.error) as error:
        raise DpshiftError(
            f"{download.url} is not the expected archive ({error}); try again"
        ) from error
    path.unlink()

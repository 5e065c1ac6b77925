"""Fetching a dataset's files. Nothing is kept or unpacked before its checksum matches."""

import hashlib
import http.client
import shutil
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dpshift import limits
from dpshift.checks import DpshiftError
from dpshift.data.status import LOGGER, Status


class Download(NamedTuple):
    """One address, whose files go to `subfolder`. A tar archive is unpacked.

    Attributes:
      checksums: SHA-256 by file name. For a zip archive they are those of the members to keep,
        since its publisher may pack them anew.
    """

    url: str
    subfolder: str
    checksums: Mapping[str, str]


def fetch(download: Download, folder: Path) -> None:
    """Replaces no file."""
    target = folder / download.subfolder
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
        drafts = Path(scratch)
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
                    "discarded; try again, or fetch it by hand"
                )
        if ".tar" in received.suffixes:
            with tarfile.open(received) as archive:
                archive.extractall(drafts, filter="data")
            received.unlink()
        for path in sorted(path for path in drafts.rglob("*") if path.is_file()):
            kept = target / path.relative_to(drafts)
            if not kept.exists():
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, kept)


def _receive(url: str, path: Path) -> None:
    LOGGER.info("downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
            length = response.headers.get("Content-Length", "")
            announced = int(length) if length.isdecimal() else 0
            limits.DOWNLOAD_BYTES.check(url, announced)
            status = Status(path.name, announced)
            while block := response.read(2**20):
                limits.DOWNLOAD_BYTES.check(url, file.tell() + len(block), "has at least")
                file.write(block)
                status.show(file.tell())
    except (OSError, http.client.HTTPException) as error:
        raise DpshiftError(
            f"cannot download {url} ({getattr(error, 'reason', error)}); check the connection and "
            "the free space, or fetch it by hand"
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
            f"{download.url} is not the expected archive ({error}); try again, or fetch it by hand"
        ) from error
    path.unlink()

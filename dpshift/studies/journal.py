"""The runs of a study that is under way, a file each, so that no crash can lose one."""

import contextlib
import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dpshift.checks import DpshiftError
from dpshift.storage import files
from dpshift.studies import store
from dpshift.studies.config import flatten
from dpshift.studies.metrics import Row
from dpshift.studies.runs import Run

FOLDER = "finished-runs"
PERSONS = "who is protected"
# They join an identity only where they have an effect, so that older journals keep their names.
UNLESS_SET = {"tuning": "free", "erm.epochs": 0, "shift.examples": 0}
OPTIONAL = (*UNLESS_SET, PERSONS)
_ROWS, _CHECKPOINT = ".json.gz", ".npz"
# Whatever else the folder holds is the user's.
OWN_NAME = re.compile(
    r"study\.json|worker-\d+\.(lock|card)|[0-9a-f]{12}-\d+-[0-9a-f]{12}\.(json\.gz|npz)"
)


def record_path(folder: Path) -> Path:
    return folder / FOLDER / "study.json"


def own_files(folder: Path) -> list[Path]:
    return [path for path in (folder / FOLDER).glob("*") if OWN_NAME.fullmatch(path.name)]


def refuse_foreign(folder: Path) -> None:
    """Files of the user's that stand where the journal or its record would."""
    if (folder / FOLDER).is_file():
        files.refuse_foreign(folder / FOLDER)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        store.read_record(record_path(folder))


def identity(record: dict[str, Any]) -> dict[str, Any]:
    """What two attempts at one study have in common."""
    data, found = record["data"], flatten(record["config"])
    found |= {"data.dir": None, "the data": data["fingerprint"]}
    found |= {PERSONS: data["persons_fingerprint"]} if "persons" in data else {}
    found.pop("protect", None)
    return dict(setting for setting in found.items() if setting not in UNLESS_SET.items())


def _short(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def digest(record: dict[str, Any]) -> str:
    return _short([identity(record), record["own_parts"]])


def _path(folder: Path, study: str, number: int, run: Run, suffix: str = _ROWS) -> Path:
    """Neither another study, nor a release that orders its runs otherwise, will find this file."""
    return folder / FOLDER / f"{study}-{number}-{_short([run.label, run.settings])}{suffix}"


def begin(folder: Path, record: dict[str, Any]) -> None:
    if not holds_work(folder):
        (folder / FOLDER).mkdir(exist_ok=True)
        store.save_record(record_path(folder), record | {"runs_done": 0}, 0)


def holds_work(folder: Path) -> bool:
    """A study that failed before it saved anything has no claim to its folder."""
    saved = (path.name.endswith((_ROWS, _CHECKPOINT)) for path in own_files(folder))
    return record_path(folder).is_file() and any(saved)


def checkpoint_path(folder: Path, record: dict[str, Any], number: int, run: Run) -> Path:
    return _path(folder, digest(record), number, run, _CHECKPOINT)


def add(folder: Path, record: dict[str, Any], number: int, run: Run, rows: list[Row]) -> None:
    if not record_path(folder).exists():
        begin(folder, record)
    text = json.dumps(rows, default=lambda number: number.item())
    files.write_bytes(_path(folder, digest(record), number, run), gzip.compress(text.encode(), 1))
    checkpoint_path(folder, record, number, run).unlink(missing_ok=True)


def _rows(path: Path) -> list[Row] | None:
    """None for a damaged file, whose run is simply made again."""
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except (FileNotFoundError, EOFError, ValueError, gzip.BadGzipFile, zlib.error):
        return None


def finished(folder: Path, record: dict[str, Any], runs: Sequence[Run]) -> dict[int, list[Row]]:
    """The rows of each of `runs` that is in the journal, by its place."""
    study = digest(record)
    found = {number: _rows(_path(folder, study, number, run)) for number, run in enumerate(runs)}
    return {number: rows for number, rows in found.items() if rows is not None}


def results(record: dict[str, Any], rows: dict[int, list[Row]]) -> store.Results:
    table = store.as_table([row for number in sorted(rows) for row in rows[number]])
    return store.Results(table, record | {"runs_done": len(rows)})


def remove(folder: Path) -> None:
    """Leaves the folder if it holds anything else."""
    with contextlib.suppress(OSError):
        files.remove_drafts(folder / FOLDER, OWN_NAME)
        for path in own_files(folder):
            path.unlink(missing_ok=True)
        (folder / FOLDER).rmdir()


def holds_a_study(folder: Path) -> bool:
    return (folder / store.CONFIG).is_file() or holds_work(folder)


def load(folder: Path) -> store.Results:
    """A folder's whole results if it has them, and otherwise all the runs that have finished."""
    stored = folder / store.CONFIG
    if not holds_work(folder) or (
        stored.is_file() and store.is_complete(store.read_record(stored))
    ):
        return store.load(folder)
    record = store.read_record(record_path(folder))
    paths = [path for path in own_files(folder) if path.match(f"{digest(record)}-*{_ROWS}")]
    found = {int(path.name.split("-")[1]): _rows(path) for path in paths}
    kept = {number: rows for number, rows in found.items() if rows is not None}
    if not kept:
        raise DpshiftError(f"no run in {folder} has finished yet; let its study go on")
    return results(record, kept)

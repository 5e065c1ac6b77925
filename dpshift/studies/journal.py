"""The runs of a study that is under way, a file each, so that no crash can lose one."""

import contextlib
import gzip
import hashlib
import json
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dpshift.checks import DpshiftError
from dpshift.storage import files
from dpshift.studies import results, store
from dpshift.studies.base import PlannedRun, Row
from dpshift.studies.config import defaults_under, flatten
from dpshift.studies.shift import fingerprints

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


def holds_work(folder: Path) -> bool:
    """A study that failed before it saved anything has no claim to its folder."""
    saved = (path.name.endswith((_ROWS, _CHECKPOINT)) for path in own_files(folder))
    return record_path(folder).is_file() and any(saved)


def _rows(path: Path) -> list[Row] | None:
    """None for a damaged file, whose run is simply made again."""
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except (FileNotFoundError, EOFError, ValueError, gzip.BadGzipFile, zlib.error):
        return None


def as_results(record: dict[str, Any], rows: dict[int, list[Row]]) -> results.Results:
    table = store.as_table([row for number in sorted(rows) for row in rows[number]])
    return results.Results(table, record | {"runs_done": len(rows)})


def remove(folder: Path) -> None:
    """Leaves the folder if it holds anything else."""
    with contextlib.suppress(OSError):
        files.remove_drafts(folder / FOLDER, OWN_NAME)
        for path in own_files(folder):
            path.unlink(missing_ok=True)
        (folder / FOLDER).rmdir()


def holds_a_study(folder: Path) -> bool:
    return (folder / store.CONFIG).is_file() or holds_work(folder)


def load(folder: Path) -> results.Results:
    """A folder's whole results if it has them, and otherwise all the runs that have finished."""
    stored = folder / store.CONFIG
    if not holds_work(folder) or (
        stored.is_file() and results.is_complete(store.read_record(stored))
    ):
        return store.load(folder)
    record = store.read_record(record_path(folder))
    paths = [path for path in own_files(folder) if path.match(f"{digest(record)}-*{_ROWS}")]
    found = {int(path.name.split("-")[1]): _rows(path) for path in paths}
    kept = {number: rows for number, rows in found.items() if rows is not None}
    if not kept:
        raise DpshiftError(f"no run in {folder} has finished yet; let its study go on")
    return as_results(record, kept)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DpshiftError(
            f"cannot write to the folder {folder} ({error.strerror}); choose another"
        ) from error


def check_folder(folder: Path, record: dict[str, Any]) -> bool:
    """Refuses a folder with another study's results, and says whether it holds this one's whole."""
    refuse_foreign(folder)
    paths = [folder / store.CONFIG] * (folder / store.CONFIG).is_file()
    paths += [record_path(folder)] * holds_work(folder)
    if not paths and (folder / store.RESULTS).is_file():
        raise DpshiftError(f"{folder} holds someone else's {store.RESULTS}; choose another folder")
    records = [store.read_record(path) for path in paths]
    for stored in records:
        if changed := _difference(stored, record):
            raise DpshiftError(
                f"{folder} holds results that differ in {changed}; choose another folder, or "
                "delete that one"
            )
    return any(map(results.is_complete, records))


def finished_results(folder: Path) -> results.Results | None:
    """Those of a folder that `check` found whole, whichever versions made them, unless damaged."""
    with contextlib.suppress(DpshiftError, FileNotFoundError):
        return store.load(folder)
    return None


def _lock(folder: Path, worker: int) -> Path:
    return folder / FOLDER / f"worker-{worker}.lock"


@contextlib.contextmanager
def writing(folder: Path, worker: int) -> Iterator[None]:
    """Holds this worker's place. Those of the others are free until `refuse_strangers`."""
    (folder / FOLDER).mkdir(exist_ok=True)
    with files.holding(_lock(folder, worker), folder):
        try:
            yield
        finally:
            own = {_lock(folder, worker), record_path(folder)}
            if set(own_files(folder)) <= own:
                remove(folder)


def refuse_other_writers(folder: Path, team: Sequence[int]) -> None:
    """Such as the survivors of an earlier job. One who is alone also clears away drafts."""
    own = {_lock(folder, worker) for worker in team}
    for lock in {path for path in own_files(folder) if path.suffix == ".lock"} - own:
        with files.holding(lock, folder):
            pass
    if len(team) == 1:
        files.remove_drafts(folder / FOLDER, OWN_NAME)
        for name in (store.RESULTS, store.CONFIG):
            files.remove_drafts(folder, name)


class Journal:
    """Keeps one study's finished runs and checkpoints in `folder`, by each run's number."""

    def __init__(self, folder: Path, record: dict[str, Any], runs: Sequence[PlannedRun]) -> None:
        # Files are named by a digest of all the settings. A study that goes on under a release with
        # more settings, such as a new method's, must keep the name that it began with.
        if holds_work(folder):
            with contextlib.suppress(FileNotFoundError):  # another worker has just finished it
                began = store.read_record(record_path(folder))
                record = record if _difference(began, record) else began
        self.folder, self._record, self._runs = folder, record, runs
        self._study = digest(record)

    def begin(self) -> None:
        """Stores the study's record, unless the journal is under way."""
        if not holds_work(self.folder):
            (self.folder / FOLDER).mkdir(exist_ok=True)
            store.save_record(record_path(self.folder), self._record | {"runs_done": 0}, 0)

    def add(self, number: int, rows: list[Row]) -> None:
        """Stores the rows of a finished run, and deletes its checkpoint."""
        if not record_path(self.folder).exists():
            self.begin()
        text = json.dumps(rows, default=lambda value: value.item())
        files.write_bytes(self._path(number, _ROWS), gzip.compress(text.encode(), 1))
        self.checkpoint_path(number).unlink(missing_ok=True)

    def finished(self) -> dict[int, list[Row]]:
        """The rows of every finished run, by its number."""
        found = {number: _rows(self._path(number, _ROWS)) for number in range(len(self._runs))}
        return {number: rows for number, rows in found.items() if rows is not None}

    def checkpoint_path(self, number: int) -> Path:
        """Where a run is saved while it trains."""
        return self._path(number, _CHECKPOINT)

    def _path(self, number: int, suffix: str) -> Path:
        """Neither another study, nor a release that orders its runs otherwise, finds this file."""
        run = self._runs[number]
        name = f"{self._study}-{number}-{_short([run.label, run.settings])}{suffix}"
        return self.folder / FOLDER / name


def _difference(stored: dict[str, Any], record: dict[str, Any]) -> str:
    """The first thing in which a stored study differs from this one, or "" if it is the same."""
    old, new = identity(stored), identity(record)
    # A setting that is newer than the folder was at its default.
    defaults = flatten(json.loads(defaults_under(new).to_json()))
    names = ("study", *new, *OPTIONAL)
    old, new = defaults | old, defaults | new
    changed = [name for name in names if old.get(name) != new.get(name)]
    return changed[0] if changed else fingerprints.difference(stored, record)

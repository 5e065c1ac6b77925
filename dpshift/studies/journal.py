"""The folder of a study that is under way, kept so that no crash loses a finished run.

Each finished run is one file in the subfolder `finished-runs`, the journal, until all are in
`results.csv`. A folder belongs to one study, and locks keep a second job from writing to it.
"""

import contextlib
import enum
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
from dpshift.storage.identity import check_same_run, differences
from dpshift.studies import extension, results, store
from dpshift.studies.base import PlannedRun, Row
from dpshift.studies.config import defaults_under, flatten
from dpshift.studies.shift import fingerprints

FOLDER = "finished-runs"
_ROWS, _CHECKPOINT = ".json.gz", ".npz"
# The files that dpshift writes in `FOLDER`. Any other is the user's.
_FILE_NAME = re.compile(
    r"study\.json|rounds\.lock|worker-\d+\.(lock|card)"
    r"|[0-9a-f]{12}-\d+-[0-9a-f]{12}\.(json\.gz|npz)"
)
PERSONS = "who is protected"
# These settings join a study's identity only if changed, so that older journals keep their names.
_UNLESS_SET = {
    "tuning": "free",
    "erm.epochs": 0,
    "shift.examples": 0,
    "features.normalization": "row",
    "features.noise_multiplier": 8.0,
}
_WHOLE_NUMBERS = (
    "if the table is unchanged, it was read with no whole numbers as codes; set data.numeric to "
    "the columns that its report lists as standardised numbers, or choose another folder"
)
_OPTIONAL = (*_UNLESS_SET, PERSONS)


class Journal:
    """Keeps one study's finished runs and checkpoints in `folder`, by each run's number."""

    def __init__(
        self, folder: Path | None, record: dict[str, Any], runs: Sequence[PlannedRun]
    ) -> None:
        # Files are named by a digest of all the settings. A study that goes on under a release with
        # more settings, such as a new method's, must keep the name that it began with.
        if folder and holds_work(folder):
            with contextlib.suppress(FileNotFoundError):  # another worker has just finished it
                began = store.read_record(record_path(folder))
                record = record if _differences(began, record) else began
        self.folder, self._record, self._runs = folder or Path(), record, runs
        self._study = digest(record)

    def begin(self) -> None:
        """Stores the study's record, unless the journal is under way."""
        if not holds_work(self.folder):
            self._save_record()

    def expect(self, runs: int) -> None:
        """Stores how many runs are planned, now that a further round has begun."""
        self._record = self._record | {"runs_planned": runs}
        self._save_record()

    def _save_record(self) -> None:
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
        names = (path.name for path in _journal_files(self.folder) if path.name.endswith(_ROWS))
        numbers = {int(name.split("-")[1]) for name in names} & {*range(len(self._runs))}
        found = {number: _rows(self._path(number, _ROWS)) for number in numbers}
        return {number: rows for number, rows in found.items() if rows is not None}

    def checkpoint_path(self, number: int) -> Path:
        """Where a run is saved while it trains."""
        return self._path(number, _CHECKPOINT)

    def _path(self, number: int, suffix: str) -> Path:
        """Neither another study, nor a release that orders its runs otherwise, finds this file."""
        run = self._runs[number]
        label = run.label.replace("DP-SGD", "SL")  # as stored journals have it
        name = f"{self._study}-{number}-{_short([label, run.settings])}{suffix}"
        return self.folder / FOLDER / name


def as_results(record: dict[str, Any], rows: dict[int, list[Row]]) -> results.Results:
    """Joins the rows of finished runs, which are keyed by each run's number, into `Results`."""
    table = store.as_table([row for number in sorted(rows) for row in rows[number]])
    seeds = sorted(table.seed.dropna().unique().tolist())
    return results.Results(table, record | {"runs_done": len(rows), "seeds": seeds})


def load(folder: Path) -> results.Results:
    """Reads a folder's complete results, or else those of the runs that have finished."""
    stored = folder / store.CONFIG
    if not holds_work(folder) or (
        stored.is_file() and results.is_complete(store.read_record(stored))
    ):
        return store.load(folder)
    record = store.read_record(record_path(folder))
    paths = [path for path in _journal_files(folder) if path.match(f"{digest(record)}-*{_ROWS}")]
    found = {int(path.name.split("-")[1]): _rows(path) for path in paths}
    kept = {number: rows for number, rows in found.items() if rows is not None}
    if not kept:
        raise DpshiftError(f"no run in {folder} has finished yet; let its study go on")
    return as_results(record, kept)


def finished_results(folder: Path) -> results.Results | None:
    """Reads the results of a folder that `check_folder` found complete; None if damaged."""
    with contextlib.suppress(DpshiftError, FileNotFoundError):
        return store.load(folder)
    return None


def stored_record(folder: Path) -> dict[str, Any] | None:
    """The record of the study that a folder holds, if any."""
    if (folder / store.CONFIG).is_file():
        return store.read_record(folder / store.CONFIG)
    return store.read_record(record_path(folder)) if holds_work(folder) else None


def holds_a_study(folder: Path) -> bool:
    """Whether a folder holds a study, finished or not."""
    return (folder / store.CONFIG).is_file() or holds_work(folder)


def holds_work(folder: Path) -> bool:
    """Whether the journal holds a run or a checkpoint. Until then the folder is unclaimed."""
    saved = (path.name.endswith((_ROWS, _CHECKPOINT)) for path in _journal_files(folder))
    return record_path(folder).is_file() and any(saved)


def remove(folder: Path) -> None:
    """Deletes the journal's files, and its subfolder unless the user has put something there."""
    with contextlib.suppress(OSError):
        files.remove_drafts(folder / FOLDER, _FILE_NAME)
        for path in _journal_files(folder):
            path.unlink(missing_ok=True)
        (folder / FOLDER).rmdir()


def record_path(folder: Path) -> Path:
    """Where the journal keeps the record of its study."""
    return folder / FOLDER / "study.json"


def _journal_files(folder: Path) -> list[Path]:
    return [path for path in (folder / FOLDER).glob("*") if _FILE_NAME.fullmatch(path.name)]


def _rows(path: Path) -> list[Row] | None:
    """Reads a run's file. One that is missing or damaged gives None, and the run is made again."""
    try:
        return json.loads(gzip.decompress(path.read_bytes()))
    except (FileNotFoundError, EOFError, ValueError, gzip.BadGzipFile, zlib.error):
        return None


def make_folder(folder: Path) -> None:
    """Makes a study's folder, and checks that it can be written to."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DpshiftError(
            f"cannot write to the folder {folder} ({error.strerror}); choose another"
        ) from error


class Holds(enum.Enum):
    """What a folder holds of a study."""

    UNFINISHED = enum.auto()  # or nothing
    FINISHED = enum.auto()
    SMALLER = enum.auto()  # the same study finished with fewer seeds or methods


def check_folder(folder: Path, record: dict[str, Any]) -> Holds:
    """Refuses a folder that holds another study, and says what it holds of this one."""
    refuse_foreign(folder)
    paths = [folder / store.CONFIG] * (folder / store.CONFIG).is_file()
    paths += [record_path(folder)] * holds_work(folder)
    if not paths and (folder / store.RESULTS).is_file():
        raise DpshiftError(f"{folder} holds someone else's {store.RESULTS}; choose another folder")
    holds = Holds.UNFINISHED
    for stored in map(store.read_record, paths):
        differing, fix = _differences(stored, record), "choose another folder, or delete that one"
        fixed = differing
        if differing and extension.is_extensible(stored):
            fixed = [name for name in differing if not extension.may_differ(name, stored)]
        if results.is_complete(stored):
            holds, differing = Holds.SMALLER if differing else Holds.FINISHED, fixed
        elif not fixed:
            fix = "finish it as it began before you extend it, or choose another folder"
        data = stored["config"]["data"]
        if "the data" in differing and data.get("label") and "numeric" not in data:
            fix = _WHOLE_NUMBERS
        check_same_run(folder, differing, fix=fix, holds="a study")
    return holds


def refuse_foreign(folder: Path) -> None:
    """Refuses a folder where a file of the user's has the name of the journal or of its record."""
    if (folder / FOLDER).is_file():
        files.refuse_foreign(folder / FOLDER)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        store.read_record(record_path(folder))


def _differences(stored: dict[str, Any], record: dict[str, Any]) -> list[str]:
    """The settings, data and custom parts in which a stored study differs from this one."""
    old, new = identity(stored), identity(record)
    # A setting that is newer than the folder was at its default.
    defaults = flatten(json.loads(defaults_under(new).to_json()))
    old = {name: old.get(name, defaults.get(name)) for name in ("study", *new, *_OPTIONAL)}
    return differences(old, defaults | new) + fingerprints.changed_parts(stored, record)


def identity(record: dict[str, Any]) -> dict[str, Any]:
    """The settings and fingerprints that must agree for two records to be of the same study."""
    data, found = record["data"], flatten(record["config"])
    found |= {"data.dir": None, "the data": data["fingerprint"]}
    found |= {PERSONS: data["persons_fingerprint"]} if "persons" in data else {}
    for name in ("protect", "data.numeric", "widen"):  # the fingerprints and the grids cover these
        found.pop(name, None)
    return dict(setting for setting in found.items() if setting not in _UNLESS_SET.items())


def digest(record: dict[str, Any]) -> str:
    """A short hash of a study's identity."""
    return _short([identity(record), record["own_parts"]])


def _short(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


@contextlib.contextmanager
def writing(folder: Path, worker: int) -> Iterator[None]:
    """Holds this worker's lock on the folder, and afterwards deletes a journal that has no work."""
    (folder / FOLDER).mkdir(exist_ok=True)
    with files.holding(_lock(folder, worker), folder):
        try:
            yield
        finally:
            ours = {_lock(folder, worker), record_path(folder)}
            if set(_journal_files(folder)) <= ours:
                remove(folder)


def leading(folder: Path) -> contextlib.AbstractContextManager[None]:
    """The lock of the one worker, of several, that makes a study's later rounds."""
    (folder / FOLDER).mkdir(exist_ok=True)
    return files.holding(folder / FOLDER / "rounds.lock", folder)


def refuse_other_writers(folder: Path, workers: Sequence[int]) -> None:
    """Refuses to go on if a process outside `workers`, such as an earlier job's, holds a lock.

    A worker that is alone also deletes the temporary files that a killed one left.
    """
    ours = {_lock(folder, worker) for worker in workers}
    for lock in {path for path in _journal_files(folder) if path.suffix == ".lock"} - ours:
        with files.holding(lock, folder):
            pass
    if len(workers) == 1:
        files.remove_drafts(folder / FOLDER, _FILE_NAME)
        for name in (store.RESULTS, store.CONFIG):
            files.remove_drafts(folder, name)


def _lock(folder: Path, worker: int) -> Path:
    return folder / FOLDER / f"worker-{worker}.lock"

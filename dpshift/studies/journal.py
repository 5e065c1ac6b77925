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
from dpshift.studies import config as configs
from dpshift.studies import results, store
from dpshift.studies.base import PlannedRun, Row
from dpshift.studies.config import flatten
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


def _path(folder: Path, study: str, number: int, run: PlannedRun, suffix: str = _ROWS) -> Path:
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


def checkpoint_path(folder: Path, record: dict[str, Any], number: int, run: PlannedRun) -> Path:
    return _path(folder, digest(record), number, run, _CHECKPOINT)


def add(
    folder: Path, record: dict[str, Any], number: int, run: PlannedRun, rows: list[Row]
) -> None:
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


def finished(
    folder: Path, record: dict[str, Any], runs: Sequence[PlannedRun]
) -> dict[int, list[Row]]:
    """The rows of each of `runs` that is in the journal, by its place."""
    study = digest(record)
    found = {number: _rows(_path(folder, study, number, run)) for number, run in enumerate(runs)}
    return {number: rows for number, rows in found.items() if rows is not None}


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


_ANOTHER = "choose another folder, or delete that one"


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
        old, new = identity(stored), identity(record)
        # A setting that is newer than the folder was at its default.
        defaults = configs.flatten(json.loads(configs.defaults_under(new).to_json()))
        names = ("study", *new, *OPTIONAL)
        old, new = defaults | old, defaults | new
        if changed := [name for name in names if old.get(name) != new.get(name)]:
            raise DpshiftError(f"{folder} holds results that differ in {changed[0]}; {_ANOTHER}")
        if part := fingerprints.difference(stored, record):
            raise DpshiftError(f"{folder} holds results that differ in {part}; {_ANOTHER}")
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

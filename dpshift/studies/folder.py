"""Whose a study's folder is: one study's, and at any moment one team's to write to."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dpshift.checks import DpshiftError
from dpshift.storage import files
from dpshift.studies import config as configs
from dpshift.studies import journal, probes, store

_ANOTHER = "choose another folder, or delete that one"


def make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise DpshiftError(
            f"cannot write to the folder {folder} ({error.strerror}); choose another"
        ) from error


def check(folder: Path, record: dict[str, Any]) -> bool:
    """Refuses a folder with another study's results, and says whether it holds this one's whole."""
    journal.refuse_foreign(folder)
    paths = [folder / store.CONFIG] * (folder / store.CONFIG).is_file()
    paths += [journal.record_path(folder)] * journal.holds_work(folder)
    if not paths and (folder / store.RESULTS).is_file():
        raise DpshiftError(f"{folder} holds someone else's {store.RESULTS}; choose another folder")
    records = [store.read_record(path) for path in paths]
    for stored in records:
        old, new = journal.identity(stored), journal.identity(record)
        # A setting that is newer than the folder was at its default.
        defaults = configs.flatten(json.loads(configs.defaults_under(new).to_json()))
        names = ("study", *new, *journal.OPTIONAL)
        old, new = defaults | old, defaults | new
        if changed := [name for name in names if old.get(name) != new.get(name)]:
            raise DpshiftError(f"{folder} holds results that differ in {changed[0]}; {_ANOTHER}")
        if part := probes.difference(stored, record):
            raise DpshiftError(f"{folder} holds results that differ in {part}; {_ANOTHER}")
    return any(map(store.is_complete, records))


def finished_results(folder: Path) -> store.Results | None:
    """Those of a folder that `check` found whole, whichever versions made them, unless damaged."""
    with contextlib.suppress(DpshiftError, FileNotFoundError):
        return store.load(folder)
    return None


def _lock(folder: Path, worker: int) -> Path:
    return folder / journal.FOLDER / f"worker-{worker}.lock"


@contextlib.contextmanager
def writing(folder: Path, worker: int) -> Iterator[None]:
    """Holds this worker's place. Those of the others are free until `refuse_strangers`."""
    (folder / journal.FOLDER).mkdir(exist_ok=True)
    with files.holding(_lock(folder, worker), folder):
        try:
            yield
        finally:
            own = {_lock(folder, worker), journal.record_path(folder)}
            if set(journal.own_files(folder)) <= own:
                journal.remove(folder)


def refuse_strangers(folder: Path, team: Sequence[int]) -> None:
    """Such as the survivors of an earlier job. One who is alone also clears away drafts."""
    own = {_lock(folder, worker) for worker in team}
    for lock in {path for path in journal.own_files(folder) if path.suffix == ".lock"} - own:
        with files.holding(lock, folder):
            pass
    if len(team) == 1:
        files.remove_drafts(folder / journal.FOLDER, journal.OWN_NAME)
        for name in (store.RESULTS, store.CONFIG):
            files.remove_drafts(folder, name)

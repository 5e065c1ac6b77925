"""The checkpoint folder of a release, from which it resumes after a crash.

The folder holds a journal of the search, and the trainer's checkpoints of the best trial and the
present one. No guarantee covers these, so only the folder's owner may read it.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dpshift.checks import DpshiftError
from dpshift.privacy.search import SearchState
from dpshift.release.defaults import Defaults
from dpshift.storage import archive, files, identity

_KIND, _VERSION, _RECORD = "dpshift release checkpoint", 2, "journal.npz"
_OWN_FILE = re.compile(r"\.lock|\.?(?:journal|trial-\d+)\.npz(?:\.lock|\.[0-9a-f]{8}\.tmp)?")


@dataclasses.dataclass(eq=False)
class ReleaseJournal:
    """The random draws of a release, and how far its search has come.

    The draws are made once. If they were made again on resuming, a trial could be scored on a unit
    that an earlier one was trained on.

    Attributes:
      settings: all that must be the same for a call to resume this one, by name.
      defaults: what stands for the settings that were not given, with what the probe found.
      held_out: marks the units that score the trials.
      state: the candidate of each trial, and the best one so far.
      folder: where the journal is kept, if anywhere.
    """

    settings: dict[str, Any]
    defaults: Defaults
    held_out: np.ndarray
    state: SearchState
    folder: Path | None = None

    @property
    def has_trained(self) -> bool:
        """Whether a trial has finished, or has left a checkpoint."""
        return bool(self.state.done or (self.folder and any(self.folder.glob("trial-*"))))

    def file_of(self, trial: int) -> Path | None:
        """Returns the path of the trainer's checkpoint for this trial, if there is a folder."""
        return self.folder and self.folder / f"trial-{trial}.npz"

    def save(self, state: SearchState) -> None:
        """Records `state`, and then removes the checkpoints of the trials that have lost."""
        self.state = state
        if not self.folder:
            return
        header = {"settings": self.settings, "defaults": self.defaults._asdict(), **state._asdict()}
        tree = {"held_out": self.held_out}
        archive.save(self.folder / _RECORD, _KIND, _VERSION, header, tree, is_secret=True)
        for trial in range(state.done):
            if trial != state.best and (file := self.file_of(trial)):
                file.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(folder: Path | None, fresh: ReleaseJournal) -> Iterator[ReleaseJournal]:
    """Locks `folder` and yields the journal in it. If there is none, `fresh` is kept there.

    Raises:
      DpshiftError: if the folder holds other files or another run, or another process has it.
    """
    if folder is None:
        yield fresh
        return
    _make(folder)
    with files.holding(folder / ".lock", folder):
        files.remove_drafts(folder, _OWN_FILE)
        if is_at(folder):
            yield _resumed(folder, fresh)
            return
        fresh.folder = folder
        fresh.save(fresh.state)
        try:
            yield fresh
        except Exception:
            # Nothing was spent, so corrected settings must not be refused.
            if not fresh.has_trained:
                (folder / _RECORD).unlink()
            raise


def is_at(folder: Path) -> bool:
    """Says whether `folder` holds the journal of a release."""
    return (folder / _RECORD).exists()


def defaults_at(folder: Path | None) -> Defaults | None:
    """Returns the defaults under which the release in `folder` began, if there is one."""
    return _defaults(_load(folder)) if folder and is_at(folder) else None


def _load(folder: Path) -> archive.Archive:
    return archive.load(folder / _RECORD, _KIND, _VERSION)


def _defaults(stored: archive.Archive) -> Defaults:
    if stored.header["format_version"] > 1:
        return Defaults.from_record(**stored.header["defaults"])
    count = int(np.sum(~stored.arrays["held_out"]))  # version 1 had no probe, and always these
    return Defaults(epochs=20, batch_size=min(int(np.clip(count // 25, 256, 4096)), count))


def remove(folder: Path) -> None:
    """Removes a release's checkpoint once its model is saved. Other files in the folder stay."""
    for path in folder.iterdir():
        if _OWN_FILE.fullmatch(path.name):
            path.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def _make(folder: Path) -> None:
    if folder.exists() and not is_at(folder):
        is_empty = folder.is_dir() and all(
            name.startswith(".") and _OWN_FILE.fullmatch(name) for name in os.listdir(folder)
        )
        if not is_empty:
            raise DpshiftError(f"{folder} exists and is not a checkpoint; move it or name another")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise DpshiftError(
            f"cannot make the checkpoint {folder} ({error.strerror}); choose another place"
        ) from error


def _resumed(folder: Path, fresh: ReleaseJournal) -> ReleaseJournal:
    stored = _load(folder)
    header, wanted = stored.header, json.loads(json.dumps(fresh.settings))
    start_again = "or remove it to start again, which spends a new budget"
    # A setting that the journal lacks counts as a difference too.
    settings = {name: header["settings"].get(name) for name in wanted}
    differing = (f"its {name}" for name in identity.differences(settings, wanted))
    identity.check_same_run(folder, differing, fix=f"repeat that run, {start_again}")
    state = SearchState(*(header[name] for name in SearchState._fields))
    journal = ReleaseJournal(wanted, _defaults(stored), stored.arrays["held_out"], state, folder)
    if state.best is not None and (file := journal.file_of(state.best)) and not file.exists():
        raise DpshiftError(f"{folder} has lost a trained model; restore it, {start_again}")
    return journal

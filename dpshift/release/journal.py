"""How far a release has come, and the folder that keeps it through a crash. It is secret."""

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
from dpshift.storage import archive, files

_KIND, _VERSION, _RECORD = "dpshift release checkpoint", 1, "journal.npz"
_OWN_FILE = re.compile(r"\.lock|\.?(?:journal|trial-\d+)\.npz(?:\.lock|\.[0-9a-f]{8}\.tmp)?")


@dataclasses.dataclass(eq=False)
class Journal:
    """The draws are made once: drawn again, they could score a unit that has been trained on.

    Attributes:
      settings: by name, all that must be the same to go on.
      trials: each trial's candidate.
      held_out: marks the units that score the trials.
      done: how many trials have finished.
      best: the number of the best of those, which had the noisy `score`.
      folder: where it is kept, if anywhere.
    """

    settings: dict[str, Any]
    trials: list[int]
    held_out: np.ndarray
    done: int = 0
    best: int | None = None
    score: float | None = None
    folder: Path | None = None

    def file_of(self, trial: int) -> Path | None:
        return self.folder and self.folder / f"trial-{trial}.npz"

    def finish_trial(self, score: float | None) -> bool:
        """Says whether it is the best so far. One without a score wins only if it is the first."""
        is_best = self.best is None or (
            score is not None and (self.score is None or score > self.score)
        )
        loser = self.best if is_best else self.done
        if is_best:
            self.best, self.score = self.done, score
        self.done += 1
        self.save()
        if loser is not None and (file := self.file_of(loser)):
            file.unlink(missing_ok=True)
        return is_best

    def save(self) -> None:
        if self.folder:
            names = ("settings", "trials", "done", "best", "score")
            header, tree = {n: getattr(self, n) for n in names}, {"held_out": self.held_out}
            archive.save(self.folder / _RECORD, _KIND, _VERSION, header, tree, is_secret=True)


@contextlib.contextmanager
def kept(folder: Path | None, fresh: Journal) -> Iterator[Journal]:
    """The journal in `folder`, or else `fresh`, which is then kept there."""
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
        fresh.save()
        try:
            yield fresh
        except Exception:
            # Nothing was spent, so corrected settings must not be refused.
            if not any(folder.glob("trial-*")):
                (folder / _RECORD).unlink()
            raise


def is_at(folder: Path) -> bool:
    return (folder / _RECORD).exists()


def remove(folder: Path) -> None:
    """For a folder that `kept` has accepted, once its model is saved. Others' files stay."""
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


def _resumed(folder: Path, fresh: Journal) -> Journal:
    stored = archive.load(folder / _RECORD, _KIND, _VERSION)
    header, wanted = stored.header, json.loads(json.dumps(fresh.settings))
    start_again = "or remove it to start again, which spends a new budget"
    for name, value in wanted.items():
        if header["settings"].get(name) != value:
            raise DpshiftError(
                f"{folder} holds a run that differs in its {name}; repeat that run, {start_again}"
            )
    progress = (header["done"], header["best"], header["score"])
    journal = Journal(wanted, header["trials"], stored.arrays["held_out"], *progress, folder)
    if journal.best is not None and (file := journal.file_of(journal.best)) and not file.exists():
        raise DpshiftError(f"{folder} has lost a trained model; restore it, {start_again}")
    return journal

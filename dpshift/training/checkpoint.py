"""A run's state on disk, so that it goes on after a crash with its spent steps counted.

No key is stored. Under the same seeded key a run repeats exactly; otherwise its remaining steps
draw new batches and noise. Steps that a crash lost were never released, and so cost nothing.
"""

import dataclasses
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from jax.sharding import Mesh

from dpshift import archive, checks
from dpshift.checks import DpshiftError
from dpshift.training import devices

KIND, FORMAT_VERSION = "dpshift checkpoint", 2
_SECONDS = "DPSHIFT_CHECKPOINT_SECONDS"
_OLD_STATE = re.compile(r"^(progress/state/opt_state(?:/.*?)??)/params(?=/|$)")
_SAVE_RATIO = 20  # saving takes at most one part in this many of the time


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """Where a run is kept.

    Attributes:
      identity: by name, what may not change between attempts. Lists hold measured numbers.
      seed: tells seeded keys apart, so that one's finished run is not returned for another.
      programs: digests that may not change either, by the versions of the libraries that made them.
      is_final: whether the finished run is saved too, so that it is never trained twice.
      is_writer: false in the processes that train along with the first.
      is_expendable: whether the run may start again if the file is damaged, as a seeded one may.
    """

    path: Path
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: str | None = None
    programs: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    is_final: bool = False
    is_writer: bool = True
    is_expendable: bool = False

    def save(self, record: dict[str, Any], tree: Any) -> None:
        if self.is_writer:
            header = {"identity": self.identity, "seed": self.seed, "programs": self.programs}
            header |= record
            archive.save(self.path, KIND, FORMAT_VERSION, header, tree, is_secret=True)

    def load(self, mesh: Mesh | None) -> archive.Archive | None:
        """None if the run has not begun."""
        content = self.path.read_bytes() if self.is_writer and self.path.exists() else b""
        if not (content := devices.agreed_bytes(mesh, content)):
            return None
        try:
            stored = archive.load(self.path, KIND, FORMAT_VERSION, content)
        except DpshiftError:
            if self.is_expendable:
                return None
            raise
        stored = _from_version_1(stored) if stored.header["format_version"] == 1 else stored
        if name := next(self._differences(stored.header), None):
            raise DpshiftError(
                f"{self.path} holds a run that differs in {name}; go on with the same "
                "arguments, or name another checkpoint for a new run, which spends a new budget"
            )
        return stored

    def _differences(self, header: dict[str, Any]) -> Iterator[str]:
        yield from (n for n, was in header["identity"].items() if not self._has(n, was))
        for versions, digests in header["programs"].items():
            now = self.programs.get(versions, digests)
            yield from (name for name, was in digests.items() if now.get(name) != was)
        if header["is_finished"] and self.seed and header["seed"] not in (None, self.seed):
            yield "its seed"

    def _has(self, name: str, was: Any) -> bool:
        now = self.identity.get(name)
        if not (isinstance(was, list) and isinstance(now, list) and len(was) == len(now)):
            return bool(was == now)
        floor = 1e-6 * np.abs(np.nan_to_num(was, posinf=0, neginf=0)).max(initial=0)
        return np.allclose(was, now, rtol=1e-4, atol=floor, equal_nan=True)


def _from_version_1(stored: archive.Archive) -> archive.Archive:
    """Its optimiser saw the parameters under "params", and it says nothing of its keys."""
    arrays = {_OLD_STATE.sub(r"\1", name): array for name, array in stored.arrays.items()}
    header: Any = {"keys": "UNKNOWN", "seed": None, "programs": {}, "is_finished": False}
    return dataclasses.replace(stored, header=stored.header | header, arrays=arrays)


class Clock:
    """Says when it is time to save."""

    def __init__(self) -> None:
        given = checks.parse_number(os.environ.get(_SECONDS) or 60)
        self._seconds = checks.number(_SECONDS, given, at_least=0, allow_inf=True)
        self._started, self._next = math.nan, monotonic() + self._seconds

    def is_due(self) -> bool:
        self._started = monotonic()
        return self._started >= self._next

    def saved(self) -> None:
        """Follows an `is_due` that was true."""
        now = monotonic()
        self._next = now + (
            self._seconds and max(self._seconds, _SAVE_RATIO * (now - self._started))
        )

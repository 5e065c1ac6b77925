"""A run's state on disk, so that it goes on after a crash with its spent steps counted.

No key is stored. Under the same seeded key a run repeats exactly; otherwise its remaining steps
draw new batches and noise. Steps that a crash lost were never released, and so cost nothing.
"""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.privacy.balancing import GroupWeights
from dpshift.storage import archive, files, identity
from dpshift.training import devices, fingerprints, group_dro
from dpshift.training.optimizers import OptimizerOf
from dpshift.training.problem import Problem, StackedRun
from dpshift.training.progress import Progress
from dpshift.training.state import TrainState
from dpshift.training.trained import Epoch, Keys

KIND, FORMAT_VERSION = "dpshift checkpoint", 3
_SECONDS = "DPSHIFT_CHECKPOINT_SECONDS"
_OLD_STATE = re.compile(r"^(progress/state/opt_state(?:/.*?)??)/params(?=/|$)")
_SAVE_RATIO = 20  # saving takes at most one part in this many of the time
_ROUNDING = identity.Tolerance(of_each=1e-4, of_largest=1e-6)


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """The file in which one run is kept.

    Attributes:
      identity: by name, what may not change between attempts. Lists hold measured numbers.
      seed: tells seeded keys apart, so that one's finished run is not returned for another.
      programs: digests that may not change either, by the versions of the libraries that made them.
      mesh: the run's devices. Over several processes, all get what the first one reads.
      keeps_result: whether the finished run is saved too, so that it is never trained twice.
      is_writer: false in the processes that train along with the first.
      is_expendable: whether the run may start again if the file is damaged, as a seeded one may.
    """

    path: Path
    identity: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: str | None = None
    programs: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    mesh: Mesh | None = None
    keeps_result: bool = False
    is_writer: bool = True
    is_expendable: bool = False

    def save(self, state: TrainState, progress: Progress, *, is_finished: bool = False) -> None:
        """Replaces the file whole. Only its owner may read it."""
        header = {
            "identity": self.identity,
            "seed": self.seed,
            "programs": self.programs,
            "steps_taken": progress.steps,
            "is_finished": is_finished,
            "keys": progress.keys.name,
            "group_weights": progress.weights,
            "history": progress.history,
            "best_loss": repr(progress.best_loss),
            "best_epochs": progress.best_epoch,
            "kept": list(progress.snapshots),
        }
        if self.is_writer:
            arrays = _stored_tree(state, progress)
            archive.save(self.path, KIND, FORMAT_VERSION, header, arrays, is_secret=True)

    def restore(self, state: TrainState, progress: Progress) -> tuple[TrainState, Progress]:
        """From a new run's state and progress to the stored ones, if there are any."""
        if not (stored := self.load()):
            return state, progress
        header = stored.header
        progress = progress._replace(
            steps=header["steps_taken"],
            history=tuple(Epoch(*epoch) for epoch in header["history"]),
            snapshots=dict.fromkeys(header["kept"], group_dro.without_weights(state.params)),
            best_loss=float(header["best_loss"]),
            best_epoch=header["best_epochs"],
            keys=Keys[header["keys"]],
            weights=progress.weights and GroupWeights(*header["group_weights"]),
        )
        tree = stored.like(_stored_tree(state, progress))
        core, average, totals = tree["progress"]
        best = tree["best"] if progress.has_best else state.best
        state = core._replace(average=average, best=best, totals=totals)
        snapshots = {step: tree["kept"][str(step)] for step in header["kept"]}
        return state, progress._replace(snapshots=snapshots)

    def stored_keys(self) -> Keys:
        """Whether the steps in the file had secret keys. No steps count as secret ones."""
        stored = self.load()
        return Keys[stored.header["keys"]] if stored else Keys.SECRET

    def load(self) -> archive.Archive | None:
        """The file's content in today's format; None if the run has not begun.

        Raises:
          DpshiftError: if it is damaged, or holds another run.
        """
        content = self.path.read_bytes() if self.is_writer and self.path.exists() else b""
        if not (content := devices.agreed_bytes(self.mesh, content)):
            return None
        try:
            stored = archive.load(self.path, KIND, FORMAT_VERSION, content)
        except DpshiftError:
            if self.is_expendable:
                return None
            raise
        stored = _from_version_1(stored) if stored.header["format_version"] == 1 else stored
        header = stored.header
        differing = identity.differences(header["identity"], self.identity, _ROUNDING)
        for versions, digests in header["programs"].items():
            differing += identity.differences(digests, self.programs.get(versions, digests))
        if header["is_finished"] and self.seed and header["seed"] not in (None, self.seed):
            differing.append("its seed")
        identity.check_same_run(
            self.path,
            differing,
            fix="go on with the same arguments, or name another checkpoint for a new run, which "
            "spends a new budget",
        )
        return stored


def open_checkpoints(
    problem: Problem,
    optimizer_of: OptimizerOf,
    runs: Sequence[StackedRun],
    locks: contextlib.ExitStack,
) -> list[Checkpoint | None]:
    """The checkpoint that each run names: locked until `locks` closes, and known to be its own."""
    named = {n: Path(r.checkpoint).expanduser() for n, r in enumerate(runs) if r.checkpoint}
    if len({path.resolve() for path in named.values()}) < len(named):
        raise DpshiftError("two runs have the same checkpoint; give each a file of its own")
    is_writer = not (problem.mesh and problem.mesh.is_multi_process and jax.process_index())
    shared, found = fingerprints.of_problem(problem) if named else {}, {}
    for number, path in named.items():
        if path.is_dir():
            raise DpshiftError(f"checkpoint {path} is a folder; name a file, such as run.npz")
        if is_writer:
            path.parent.mkdir(parents=True, exist_ok=True)
            locks.enter_context(files.locked(path))
        run = runs[number]
        found[number] = Checkpoint(
            path,
            shared | fingerprints.of_run(problem, optimizer_of, run),
            fingerprints.of_seed(run.key),
            fingerprints.programs(problem, optimizer_of, run),
            problem.mesh,
            keeps_result=True,
            is_writer=is_writer,
        )
        found[number].load()
    return [found.get(number) for number in range(len(runs))]


class _StoredState(NamedTuple):
    state: TrainState
    average: Any
    tally: Any


def _stored_tree(state: TrainState, progress: Progress) -> dict[str, Any]:
    """A run's arrays under the names that the file format gives them."""
    core = TrainState(state.params, state.opt_state, state.step)
    return {
        "progress": _StoredState(core, state.average, state.totals),
        "best": state.best if progress.has_best else None,
        "kept": {str(step): variables for step, variables in progress.snapshots.items()},
    }


def _from_version_1(stored: archive.Archive) -> archive.Archive:
    """In version 1 the optimiser saw the parameters under "params", and keys went unrecorded."""
    arrays = {_OLD_STATE.sub(r"\1", name): array for name, array in stored.arrays.items()}
    header: Any = {"keys": "UNKNOWN", "seed": None, "programs": {}, "is_finished": False}
    return dataclasses.replace(stored, header=stored.header | header, arrays=arrays)


class Clock:
    """Says when it is time to save: once a minute, or less often if saving is slow."""

    def __init__(self) -> None:
        given = checks.parse_number(os.environ.get(_SECONDS) or 60)
        self._seconds = checks.number(_SECONDS, given, at_least=0, allow_inf=True)
        self._started, self._next = math.nan, monotonic() + self._seconds

    def is_due(self) -> bool:
        """Whether to save now."""
        self._started = monotonic()
        return self._started >= self._next

    def saved(self) -> None:
        """Call it after a save that `is_due` asked for."""
        now = monotonic()
        self._next = now + (
            self._seconds and max(self._seconds, _SAVE_RATIO * (now - self._started))
        )

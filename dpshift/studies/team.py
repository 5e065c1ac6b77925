"""Which processes work on the same study, and what falls to this one."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from dpshift.checks import DpshiftError
from dpshift.storage.files import write_text
from dpshift.studies import journal
from dpshift.training import devices


def wait_for_all() -> None:
    if jax.process_count() > 1 and jax.distributed.is_initialized():
        multihost_utils.sync_global_devices("study")


def sharing(folder: Path | None, study: str, meet: Callable[[], None]) -> list[int]:
    """The processes that write to this folder. One with a folder of its own works alone.

    `study` is the study's digest, and `meet` returns once every process has called it.
    """
    if jax.process_count() == 1 or folder is None:
        meet()
        return [jax.process_index()]
    job = " ".join(os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    cards = [folder / journal.FOLDER / f"worker-{n}.card" for n in range(jax.process_count())]
    cards[0].parent.mkdir(exist_ok=True)
    write_text(cards[jax.process_index()], f"{job}\n{study}")
    meet()
    found = {}
    for number, card in enumerate(cards):
        with contextlib.suppress(FileNotFoundError):  # or gone, if nothing was left to do
            found[number] = card.read_text().split("\n")
    team = [number for number, (its_job, _) in found.items() if its_job == job]
    if any(found[number][1] != study for number in team):
        raise DpshiftError(
            f"the workers that write to {folder} differ in their settings or data; give them the "
            "same, or each a folder of its own"
        )
    return sorted({*team, jax.process_index()})


def in_lockstep(study: str, is_left: Sequence[bool]) -> np.ndarray:
    """The runs that the first process has yet to make, which all then make together."""
    mesh = devices.mesh_of(jax.devices())
    devices.check_same(mesh, "their settings or data", study)
    return np.asarray(devices.agreed(mesh, np.array(is_left)))

"""Joining the other processes of a job: under SLURM, or by flags."""

import contextlib
import os
from typing import Any

from absl import flags

from dpshift import checks
from dpshift.checks import DpshiftError

_BY_HAND = {
    "coordinator": "without SLURM, HOST:PORT of process 0 among several",
    "processes": "their number; 1 keeps a SLURM task to itself",
    "process_id": "this one's, from 0",
}
# `srun` sets all of them. The script that `sbatch` starts lacks the step's, and is one process.
_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_GPU_CHOICES = ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS")
_READING_SECONDS = 3600  # how long the first to have read its data waits for the last


def define(values: flags.FlagValues) -> None:
    about = "what several devices or hosts divide: `runs` (the default), or each `batch`"
    flags.DEFINE_string("split", "runs", about, flag_values=values)
    about = "how many runs train at once (default: as many as suit the device)"
    flags.DEFINE_string("stack_size", None, about, flag_values=values)
    for name, about in _BY_HAND.items():
        flags.DEFINE_string(name, None, about, flag_values=values)


def _by_hand(values: flags.FlagValues) -> dict[str, Any]:
    if missing := [name for name in _BY_HAND if values[name].value is None]:
        raise DpshiftError(
            f"--{missing[0]} is missing; give --coordinator, --processes and --process_id together"
        )
    host, _, port = values.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise DpshiftError(f"--coordinator must be HOST:PORT, not {values.coordinator!r}")
    count = checks.integer("--processes", checks.parse_number(values.processes), at_least=1)
    number = checks.parse_number(values.process_id)
    number = checks.integer("--process_id", number, at_least=0, at_most=count - 1)
    # On loopback all share one host, and each would take most of every GPU's memory.
    takes_one_gpu = host in _LOOPBACK and not any(name in os.environ for name in _GPU_CHOICES)
    return {
        "coordinator_address": values.coordinator,
        "num_processes": count,
        "process_id": number,
        "local_device_ids": [number] if takes_one_gpu else None,
        # JAX would listen on every interface.
        "coordinator_bind_address": values.coordinator if host in _LOOPBACK else None,
        "cluster_detection_method": "deactivate",
    }


def _is_typed_in_a_shell() -> bool:
    """That of `srun --pty bash`, whose other tasks will never run this command.

    The tasks of an `srun` typed there inherit its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        with contextlib.suppress(OSError), open(os.ctermid(), "rb"):
            return True
    return False


def _by_slurm() -> dict[str, Any]:
    if not all(name in os.environ for name in _SLURM) or os.environ["SLURM_NTASKS"] == "1":
        return {}
    if _is_typed_in_a_shell():
        return {}
    # JAX would take the GPU of the task's local number, which such a task cannot see.
    has_one_gpu = len(os.environ.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1
    return {"cluster_detection_method": "slurm", "local_device_ids": [0] if has_one_gpu else None}


def join(values: flags.FlagValues) -> None:
    """Does nothing where this is the only process."""
    import jax

    if values.processes == "1":
        return
    is_by_hand = any(values[name].value is not None for name in _BY_HAND)
    if options := _by_hand(values) if is_by_hand else _by_slurm():
        # The service would swallow the SIGTERM of `scancel` or `kill`, and the job would go on.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(**options, shutdown_timeout_seconds=_READING_SECONDS)


def leave() -> None:
    """Waits until all have read the folder, and goes on alone.

    While connected, JAX ends every process as soon as one is lost.
    """
    import jax

    jax.distributed.shutdown()


def is_first() -> bool:
    import jax

    return jax.process_index() == 0

"""Connects the processes of one job through `jax.distributed`, under SLURM or by flags."""

import contextlib
import os
from typing import Any

from dpshift import checks
from dpshift.checks import DpshiftError
from dpshift.cli.arguments import Arguments, Flag

FLAGS = (
    Flag("coordinator", "without SLURM, HOST:PORT of process 0 among several"),
    Flag("processes", "their number; 1 keeps a SLURM task to itself"),
    Flag("process_id", "this one's, from 0"),
)
# `srun` sets all of these. A script that `sbatch` starts has no step, and is a single process.
_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_GPU_CHOICES = ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS")
_READING_SECONDS = 3600  # how long the first to have read its data waits for the last


def _options_from_flags(args: Arguments) -> dict[str, Any]:
    if missing := [flag.name for flag in FLAGS if args[flag.name] is None]:
        raise DpshiftError(
            f"--{missing[0]} is missing; give --coordinator, --processes and --process_id together"
        )
    host, _, port = args.coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise DpshiftError(f"--coordinator must be HOST:PORT, not {args.coordinator!r}")
    count = checks.integer("--processes", checks.parse_number(args.processes), at_least=1)
    number = checks.parse_number(args.process_id)
    number = checks.integer("--process_id", number, at_least=0, at_most=count - 1)
    # On loopback all share one host, and each would take most of every GPU's memory.
    takes_one_gpu = host in _LOOPBACK and not any(name in os.environ for name in _GPU_CHOICES)
    return {
        "coordinator_address": args.coordinator,
        "num_processes": count,
        "process_id": number,
        "local_device_ids": [number] if takes_one_gpu else None,
        # JAX would listen on every interface.
        "coordinator_bind_address": args.coordinator if host in _LOOPBACK else None,
        "cluster_detection_method": "deactivate",
    }


def _is_typed_in_a_shell() -> bool:
    """Whether this runs in the shell of `srun --pty bash`, whose other tasks will never join.

    The tasks of an `srun` that is typed in that shell inherit its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        with contextlib.suppress(OSError), open(os.ctermid(), "rb"):
            return True
    return False


def _options_from_slurm() -> dict[str, Any]:
    """The arguments of `jax.distributed.initialize`; empty where this process works alone."""
    if not all(name in os.environ for name in _SLURM) or os.environ["SLURM_NTASKS"] == "1":
        return {}
    if _is_typed_in_a_shell():
        return {}
    # JAX would take the GPU of the task's local number, which such a task cannot see.
    has_one_gpu = len(os.environ.get("CUDA_VISIBLE_DEVICES", ",").split(",")) == 1
    return {"cluster_detection_method": "slurm", "local_device_ids": [0] if has_one_gpu else None}


def join(args: Arguments) -> None:
    """Connects to the job's other processes, if it has any."""
    import jax

    if args.processes == "1":
        return
    has_flags = any(flag.name in args.given for flag in FLAGS)
    if options := _options_from_flags(args) if has_flags else _options_from_slurm():
        # The service would swallow the SIGTERM of `scancel` or `kill`, and the job would go on.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(**options, shutdown_timeout_seconds=_READING_SECONDS)


def leave() -> None:
    """Waits until every process has read the study's folder, and then disconnects.

    While they are connected, JAX ends every process as soon as one is lost.
    """
    import jax

    jax.distributed.shutdown()


def is_first() -> bool:
    """Whether this is process 0 of its job."""
    import jax

    return jax.process_index() == 0

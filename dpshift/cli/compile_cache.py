"""Keeps compiled programs between commands. The library itself leaves JAX's settings alone."""

import contextlib
import hashlib
import platform
from pathlib import Path

from dpshift.checks import DpshiftError

_MAX_BYTES = 2 * 2**30


def _processor() -> str:
    """A name for this kind of CPU, so that hosts with one home folder share no machine code."""
    about = platform.machine() + platform.processor()
    with contextlib.suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        about += next(line for line in lines if line.startswith(("flags", "Features")))
    return hashlib.sha256(about.encode()).hexdigest()[:12]


def _remove_cut_entries(folder: Path) -> None:
    """Removes the entries whose write was interrupted.

    JAX writes an entry and then its time of use, and one without that fails every later write.
    """
    for entry in folder.glob("*-cache"):
        if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
            entry.unlink(missing_ok=True)


def enable() -> None:
    """Turns JAX's compilation cache on, unless the user has set one or none can be written."""
    import jax

    from dpshift.data import cache

    if jax.config.values["jax_compilation_cache_dir"] is None:
        with contextlib.suppress(DpshiftError, OSError):
            folder = cache.subfolder("compiled") / _processor()
            _remove_cut_entries(folder)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)

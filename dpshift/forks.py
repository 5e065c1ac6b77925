"""A process that is forked after JAX has started lacks JAX's threads, and would wait for ever."""

import os
import sys

from dpshift.checks import DpshiftError

_lacks_threads = False


def _note_a_fork() -> None:
    global _lacks_threads
    # JAX's public ways to ask would start it.
    bridge = sys.modules.get("jax._src.xla_bridge")
    _lacks_threads = bool(getattr(bridge, "_backends", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_a_fork)


def check_not_forked() -> None:
    """Raises in such a process, where otherwise the first use of JAX would hang."""
    if _lacks_threads:
        raise DpshiftError(
            "this process was forked after JAX had started, and JAX would hang in it; use "
            'multiprocessing.get_context("spawn").Pool, or joblib'
        )

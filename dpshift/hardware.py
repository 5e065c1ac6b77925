"""What this process runs on: a CPU or an accelerator, and how many cores."""

import functools
import os

import jax

from dpshift import checks

VARIABLE = "DPSHIFT_TUNE_FOR"
KINDS = ("cpu", "accelerator")


def is_cpu() -> bool:
    """Whether to tune for a CPU: by JAX's default device, unless `DPSHIFT_TUNE_FOR` names the kind.

    Either kind's code runs on any device, so a CPU can check an accelerator's.
    """
    found = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    kind = os.environ.get(VARIABLE) or found
    checks.one_of(VARIABLE, kind, KINDS)
    return kind == "cpu"


@functools.cache
def cores() -> int:
    """How many cores this task may use, which under a scheduler may be fewer than the host's."""
    import joblib  # slow to import

    return joblib.cpu_count()

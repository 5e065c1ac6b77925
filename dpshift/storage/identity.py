"""The check that stored work belongs to the run that wants to go on with it.

A run's identity is a dict from a name that users know, such as "the data", to a value that JSON can
hold. Checkpoints, releases and study folders each store one, and compare it here before resuming.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpshift.checks import DpshiftError


class Tolerance(NamedTuple):
    """How far a list of measured numbers may move on another machine or release of JAX.

    Attributes:
      of_each: as a share of each number.
      of_largest: as a share of the list's largest finite number.
    """

    of_each: float = 0.0
    of_largest: float = 0.0


def differences(
    stored: Mapping[str, Any], now: Mapping[str, Any], tolerance: Tolerance | None = None
) -> list[str]:
    """The names in `stored` whose value is another in `now`, where a missing one counts as None.

    A name that only `now` has is newer than the stored work, and is no difference. With a
    `tolerance`, lists hold measured numbers; everything else must be equal.

    >>> differences({"epochs": 3, "loss": [0.5]}, {"epochs": 4, "loss": [0.5001]}, Tolerance(1e-3))
    ['epochs']
    """
    return [name for name, was in stored.items() if not _agree(was, now.get(name), tolerance)]


def check_same_run(path: Path, differing: Iterable[str], *, fix: str, holds: str = "a run") -> None:
    """Refuses to go on with the work at `path` if anything is `differing`, and names the first."""
    for name in differing:
        raise DpshiftError(f"{path} holds {holds} that differs in {name}; {fix}")


def _agree(was: Any, now: Any, tolerance: Tolerance | None) -> bool:
    are_lists = isinstance(was, list) and isinstance(now, list) and len(was) == len(now)
    if not (tolerance and are_lists):
        return bool(was == now)
    largest = np.abs(np.nan_to_num(was, posinf=0, neginf=0)).max(initial=0)
    return np.allclose(was, now, tolerance.of_each, tolerance.of_largest * largest, equal_nan=True)
